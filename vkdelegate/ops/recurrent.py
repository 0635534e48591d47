"""LSTM, GRU and plain recurrent layers. Each step is one product, with the cell as its sink."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import isqrt
from operator import add
from typing import Any, NamedTuple, TypeAlias

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, Position, call, cast, positions, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.operands import room_like
from vkdelegate.ops.arguments import require
from vkdelegate.ops.matmul import product
from vkdelegate.ops.rearrangement import cat
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None


# From the gates of a step's input, those of the hidden state, and the state, to the next state.
_Formula: TypeAlias = Callable[[list[Expr], list[Expr], list[Tensor]], list[Expr]]


class _Cell(NamedTuple):
    gates: int
    formula: _Formula


def _lstm(new: list[Expr], old: list[Expr], state: list[Tensor]) -> list[Expr]:
    admit, keep, candidate, emit = map(add, new, old)
    kept = call("sigmoid", keep) * state[1] + call("sigmoid", admit) * call("tanh", candidate)
    return [call("sigmoid", emit) * call("tanh", kept), kept]


def _gru(new: list[Expr], old: list[Expr], state: list[Tensor]) -> list[Expr]:
    reset, update = (call("sigmoid", new[gate] + old[gate]) for gate in (0, 1))
    candidate = call("tanh", new[2] + reset * old[2])
    return [(state[0] - candidate) * update + candidate]


_LSTM, _GRU = _Cell(4, _lstm), _Cell(3, _gru)
_TANH = _Cell(1, lambda new, old, _: [call("tanh", new[0] + old[0])])
_RELU = _Cell(1, lambda new, old, _: [call("maximum", new[0] + old[0], 0.0)])


def _gates(values: Tensor, count: int) -> list[Any]:
    split = values.unflatten(-1, (count, values.shape[-1] // count))
    return [split.select(-2, gate) for gate in range(count)]


def _gates_side_by_side(builder: Builder, weight: Tensor, gates: int) -> Tensor:
    """Four rows for each unit, so that the product's sink sees a unit's gates together."""
    by_gate = weight.unflatten(0, (gates, weight.shape[0] // gates))
    unit, gate, column = positions((by_gate.shape[1], 4, weight.shape[1]))
    result = room_like(builder, (by_gate.shape[1], 4, weight.shape[1]), weight)
    builder.write(result, builder.take(by_gate, [call("minimum", gate, gates - 1), unit, column]))
    return builder.reshape(result, (4 * by_gate.shape[1], weight.shape[1]))


class _Scan:
    """One layer in one direction. Sequences are [time, batch, features]."""

    def __init__(
        self,
        builder: Builder,
        cell: _Cell,
        weights: _Weights,
        first: list[Tensor],
        x: Tensor,
        dtype: DType,
        lengths: Tensor | None,
    ) -> None:
        self._builder, self._cell, self._weights, self._x = builder, cell, weights, x
        self.state, self._dtype, self._lengths = first, dtype, lengths
        if cell.gates > 1:
            self._hidden = builder.prepacked(_gates_side_by_side, weights.hidden, cell.gates)
        else:
            self._hidden = weights.hidden
        # One step stores all of its state at once. A projection makes the two widths differ.
        together = len(first) if weights.projection is None else 1
        self._states = builder.empty((x.shape[0], together, *first[0].shape), DType.FLOAT32)
        self.output = self._states.select(1, 0)

    def steps(self, times: Sequence[int], chunk: int) -> Iterator[None]:
        """Pauses after each. The inputs of `chunk` steps are projected together."""
        for at, time in enumerate(times):
            if at % chunk == 0:
                start = min(times[at : at + chunk])
                projected = self._project(self._x.narrow(0, start, len(times[at : at + chunk])))
            self._step(projected.select(0, time - start), time)
            yield

    def _project(self, x: Tensor) -> Tensor:
        total: Expr = product(self._builder, x, self._weights.input.transpose())
        # Only a GRU treats the two biases differently.
        for bias in self._weights[2 : 3 if self._cell is _GRU else 4]:
            total = total if bias is None else total + bias
        return self._builder.compute(total, DType.FLOAT32, order=range(3))

    def _step(self, projected: Tensor, time: int) -> None:
        builder, weights, count = self._builder, self._weights, self._cell.gates
        sums = product(builder, self.state[0], self._hidden.transpose())
        old: list[Expr] = [sums]
        if count > 1:
            old = [sums.narrow(1, gate, sums.shape[1] // 4, step=4) for gate in range(count)]
        if self._cell is _GRU and weights.hidden_bias is not None:
            old = list(map(add, old, _gates(weights.hidden_bias, count)))
        hidden, *others = self._cell.formula(_gates(projected, count), old, self.state)
        others = [self._until_end(new, kept, time) for new, kept in zip(others, self.state[1:])]
        target = self._states.select(0, time)
        if weights.projection is None:
            value = cast(self._until_end(hidden, self.state[0], time), self._dtype)
            builder.write(target, where(Position(2, 0, 3) < 1, value, *others) if others else value)
            self.state = [target.select(0, part) for part in range(target.shape[0])]
        else:
            hidden = builder.compute(hidden, DType.FLOAT32)
            hidden = product(builder, hidden, weights.projection.transpose())
            builder.write(target, cast(self._until_end(hidden, self.state[0], time), self._dtype))
            self.state = [target.select(0, 0), builder.compute(others[0], DType.FLOAT32)]

    def _until_end(self, new: Expr, old: Tensor, time: int) -> Expr:
        """Beyond its length, a sequence keeps its state."""
        return new if self._lengths is None else where(self._lengths.unsqueeze(1) > time, new, old)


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
    lengths: Tensor | None = None,
) -> list[Tensor]:
    require(not (training and dropout and layers > 1), "dropout while training is random")
    require(x.is_float and x.rank == 3 and layers > 0, "it takes a batch of sequences of floats")
    require(all(each.rank == 3 for each in initial), "each state must have three dimensions")
    directions = 1 + bidirectional
    weights = _grouped(parameters, layers * directions, has_biases)
    require(cell is _LSTM or weights[0].projection is None, "only an LSTM has a projection")
    sequence = x.transpose(0, 1) if batch_first else x
    times = range(sequence.shape[0])
    require(times, "it takes at least one step")
    # Steps that do not depend on each other are listed in turn, so that they share a stage: the two
    # directions, or else the layers, each of which then runs a chunk behind the one below it.
    chunk = len(times) if bidirectional else isqrt(len(times) - 1) + 1
    scans: list[_Scan] = []
    running: list[Iterator[None]] = []
    for layer in range(layers):
        for direction in range(directions):
            at = len(scans)
            first = [each.select(0, at) for each in initial]
            scans.append(_Scan(builder, cell, weights[at], first, sequence, x.dtype, lengths))
            running.append(
                scans[at].steps(times[:: 1 - 2 * direction], chunk if layer else len(times))
            )
        _advance(running, chunk)
        sequence = cat(builder, [scan.output for scan in scans[-directions:]], 2)
    _advance(running, len(times))
    finals = [builder.empty(each.shape, x.dtype) for each in initial]
    for at, scan in enumerate(scans):
        for final, state in zip(finals, scan.state, strict=True):
            builder.write(final.select(0, at), state)
    output = sequence.transpose(0, 1) if batch_first else sequence
    return [builder.compute(output, x.dtype, order=range(3)), *finals]


def _advance(scans: list[Iterator[None]], count: int) -> None:
    for _ in range(count):
        for scan in scans:
            next(scan, None)


@operator("lstm.input", whole=True, traits=Trait.LAYER)
def lstm(builder: Builder, x: Tensor, state: Sequence[Tensor], *options: Any) -> list[Tensor]:
    require(len(state) == 2, "it needs a hidden state and a cell state")
    return _recur(builder, _LSTM, x, state, *options)


@operator("gru.input", whole=True, traits=Trait.LAYER)
def gru(builder: Builder, x: Tensor, hidden: Tensor, *options: Any) -> list[Tensor]:
    return _recur(builder, _GRU, x, [hidden], *options)


@operator("rnn_tanh.input", whole=True, traits=Trait.LAYER)
def rnn_tanh(builder: Builder, x: Tensor, hidden: Tensor, *options: Any) -> list[Tensor]:
    return _recur(builder, _TANH, x, [hidden], *options)


@operator("rnn_relu.input", whole=True, traits=Trait.LAYER)
def rnn_relu(builder: Builder, x: Tensor, hidden: Tensor, *options: Any) -> list[Tensor]:
    return _recur(builder, _RELU, x, [hidden], *options)


@operator("vkdelegate::recur_to_lengths", traits=Trait.LAYER)
def recur_to_lengths(
    builder: Builder,
    x: Tensor,
    lengths: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    require(lengths.shape == x.shape[1:2], "it takes one length for each sequence")
    cell = {"lstm": _LSTM, "gru": _GRU, "rnn_tanh": _TANH, "rnn_relu": _RELU}[kind]
    options = has_biases, layers, 0.0, False, bidirectional, False
    output, *last = _recur(builder, cell, x, states, weights, *options, lengths)
    return [output, last[0], last[-1]]
