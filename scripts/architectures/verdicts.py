"""What the exporters make of one architecture."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import vkdelegate
from scripts.architectures.sizes import WINDOW
from scripts.architectures.tiny import KINDS, tiny_media, tiny_model
from vkdelegate.huggingface import causal
from vkdelegate.huggingface.media import Tower
from vkdelegate.huggingface.media_export import export_media
from vkdelegate.huggingface.seq2seq.export import traced_encoder
from vkdelegate.huggingface.seq2seq.methods import Seq2Seq
from vkdelegate.huggingface.seq2seq.sources import source_of
from vkdelegate.huggingface.seq2seq.trial import adapt

_CONTEXT, _NEW_TOKENS, _TOLERANCE = 96, 3, 1e-3
_TEXT = list(range(20, 21 + 2 * WINDOW))
_PASSES = "passes the trial"
_NEEDS_MORE = re.compile("pixel_values|input_features|shared_kv_states|argument: 'state'")
_AROUND_REASON = re.compile(r"^(This model|export_causal_lm) cannot .*?: | Use vkdelegate.export.*")


def verdict(name: str, kind: str, runs: bool, layers: int = 3) -> str:
    try:
        model = tiny_model(name, KINDS[kind], layers)
        if not model.config.is_encoder_decoder:
            model(input_ids=torch.tensor([_TEXT]), use_cache=False)
    except Exception as error:
        if not _NEEDS_MORE.search(str(error)):
            return f"untried: the tiny model fails by itself ({_briefly(error)})"
    if model.config.is_encoder_decoder:
        return _outcome(_encoder_decoder, model, runs)
    if kind == "causal" or not model.config.sub_configs:
        return _outcome(_decoder, model, {}, runs)
    if (text := _outcome(_decoder, model, {}, False)) != _PASSES:
        return text
    try:
        inputs = tiny_media(model)
    except Exception as error:
        return f"text only: no inputs are known for its tiny tower ({_briefly(error)})"
    return _outcome(_decoder, model, inputs, runs).replace("refused:", "text only:")


def _outcome(check: Callable[..., str], *arguments: Any) -> str:
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            found = check(*arguments)
    except vkdelegate.ExportError as error:
        return f"refused: {_AROUND_REASON.sub('', _briefly(error))}"
    except vkdelegate.Error as error:
        return f"FAILED: {_briefly(error)}"
    on_cpu = [each.message for each in said if "on the CPU" in str(each.message)]
    return f"FAILED: {on_cpu[0]}" if on_cpu else found


def _decoder(model: Any, inputs: dict[str, Tensor], runs: bool) -> str:
    if not runs:
        export_media(*causal.tried(model, _CONTEXT), _CONTEXT, 1, inputs)
        return _PASSES
    program = vkdelegate.export_causal_lm(model, context=_CONTEXT, inputs=inputs)
    prompt, tower = list(_TEXT), Tower.of(model, inputs) if inputs else None
    if tower:
        prompt[3:3] = [tower.placement.token] * tower.placement.count

    def arguments(text: Tensor) -> dict[str, Tensor]:
        return {"input_ids": text} | (tower.own_arguments(model, text) if tower else {})

    return _generated(model, program, prompt, inputs, arguments)


def _encoder_decoder(model: Any, runs: bool) -> str:
    source = source_of(model, None)
    if not runs:
        traced_encoder(Seq2Seq(*adapt(model, source, _CONTEXT), _CONTEXT), source)
        return _PASSES
    model.generation_config = type(model.generation_config)()  # which bars no token
    program = vkdelegate.export_seq2seq_lm(model, context=_CONTEXT)
    inputs = source.example
    if source.lengths:  # another than it was traced with
        inputs = {name: torch.cat([x, x[:, 3:].flip(1)], 1) for name, x in inputs.items()}
    return _generated(
        model, program, _TEXT, inputs, lambda text: inputs | {"decoder_input_ids": text}
    )


def _generated(
    model: Any,
    program: Any,
    prompt: list[int],
    inputs: dict[str, Tensor],
    arguments: Callable[[Tensor], dict[str, Tensor]],
) -> str:
    tokens = list(prompt)
    with vkdelegate.load(program) as loaded:
        for token in vkdelegate.generate(loaded, prompt, _NEW_TOKENS, inputs=inputs):
            expected = model(**arguments(torch.tensor([tokens])), use_cache=False).logits[0, -1]
            error = (torch.from_numpy(loaded.method("logits")()) - expected).norm()
            if token != expected.argmax() or not error <= _TOLERANCE * expected.norm():
                return f"FAILED: its logits are off by {error / expected.norm():.1e}"
            tokens.append(token)
    return "gives transformers' greedy tokens"


def _briefly(error: Exception) -> str:
    return " ".join(str(error).split())[:240]
