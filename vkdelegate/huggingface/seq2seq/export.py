"""Exports an encoder-decoder model of transformers, with both of its caches as state on the GPU."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram

from vkdelegate.api.encoding import FEATURES, MASK, padded_lengths
from vkdelegate.api.seq2seq_facts import FILE_NAME, Facts
from vkdelegate.api.slots import part_lengths
from vkdelegate.backend.options import HALF_PRECISIONS
from vkdelegate.errors import ExportError, only_our_errors
from vkdelegate.huggingface.attention import unsupported
from vkdelegate.huggingface.causal import with_native_sizes
from vkdelegate.huggingface.decoder import Reader
from vkdelegate.huggingface.lengths import check_length, most_positions
from vkdelegate.huggingface.modules import copy_sharing_tensors
from vkdelegate.huggingface.seq2seq.methods import Seq2Seq
from vkdelegate.huggingface.seq2seq.sources import LENGTH, Source, source_of
from vkdelegate.huggingface.seq2seq.token_rules import TokenRules, listed, unapplied_settings
from vkdelegate.huggingface.seq2seq.trial import adapt
from vkdelegate.huggingface.seq2seq.whisper import LogMel, speech_of
from vkdelegate.huggingface.trial import example_tokens
from vkdelegate.pytorch.export import check_path, export, trace

_USUAL_CONTEXT, _EXAMPLE_TOKENS = 1024, 16


def export_seq2seq_lm(
    model: torch.nn.Module,
    path: str | os.PathLike[str] | None = None,
    *,
    context: int | None = None,
    source_context: int | None = None,
    precision: str = "fp32",
    **options: Any,
) -> bytes | None:
    """Exports an encoder-decoder model of transformers for `vkdelegate.generate`.

    The method `encode` takes the encoder's inputs by transformers' names, and leaves its results on
    the GPU. `forward` and `logits` are then as for `export_causal_lm`, but without the tokens that
    the model's `generation_config` bars. Whisper's `input_features(waveform)` is its front end.

    Args:
        context: The most tokens that the decoder holds: its prompt and the answer together. By
            default 1,024, or as many as it has positions for.
        source_context: The most tokens, samples or frames that the encoder takes, if that varies.
            By default 1,024 tokens, as many as it has positions for, or 30 seconds.
        path, precision, options: As for `vkdelegate.export`. `native` compiles the lengths that
            generation uses, and any more that `native_sizes` lists for "tokens" and "source". For
            sound of varying length, list the lengths by place, as for "input_values.shape[1]".
    """
    check_path(path, options.get("external_weights", False))
    with only_our_errors("giving the model its caches"), torch.no_grad():
        _check_model(model)
        original = copy_sharing_tensors(model).eval()
        settings = original.generation_config
        context, source = _context(original, context), source_of(original, source_context)
        adapted, layout = adapt(original, source, context)
        rules = TokenRules(settings, len(layout.logits), context)
        cache_dtype = torch.float16 if precision in HALF_PRECISIONS else None
        whole = Seq2Seq(adapted, layout, context, rules, cache_dtype)

        tokens = example_tokens(original, min(_EXAMPLE_TOKENS, context))
        length = torch.export.Dim("tokens", min=1, max=context)
        methods = {
            "encode": traced_encoder(whole, source),
            "forward": trace(whole, (tokens, torch.tensor([0])), None, ({1: length}, None), False),
            "logits": trace(Reader("logits", whole.logits), (), None, None, strict=False),
        }
        if rules.reads_span:
            span = torch.tensor([1, context])
            methods["expect"] = trace(whole.with_forward("expect"), span, None, None, strict=False)
        speech = None
        if original.get_encoder().config.model_type == "whisper":
            front_end = LogMel(original.get_encoder().config)
            silence = torch.zeros(1, front_end.frames * front_end.hop)
            methods[FEATURES] = trace(front_end, silence, None, None, strict=False)
            speech = speech_of(original, front_end)
        facts = Facts(_start_token(original), listed(settings.eos_token_id), speech)
    if unapplied := unapplied_settings(settings):
        warnings.warn(
            f"The model's generation_config has {', '.join(unapplied)}, which vkdelegate.generate "
            "does not apply. Its answers may differ from those of transformers.",
            stacklevel=2,
        )
    sizes = {"tokens": part_lengths(context, None)}
    if source.lengths and MASK in source.example:
        sizes[LENGTH] = padded_lengths(source.lengths[-1])
    options = with_native_sizes(options, **sizes)
    options["files"] = {**(options.get("files") or {}), FILE_NAME: facts.to_bytes()}
    return export(methods, path=path, precision=precision, **options)


def traced_encoder(whole: Seq2Seq, source: Source) -> ExportedProgram:
    encode = whole.with_forward(f"encode_{next(iter(source.example))}")
    try:
        return trace(encode, tuple(source.example.values()), None, source.dynamic_shapes, False)
    except ExportError as error:
        if "Constraints violated" not in str(error):
            raise
        raise unsupported("one trace of its encoder does not serve every length") from error


def _check_model(model: Any) -> None:
    config = getattr(model, "config", None)
    can_generate = isinstance(model, torch.nn.Module) and hasattr(model, "generate")
    if not can_generate or not getattr(config, "is_encoder_decoder", False):
        raise ExportError(
            "export_seq2seq_lm takes an encoder-decoder model of transformers that can generate, "
            "as from AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq. For a decoder alone, use "
            "export_causal_lm."
        )


def _start_token(model: Any) -> int:
    """Only a default: `generate` is given the decoder's first tokens."""
    configs = model.generation_config, model.config, model.config.get_text_config(decoder=True)
    names = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    found = (listed(getattr(config, name, None)) for name in names for config in configs)
    return next((each[0] for each in found if each), 0)


def _context(model: Any, context: int | None) -> int:
    longest = most_positions(getattr(model.get_decoder(), "config", model.config))
    if context is None:
        context = min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    check_length("context", context, 2, longest)
    return context
