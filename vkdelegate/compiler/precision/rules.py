"""The rules, applied to one graph.

Two kinds of value keep float32 by what they are. A *wide* one may be too large or too fine for
half; that spreads forward until something bounds it. An *exact* one feeds an operator that
magnifies rounding, such as `sin`; that spreads backward.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from math import prod

from vkdelegate.compiler.precision.evidence import (
    HALF_TINY,
    Evidence,
    function,
    has,
    is_beyond_half,
    nth,
    only_moves,
)
from vkdelegate.compiler.precision.norms import Norms
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Node, Ref, Role
from vkdelegate.ops.traits import Trait

_TIGHT_CLAMP = 8
_WHOLE_UP_TO = 2048  # half holds every integer up to this one
_LONG_INTEGERS = (DType.INT16, DType.INT32, DType.INT64)


class Rules:
    """`wide` and `exact` add to what the evidence says. Both spread."""

    def __init__(
        self, evidence: Evidence, wide: Iterable[int] = (), exact: Iterable[int] = ()
    ) -> None:
        self._evidence = evidence
        graph = evidence.graph
        self._read = {*graph.outputs, *(index for node in graph.nodes for index in node.inputs())}
        self._bounded: set[int] = set()
        self.wide = {*evidence.wide, *wide}
        self.wide.update(i for i in evidence.ranges if is_beyond_half(evidence.peak(i)))
        self._spread_wide()
        while late := {old for old, new in evidence.carries if new in self.wide} - self.wide:
            self.wide |= late
            self._spread_wide()
        changed_inputs = [new for old, new in graph.updates if old in graph.inputs]
        self.exact = (
            evidence.exact
            | self._magnified({*exact, *changed_inputs, *(new for _, new in evidence.carries)})
            | self._near_poles()
            | self._coefficients()
        )
        for old, new in graph.updates:
            if old in self.wide or old in self.exact or old in graph.inputs:
                self.exact |= self._between(old, new)
        for old, new in evidence.carries:  # rounding would add up from turn to turn
            self.exact |= self._between(old, new)

    def halves(self, large: Collection[int]) -> set[int]:
        """The results that may be rounded, and the constants and state that may be stored so."""
        evidence = self._evidence
        live = [node for node in evidence.graph.nodes if evidence.folded.isdisjoint(node.outputs)]
        kept, overflowing = self._onward(live, evidence.kept), self._onward(live, large)
        unrounded = overflowing | self._onward(live, self._ranked(live))
        halves: set[int] = set()
        read_in_full: set[int] = set()
        for node in reversed(live):
            may_round = (
                self._may_round(node)
                and kept.isdisjoint(node.outputs)
                and not (has(node, Trait.VIEW) and read_in_full.intersection(node.outputs))
            )
            # A call that only needs room for large values loses nothing by half weights.
            if not may_round or has(node, Trait.TAKES_CODES):
                read_in_full.update(node.inputs())
            narrows_large = has(node, Trait.PRODUCT | Trait.LAYER) and any(
                index in large for index in self._operands(node)
            )
            if may_round and unrounded.isdisjoint(node.outputs) and not narrows_large:
                halves.update(node.outputs)
        for index in evidence.ranges.keys() - read_in_full - self.wide - self.exact:
            if evidence.is_float32(index) and not evidence.is_vector(index):
                halves.add(index)
        return halves

    def _ranked(self, nodes: list[Node]) -> set[int]:
        """Products of one row, such as logits, whose best is picked. Rounding would make ties."""
        evidence, scores, products = self._evidence, set[int](), set[int]()
        for node in reversed(nodes):
            if node.op != "aten.argmax" and scores.isdisjoint(node.outputs):
                continue
            if not evidence.is_layer(node) and not self._is_bounded(node):
                scores.update(evidence.floats(node))
            elif has(node, Trait.PRODUCT) and (shape := evidence.shapes.get(node.outputs[0])):
                products.update(node.outputs if prod(shape) == shape[-1] else ())
        return products

    def _may_round(self, node: Node) -> bool:
        results = node.outputs
        gives_statistics = self._is_bounded(node) and not self._read.isdisjoint(results[1:])
        return (
            any(map(self._evidence.is_float32, results))
            and self.wide.isdisjoint(results)
            and self.exact.isdisjoint(results)
            and not (gives_statistics or has(node, Trait.SCALES | Trait.RANDOM))
        )

    def _is_bounded(self, node: Node) -> bool:
        return not self._bounded.isdisjoint(node.outputs)

    def _onward(self, nodes: list[Node], sources: Collection[int]) -> set[int]:
        """These values, and what is made of them up to the next layer or bound.

        So a module whose results overflow half can add them to a residual stream.
        """
        evidence = self._evidence
        spreading = {index for index in sources if index not in self._bounded}
        for node in nodes if spreading else ():
            ends = self._is_bounded(node) or evidence.is_layer(node)
            if not ends and not spreading.isdisjoint(node.inputs()):
                spreading.update(filter(evidence.is_float32, node.outputs))
        return spreading.union(sources)

    def _spread_wide(self) -> None:
        evidence, norms = self._evidence, Norms(self._evidence)
        nodes = evidence.graph.nodes
        subtracted = {nth(node, 1) for node in nodes if function(node) == "aten.sub"}
        for node in nodes:
            norms.observe(node)
            results = [index for index in node.outputs if self._can_be_wide(index)]
            if not results:
                continue
            inherits = not self.wide.isdisjoint(self._operands(node))
            if (
                has(node, Trait.BOUNDED)
                or self._clamps_tightly(node)
                or (inherits and norms.ends_at(node, self.wide))
            ):
                self._bounded.update(node.outputs)
            elif evidence.peak(results[0]) <= 1:  # a folded mask or table
                continue
            elif (
                inherits
                or self._grows(node)
                or (has(node, Trait.REDUCES) and Ref(results[0]) in subtracted)
            ):
                self.wide.update(results)

    def _can_be_wide(self, index: int) -> bool:
        value = self._evidence.graph.values[index]
        return value.role is not Role.SCALAR and value.dtype in (DType.FLOAT32, DType.BFLOAT16)

    def _operands(self, node: Node) -> Iterator[int]:
        """The values whose size tells on the result's. Masks and negligible biases do not."""
        mask = nth(node, 3) if has(node, Trait.MASK_FOURTH) else None
        bias = nth(node, 0 if has(node, Trait.BIAS_FIRST) else 2)
        has_bias = has(node, Trait.BIAS_FIRST | Trait.BIAS_THIRD)
        for index in node.inputs():
            is_bias = has_bias and Ref(index) == bias
            if Ref(index) != mask and not (is_bias and self._evidence.peak(index) < HALF_TINY):
                yield index

    def _clamps_tightly(self, node: Node) -> bool:
        return has(node, Trait.CLAMPS) and all(
            limit is not None and abs(limit) <= _TIGHT_CLAMP and not is_beyond_half(abs(limit))
            for limit in (self._evidence.number(nth(node, position)) for position in (1, 2))
        )

    def _grows(self, node: Node) -> bool:
        if has(node, Trait.GROWS) or (has(node, Trait.ACCUMULATES) and not only_moves(node)):
            return True
        if function(node) == "aten.pow":
            exponent = self._evidence.number(nth(node, 1))
            if exponent is None or not 0 <= exponent <= 1:
                return True
        if function(node) == "aten.mul" and nth(node, 0) == nth(node, 1):
            return True
        if has(node, Trait.VIEW | Trait.TAKES_CODES):
            return False
        if not has(node, Trait.TAKES_SIZES | Trait.LAYER) and any(map(self._is_far, node.args)):
            return True
        return not has(node, Trait.TAKES_INDICES) and any(map(self._counts_far, node.inputs()))

    def _is_far(self, argument: Argument) -> bool:
        """Whether this is a number that half may not hold."""
        if isinstance(argument, Ref):
            return self._evidence.graph.values[argument.index].role is Role.SCALAR
        return isinstance(argument, int | float) and is_beyond_half(abs(argument))

    def _counts_far(self, index: int) -> bool:
        """Whether this is a tensor of integers that half may not hold."""
        value, number = self._evidence.graph.values[index], self._evidence.number(Ref(index))
        is_small = number is not None and abs(number) <= _WHOLE_UP_TO
        return value.role is not Role.SCALAR and value.dtype in _LONG_INTEGERS and not is_small

    def _magnified(self, exact: set[int]) -> set[int]:
        """`exact`, what is magnified, and what those are made of, back to a layer or a bound."""
        evidence = self._evidence
        for node in reversed(evidence.graph.nodes):
            if self._is_bounded(node) or evidence.is_layer(node):
                exact.difference_update(node.outputs)
            if has(node, Trait.SAMPLES) and isinstance(grid := nth(node, 1), Ref):
                exact.add(grid.index)
            truncates = node.op == "aten._to_copy" and not any(map(evidence.is_float, node.outputs))
            if truncates or has(node, Trait.MAGNIFIES) or exact.intersection(node.outputs):
                exact.update(evidence.floats(node))
        return exact

    def _near_poles(self) -> set[int]:
        """Divisors and the like, and what they are made of. In `log(1 - p)`, p must not become 1.

        That goes back to a layer, and takes in a bound or a reduction but not what those read.
        """
        evidence, found = self._evidence, set[int]()
        for node in reversed(evidence.graph.nodes):
            if evidence.is_layer(node):
                found.difference_update(node.outputs)
            ends = self._is_bounded(node) or has(node, Trait.REDUCES)
            if not ends and found.intersection(node.outputs):
                found.update(evidence.floats(node))
            exponent = evidence.number(nth(node, 1)) if function(node) == "aten.pow" else None
            has_pole = has(node, Trait.POLE) or (exponent is not None and exponent < 1)
            operand = nth(node, 1 if has(node, Trait.DIVIDES) else 0)
            if (has_pole or has(node, Trait.DIVIDES)) and isinstance(operand, Ref):
                found.add(operand.index)
        return found

    def _coefficients(self) -> set[int]:
        """What is looked up in a vector of constants or given as one number, and made of such.

        A diffusion schedule is the usual case. Rounding these few numbers would save nothing.
        """
        evidence = self._evidence
        graph = evidence.graph
        found = {i for i in graph.inputs if evidence.is_float(i) and evidence.count(i) == 1}
        vectors = {i for i in evidence.ranges if evidence.is_constant(i) and evidence.is_vector(i)}
        views = set()  # they store nothing, so they only pass it on
        for node in graph.nodes:
            floats = set(evidence.floats(node))
            if not floats or not floats - found <= vectors or evidence.is_layer(node):
                continue
            looks_up = has(node, Trait.TAKES_INDICES | Trait.VIEW) and floats != set(node.inputs())
            results = set(filter(evidence.is_float, node.outputs))
            if looks_up or (floats & found and self._most(results) <= self._most(floats & found)):
                found |= results
                views |= results if has(node, Trait.VIEW) else set()
        return found - views

    def _most(self, values: Iterable[int]) -> int:
        return max((self._evidence.count(index) or 0 for index in values), default=0)

    def _between(self, old: int, new: int) -> set[int]:
        """What a tensor's old contents pass through, layers aside, on the way to its new ones."""
        evidence, after, found = self._evidence, {old}, {new}
        for node in evidence.graph.nodes:
            if not after.isdisjoint(node.inputs()) and not evidence.is_layer(node):
                after.update(filter(evidence.is_float, node.outputs))
        for node in reversed(evidence.graph.nodes):
            if after.intersection(found.intersection(node.outputs)):
                found.update(node.inputs())
        return found & after
