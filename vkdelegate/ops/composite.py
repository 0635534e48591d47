"""What float64 and complex tensors share: how they are converted, made, moved and rounded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder, order_of_operands
from vkdelegate.ir.expr import Expr, Position, as_expr, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Bounded, Padded, cut
from vkdelegate.kernels.float64 import Double, bits_of
from vkdelegate.ops.arguments import as_tensor
from vkdelegate.ops.promotion import Scalar, result_type
from vkdelegate.ops.table import apply, for_complex, for_float64, traits_of
from vkdelegate.ops.traits import Trait

# Where a call that only moves elements takes them from, if those may be numbers or integers.
_SOURCES = {
    "aten.cat": (0,),
    "aten.where": (1, 2),
    "aten.copy": (0, 1),
    "aten.constant_pad_nd": (0, 2),
    "aten.pad": (0, 3),
    "aten.masked_fill": (0, 2),
    "aten.index_fill": (0, 3),
    "aten.scatter": (0, 3),
}
_OF_TRUTH = (
    "logical_not logical_and logical_or logical_xor any any.dim any.dims all all.dim all.dims "
    "nonzero nonzero_static"
)
_PROMOTING = ("aten.cat", "aten.where")
_NARROWER = {DType.FLOAT64: DType.FLOAT32, DType.COMPLEX128: DType.COMPLEX64}
_WIDER = {narrow: wide for wide, narrow in _NARROWER.items()}


def convert(builder: Builder, x: Scalar, dtype: DType) -> Tensor:
    if isinstance(x, Tensor) and x.dtype is dtype:
        return x
    if isinstance(x, Tensor) and x.dtype.is_complex:
        if dtype.is_complex:
            return Tensor.from_pairs(convert(builder, x.pairs, dtype.part))
        if dtype is DType.BOOL:
            real, imaginary = (convert(builder, part, dtype) for part in x.parts)
            return builder.compute(real | imaginary, dtype)
        return convert(builder, x.parts[0], dtype)
    if dtype.is_complex:
        return joined(builder, convert(builder, x, dtype.part), convert(builder, 0, dtype.part))
    if DType.FLOAT64 in (dtype, getattr(x, "dtype", None)):
        return Double.of(builder, x).to(dtype)
    return as_tensor(builder, as_expr(x), dtype)


def joined(builder: Builder, real: Tensor, imaginary: Tensor) -> Tensor:
    """The complex tensor of these parts, which broadcast. A view, if they are a view's parts."""
    if imaginary.identity == real.restride(real.shape, real.strides, 1).identity:
        return Tensor.from_pairs(real.restride((*real.shape, 2), (*real.strides, 1)))
    return interleaved(builder, *(part.lanes.unsqueeze(-1) for part in (real, imaginary)))


def interleaved(builder: Builder, real: Expr, imaginary: Expr) -> Tensor:
    """The same from the parts' lanes, each with one more dimension of size 1."""
    value = where(Position(2), imaginary, real)
    dtype, rank = DType.COMPLEX64 if value.is_float else DType.COMPLEX128, len(value.shape) - 1
    order = order_of_operands(real + imaginary, (*value.shape[:-1], 1)) or range(rank)
    result = builder.empty(value.shape[:-1], dtype, [dim for dim in order if dim < rank])
    builder.write(result.lanes, value)
    return result


