"""Decides whether the GPU can run a call, by a dry run of the runtime's own lowering."""

from __future__ import annotations

import inspect
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from vkdelegate.backend import calls
from vkdelegate.backend.calls import Call
from vkdelegate.backend.symbols import SYMBOLIC, depends_on_data, example
from vkdelegate.errors import Error, InternalError, UnsupportedError, internal_error
from vkdelegate.format.blob_checks import MAX_RANK, MAX_SIZE
from vkdelegate.format.dtypes import DType
from vkdelegate.ops import OPERATORS
from vkdelegate.ops.probe import TensorSpec, probe

# Where an element-wise operator takes a number, a rank-0 tensor gives the same answer.
_SCALAR_OPERANDS = frozenset({"self", "other", "exponent", "min", "max"})


def accept(node: Node, constants: Container[Node] = (), items: Container[Node] = ()) -> Call:
    """The call that runs this node, or an `UnsupportedError` with the reason why there is none.

    `items` are the calls of `.item()` whose results stay on the GPU.
    """
    if calls.name_of(node) == calls.ITEM:
        tensor_spec(node.all_input_nodes[0].meta["val"])
        return Call("aten.view_copy", {"self": node.args[0], "size": ()})
    call = calls.describe(node)
    for name, operand in call.operands():
        if operand in items and not _takes_tensor_for(name, node):
            raise UnsupportedError("it needs the result of .item() on the host")
    if call.op == "aten.scalar_tensor" and call.args["s"] in items:
        dtype = node.meta["val"].dtype
        call = calls.bind(torch.ops.aten._to_copy.default, (call.args["s"],), {"dtype": dtype})
    if call.function == "aten.as_strided_copy" and not _is_row_major(call.args["self"].meta["val"]):
        raise UnsupportedError("its strides refer to a layout that is not row-major")
    check(node, call, constants, items)
    return call


def check(
    node: Node, call: Call, constants: Container[Node] = (), items: Container[Node] = ()
) -> None:
    """Raises `UnsupportedError` unless lowering `call` gives the results that `node` has."""

    def operand_spec(operand: Node) -> Any:
        value = operand.meta.get("val")
        if operand in items:
            return TensorSpec((), calls.dtype_of(operand.all_input_nodes[0].meta["val"].dtype))
        if operand in constants and stands_for_scalar(value):
            return TensorSpec((), DType.FLOAT32)
        return _spec_within_pt2e(value) if is_pt2e and _is_dynamic_scale(operand) else spec(value)

    is_pt2e = call.op.startswith("quantized_decomposed.")
    arguments = call.arguments(operand_spec)
    result_spec = _spec_within_pt2e if _is_dynamic_scale(node) else spec
    expected = {index: result_spec(value) for index, value in _used_results(node)}
    if call.op not in OPERATORS:
        raise UnsupportedError("the operator has no GPU implementation")
    try:
        found = probe(call.op, arguments)
    except InternalError:
        raise
    except Error as error:
        raise UnsupportedError(str(error)) from error
    except Exception as error:
        if not _takes(call.op, arguments):
            raise UnsupportedError("this release of torch gives it other arguments") from error
        place = calls.source_of(node) or node.name
        raise internal_error(error, f"trying {call.op} at {place}") from error
    if len(found) != (count := len(calls.results(node))):
        raise UnsupportedError(
            f"the GPU would give {len(found)} results where PyTorch gives {count}"
        )
    for index, wanted in expected.items():
        if not _agrees(given := found[index], wanted):
            raise UnsupportedError(
                f"the GPU would give {_show(given)} where PyTorch gives {_show(wanted)}"
            )


def _takes(op: str, arguments: tuple[Any, ...]) -> bool:
    try:
        inspect.signature(OPERATORS[op].lower).bind(None, *arguments)
    except TypeError:
        return False
    return True


def spec(value: Any) -> Any:
    """A value as a lowering sees it, at the example's sizes."""
    if isinstance(value, torch.Tensor):
        return tensor_spec(value)
    if not isinstance(value, (*SYMBOLIC, int, float)):
        raise UnsupportedError("it uses a value that is neither a tensor nor a number")
    if depends_on_data(value):
        raise UnsupportedError("it uses a number that the host reads from a tensor")
    return example(value)


def tensor_spec(tensor: torch.Tensor) -> TensorSpec:
    dtype = calls.dtype_of(tensor.dtype)
    if tensor.layout is not torch.strided:
        raise UnsupportedError("sparse tensors stay on the CPU")
    if tensor.dim() > MAX_RANK:
        raise UnsupportedError(f"tensors of rank above {MAX_RANK} stay on the CPU")
    if depends_on_data(tensor):
        raise UnsupportedError("a shape depends on the data in a tensor")
    shape = tuple(map(example, tensor.shape))
    if max(shape, default=0) > MAX_SIZE:
        raise UnsupportedError(f"dimensions longer than {MAX_SIZE:,} stay on the CPU")
    return TensorSpec(shape, dtype)


def fits_gpu(value: Any) -> bool:
    try:
        spec(value)
    except UnsupportedError:
        return False
    return True


def stands_for_scalar(value: Any) -> bool:
    """Whether this is the float64 tensor that a Python or NumPy scalar turns into."""
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64 and value.dim() == 0


def _is_dynamic_scale(node: Node) -> bool:
    return calls.name_of(calls.producer(node)) == "quantized_decomposed.choose_qparams.tensor"


def _spec_within_pt2e(tensor: Any) -> TensorSpec:
    """PT2E passes a float32 scale from one of its operators to the next as float64."""
    if tensor.dtype is torch.float64:
        return TensorSpec(tuple(tensor.shape), DType.FLOAT32)
    return tensor_spec(tensor)


def _takes_tensor_for(name: str, node: Node) -> bool:
    target = calls.overload(node)
    if target is torch.ops.aten.scalar_tensor.default:
        return True
    return target is not None and torch.Tag.pointwise in target.tags and name in _SCALAR_OPERANDS


def _is_row_major(tensor: torch.Tensor) -> bool:
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if example(size) != 1 and example(stride) != step:
            return False
        step *= example(size)
    return bool(example(tensor.storage_offset()) == 0)


def _used_results(node: Node) -> list[tuple[Any, Any]]:
    values = calls.results(node)
    if not isinstance(node.meta.get("val"), list | tuple):
        return list(enumerate(values))
    picks: list[Any] = [user.args[1] for user in node.users if calls.is_getitem(user)]
    return [(index % len(values), values[index]) for index in picks]


def _agrees(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, TensorSpec):
        return isinstance(given, TensorSpec) and _show(given) == _show(wanted)
    return isinstance(given, int | float)


def _show(result: Any) -> str:
    if isinstance(result, TensorSpec):
        return f"{result.dtype}{list(result.shape)}"
    return "nothing" if result is None else "a number"
