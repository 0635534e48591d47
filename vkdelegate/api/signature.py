"""What a method takes and returns, and how a Python call maps onto that. Needs no GPU."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkdelegate.compiler.bounds import check_inputs
from vkdelegate.errors import FormatError, InputError
from vkdelegate.format import pte, tree
from vkdelegate.format.graph import Graph, Role, size_bounds
from vkdelegate.format.tree import Kind, Tree, path_name
from vkdelegate.runtime import conversion
from vkdelegate.runtime.device_tensor import DeviceTensor

_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class CheckedMethod(pte.Method):
    """A method with graphs that check the sizes of all its inputs, before anything runs."""

    size_checks: Sequence[Graph] = ()


@dataclass(frozen=True)
class TensorInput:
    name: str
    dtype: str
    shape: tuple[int, ...]  # the one that the file plans memory for
    bounds: tuple[tuple[int, int], ...]  # of each size, inclusive
    mutated: bool

    def describe(self) -> str:
        sizes = [
            str(low) if low == high else f"{low}..{high if high < _UNBOUNDED else ''}"
            for low, high in self.bounds
        ]
        return f"{self.dtype}[{', '.join(sizes)}]"

    def convert(self, value: Any) -> Any:
        what = f"Input {self.name!r}"
        if self.mutated and not _is_writable(value):
            raise InputError(
                f"{what} is changed in place by the model, so it must be a writable NumPy array "
                "or a torch tensor."
            )
        if not isinstance(value, DeviceTensor):
            value = conversion.to_array(value, self.dtype, what)
        elif str(value._dtype) != self.dtype:
            raise InputError(
                f"{what} must be {self.dtype}, but got a DeviceTensor of {value._dtype}. "
                "Convert it before it goes to the device."
            )
        if value.shape != self.shape and not self._admits(value.shape):
            raise InputError(
                f"{what} must be {self.describe()}, but has the shape {list(value.shape)}. "
                "Reshape it, or export the model with other `dynamic_shapes`."
            )
        return value

    def _admits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.bounds) and all(
            low <= size <= high for size, (low, high) in zip(shape, self.bounds)
        )


@dataclass(frozen=True)
class ScalarInput:
    name: str
    example: bool | int | float | str | None
    fixed: bool  # export built the example's value into the program

    def describe(self) -> str:
        return repr(self.example) if self.fixed else type(self.example).__name__

    def convert(self, value: Any) -> Any:
        if getattr(value, "ndim", None) == 0 and hasattr(value, "__array__"):
            value = conversion.to_numpy(*conversion.unwrap(value, f"Input {self.name!r}")).item()
        if not self.fixed:
            kind = type(self.example)
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise InputError(f"Input {self.name!r} does not fit in 64 bits.")
            if kind is float and type(value) is int:
                return float(value)
            if isinstance(value, kind) and isinstance(value, bool) == (kind is bool):
                return value
            raise InputError(
                f"Input {self.name!r} must be {kind.__name__}, but got {type(value).__name__}."
            )
        is_plain = value is None or isinstance(value, (int, float, str))
        if is_plain and (value == self.example or repr(value) == repr(self.example)):  # NaN too
            return self.example
        if self.example is None and isinstance(value, str):
            raise InputError(
                f"Input {self.name!r} was fixed at export, and the file does not keep strings, so "
                f"{value!r} cannot be checked. Pass None to use the value from export."
            )
        raise InputError(
            f"Input {self.name!r} was fixed to {self.example!r} at export, but got "
            f"{repr(value) if is_plain else type(value).__name__}. Export the model again with "
            "that value, or with this input as a tensor."
        )


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str | None  # None for anything but a tensor


@dataclass(frozen=True)
class _Parameter:
    """One argument of the Python call, and the inputs nested in it."""

    name: str
    tree: Tree
    inputs: Sequence[TensorInput | ScalarInput]


class Signature:
    """`graphs` holds the graph of each of our delegates, by the position of its instruction."""

    def __init__(self, method: pte.Method, graphs: Mapping[int, Graph]) -> None:
        positional, keyword = _argument_trees(method)
        encoded = method.output_tree
        self.output_tree = tree.parse(encoded) if encoded else tree.flat(len(method.outputs))
        self.name = method.name
        self._positional_count = len(positional.children)
        is_flat = not keyword.children and positional == tree.flat(self._positional_count)
        self._flat_count = self._positional_count if is_flat else None

        output_paths = self.output_tree.paths()
        mutation_count = len(method.outputs) - len(output_paths)
        mutated = method.outputs[:mutation_count]
        paths = positional.paths() + keyword.paths()
        if len(paths) != len(method.inputs) or mutation_count < 0:
            raise _mismatch(method)
        if not all(i in method.inputs and _dtype(method.values[i]) for i in mutated):
            raise _mismatch(method)
        self.mutated = [(method.inputs.index(i), str(_dtype(method.values[i]))) for i in mutated]
        self.outputs = [
            Output(path_name(path, "output"), _dtype(method.values[index]))
            for path, index in zip(output_paths, method.outputs[mutation_count:])
        ]
        self._size_checks = method.size_checks if isinstance(method, CheckedMethod) else ()
        self._checked: Hashable = None  # the sizes of the last call that passed them
        self.inputs = _inputs(method, graphs, self._size_checks, paths, set(mutated))

        self._parameters: list[_Parameter] = []
        start = 0
        keys = [*range(self._positional_count), *keyword.keys]
        for key, child in zip(keys, positional.children + keyword.children):
            inputs = self.inputs[start : start + len(child.paths())]
            start += len(inputs)
            name = inputs[0].name if child.kind is Kind.LEAF else path_name((key,), "input")
            self._parameters.append(_Parameter(name, child, inputs))

    def describe(self) -> str:
        parts = [
            f"{p.name}: {p.inputs[0].describe() if p.tree.kind is Kind.LEAF else '...'}"
            for p in self._parameters
        ]
        if len(parts) > self._positional_count:
            parts.insert(self._positional_count, "*")
        return f"{self.name}({', '.join(parts)})"

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """One value for each of `inputs`. Arguments that export fixed may be left out."""
        if not kwargs and len(args) == self._flat_count:
            return args
        if len(args) > self._positional_count:
            raise self._bad_call(f"got {len(args)} positional inputs")
        leaves: list[Any] = []
        by_name = 0
        for position, parameter in enumerate(self._parameters):
            if position < len(args):
                parameter.tree.flatten(args[position], parameter.name, leaves)
            elif parameter.name in kwargs:
                parameter.tree.flatten(kwargs[parameter.name], parameter.name, leaves)
                by_name += 1
            else:
                for spec in parameter.inputs:
                    if not (isinstance(spec, ScalarInput) and spec.fixed):
                        raise self._bad_call(f"lacks the input {parameter.name!r}")
                    leaves.append(spec.example)
        if by_name != len(kwargs):
            expected = {parameter.name for parameter in self._parameters[len(args) :]}
            raise self._bad_call(f"got the unknown or repeated {sorted(set(kwargs) - expected)}")
        return leaves

    def check_sizes(self, inputs: Sequence[Any]) -> None:
        """Of converted inputs. A lone delegate needs none of this: it checks its own."""
        if not self._size_checks:
            return
        sizes = tuple([getattr(each, "shape", each) for each in inputs])
        if sizes != self._checked:
            for graph in self._size_checks:
                check_inputs(graph, inputs)
            self._checked = sizes

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The reverse of `bind`."""
        rest = iter(leaves)
        values = [parameter.tree.build(rest) for parameter in self._parameters]
        count = self._positional_count
        return values[:count], {p.name: v for p, v in zip(self._parameters[count:], values[count:])}

    def _bad_call(self, cause: str) -> InputError:
        return InputError(f"The call {cause}. The model takes {self.describe()}.")


