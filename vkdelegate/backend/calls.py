"""Reads FX nodes as calls of the plain graph: an operator's name and all of its arguments."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch.fx import Node

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.ops.table import traits_of
from vkdelegate.ops.traits import Trait

DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, str(dtype)): dtype for dtype in DType if dtype.bits >= 8
}

ITEM = "aten._local_scalar_dense"

_SIZE_FUNCTIONS: dict[Any, str] = {
    **{
        getattr(operator, name): name.rstrip("_")
        for name in (
            *("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg", "pos", "abs"),
            *("eq", "ne", "lt", "le", "gt", "ge", "not_", "and_", "or_"),
        )
    },
    **{getattr(math, name): name for name in ("ceil", "floor", "trunc", "sqrt", "log2")},
    **{
        getattr(torch, f"sym_{name}"): name
        for name in ("max", "min", "float", "int", "not", "ite", "sum", "sqrt")
    },
    round: "round",
}

_ATEN_EQUIVALENTS = {
    "transformers.grouped_mm_fallback": torch.ops.aten._grouped_mm.default,
    # Every tensor is logically row-major, so the order of dimensions in memory means nothing here.
    "dim_order_ops._to_dim_order_copy": torch.ops.aten._to_copy.default,
    "dim_order_ops._clone_dim_order": torch.ops.aten.clone.default,
    "dim_order_ops._empty_dim_order": torch.ops.aten.empty.memory_format,
}

_PLACEMENT_TYPES = re.compile(r"Layout|Device|MemoryFormat")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@dataclass(frozen=True)
class Call:
    """`args` holds the schema's arguments in order, by name. FX nodes stand for their results."""

    op: str
    args: dict[str, Any]

    @property
    def function(self) -> str:
        return without_overload(self.op)

    def operands(self) -> Iterator[tuple[str, Node]]:
        for name, argument in self.args.items():
            for item in argument if isinstance(argument, tuple) else (argument,):
                if isinstance(item, Node):
                    yield name, item

    def with_args(self, **changes: Any) -> Call:
        return replace(self, args={**self.args, **changes})

    def arguments(self, resolve: Callable[[Node], Any]) -> tuple[Any, ...]:
        """The arguments as the plain graph holds them, with each FX node resolved."""

        def convert(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(convert, argument))
            return resolve(argument) if isinstance(argument, Node) else argument

        return tuple(map(convert, self.args.values()))


def overload(node: Node) -> Any:
    """The ATen overload behind a node of either dialect, or None."""
    if node.op != "call_function" or not hasattr(node.target, "_schema"):
        return None
    target = node.target._op if isinstance(node.target, EdgeOpOverload) else node.target
    return _ATEN_EQUIVALENTS.get(operator_name(target), target)


def operator_name(target: Any) -> str:
    if hasattr(target, "_schema"):
        name = str(target._schema.name).replace("::", ".")
        return f"{name}.{target._schema.overload_name}".rstrip(".")
    if target in _SIZE_FUNCTIONS:
        return f"sym.{_SIZE_FUNCTIONS[target]}"
    return str(getattr(target, "__name__", target))


def without_overload(name: str) -> str:
    return ".".join(name.split(".")[:2])


def name_of(node: Node) -> str:
    """The name of the operator that a node calls. Other nodes have none."""
    return operator_name(overload(node) or node.target) if node.op == "call_function" else ""


def describe(node: Node) -> Call:
    """Raises `UnsupportedError` where the plain graph cannot hold the call."""
    target = overload(node)
    if target is not None:
        return bind(target, node.args, node.kwargs)
    if node.target not in _SIZE_FUNCTIONS:
        raise UnsupportedError(
            "control flow that is not inlined, and Python functions, stay on the CPU"
        )
    numbers: Any = node.args[0] if isinstance(node.args[0], list | tuple) else node.args
    return Call(name_of(node), {str(index): _plain(item) for index, item in enumerate(numbers)})


def bind(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if target._schema.is_mutable:
        raise UnsupportedError("it writes to its argument")
    bound = {}
    for position, parameter in enumerate(target._schema.arguments):
        kind = str(parameter.real_type)
        if position < len(args):
            argument = args[position]
        else:
            argument = kwargs.get(parameter.name, parameter.default_value)
        if _PLACEMENT_TYPES.search(kind):
            argument = None
        elif "ScalarType" in kind and isinstance(argument, int):
            argument = _scalar_type(argument)
        elif parameter.N and isinstance(argument, int):
            argument = [argument] * parameter.N
        bound[parameter.name] = _plain(argument)
    return Call(operator_name(target), bound)


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"{str(dtype).removeprefix('torch.')} stays on the CPU")
    return DTYPES[dtype]


def is_double(node: Node) -> bool:
    """Whether a result is float64 or complex128."""
    return any(getattr(x, "dtype", None) in (torch.float64, torch.cdouble) for x in results(node))


def has_doubles(node: Node) -> bool:
    return node.op == "call_function" and any(map(is_double, (node, *node.all_input_nodes)))


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Views cost nothing at run time, however large their operand is."""
    return Trait.VIEW in traits_of(name_of(node))


def producer(node: Node) -> Node:
    """The call that makes this value: a `getitem` only picks one of several results."""
    return node.all_input_nodes[0] if is_getitem(node) else node


def consumers(node: Node) -> list[Node]:
    """The nodes that use any of this call's results."""
    return [each for user in node.users for each in (user.users if is_getitem(user) else (user,))]


def results(node: Node) -> list[Any]:
    """The example of each result: a fake tensor, a number, or None."""
    example = node.meta.get("val")
    if isinstance(example, list | tuple):
        return list(example)
    return [] if example is None else [example]


def modules_of(node: Node) -> list[tuple[str, str]]:
    """The path and the qualified class of each module around a call, outermost first."""
    stack = node.meta.get("nn_module_stack") or {}
    return [(str(path), str(kind)) for path, kind in stack.values()]


def layer_of(node: Node) -> str:
    modules = modules_of(node)
    return modules[-1][0] if modules else ""


def source_of(node: Node) -> str:
    """The innermost line outside torch. Folders are left out: model files get passed around."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith("<eval_with_key>")]  # generated
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""


def _scalar_type(code: int) -> torch.dtype:
    """Schemas give a default type by its number."""
    types = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half)
    return (*types, torch.float32, torch.float64, torch.chalf, torch.cfloat, torch.cdouble)[code]


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_plain, argument))
    if isinstance(argument, torch.dtype):
        return dtype_of(argument)
    if isinstance(argument, int) and not -(2**63) <= argument < 2**63:
        raise UnsupportedError("an argument does not fit in int64")
    if argument is None or isinstance(argument, Node | int | float | str):
        return argument
    raise UnsupportedError(f"an argument is of the type {type(argument).__name__}")
