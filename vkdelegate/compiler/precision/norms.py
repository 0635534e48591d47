"""Recognizes the last step of a norm or a softmax that is written out.

Its result is bounded because a tensor is divided by a measure of that same tensor, of the same
degree: `x / sqrt(mean(x ** 2) + epsilon)`, or `exp(x) / sum(exp(x))`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from vkdelegate.compiler.precision.evidence import (
    Evidence,
    function,
    has,
    is_beyond_half,
    nth,
    only_moves,
)
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Node, Ref
from vkdelegate.ops.traits import Trait

_EXPONENTS = {"aten.sqrt": 0.5, "aten.rsqrt": -0.5, "aten.reciprocal": -1.0}
_SPREADS = {"aten.var": 2, "aten.var_mean": 2, "aten.std": 1, "aten.std_mean": 1}
_KEEP_THE_SIGN = ("aten.add", "aten.mul", "aten.div", "aten._to_copy")


@dataclass(frozen=True)
class _Power:
    """A value that scales as `base ** degree` does."""

    base: int
    degree: float = 1
    centred: bool = False  # the base's mean was taken off first
    summed: bool = False
    signed: bool = True  # its terms may cancel


class Norms:
    """Give `observe` the graph's nodes in order."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._powers: dict[int, _Power] = {}
        self._first: dict[object, int] = {}  # the result of each distinct call
        self._repeats: dict[Argument, Ref] = {}  # the same, by the result of any call

    def observe(self, node: Node) -> None:
        if not (node.outputs and self._evidence.is_float(node.outputs[0])):
            return
        result = node.outputs[0]
        first = self._first.setdefault((node.op, *map(self._identity, node.args)), result)
        self._repeats[Ref(result)] = Ref(first)
        self._powers[result] = self._derived(node) or _Power(first, signed=self._is_signed(node))
        if function(node) in _SPREADS and (x := self._of(nth(node, 0))):
            self._powers.update(dict.fromkeys(node.outputs[1:], replace(x, summed=True)))

    def ends_at(self, node: Node, wide: Container[int]) -> bool:
        sign = {"aten.div": 1, "aten.mul": -1}.get(function(node))
        if sign is None or len(node.args) < 2:
            return False
        left, right = node.args[:2]
        return any(
            measure.summed
            and not x.summed
            and x.base == measure.base
            and x.centred >= measure.centred
            and 0 < x.degree == sign * measure.degree
            and not (measure.signed and x.base in wide)
            for one, other in [(left, right), *([(right, left)] if sign < 0 else [])]
            for x in self._without_gain(one, wide)
            for measure in (self._without_gain(other, wide) if sign < 0 else [self._of(other)])
            if measure
        )

    def _of(self, argument: Argument) -> _Power | None:
        if not isinstance(argument, Ref):
            return None
        index, evidence = argument.index, self._evidence
        is_unsigned = evidence.graph.values[index].dtype in (DType.BOOL, DType.UINT8) or (
            evidence.is_constant(index) and evidence.ranges[index][0] >= 0
        )
        return self._powers.get(index) or _Power(index, signed=not is_unsigned)

    def _without_gain(self, argument: Argument, wide: Container[int]) -> Iterator[_Power]:
        """The value, and if it is a product with a constant, the other factor."""
        if not isinstance(argument, Ref):
            return
        factors: list[Argument] = [argument]
        match self._evidence.producers.get(argument.index):
            case Node("aten.mul.Tensor", (Ref() as left, Ref() as right)):
                factors += [
                    factor
                    for factor, gain in ((left, right.index), (right, left.index))
                    if self._evidence.is_constant(gain) and gain not in wide
                ]
        yield from filter(None, map(self._of, factors))

    def _identity(self, argument: Argument) -> object:
        number = self._evidence.number(argument)
        return self._repeats.get(argument, argument) if number is None else number

    def _is_signed(self, node: Node) -> bool:
        if has(node, Trait.NEVER_NEGATIVE):
            return False
        if function(node) not in _KEEP_THE_SIGN and not only_moves(node):
            return True
        numbers = [each for each in node.args if isinstance(each, int | float)]
        powers = filter(None, (self._of(Ref(index)) for index in node.inputs()))
        return min(numbers, default=0) < 0 or any(power.signed for power in powers)

    def _derived(self, node: Node) -> _Power | None:
        name, first, second = function(node), nth(node, 0), nth(node, 1)
        number = self._evidence.number
        if name in ("aten.add", "aten.mul") and number(first) is not None:
            first, second = second, first
        x, amount = self._of(first), number(second)
        if x is None or not isinstance(first, Ref) or not self._evidence.is_float(first.index):
            return None
        if name in ("aten._to_copy", "aten.clone"):
            return x
        if has(node, Trait.VIEW):
            counts = map(self._evidence.count, (first.index, node.outputs[0]))
            return x if x.summed or len(set(counts) - {None}) <= 1 else None
        if name in _EXPONENTS:
            return _raised(x, _EXPONENTS[name])
        if name in _SPREADS:
            return _Power(x.base, x.degree * _SPREADS[name], True, summed=True, signed=False)
        match name:
            case "aten.abs":
                return replace(x, signed=x.signed and x.summed)
            case "aten.pow" if amount is not None:
                return _raised(x, amount)
            case "aten.mul" if self._of(second) == x:
                return _raised(x, 2)
            case "aten.sum" | "aten.mean":
                return replace(x, summed=True)
            case "aten.linalg_vector_norm" if amount is not None and amount > 0:
                return replace(x, summed=True, signed=False)
            case "aten.sub" if not x.summed and self._of(second) == replace(x, summed=True):
                return replace(x, centred=True, signed=True)
            case "aten.mul" | "aten.div" if amount and amount > 0 and not is_beyond_half(amount):
                return x
            case "aten.add" | "aten.maximum" | "aten.clamp_min" | "aten.clamp":
                has_ceiling = name == "aten.clamp" and nth(node, 2) is not None
                is_floor = amount is not None and amount >= 0 and not has_ceiling
                return x if is_floor and x.summed and x.degree > 0 else None
        return None


def _raised(x: _Power, exponent: float) -> _Power:
    signed = x.signed and (x.summed or exponent % 2 != 0)
    return replace(x, degree=x.degree * exponent, signed=signed)
