"""The sizes that a method is compiled for, and what its delegates are passed at each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import sympy
import torch
from torch.fx import Node

from vkdelegate.backend.input_sizes import InputSizes
from vkdelegate.backend.native.choices import MOST_CALLS, ONLY_SIZE
from vkdelegate.backend.symbols import SYMBOLIC
from vkdelegate.compiler.bounds import check_inputs
from vkdelegate.compiler.compiler import Input
from vkdelegate.compiler.library import Sizes
from vkdelegate.errors import ExportError, InputError
from vkdelegate.format.blob_checks import MAX_RANK

_LARGEST_UNASKED = 1024


class MethodSizes:
    def __init__(self, method: str, inputs: InputSizes) -> None:
        self._method, self._inputs = method, inputs
        self._names: dict[Any, str] = {}  # by SymPy symbol
        for place, number in _numbers(inputs.examples):
            for symbol in sorted(_symbols(number), key=str):
                name = inputs.bounds[symbol].name
                self._names.setdefault(symbol, place if name == str(symbol) else name)

    @property
    def names(self) -> list[str]:
        """That of the `Dim`, or else such as `x.shape[1]`."""
        return list(self._names.values())

    def choose(self, wanted: Mapping[str, Sequence[int]]) -> list[Sizes]:
        """Every combination that breaks no condition of the trace."""
        axes = [self._axis(symbol, wanted) for symbol in self._names]
        if (count := prod(map(len, axes))) > MOST_CALLS:
            raise ExportError(
                f"native_sizes asks for {count:,} sets of sizes or more for {self._method!r}. "
                f"List at most {MOST_CALLS:,}, and pad the inputs to those."
            )
        checks, kept, refusal = self._inputs.checks(), [], None
        examples = [
            each if isinstance(each, torch.SymInt) or _is_checked(each) else 0
            for each in self._inputs.examples.values()
        ]
        for numbers in product(*axes):
            sizes = tuple(zip(self.names, numbers))
            try:
                check_inputs(checks, [self._evaluate(each, sizes) for each in examples])
                kept.append(sizes)
            except InputError as error:
                refusal = error
        if not kept:
            raise ExportError(f"{self._method!r} runs at none of the sizes to compile. {refusal}")
        return kept

    def calls(
        self, inputs: Sequence[Node], chosen: Sequence[Sizes]
    ) -> dict[Sizes, list[Input | float]]:
        """For the delegate with these inputs."""
        examples = {node.name: node.meta["val"] for node in inputs}
        for place, number in _numbers(examples):
            if not _symbols(number) <= self._names.keys():
                raise ExportError(
                    f"native cannot compile {self._method!r} ahead of time: the GPU is passed "
                    f"{place}, which is only known once the CPU has read a tensor's data."
                )
        return {s: [self._evaluate(each, s) for each in examples.values()] for s in chosen}

    def _axis(self, symbol: Any, wanted: Mapping[str, Sequence[int]]) -> Sequence[int]:
        name, bounds = self._names[symbol], self._inputs.bounds[symbol]
        is_alone = len(self._names) == 1
        listed = wanted.get(name) or (wanted.get(ONLY_SIZE) if is_alone else None)
        if listed is None:
            if is_alone and bounds.upper <= _LARGEST_UNASKED:
                return range(bounds.lower, bounds.upper + 1)
            cause = f"may exceed {_LARGEST_UNASKED:,}" if is_alone else "is one of several"
            example = ", ".join(f"{each!r}: [...]" for each in self.names)
            raise ExportError(
                f"native compiles {self._method!r} for each size ahead of time, and the dynamic "
                f"size {name} {cause}. List those that you need: native_sizes={{{example}}}."
            )
        if outside := [n for n in listed if not bounds.lower <= n <= bounds.upper]:
            raise ExportError(
                f"native_sizes has {name} = {outside[0]}, but {self._method!r} takes "
                f"{bounds.lower} to {bounds.upper}. Leave it out, or export with wider bounds."
            )
        return listed

    def _evaluate(self, example: Any, sizes: Sizes) -> Any:
        if isinstance(example, torch.Tensor):
            return Input(tuple(self._evaluate(size, sizes) for size in example.shape))
        if not isinstance(example, SYMBOLIC):
            return example
        numbers = {symbol: sympy.Integer(n) for symbol, (_, n) in zip(self._names, sizes)}
        return example.node.pytype(example.node.expr.xreplace(numbers))


def _is_checked(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dim() <= MAX_RANK


def _numbers(examples: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each size and each number among these inputs, with its place."""
    for name, example in examples.items():
        if isinstance(example, torch.Tensor):
            yield from ((f"{name}.shape[{dim}]", size) for dim, size in enumerate(example.shape))
        else:
            yield name, example


def _symbols(number: Any) -> set[Any]:
    return set(number.node.expr.free_symbols) if isinstance(number, SYMBOLIC) else set()