def _argument_trees(method: pte.Method) -> tuple[Tree, Tree]:
    if not method.input_tree:
        return tree.flat(len(method.inputs)), Tree(Kind.DICT)
    match tree.parse(method.input_tree).children:
        case (Tree(kind=Kind.TUPLE) as positional, Tree(kind=Kind.DICT) as keyword):
            return positional, keyword
    raise _mismatch(method)


def _inputs(
    method: pte.Method,
    graphs: Mapping[int, Graph],
    size_checks: Sequence[Graph],
    paths: list[tuple[Hashable, ...]],
    mutated: set[int],
) -> list[TensorInput | ScalarInput]:
    # The program forgets the names of positional inputs, and how sizes may vary. Our graphs do not.
    declared = {
        index: (graph, graph.values[value])
        for position, graph in reversed(list(graphs.items()))
        for index, value in zip(method.instructions[position].args, graph.inputs)
    }
    for checks in size_checks:
        for index, place in zip(method.inputs, checks.inputs):
            if checks.values[place].role is Role.TENSOR:
                declared[index] = checks, checks.values[place]
    used = {index for call in method.instructions for index in call.args} | set(method.outputs)
    used.update(*(value.indices for value in method.values if isinstance(value, pte.References)))
    inputs: list[TensorInput | ScalarInput] = []
    for index, path in zip(method.inputs, paths):
        value = method.values[index]
        graph, known = declared.get(index, (None, None))
        name = path_name(path, "input")
        if known is not None and known.name and isinstance(path[0], int):
            name = known.name
        if isinstance(value, pte.Tensor):
            if graph is not None and known is not None:
                bounds = tuple(size_bounds(graph.symbols, size) for size in known.shape)
            else:
                bounds = tuple((0, _UNBOUNDED) if value.dynamic else (n, n) for n in value.shape)
            inputs.append(TensorInput(name, value.dtype, value.shape, bounds, index in mutated))
        elif value is None and index in used:  # how ExecuTorch writes a dynamic integer
            inputs.append(ScalarInput(name, 1, fixed=False))
        elif value is None or isinstance(value, (int, float, str)):
            fixed = index not in used or isinstance(value, str)
            inputs.append(ScalarInput(name, value, fixed))
        else:
            raise _mismatch(method)
    return inputs


def _dtype(value: pte.Value) -> str | None:
    return value.dtype if isinstance(value, pte.Tensor) else None


def _is_writable(value: Any) -> bool:
    return (
        bool(value.flags.writeable) if isinstance(value, np.ndarray) else conversion.is_torch(value)
    )


def _mismatch(method: pte.Method) -> FormatError:
    return FormatError(
        f"The file is damaged: the inputs and outputs of {method.name!r} do not match their "
        "declared structure. Copy or export it again."
    )
