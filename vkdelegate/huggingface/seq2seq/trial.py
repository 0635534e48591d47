"""Tries an encoder-decoder model on the CPU: what must its caches do, and is that enough?"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad

from vkdelegate.api.encoding import MASK
from vkdelegate.api.slots import parts
from vkdelegate.huggingface.attention import Layer, unsupported
from vkdelegate.huggingface.modules import copy_sharing_tensors
from vkdelegate.huggingface.seq2seq.adapting import AdaptedModel
from vkdelegate.huggingface.seq2seq.methods import Call, Layout, Seq2Seq
from vkdelegate.huggingface.seq2seq.sources import Source
from vkdelegate.huggingface.trial import affordable_tokens, is_close, own_logits, trying, window_of

_QUERIES, _STATES = 2, 3  # unlike, so that a layer's keys show what it attends to
_PADDING = 5


def adapt(original: Any, source: Source, context: int) -> tuple[AdaptedModel, Layout]:
    """A copy to trace. It is refused if the caches would make it differ from the `original`."""
    model = copy_sharing_tensors(original)
    with trying():
        inputs = _with_a_gap(source.example)
        encoded = original.get_encoder()(**inputs)
        _check_encoder(original, model, source, encoded[0])
        adapted = AdaptedModel(model, encoded, context)
        layout = _layout(
            adapted, encoded[0].shape[2], _most_states(original, source, encoded), context
        )
        tokens = affordable_tokens(original)[:, :context]
        # Some models skip padding in a whole text, but not when they generate it with a cache.
        padding = getattr(original.config.get_text_config(decoder=True), "pad_token_id", None)
        if padding is not None:
            tokens[tokens == padding] = 0 if padding else 1
        _compare(Seq2Seq(adapted, layout, context), original, source, inputs, encoded, tokens)
    return adapted, layout


def _check_encoder(model: Any, unused: Any, source: Source, states: Tensor) -> None:
    """`model` has made the `states` of the example, and `unused` is a copy from before that."""
    if list(map(type, model.modules())) != list(map(type, unused.modules())):
        raise unsupported(
            "its encoder replaces its own layers to suit the length of an input, as BigBird's "
            "does unless its attention_type is 'original_full'"
        )
    # A processor gives sound a mask too, which `generate` drops if it hides nothing.
    encoder, inputs = model.get_encoder(), source.example
    takes_mask = MASK in inspect.signature(encoder.forward).parameters
    if source.lengths and takes_mask and MASK not in inputs:
        (sound,) = inputs.values()
        whole = {MASK: torch.ones(sound.shape[:2], dtype=torch.int64)}
        if not is_close(model, states, encoder(**inputs, **whole)[0]):
            raise unsupported("its encoder gives other results with a mask that hides nothing")


def _with_a_gap(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    if MASK not in inputs:
        return inputs
    return inputs | {MASK: inputs[MASK].index_fill(1, torch.tensor([1]), 0)}


def _most_states(model: Any, source: Source, encoded: Any) -> int:
    if source.lengths is None:
        return int(encoded[0].shape[1])
    if MASK in source.example:
        if encoded[0].shape[1] != source.example[MASK].shape[1]:
            raise unsupported("its encoder does not give one state for each token")
        return source.lengths[-1]
    with FakeTensorMode(allow_non_fake_inputs=True):
        longest = {
            name: torch.empty(1, source.lengths[-1], *each.shape[2:], dtype=each.dtype)
            for name, each in source.example.items()
        }
        return int(copy_sharing_tensors(model.get_encoder())(**longest)[0].shape[1])


def _layout(adapted: AdaptedModel, width: int, most_states: int, context: int) -> Layout:
    layers: list[Layer] = []

    def attention(layer: Layer) -> Tensor:
        layers.append(layer)
        return layer.zeros()

    positions, states = torch.arange(_QUERIES), torch.zeros(1, _STATES, width)
    logits = adapted(positions[None], positions, states.to(adapted.model.dtype), attention, True)
    if {layer.key.shape[2] for layer in layers} != {_QUERIES, _STATES}:
        raise unsupported(
            "its decoder does not attend to itself and to the encoder in separate layers that go "
            "through AttentionInterface"
        )
    calls, bias = [], None
    for layer in layers:
        if layer.key.shape[2] == _STATES:
            if layer.sinks is not None or (layer.bias is not None and layer.bias.any()):
                raise unsupported("its attention to the encoder has a bias")
            calls.append(Call(layer, is_cross=True))
            continue
        if getattr(layer.module, "has_relative_attention_bias", False):  # later layers may share it
            bias = _by_distance(layer.module, context)
        if layer.bias is not None and bias is None:
            raise unsupported("its attention has a position bias that is not T5's")
        window, longest = window_of(layer.rule, context) if layer.rule else (None, context)
        if longest < context:
            raise unsupported(f"past {longest} tokens its mask is neither causal nor a window")
        calls.append(Call(layer, False, window, None if layer.bias is None else bias))
    return Layout(calls, width, most_states, logits)


def _by_distance(module: Any, context: int) -> Tensor:
    """T5's position bias as [head, distance], up to where it stops changing."""
    bias: Tensor = module.compute_bias(context, 1)[0, :, :, 0].detach()
    changes = (bias != bias[:, -1:]).any(0).nonzero()
    return bias[:, : int(changes[-1]) + 2 if len(changes) else 1].contiguous()


def _compare(
    ours: Seq2Seq,
    model: Any,
    source: Source,
    inputs: dict[str, Tensor],
    encoded: Any,
    tokens: Tensor,
) -> None:
    """A source, a prompt and one step, read as `generate` does, must end as in the model itself."""
    mask = {MASK: inputs[MASK]} if MASK in inputs else {}
    expected = own_logits(model, encoder_outputs=encoded, decoder_input_ids=tokens, **mask)
    if mask and source.lengths:
        padding = 0, min(_PADDING, source.lengths[-1] - inputs[MASK].shape[1])
        ours.encode({name: pad(each, padding) for name, each in inputs.items()})
    else:
        ours.store(encoded[0], None)
    length = tokens.shape[1]
    for known, wanted in ((0, length - 1), (length - 1, length)):
        for first, end in parts(known, wanted, None):
            ours(tokens[:, first:end], torch.tensor([first]))
    if not is_close(model, ours.logits, expected):
        raise unsupported(
            "its logits change when its input is padded, or its decoder remembers or counts "
            "something apart from its attention"
        )
