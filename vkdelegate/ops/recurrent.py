"""LSTM, GRU and plain recurrent layers. Whole, they project all steps' inputs in one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, call
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ops.arguments import require
from vkdelegate.ops.matmul import product
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None


# From this step's projected input and the state to the next state, the hidden one first.
_Cell: TypeAlias = Callable[[Builder, _Weights, Tensor, list[Tensor]], list[Expr]]


def _linear(builder: Builder, x: Tensor, weight: Tensor, *addends: Tensor | None) -> Tensor:
    total: Expr = product(builder, x, weight.transpose())
    for addend in addends:
        total = total if addend is None else total + addend
    return builder.compute(total, DType.FLOAT32)


def _gates(values: Tensor, count: int) -> list[Tensor]:
    split = values.unflatten(-1, (count, values.shape[-1] // count))
    return [split.select(-2, gate) for gate in range(count)]


def _lstm_cell(builder: Builder, weights: _Weights, x: Tensor, state: list[Tensor]) -> list[Expr]:
    hidden, memory = state
    summed = _linear(builder, hidden, weights.hidden, weights.hidden_bias, x)
    admit, keep, candidate, emit = _gates(summed, 4)
    kept = call("sigmoid", keep) * memory + call("sigmoid", admit) * call("tanh", candidate)
    output = call("sigmoid", emit) * call("tanh", kept)
    if weights.projection is not None:
        output = _linear(builder, builder.compute(output, DType.FLOAT32), weights.projection)
    return [output, kept]


def _gru_cell(builder: Builder, weights: _Weights, x: Tensor, state: list[Tensor]) -> list[Expr]:
    (hidden,) = state
    new, old = (
        _gates(x, 3),
        _gates(_linear(builder, hidden, weights.hidden, weights.hidden_bias), 3),
    )
    reset, update = (call("sigmoid", new[gate] + old[gate]) for gate in (0, 1))
    candidate = call("tanh", new[2] + reset * old[2])
    return [(hidden - candidate) * update + candidate]


def _plain_cell(
    activation: Callable[[Expr], Expr],
    builder: Builder,
    weights: _Weights,
    x: Tensor,
    state: list[Tensor],
) -> list[Expr]:
    return [activation(_linear(builder, state[0], weights.hidden, weights.hidden_bias, x))]


def _grouped(parameters: Sequence[Tensor], groups: int, has_biases: bool) -> list[_Weights]:
    size, rest = divmod(len(parameters), groups)
    projects = size - (4 if has_biases else 2)
    require(not rest and projects in (0, 1), "the number of weights does not fit the layers")
    return [
        _Weights(
            own[0],
            own[1],
            own[2] if has_biases else None,
            own[3] if has_biases else None,
            own[-1] if projects else None,
        )
        for own in (parameters[start : start + size] for start in range(0, len(parameters), size))
    ]


def _scan(
    builder: Builder,
    cell: _Cell,
    weights: _Weights,
    x: Tensor,
    state: list[Tensor],
    output: Tensor,
    backwards: bool,
) -> list[Tensor]:
    """Fills `output`, which like `x` is [batch, time, features], and returns the last state."""
    projected = _linear(builder, x, weights.input, weights.input_bias)
    for time in range(x.shape[1])[:: -1 if backwards else 1]:
        hidden, *others = cell(builder, weights, projected.select(1, time), state)
        state = [output.select(1, time), *(builder.compute(each, DType.FLOAT32) for each in others)]
        builder.write(state[0], hidden)
    return state


def _recur(
    builder: Builder,
    cell: _Cell,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    require(not (training and dropout and layers > 1), "dropout while training is random")
    require(x.is_float and x.rank == 3 and layers > 0, "it takes a batch of sequences of floats")
    require(all(each.rank == 3 for each in initial), "each state must have three dimensions")
    directions, width = 1 + bidirectional, initial[0].shape[-1]
    weights = _grouped(parameters, layers * directions, has_biases)
    finals = [builder.empty(each.shape, x.dtype) for each in initial]
    sequence = x if batch_first else x.transpose(0, 1)
    for layer in range(layers):
        output = builder.empty(
            (*sequence.shape[:2], directions * width), x.dtype, None if batch_first else (1, 0, 2)
        )
        for direction in range(directions):
            at = layer * directions + direction
            first = [each.select(0, at) for each in initial]
            own = output.narrow(-1, direction * width, width)
            last = _scan(builder, cell, weights[at], sequence, first, own, direction == 1)
            for final, state in zip(finals, last, strict=True):
                builder.write(final.select(0, at), state)
        sequence = output
    return [sequence if batch_first else sequence.transpose(0, 1), *finals]


@operator("lstm.input", whole=True, traits=Trait.LAYER)
def lstm(builder: Builder, x: Tensor, state: Sequence[Tensor], *options: Any) -> list[Tensor]:
    require(len(state) == 2, "it needs a hidden state and a cell state")
    return _recur(builder, _lstm_cell, x, state, *options)


@operator("gru.input", whole=True, traits=Trait.LAYER)
def gru(builder: Builder, x: Tensor, hidden: Tensor, *options: Any) -> list[Tensor]:
    return _recur(builder, _gru_cell, x, [hidden], *options)


@operator("rnn_tanh.input", whole=True, traits=Trait.LAYER)
def rnn_tanh(builder: Builder, x: Tensor, hidden: Tensor, *options: Any) -> list[Tensor]:
    return _recur(builder, partial(_plain_cell, partial(call, "tanh")), x, [hidden], *options)


@operator("rnn_relu.input", whole=True, traits=Trait.LAYER)
def rnn_relu(builder: Builder, x: Tensor, hidden: Tensor, *options: Any) -> list[Tensor]:
    return _recur(
        builder, partial(_plain_cell, partial(call, "maximum", 0.0)), x, [hidden], *options
    )
