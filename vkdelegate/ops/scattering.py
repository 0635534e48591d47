"""Writing at indices that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Number, broadcast_shapes, call, cast, positions, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.rows import Reduction
from vkdelegate.kernels.scan import scan
from vkdelegate.kernels.segments import Fold
from vkdelegate.ops.arguments import require
from vkdelegate.ops.indexing import (
    Index,
    Selection,
    checked_index,
    placed,
    require_within,
)
from vkdelegate.ops.layouts import at_least_vector
from vkdelegate.ops.table import operator
from vkdelegate.ops.traits import Trait
from vkdelegate.ops.updates import Updates, assign, fold

_FOLDS = {
    **dict.fromkeys(("sum", "add", "mean"), Fold.SUM),
    **dict.fromkeys(("prod", "multiply"), Fold.PRODUCT),
    "amax": Fold.MAXIMUM,
    "amin": Fold.MINIMUM,
}


def _tensor_of(builder: Builder, value: Tensor | float, dtype: DType) -> Tensor:
    return value if isinstance(value, Tensor) else builder.compute(value, dtype)


def broadcast(values: Tensor, shape: Sequence[int]) -> Tensor:
    while values.rank > len(shape) and values.shape[0] == 1:
        values = values.select(0, 0)
    return values.expand(shape)


def _in_shape(builder: Builder, result: Tensor, x: Tensor) -> Tensor:
    return result if x.rank else builder.reshape(result, ())


def _at_indices(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, from_end: bool
) -> Updates:
    """The updates of `x[indices] = values`."""
    selection = Selection.of(x, indices)
    count, block = (
        prod(selection.block),
        range(selection.first, selection.first + len(selection.block)),
    )
    columns = [dim for dim in range(len(selection.shape)) if dim not in block]
    values = broadcast(values, selection.shape).permute([*block, *columns])
    values = builder.reshape(values, (count, *values.shape[len(block) :]))
    address = []
    for dim, index in selection.indices.items():
        flat = builder.reshape(index.expand(selection.block), [count])
        address.append(checked_index(builder, placed(flat, 0, values.rank), x.shape[dim], from_end))
    return Updates(list(selection.indices), address, values, count_dim=0)


def _at_slices(
    builder: Builder, x: Tensor, dim: int, index: Tensor, values: Tensor, from_end: bool = False
) -> Updates:
    require(index.rank <= 1, "the index must be a vector")
    indices = [*[None] * wrap_dim(dim, x.rank), at_least_vector(index)]
    return _at_indices(builder, at_least_vector(x), indices, values, from_end)


def _at_elements(
    builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor | float
) -> Updates:
    """The updates of a scatter: each line along `dim` is a group."""
    x, index = at_least_vector(x), at_least_vector(index)
    dim, values = wrap_dim(dim, x.rank), _tensor_of(builder, source, x.dtype)
    if not index.numel:
        return Updates([], [], builder.empty((0,), x.dtype), count_dim=0)
    require_within(index, x, except_dim=dim)
    if values.rank:
        require_within(index, values)
        values = values.restride(index.shape, values.strides)
    values = values.expand(index.shape).move(dim, -1)
    address = [Index(position, Number(True)) for position in positions(values.shape)[:-1]]
    address.append(checked_index(builder, index.move(dim, -1), x.shape[dim]))
    dims = [*(other for other in range(x.rank) if other != dim), dim]
    return Updates(dims, address, values, count_dim=x.rank - 1)


def _reduce_into(
    builder: Builder, x: Tensor, updates: Updates, name: str, include_self: bool = True
) -> Tensor:
    require(name in _FOLDS, f"{name!r} is not a reduction")
    result, operation = at_least_vector(x), _FOLDS[name]
    if not include_self:
        neutral = updates.of_constant(builder, _neutral(operation, x.dtype), x.dtype)
        result = assign(builder, result, neutral)
    result = fold(builder, result, updates, operation)
    if name == "mean":
        own = builder.compute(int(include_self), DType.INT64, result.shape)
        counts = fold(builder, own, updates.of_constant(builder, 1, DType.INT64), Fold.SUM)
        divide = "divide" if x.is_float else "floor_divide"
        result = builder.compute(call(divide, result, call("maximum", counts, 1)), x.dtype)
    return _in_shape(builder, result, x)


def _neutral(operation: Fold, dtype: DType) -> float:
    if operation in (Fold.SUM, Fold.PRODUCT):
        return int(operation is Fold.PRODUCT)
    half = 1 << dtype.bits - 1
    signed = (-inf, inf) if dtype.is_float else (-half, half - 1)
    lowest, highest = {DType.BOOL: (0, 1), DType.UINT8: (0, 255)}.get(dtype, signed)
    return lowest if operation is Fold.MAXIMUM else highest


def _assign(builder: Builder, x: Tensor, updates: Updates) -> Tensor:
    return _in_shape(builder, assign(builder, at_least_vector(x), updates), x)


@operator("scatter.src", "scatter.value", traits=Trait.MOVES | Trait.TAKES_INDICES)
def scatter(builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    return _assign(builder, x, _at_elements(builder, x, dim, index, source))


@operator(
    "scatter_add",
    "scatter.reduce",
    "scatter.value_reduce",
    "scatter_reduce.two",
    traits=Trait.GROWS | Trait.TAKES_INDICES,
)
def scatter_reduce(
    builder: Builder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor | float,
    name: str = "sum",
    include_self: bool = True,
) -> Tensor:
    return _reduce_into(
        builder, x, _at_elements(builder, x, dim, index, source), name, include_self
    )


@operator("index_copy", whole=True, traits=Trait.MOVES | Trait.TAKES_INDICES)
def index_copy(builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _assign(builder, x, _at_slices(builder, x, dim, index, source))


@operator(
    "index_fill.int_Scalar",
    "index_fill.int_Tensor",
    whole=True,
    traits=Trait.MOVES | Trait.TAKES_INDICES,
)
def index_fill(
    builder: Builder, x: Tensor, dim: int, index: Tensor, value: Tensor | float
) -> Tensor:
    values = _tensor_of(builder, value, x.dtype)
    return _assign(builder, x, _at_slices(builder, x, dim, index, values, from_end=True))


@operator("index_add", whole=True, traits=Trait.GROWS | Trait.TAKES_INDICES)
def index_add(
    builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float
) -> Tensor:
    if alpha != 1:
        source = builder.compute(source * cast(alpha, x.dtype), x.dtype)
    return _reduce_into(builder, x, _at_slices(builder, x, dim, index, source), "sum")


@operator("index_reduce", whole=True, traits=Trait.GROWS | Trait.TAKES_INDICES)
def index_reduce(
    builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, name: str, keep: bool
) -> Tensor:
    return _reduce_into(builder, x, _at_slices(builder, x, dim, index, source), name, keep)


def index_put(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    updates = _at_indices(builder, x, indices, values, from_end=True)
    return fold(builder, x, updates, Fold.SUM) if accumulate else assign(builder, x, updates)


@operator("put", whole=True, traits=Trait.ACCUMULATES | Trait.TAKES_INDICES)
def put(builder: Builder, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, values = builder.reshape(x, [x.numel]), builder.reshape(source, index.shape)
    return builder.reshape(index_put(builder, flat, [index], values, accumulate), x.shape)


def _numbers_under(builder: Builder, mask: Tensor) -> Tensor:
    """How many elements of the mask are set, up to and including each one."""
    flat = builder.reshape(builder.compute(mask, DType.BOOL, order=range(mask.rank)), [mask.numel])
    return builder.reshape(scan(builder, flat, 0, Reduction.SUM), mask.shape)


@operator("masked_scatter", whole=True, traits=Trait.MOVES)
def masked_scatter(builder: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shapes([x.shape, mask.shape])
    numbers = _numbers_under(builder, mask.expand(shape))
    problem = f"a mask selects more than the {source.numel} elements that it is given"
    at = builder.checked(call("maximum", numbers - 1, 0), numbers <= source.numel, problem)
    value = builder.take(builder.reshape(source, [source.numel]), [at])
    return builder.compute(where(mask, value, x), x.dtype, shape)
