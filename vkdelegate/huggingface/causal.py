"""Exports a causal language model of transformers, with its cache as state on the GPU."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from vkdelegate.api.generation import part_lengths
from vkdelegate.backend import operators
from vkdelegate.backend.native.choices import ONLY_SIZE, read_sizes, read_targets
from vkdelegate.backend.options import HALF_PRECISIONS
from vkdelegate.errors import ExportError, only_our_errors
from vkdelegate.huggingface.attention import Layer, last_logits, unsupported
from vkdelegate.huggingface.experts import use_expert_operator
from vkdelegate.huggingface.modules import copy_sharing_tensors
from vkdelegate.huggingface.trial import CacheLayout, cache_layout, empty_cache, example_tokens
from vkdelegate.pytorch.export import check_path, export, trace

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_TOWER = re.compile("vision|visual|image|video|audio|speech")  # in the name of its configuration
_SEARCH_WIDTH = 1024  # the logits that one workgroup searches for the best
_EXAMPLE_TOKENS = 16


def export_causal_lm(
    model: torch.nn.Module,
    path: str | os.PathLike[str] | None = None,
    *,
    context: int = 1024,
    precision: str = "fp32",
    **options: Any,
) -> bytes | None:
    """Exports a causal language model of transformers for `vkdelegate.generate`.

    The program has two methods. `forward(tokens, start)` reads int64 tokens of shape [1, n], which
    follow the `start[0]` tokens that it has read before, and returns the likeliest next one, or
    -1 if its score is not finite. `logits()` returns the scores from which it was picked. A model
    with LongRoPE also has `switch()`, the length past which it must read its tokens again.

    Args:
        context: The most tokens that the cache holds: the prompt and the answer together.
        path, precision, options: As for `vkdelegate.export`. `native` compiles the lengths that
            generation uses, and any more that `native_sizes` lists.
    """
    check_path(path, options.get("external_weights", False))
    with only_our_errors("giving the model a cache"), torch.no_grad():
        _check_config(model, context)
        model = copy_sharing_tensors(model).eval()
        _settle_rotary_embeddings(model)
        use_expert_operator(model)
        layout = cache_layout(model, context)
        cache_dtype = torch.float16 if precision in HALF_PRECISIONS else None
        decoder = Decoder(model, layout, context, cache_dtype)
        example = example_tokens(model, min(_EXAMPLE_TOKENS, context)), torch.tensor([0])
        length = torch.export.Dim("tokens", min=1, max=context)
        methods = {"forward": trace(decoder, example, None, ({1: length}, None), strict=False)}
        readers = [_Reader("logits", decoder.logits)]
        if layout.switch:
            readers.append(_Reader("switch", torch.tensor(layout.switch)))
        methods |= {each.name: trace(each, (), None, None, strict=False) for each in readers}
    if towers := _TOWER.findall(" ".join(filter(vars(model.config).get, model.config.sub_configs))):
        warnings.warn(
            f"The program reads only text: the model's {' and '.join(dict.fromkeys(towers))} "
            "layers are left out. vkdelegate.export takes those by themselves.",
            stacklevel=2,
        )
    if native := read_targets(options.get("native")):
        listed = read_sizes(options.get("native_sizes"), native)
        lengths = [*listed.pop(ONLY_SIZE, ()), *listed.pop("tokens", ())]
        lengths += part_lengths(context, layout.switch or None)
        options |= {"native": native, "native_sizes": listed | {"tokens": lengths}}
    return export(methods, path=path, precision=precision, **options)


class Decoder(torch.nn.Module):
    """The model with a cache of ours in each attention layer, and without its own."""

    logits: Tensor

    def __init__(
        self, model: Any, layout: CacheLayout, context: int, cache_dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.model, self._windows = model, layout.windows
        self.register_buffer("logits", torch.zeros_like(layout.logits))
        for number, key in enumerate(layout.keys):
            self.register_buffer(f"cache{number}", empty_cache(key, context, cache_dtype))

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        windows = enumerate(self._windows)

        def attention(layer: Layer) -> Tensor:
            number, window = next(windows)
            cache = self.get_buffer(f"cache{number}")
            updated, result = operators.attend(*layer[:3], cache, start, layer.scale, window)
            cache.copy_(updated)
            return result  # type: ignore[no-any-return]

        logits = last_logits(self.model, tokens, start + torch.arange(tokens.shape[1]), attention)
        self.logits.copy_(logits)
        return _best(logits)


class _Reader(torch.nn.Module):
    """A method that returns a buffer."""

    def __init__(self, name: str, buffer: Tensor) -> None:
        super().__init__()
        self.name = name
        self.register_buffer(name, buffer)

    def forward(self) -> Tensor:
        return self.get_buffer(self.name).clone()


def _best(logits: Tensor) -> Tensor:
    """The first maximum's index, in two stages so that many workgroups share the search."""
    padded = torch.nn.functional.pad(logits, (0, -len(logits) % _SEARCH_WIDTH), value=-torch.inf)
    peaks, columns = padded.view(-1, _SEARCH_WIDTH).max(1)
    row = peaks.argmax(0, keepdim=True)  # any NaN counts as the maximum
    return torch.where(peaks[row].abs() < torch.inf, row * _SEARCH_WIDTH + columns[row], -1)


def _settle_rotary_embeddings(model: Any) -> None:
    """Some kinds change their frequencies as they run, and the caller's model shares those.

    Dynamic NTK scaling starts past `max_position_embeddings`, which no context reaches. Its test
    for that cannot be traced, so it is turned off.
    """

    def settled(kind: str) -> str:
        return "default" if "dynamic" in kind else kind

    for module in model.modules():
        if kinds := getattr(module, "rope_type", None):
            is_by_layer = isinstance(kinds, dict)
            module.rope_type = (
                {layer: settled(kinds[layer]) for layer in kinds} if is_by_layer else settled(kinds)
            )
            for name, original in list(module.named_buffers(recurse=False)):
                if name.endswith("original_inv_freq"):
                    setattr(module, name.replace("original_", ""), original.clone())


def _check_config(model: Any, context: int) -> None:
    config = getattr(model, "config", None)
    has_head = getattr(model, "get_output_embeddings", lambda: None)() is not None
    if not isinstance(model, torch.nn.Module) or config is None or not has_head:
        raise ExportError("export_causal_lm takes a model from transformers' AutoModelForCausalLM.")
    if config.is_encoder_decoder:
        raise unsupported("it has an encoder")
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise unsupported(f"it has layers of the types {sorted(others)}")
    longest = getattr(config, "max_position_embeddings", None) or context
    if type(context) is not int or not 2 <= context <= longest:
        raise ExportError(f"context must be an integer from 2 to {longest}, not {context!r}.")
