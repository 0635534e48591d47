"""Reads a method's instructions as functional calls. ExecuTorch stores operators' `out` forms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vkdelegate.errors import UnsupportedError
from vkdelegate.format import pte
from vkdelegate.importer import wire
from vkdelegate.importer.rules import is_covered

# Elsewhere `f.out` stands for `f` or `f.Tensor`, and `f.name_out` for `f.name`.
_IRREGULAR = {
    "all.all_out": "all",
    "all.out": "all.dim",
    "any.all_out": "any",
    "any.out": "any.dim",
    "arange.start_out": "arange.start_step",
    "div.out_mode": "div.Tensor_mode",
    "empty.out": "empty.memory_format",
    "max.dim_max": "max.dim",
    "max.out": "maximum",
    "max.unary_out": "max",
    "mean.dtype_out": "mean",
    "mean.out": "mean.dim",
    "min.dim_min": "min.dim",
    "min.out": "minimum",
    "min.unary_out": "min",
    "prod.int_out": "prod.dim_int",
    "sum.IntList_out": "sum.dim_IntList",
    "topk.values": "topk",
    "var.out": "var.dim",
}


@dataclass(frozen=True)
class MethodCall:
    """`args` and `results` name the method's values. `literals` are further arguments."""

    op: str | wire.Blob
    args: tuple[int, ...]
    results: tuple[int, ...]
    literals: tuple[Any, ...] = ()


def as_call(
    method: pte.Method, instruction: pte.KernelCall | pte.DelegateCall
) -> MethodCall | None:
    """None for what only ExecuTorch's runtime can run."""
    args = instruction.args
    if isinstance(instruction, pte.DelegateCall):
        return _delegate(method, instruction) if instruction.backend == wire.BACKEND_ID else None
    if not args:
        return None
    if (op := _primitive(instruction.operator)) is not None:
        return MethodCall(op, args[:-1], args[-1:]) if is_covered(op) else None
    # The results come twice: as arguments, and as what the call returns.
    listed = method.values[args[-1]]
    results = listed.indices if isinstance(listed, pte.References) else args[-1:]
    count = len(args) - len(results) - 1
    op = functional_name(instruction.operator)
    if op is None or not results or count < 0 or args[count:-1] != results:
        return None
    return MethodCall(op, args[:count], results)


def functional_name(operator: str) -> str | None:
    namespace, _, name = operator.partition("::")
    function, _, overload = name.partition(".")
    if name in _IRREGULAR:
        names = [_IRREGULAR[name]]
    elif overload == "out":
        names = [function, f"{function}.Tensor"]
    else:
        names = [name.removesuffix("_out")] if overload.endswith("_out") else []
    is_aten = namespace in ("aten", "dim_order_ops")
    return next(filter(is_covered, (f"{namespace}.{each}" for each in names if is_aten)), None)


def _primitive(operator: str) -> str | None:
    """These return their result once."""
    namespace, _, name = operator.partition("::")
    if namespace != "executorch_prim":
        return "aten.sym_size.int" if operator == "aten::sym_size.int" else None
    function = name.partition(".")[0]
    return "aten.view_copy" if function == "et_view" else function.removeprefix("sym_")


def _delegate(method: pte.Method, instruction: pte.DelegateCall) -> MethodCall:
    blob, args = wire.read_blob(instruction.blob), instruction.args
    declared = [blob.values[index] for index in blob.inputs + blob.outputs]
    given = [method.values[index] for index in args]
    if len(given) != len(declared) or not all(map(_fits, given, declared)):
        raise UnsupportedError(
            f"{method.name!r} calls its Vulkan delegate with other arguments than that declares. "
            "ExecuTorch's Vulkan backend writes such files if a model changes its buffers and "
            "alias_buffer_mutations is off, and before 1.6 for unused inputs and repeated results. "
            "Export the model with vkdelegate.export."
        )
    return MethodCall(blob, args[: len(blob.inputs)], args[len(blob.inputs) :])


def _fits(given: pte.Value, declared: wire.Value) -> bool:
    if not (isinstance(given, pte.Tensor) and isinstance(declared, wire.Tensor)):
        return isinstance(declared, wire.SymInt) and not isinstance(given, pte.Tensor)
    same_rank = len(given.shape) == len(declared.shape)
    return same_rank if given.dynamic else given.shape == declared.shape
