"""Decides whether the GPU can run a call, by a dry run of the runtime's own lowering."""

from __future__ import annotations

import inspect
from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from vkdelegate.backend import calls
from vkdelegate.backend.calls import Call
from vkdelegate.backend.conditions import SIZE_ASSERTION
from vkdelegate.backend.data_sizes import describe_check, samples
from vkdelegate.backend.squeezing import as_traced
from vkdelegate.backend.symbols import SYMBOLIC, Sample, depends_on_data, example
from vkdelegate.errors import Error, InternalError, UnsupportedError, internal_error
from vkdelegate.format.blob_checks import MAX_RANK, MAX_SIZE
from vkdelegate.format.dtypes import DType
from vkdelegate.format.flow import MARKERS
from vkdelegate.ir.unread import NeedsHost
from vkdelegate.ops import OPERATORS
from vkdelegate.ops.probe import UNREAD, TensorSpec, is_rounded, probe


def accept(node: Node, constants: Container[Node] = ()) -> Call:
    """The call that runs this node, or an `UnsupportedError` with the reason why there is none."""
    if calls.name_of(node) == calls.ITEM:
        operand = node.all_input_nodes[0].meta["val"]
        tensor_spec(operand, next(samples([operand])))
        return calls.describe(node)
    if calls.name_of(node) == SIZE_ASSERTION:
        return Call("sym.check", {"self": node.args[0], "text": describe_check(node)})
    call = as_traced(node, calls.describe(node))
    if call.op in MARKERS:  # they only hand tensors on
        values = [operand.meta["val"] for _, operand in call.operands()]
        for value in (*values, *calls.results(node)):
            tensor_spec(value, next(samples(values)))
        return call
    is_strided = call.function in ("aten.as_strided_copy", "aten.as_strided_scatter")
    if is_strided and not _is_row_major(call.args["self"].meta["val"]):
        raise UnsupportedError("its strides refer to a layout that is not row-major")
    check(node, call, constants)
    return call


def check(node: Node, call: Call, constants: Container[Node] = ()) -> None:
    """Raises `UnsupportedError` unless lowering `call` gives the results that `node` has.

    Where sizes depend on data, it is enough that some data would suit it.
    """
    refusals = []
    for sample in samples(operand.meta.get("val") for _, operand in call.operands()):
        try:
            return _check_at(sample, node, call, constants)
        except UnsupportedError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _check_at(sample: Sample, node: Node, call: Call, constants: Container[Node]) -> None:
    def operand_spec(operand: Node) -> Any:
        value = operand.meta.get("val")
        if operand in constants and stands_for_scalar(operand):
            return TensorSpec((), DType.FLOAT32)
        is_scale = is_dynamic_scale(operand)
        if is_scale and not is_pt2e:
            raise UnsupportedError("it takes the float64 scale of a dynamic quantization")
        return _spec_within_pt2e(value) if is_scale else spec(value, sample)

    is_pt2e = call.op.startswith("quantized_decomposed.")
    arguments = call.arguments(operand_spec)
    result_spec = _spec_within_pt2e if is_dynamic_scale(node) else partial(spec, sample=sample)
    expected = {index: result_spec(value) for index, value in _used_results(node)}
    if call.op not in OPERATORS:
        raise UnsupportedError("the operator has no GPU implementation")
    try:
        found = probe(call.op, arguments)
    except NeedsHost:  # for its size, which a rewrite supplies
        return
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


def spec(value: Any, sample: Sample) -> Any:
    """A value as a lowering sees it, at the example's sizes and the sample's."""
    if isinstance(value, torch.Tensor):
        return tensor_spec(value, sample)
    if not isinstance(value, (*SYMBOLIC, int, float)):
        raise UnsupportedError("it uses a value that is neither a tensor nor a number")
    return _number(value, sample)


def _number(number: Any, sample: Sample) -> Any:
    if not depends_on_data(number):
        return example(number)
    if not free_unbacked_symbols(number) <= sample.keys():
        return UNREAD
    try:
        return example(number, sample)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UnsupportedError(f"{number} has no value") from error


def tensor_spec(tensor: torch.Tensor, sample: Sample) -> TensorSpec:
    dtype = calls.dtype_of(tensor.dtype)
    if tensor.layout is not torch.strided:
        raise UnsupportedError("sparse tensors stay on the CPU")
    if tensor.dim() > MAX_RANK:
        raise UnsupportedError(f"tensors of rank above {MAX_RANK} stay on the CPU")
    shape = tuple(_number(size, sample) for size in tensor.shape)
    if max(shape, default=0) > MAX_SIZE:
        raise UnsupportedError(f"dimensions longer than {MAX_SIZE:,} stay on the CPU")
    return TensorSpec(shape, dtype)


def fits_gpu(value: Any) -> bool:
    try:
        spec(value, {})
    except UnsupportedError:
        return False
    return True


def stands_for_scalar(node: Node) -> bool:
    """Whether this is a lone float64, as a NumPy scalar gives, that only meets narrower tensors."""
    value = node.meta.get("val")
    is_lone = isinstance(value, torch.Tensor) and value.dtype == torch.float64 and not value.dim()
    return is_lone and all(
        getattr(user.meta.get("val"), "ndim", 0)
        and not any(map(calls.is_double, {user, *user.all_input_nodes} - {node}))
        for user in node.users
    )


def rounds_float64(node: Node) -> bool:
    """Whether the GPU takes this call on float64, but computes it in float32."""
    for sample in samples(operand.meta.get("val") for operand in node.all_input_nodes):
        with suppress(Error, NeedsHost):
            call = as_traced(node, calls.describe(node))
            specs = {each: spec(each.meta.get("val"), sample) for each in node.all_input_nodes}
            return is_rounded(call.op, call.arguments(specs.__getitem__))
    return False


def is_dynamic_scale(node: Node) -> bool:
    is_chosen = calls.name_of(calls.producer(node)) == "quantized_decomposed.choose_qparams.tensor"
    return is_chosen and calls.is_double(node)


def _spec_within_pt2e(tensor: Any) -> TensorSpec:
    """PT2E passes a float32 scale from one of its operators to the next as float64."""
    if tensor.dtype is torch.float64:
        return TensorSpec(tuple(tensor.shape), DType.FLOAT32)
    return tensor_spec(tensor, {})


def _is_row_major(tensor: torch.Tensor) -> bool:
    step, value = 1, partial(_number, sample=next(samples([*tensor.shape, *tensor.stride()])))
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if value(size) != 1 and value(stride) != step:
            return False
        step *= value(size)
    return bool(value(tensor.storage_offset()) == 0)


def _used_results(node: Node) -> list[tuple[Any, Any]]:
    values = calls.results(node)
    if not isinstance(node.meta.get("val"), list | tuple):
        return list(enumerate(values))
    picks: list[Any] = [user.args[1] for user in node.users if calls.is_getitem(user)]
    return [(index % len(values), values[index]) for index in picks]


def _agrees(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, TensorSpec):
        return (
            isinstance(given, TensorSpec)
            and (given.dtype, len(given.shape)) == (wanted.dtype, len(wanted.shape))
            and all(
                one == other or UNREAD in (one, other)
                for one, other in zip(given.shape, wanted.shape)
            )
        )
    return isinstance(given, int | float)


def _show(result: Any) -> str:
    if isinstance(result, TensorSpec):
        return f"{result.dtype}{list(result.shape)}"
    return "nothing" if result is None else "a number"
