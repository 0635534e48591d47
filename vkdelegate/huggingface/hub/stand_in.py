"""Models of transformers whose layers are a loaded file's."""

from __future__ import annotations

import importlib
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from torch.utils import _pytree as pytree

from vkdelegate.api.conversations import conversations_of
from vkdelegate.api.generation import generate
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import Model
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import FormatError, InputError, UnsupportedError
from vkdelegate.huggingface.hub.checkpoint import Checkpoint
from vkdelegate.huggingface.hub.padding import Padding
from vkdelegate.huggingface.hub.samples import Inputs
from vkdelegate.text.carried import DESCRIPTION, read_settings, unusable

_HARMLESS = {"return_dict", "use_cache"}
_MORE_OUTPUTS = {"output_attentions", "output_hidden_states"}


def stand_in(loaded: Model) -> Any:
    """It has the name of the original's class, by which pipelines tell what it is for."""
    if not (description := read_settings(loaded.files, DESCRIPTION)):
        raise FormatError(
            "The file does not say what model it holds. Make it with `vkdelegate export`, or open "
            "it with vkdelegate.load."
        )
    original = _class_of_transformers("transformers", description.get("model"))
    with _unpacked(loaded.files) as checkpoint:
        config = checkpoint.config
    if "output" not in description and config.is_encoder_decoder:
        raise UnsupportedError(_USE_GENERATE)
    kind = _OnePass if "output" in description else _Causal
    shared = ("main_input_name", "base_model_prefix", "input_modalities")
    members = {name: getattr(original, name) for name in shared} | {"_original": original}
    return type(original.__name__, (kind,), members)(config, loaded, description)


class _StandIn(transformers.PreTrainedModel):  # type: ignore[misc]
    _original: Any

    def __init__(self, config: Any, loaded: Model) -> None:
        config._attn_implementation = config._experts_implementation = "eager"  # nothing runs them
        super().__init__(config)
        self.loaded = loaded
        self.register_buffer("_place", torch.empty(0), persistent=False)
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where torch holds its results. `loaded.device` is where it runs."""
        return self._place.device  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @cached_property
    def processor(self) -> Any:
        """The tokenizer, image processor or feature extractor that the file carries."""
        with _unpacked(self.loaded.files) as checkpoint:
            return checkpoint.processor()

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("This model has no torch weights to save. See `vkdelegate export`.")

    def __reduce__(self) -> tuple[Callable[[Model], Any], tuple[Model]]:
        return stand_in, (self.loaded,)

    def _refuse_others(self, arguments: Mapping[str, Any]) -> None:
        """The original ignores what it does not know. Anything else would change its answer."""
        known = {*inspect.signature(self._original.forward).parameters, *_MORE_OUTPUTS}
        for name, value in arguments.items():
            if name in known - _HARMLESS and value is not None and value is not False:
                raise InputError(
                    f"The model was exported without {name}. Leave it out, or export the model "
                    "with it by vkdelegate.export."
                )


class _OnePass(_StandIn):
    def __init__(self, config: Any, loaded: Model, description: Mapping[str, Any]) -> None:
        super().__init__(config, loaded)
        inputs = Inspector(loaded).signature.inputs
        self._inputs = {each.name: each for each in inputs if isinstance(each, TensorInput)}
        try:
            self._output = _class_of_transformers(*description["output"])
            self._defaults = dict(description["defaults"])
            self._padding = Padding(**description["padding"]) if "padding" in description else None
        except (KeyError, TypeError, ValueError) as error:
            raise unusable(DESCRIPTION, repr(error)) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _, *names = inspect.signature(self._original.forward).parameters
        kwargs |= dict(zip(names, args))
        inputs = self._take_inputs(kwargs)
        self._refuse_others(kwargs)
        rows = self._inputs[self.main_input_name].bounds[0][1]
        parts = zip(*(values.split(rows) for values in inputs.values()), strict=True)
        results = [self._call(dict(zip(inputs, part))) for part in parts]
        joined = pytree.tree_map(lambda *same: torch.cat(same).to(self.device), *results)
        output = self._output(**joined)
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _take_inputs(self, arguments: dict[str, Any]) -> Inputs:
        given = {name: arguments.pop(name, None) for name in self._inputs}
        inputs = {n: torch.as_tensor(v).detach().cpu() for n, v in given.items() if v is not None}
        if missing := given.keys() - inputs.keys() - self._defaults.keys():
            raise InputError(f"The model needs {min(missing)}. It takes {', '.join(given)}.")
        main = inputs[self.main_input_name]
        for name, wanted in self._inputs.items():
            if name not in inputs:  # a mask has no channels
                shape = (*main.shape[:1], *main.shape[1 - len(wanted.shape) :])
                inputs[name] = torch.full(shape, self._defaults[name])
            if inputs[name].dim() != len(wanted.shape) or len(inputs[name]) != len(main):
                raise InputError(
                    f"{name} must be {wanted.describe()}, with as many rows as the other inputs, "
                    f"but has the shape {list(inputs[name].shape)}."
                )
        if "input_ids" in inputs and main.shape[1] > (
            most := self._inputs["input_ids"].bounds[1][1]
        ):
            raise InputError(
                f"The text has {main.shape[1]} tokens, and the model takes {most}. Have the "
                "tokenizer truncate it, or give a larger `context` if the model allows one."
            )
        return inputs

    def _call(self, inputs: Inputs) -> dict[str, Any]:
        if self._padding is None:
            return self.loaded(**inputs)  # type: ignore[no-any-return]
        return self._padding.call(self.loaded, inputs)


class _Causal(_StandIn, transformers.GenerationMixin):  # type: ignore[misc]
    """transformers' own `generate` drives it. The file's cache keeps what it has read."""

    def __init__(self, config: Any, loaded: Model, description: Mapping[str, Any]) -> None:
        super().__init__(config, loaded)
        settings = read_settings(loaded.files, "generation_config.json")
        self.generation_config = transformers.GenerationConfig.from_dict(settings)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        self._refuse_others(kwargs)
        if logits_to_keep != 1:
            raise InputError(
                "This model gives only the last position's logits. Pass logits_to_keep=1, or call "
                "its generate method."
            )
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        logits = [self._logits(row[kept.bool()].tolist()) for row, kept in zip(input_ids, mask)]
        return transformers.modeling_outputs.CausalLMOutputWithPast(
            logits=torch.stack(logits)[:, None].to(self.device)
        )

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("input_ids") is not None:
            inputs = kwargs.pop("input_ids")
        kwargs |= {"use_cache": False, "cache_implementation": None}
        return super().generate(inputs, *args, **kwargs)

    def _logits(self, tokens: list[int]) -> Tensor:
        with Inspector(self.loaded).weights.lock:
            list(generate(self.loaded, tokens, 1))
            return torch.from_numpy(conversations_of(self.loaded).latest_logits())


_USE_GENERATE = "Use vkdelegate.generate."


def _class_of_transformers(module: Any, name: Any) -> Any:
    """A file names it, so nothing else is imported or called."""
    kinds = transformers.PreTrainedModel, transformers.utils.ModelOutput
    try:
        if module == "transformers" or module.startswith(("transformers.model",)):
            found = getattr(importlib.import_module(module), name)
            if issubclass(found, kinds):
                return found
    except (AttributeError, ImportError, TypeError):
        pass
    raise unusable(DESCRIPTION, f"this release of transformers has no class {name!r}")


@contextmanager
def _unpacked(files: Mapping[str, bytes]) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        yield Checkpoint(folder)
