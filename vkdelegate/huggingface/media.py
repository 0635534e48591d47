"""The part of a decoder that sees or hears. api/media.py says how its methods are used."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from vkdelegate.api.media import OF_THE_TEXT, Placement
from vkdelegate.errors import ExportError
from vkdelegate.huggingface.modules import copy_sharing_tensors

# By the input that tells of it. Its number in mm_token_type_ids is its place here, from 1.
_KINDS = {"pixel_values": "image", "pixel_values_videos": "video", "input_features": "audio"}
_FACTORIES = (torch.arange, torch.tensor, torch.as_tensor, torch.linspace)


@dataclass(frozen=True)
class Tower:
    """What a model makes of one example. Only its floats may be others at run time."""

    kind: str
    inputs: dict[str, Tensor]
    features: Tensor  # [count, depth, width]: embeddings, then what each early layer's result gains
    placement: Placement

    @staticmethod
    def of(model: Any, inputs: dict[str, Tensor]) -> Tower:
        kind = next(_KINDS[name] for name in _KINDS if name in inputs)
        looks_ahead = getattr(model.config.get_text_config(), "use_bidirectional_attention", None)
        if looks_ahead or "token_type_ids" in _parameters(model.forward):
            raise ExportError("the tokens of a picture attend to each other in both directions")
        features = _features(model, kind, inputs)
        token = getattr(model.config, f"{kind}_token_id")
        fixed = {name: x.numpy() for name, x in inputs.items() if not x.is_floating_point()}
        offsets = _offsets(model, kind, inputs, token, len(features))
        return Tower(kind, inputs, features, Placement(token, len(features), offsets, fixed))

    @property
    def floats(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.inputs.items() if name not in self.placement.fixed}

    def own_arguments(self, model: Any, tokens: Tensor) -> dict[str, Tensor]:
        """What the model's processor would give with these tokens."""
        types = _token_types(self.kind, tokens == self.placement.token)
        return self.inputs | _taken_by(model.forward, types)


class Features(torch.nn.Module):
    """The state that the methods share. Each buffer has an entry for each position."""

    values: Tensor
    is_feature: Tensor
    positions: Tensor | None

    def __init__(self, tower: Tower, context: int) -> None:
        super().__init__()
        axes = len(tower.placement.offsets)
        self.register_buffer("values", tower.features.new_zeros(context, *tower.features.shape[1:]))
        self.register_buffer("is_feature", torch.zeros(context, dtype=torch.bool))
        self.register_buffer("positions", torch.arange(context).repeat(axes, 1) if axes else None)


def with_features(model: Any, tower: Tower, context: int) -> Any:
    """A copy in which features replace embeddings, and positions too if those have axes.

    Deeper features, as of Qwen3-VL's DeepStack, are added to the results of the first layers.
    """
    model = copy_sharing_tensors(model)
    features = model.placed_features = Features(tower, context)
    places: list[Tensor] = []

    def look_up(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        places[:] = [kwargs["position_ids"].clamp(0, context - 1)]  # attention reports a bad one
        if features.positions is not None:
            kwargs = kwargs | {"position_ids": features.positions[:, places[0]]}
        return args, kwargs

    def place(depth: int, _: Any, given: Any, states: Tensor) -> Tensor:
        at = places[0]
        found = features.values[:, depth][at]
        return torch.where(
            features.is_feature[at][..., None], states + found if depth else found, states
        )

    model.register_forward_pre_hook(look_up, with_kwargs=True)
    for depth in range(tower.features.shape[1]):
        module = model.get_decoder().layers[depth - 1] if depth else model.get_input_embeddings()
        module.register_forward_hook(partial(place, depth))
    return model


class Encoder(torch.nn.Module):
    def __init__(self, model: Any, tower: Tower) -> None:
        super().__init__()
        self.model, self._kind, self._fixed = model, tower.kind, tower.placement.fixed

    def forward(self, places: Tensor, **floats: Tensor) -> Tensor:
        with _ComputingSizesNow():
            fixed = {name: torch.tensor(array) for name, array in self._fixed.items()}
            found = _features(self.model, self._kind, floats | fixed)
        self.model.placed_features.values.index_copy_(0, places, found)
        return places.clone()


class Marker(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, is_feature: Tensor, positions: Tensor | None = None) -> Tensor:
        self.model.placed_features.is_feature.copy_(is_feature)
        if positions is not None:
            self.model.placed_features.positions.copy_(positions)
        return is_feature.sum()


def example_inputs(model: Any, inputs: Any) -> dict[str, Tensor]:
    """The caller's, or else a picture of the size in the model's configuration."""
    if inputs is None:
        vision = getattr(model.config, "vision_config", None)
        if not (size := getattr(vision, "image_size", None)):
            raise ExportError("its configuration gives no size for a picture")
        shape = 1, getattr(vision, "num_channels", 3), *np.broadcast_to(size, 2).tolist()
        inputs = {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    if not isinstance(inputs, Mapping) or not inputs.keys() & _KINDS.keys():
        raise ExportError(f"`inputs` must be a dict that holds one of {list(_KINDS)}")
    tensors = {
        name: torch.as_tensor(each)
        for name, each in inputs.items()
        if name not in OF_THE_TEXT and each is not None
    }
    return {n: x.to(model.dtype) if x.is_floating_point() else x for n, x in tensors.items()}


def _features(model: Any, kind: str, inputs: dict[str, Tensor]) -> Tensor:
    getter = _method(model, f"get_{kind}_features")
    if getter is None:
        raise ExportError(f"it has no get_{kind}_features")
    found = getter(**inputs, return_dict=True)
    levels = found.pooler_output, *(getattr(found, "deepstack_features", None) or ())
    return torch.stack([_joined(level) for level in levels], 1)


def _joined(features: Any) -> Tensor:
    """[count, width], from a tensor or from one for each picture."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def _offsets(model: Any, kind: str, inputs: dict[str, Tensor], token: int, count: int) -> Any:
    if not (rope_index := _method(model, "get_rope_index")):
        return np.zeros((0, count + 1), np.int64)
    tokens = torch.tensor([[token] * count + [int(not token)]])
    known = inputs | _token_types(kind, tokens == token)
    return rope_index(tokens, **_taken_by(rope_index, known))[0][:, 0].numpy()


def _token_types(kind: str, is_placeholder: Tensor) -> dict[str, Tensor]:
    return {"mm_token_type_ids": is_placeholder * (1 + list(_KINDS.values()).index(kind))}


def _method(model: Any, name: str) -> Any:
    return getattr(model.base_model, name, None) or getattr(model, name, None)


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.signature(function).parameters


def _taken_by(function: Callable[..., Any], known: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: known[name] for name in known.keys() & _parameters(function).keys()}


class _ComputingSizesNow(TorchFunctionMode):
    """While tracing, really computes what follows from fixed inputs alone, so `tolist` works."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, leaves = kwargs or {}, pytree.tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        is_known = all(type(each) is Tensor for each in tensors) and not any(
            isinstance(each, torch.SymInt | torch.SymFloat) for each in leaves
        )
        if not is_known or not (tensors or function in _FACTORIES):
            return function(*args, **kwargs)
        with ThreadPoolExecutor(1) as untraced:  # tracing is a state of this thread
            return untraced.submit(function, *args, **kwargs).result()
