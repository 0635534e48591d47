"""Exports a causal language model of transformers, with its cache as state on the GPU."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from vkdelegate.api.slots import part_lengths
from vkdelegate.backend.native.choices import ONLY_SIZE, read_sizes, read_targets
from vkdelegate.backend.options import HALF_PRECISIONS
from vkdelegate.errors import ExportError, only_our_errors
from vkdelegate.huggingface.attention import unsupported
from vkdelegate.huggingface.decoder import CacheLayout, Decoder, Reader
from vkdelegate.huggingface.experts import use_expert_operator
from vkdelegate.huggingface.lengths import check_length, most_positions
from vkdelegate.huggingface.media_export import export_media
from vkdelegate.huggingface.modules import copy_sharing_tensors
from vkdelegate.huggingface.trial import cache_layout, check_rows_are_apart, example_tokens
from vkdelegate.pytorch.export import check_path, export, trace

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
_LAYER_TYPES |= {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
_EXAMPLE_TOKENS = 16
_MOST_CONVERSATIONS = 256


class Tried(NamedTuple):
    model: Any  # a copy that is ready to trace
    original: Any  # a copy that still computes in its own way
    layout: CacheLayout


def export_causal_lm(
    model: torch.nn.Module,
    path: str | os.PathLike[str] | None = None,
    *,
    context: int = 1024,
    precision: str = "fp32",
    conversations: int = 1,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> bytes | None:
    """Exports a causal language model of transformers for `vkdelegate.generate`.

    The program has two methods. `forward(tokens, start)` reads int64 tokens of shape [1, n], which
    follow the `start[0]` tokens that it has read before, and returns the likeliest next one, or
    -1 if its score is not finite. `logits()` returns the scores from which it was picked. A model
    with LongRoPE also has `switch()`, the length past which it must read its tokens again. One with
    convolutional or recurrent layers has `position()`, and `start[0]` must be that or 0.

    Args:
        context: The most tokens that the cache holds: the prompt and the answer together.
        conversations: How many answers can be in progress, each with a cache of its own. With more
            than one, `forward` takes a row of tokens and a start for each of its `slots`, which
            rise. `logits` and `position` take `slots` too, and `context()` returns the context.
        inputs: For a model that sees or hears, what its processor makes of one picture or sound.
            `generate` then takes any number of that size. By default it is a picture of the size
            in the model's configuration. With `{}` the program reads only text.
        path, precision, options: As for `vkdelegate.export`. `native` compiles the lengths that
            generation uses, and any more that `native_sizes` lists.
    """
    check_path(path, options.get("external_weights", False))
    with only_our_errors("giving the model a cache"), torch.no_grad():
        _check_conversations(conversations, options)
        model, original, layout = tried(model, context)
        cache_dtype = torch.float16 if precision in HALF_PRECISIONS else None
        if conversations > 1:
            check_rows_are_apart(model, layout, context)
        media = export_media(model, original, layout, context, conversations, inputs)
        decoder = Decoder(media.model, layout, context, cache_dtype, conversations)
        methods = _methods(decoder, layout, context, conversations) | media.methods
    if media.files:
        options["files"] = {**(options.get("files") or {}), **media.files}
    options = with_native_sizes(options, tokens=part_lengths(context, layout.switch or None))
    return export(methods, path=path, precision=precision, **options)


def tried(model: Any, context: int) -> Tried:
    """Refuses a model that a cache of this length would get wrong. The caller's stays as it is."""
    _check_config(model)
    check_length("context", context, 2, most_positions(model.config.get_text_config()))
    original = copy_sharing_tensors(model).eval()
    _settle_rotary_embeddings(original)
    model = copy_sharing_tensors(original)
    use_expert_operator(model)
    config = model.config.get_text_config()
    if getattr(config, "use_bidirectional_attention", None) == "vision":
        config.use_bidirectional_attention = None  # that rule cannot be asked about other tokens
    return Tried(model, original, cache_layout(model, context, original))


def _methods(
    decoder: Decoder, layout: CacheLayout, context: int, conversations: int
) -> dict[str, Any]:
    numbers = {"switch": layout.switch} if layout.switch else {}
    longest, rows, slots, slot_sizes = context, dict[int, Any](), list[torch.Tensor](), []
    if conversations > 1:  # every row at its longest would be too much to plan for
        longest, numbers["context"] = part_lengths(context, layout.switch)[-1], context
        rows = {0: torch.export.Dim("rows", min=1, max=conversations)}
        slots, slot_sizes = [torch.arange(2)], [rows]
    tokens = example_tokens(decoder.model, min(_EXAMPLE_TOKENS, longest)).repeat(1 + len(slots), 1)
    example = tokens, torch.zeros(len(tokens), dtype=torch.int64), *slots
    sizes = rows | {1: torch.export.Dim("tokens", min=1, max=longest)}, rows or None, *slot_sizes
    methods = {"forward": trace(decoder, example, None, sizes, strict=False)}
    for name in ("logits", "position")[: 1 + decoder.only_goes_forward]:
        reader = Reader(name, decoder.get_buffer(name))
        methods[name] = trace(reader, tuple(slots), None, tuple(slot_sizes) or None, strict=False)
    for name, number in numbers.items():
        methods[name] = trace(Reader(name, torch.tensor(number)), (), None, None, strict=False)
    return methods


def with_native_sizes(options: dict[str, Any], **needed: list[int]) -> dict[str, Any]:
    """Adds the sizes that generation uses to those that the caller wants compiled."""
    if not (native := read_targets(options.get("native"))):
        return options
    listed = read_sizes(options.get("native_sizes"), native)
    listed["tokens"] = [*listed.pop(ONLY_SIZE, ()), *listed.get("tokens", ())]
    sizes = listed | {name: [*listed.get(name, ()), *needed[name]] for name in needed}
    return options | {"native": native, "native_sizes": sizes}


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


def _check_conversations(count: int, options: dict[str, Any]) -> None:
    if type(count) is not int or not 1 <= count <= _MOST_CONVERSATIONS:
        raise ExportError(
            f"conversations must be an integer from 1 to {_MOST_CONVERSATIONS}, not {count!r}."
        )
    if count > 1 and read_targets(options.get("native")):
        raise ExportError(
            "The C++ runtime generates one answer at a time, so `native` needs conversations=1."
        )


def _check_config(model: Any) -> None:
    config = getattr(model, "config", None)
    has_head = getattr(model, "get_output_embeddings", lambda: None)() is not None
    if not isinstance(model, torch.nn.Module) or config is None or not has_head:
        raise ExportError("export_causal_lm takes a model from transformers' AutoModelForCausalLM.")
    if config.is_encoder_decoder:
        raise ExportError("This model has an encoder. Export it with export_seq2seq_lm.")
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise unsupported(f"it has layers of the types {sorted(others)}")