def mapped(arguments: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(arguments, tuple | list):
        return tuple(mapped(each, change) for each in arguments)
    return change(arguments)


def is_inexact(argument: object) -> bool:
    """Whether it is a tensor of floats or of complex numbers."""
    return isinstance(argument, Tensor) and (argument.is_float or argument.dtype.is_composite)


def tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    flat = (x for each in arguments for x in (each if isinstance(each, tuple | list) else [each]))
    return [each for each in flat if isinstance(each, Tensor)]


def only_moves(op: str, arguments: Sequence[Any]) -> bool:
    traits = traits_of(op)
    overwrites = Trait.ACCUMULATES in traits and not arguments[3]
    return op.startswith("aten.") and (overwrites or bool(traits & (Trait.VIEW | Trait.MOVES)))


def move(builder: Builder, op: str, arguments: Sequence[Any]) -> list[Bounded]:
    """Lowers a call that only moves elements: on the bits of float64, or on each complex part."""
    function = ".".join(op.split(".")[:2])
    floats = [at for at, each in enumerate(arguments) if is_inexact(each)]
    places = [at for at in _SOURCES.get(function, floats) if arguments[at] is not None]
    values = tensors_in([arguments[at] for at in places])
    dtype = result_type(*values) if function in _PROMOTING else values[0].dtype

    def moved(part: int) -> list[Padded]:
        def lanes(value: Scalar) -> Scalar:
            if not isinstance(value, Tensor):
                number = 0.0 if part else value
                return bits_of(number) if dtype.is_double else number
            value = convert(builder, value, dtype)
            return (value.parts[part] if dtype.is_complex else value).lanes

        given = [mapped(x, lanes) if at in places else x for at, x in enumerate(arguments)]
        return list(map(Padded.of, apply(builder, op, given)))

    results = []
    for parts in zip(*map(moved, range(1 + dtype.is_complex))):
        real, *imaginary = (Tensor.from_lanes(each.tensor, dtype.part) for each in parts)
        results.append(
            cut(joined(builder, real, *imaginary) if imaginary else real, parts[0].sizes)
        )
    return results


def narrowed(builder: Builder, argument: Any) -> Any:
    """With float32 in place of float64."""
    if isinstance(argument, Tensor):
        return convert(builder, argument, _NARROWER.get(argument.dtype, argument.dtype))
    return _NARROWER.get(argument, argument) if isinstance(argument, DType) else argument


def in_float32(builder: Builder, op: str, arguments: Sequence[Any]) -> list[Any]:
    """Lowers a call that float64 has no rule for. Export reports these, or leaves them out."""
    asked = [x for x in arguments if isinstance(x, DType) and (x.is_float or x.is_composite)]
    floats = list(filter(is_inexact, tensors_in(arguments)))
    is_double = (asked[-1] if asked else result_type(*floats)).is_double
    builder.work.rounds_float64 |= is_double
    results = apply(builder, op, mapped(arguments, lambda each: narrowed(builder, each)))
    return [
        convert(builder, each, _WIDER[each.dtype])
        if is_double and isinstance(each, Tensor) and each.dtype in _WIDER
        else each
        for each in results
    ]


@for_complex("_to_copy")
@for_float64("_to_copy")
def to_copy(builder: Builder, x: Tensor, dtype: DType | None, *placement: object) -> Tensor:
    return x if dtype is None else convert(builder, x, dtype)


def _register_fill(name: str, place: int | None, number: float = 0.0) -> None:
    @for_complex(name)
    @for_float64(name)
    def fill(builder: Builder, *arguments: Any) -> Tensor:
        """The call is first made on booleans, whose steps nothing reads, to learn its shape."""

        def boolean(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return builder.empty(argument.shape, DType.BOOL)
            return DType.BOOL if isinstance(argument, DType) else argument

        types = [x for x in arguments if isinstance(x, DType)]
        dtype = types[0] if types else tensors_in(arguments)[0].dtype
        (pattern,) = apply(builder, f"aten.{name}", mapped(arguments, boolean))
        value = number if place is None else arguments[place]
        return convert(builder, value, dtype).expand(pattern.shape)


def _register_truth(name: str) -> None:
    @for_complex(name)
    @for_float64(name)
    def lower(builder: Builder, *arguments: Any) -> list[Any]:
        truths = [convert(builder, x, DType.BOOL) if is_inexact(x) else x for x in arguments]
        return apply(builder, f"aten.{name}", truths)


for _name in _OF_TRUTH.split():
    _register_truth(_name)
for _name in ("ones", "ones_like", "new_ones"):
    _register_fill(_name, None, 1.0)
for _name in ("zeros", "zeros_like", "new_zeros", "empty_like", "new_empty"):
    _register_fill(_name, None)
for _name in ("empty.memory_format", "empty_strided", "empty_permuted"):
    _register_fill(_name, None)
for _name in ("full", "full_like", "fill.Scalar", "fill.Tensor"):
    _register_fill(_name, 1)
_register_fill("new_full", 2)
_register_fill("scalar_tensor", 0)
