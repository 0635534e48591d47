"""Fourier transforms of any length. Complex numbers are pairs here, along a last dimension of 2."""

from __future__ import annotations

from itertools import product
from math import isqrt, pi

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Operand, Position, as_float, call, positions, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Tensor, ceil_div
from vkdelegate.kernels.launch import group_size, power_of_two_above, power_of_two_below

_RADICES = (8, 4, 2, 13, 11, 7, 5, 3)
_MOST_PASSES = 6  # as many as glsl/fft.comp makes
_POINT_BYTES = 11  # in shared memory, with the gaps between them


def transform(builder: Builder, x: Tensor, inverse: bool, scale: float) -> Tensor:
    """From [..., n, 2] to the same shape."""
    order = [*(dim for dim in x.order if dim < x.rank - 1), x.rank - 1]
    is_huge = DType.FLOAT32.byte_size(x.numel) > builder.features.max_binding_bytes
    result = builder.empty(x.shape, DType.FLOAT32, None if is_huge else order)
    _transform_into(builder, x, result, inverse, scale)
    return result


def transform_real(builder: Builder, x: Tensor, scale: float) -> Tensor:
    """From [..., n] to the half of its spectrum that the other mirrors, [..., n // 2 + 1, 2]."""
    *rows, length = x.shape
    shape = (*rows, length // 2 + 1, 2)
    if _can_halve(builder, length):
        result = builder.empty(shape, DType.FLOAT32)
        _launch(builder, x.unflatten(-1, (length // 2, 2)), result, False, scale)
        return result
    whole = transform(builder, _paired(builder, x.unsqueeze(-1), 0.0), False, scale)
    *_, frequency, part = positions(shape)
    # Rounding must not leave an imaginary part where there is none: its sign would turn an angle.
    is_absent = call("equal", 2 * frequency % length, 0) & part
    return builder.compute(where(is_absent, 0.0, whole.narrow(-2, 0, shape[-2])), DType.FLOAT32)


def invert_to_real(builder: Builder, x: Tensor, length: int, scale: float) -> Tensor:
    """The reverse of `transform_real`."""
    rows = x.shape[:-2]
    if _can_halve(builder, length):
        result = builder.empty((*rows, length), DType.FLOAT32)
        _launch(builder, x, result.unflatten(-1, (length // 2, 2)), True, scale)
        return result
    return transform(builder, mirrored(builder, x, length), True, scale).select(-1, 0)


def mirrored(builder: Builder, half: Tensor, length: int) -> Tensor:
    """The whole spectrum of a real signal."""
    *rows, frequency, part = positions((*half.shape[:-2], length, 2))
    opposite = length - frequency
    value = builder.take(half, [*rows, call("minimum", frequency, opposite), part])
    imaginary = where(call("equal", 2 * frequency % length, 0), 0.0, value)
    imaginary = where(opposite < frequency, -value, imaginary)
    return builder.compute(where(part, imaginary, value), DType.FLOAT32)


def _transform_into(
    builder: Builder, x: Tensor, result: Tensor, inverse: bool, scale: float
) -> None:
    length = x.shape[-2]
    if not x.numel:
        return
    if _fits(builder, length):
        _launch(builder, x, result, inverse, scale)
    elif _radices(length) is None:
        _by_convolution(builder, x, result, inverse, scale)
    else:
        _in_two_steps(builder, x, result, inverse, scale)


def _in_two_steps(builder: Builder, x: Tensor, result: Tensor, inverse: bool, scale: float) -> None:
    """Takes the row for a matrix, and transforms its columns and then its rows."""
    length = x.shape[-2]
    height = next(size for size in range(isqrt(length), 0, -1) if length % size == 0)
    width = length // height
    columns = transform(builder, x.unflatten(-2, (height, width)).transpose(-3, -2), inverse, 1.0)
    matrix = columns.transpose(-3, -2)
    turns = Position(height, 0, 3) * Position(width, 1, 3)
    turned = _paired(builder, *_product(_parts(matrix), _root(turns, length, inverse)))
    target = result.unflatten(-2, (width, height)).transpose(-3, -2)
    _transform_into(builder, turned, target, inverse, scale)


def _by_convolution(
    builder: Builder, x: Tensor, result: Tensor, inverse: bool, scale: float
) -> None:
    """Bluestein's way, for a length with a large prime factor: a convolution with a chirp."""
    length = x.shape[-2]
    padded = min(odd * power_of_two_above(ceil_div(2 * length - 1, odd)) for odd in (1, 3, 5))

    def chirp(index: Expr, conjugated: bool) -> tuple[Expr, Expr]:
        return _root(index * index % (2 * length), 2 * length, inverse != conjugated)

    *rows, index, _ = positions((*x.shape[:-2], padded, 1))
    inside = call("minimum", index, length - 1)
    real, imaginary = (builder.take(x, [*rows, inside, part]) for part in (0, 1))
    signal = (
        where(index < length, e, 0.0) for e in _product((real, imaginary), chirp(index, False))
    )
    index = Position(padded, 0, 2)
    taps = chirp(call("minimum", index, padded - index), True)
    spectra = [
        _parts(transform(builder, _paired(builder, *each), False, 1.0)) for each in (signal, taps)
    ]
    filtered = _paired(builder, *_product(*spectra))
    convolved = transform(builder, filtered, True, scale / padded).narrow(-2, 0, length)
    parts = _product(_parts(convolved), chirp(Position(length, 0, 2), False))
    builder.write(result, where(Position(2), parts[1], parts[0]))


def _parts(pairs: Tensor) -> tuple[Expr, Expr]:
    return pairs.narrow(-1, 0, 1), pairs.narrow(-1, 1, 1)


def _paired(builder: Builder, real: Operand, imaginary: Operand) -> Tensor:
    value = where(Position(2), imaginary, real)
    return builder.compute(value, DType.FLOAT32, order=range(len(value.shape)))


def _product(left: tuple[Expr, Expr], right: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    (a, b), (c, d) = left, right
    return a * c - b * d, a * d + b * c


def _root(turns: Expr, length: int, inverse: bool) -> tuple[Expr, Expr]:
    """exp(∓2πi turns / length), for fewer turns than that. The smaller angle rounds less."""
    nearest = where(2 * turns < length, turns, turns - length)
    angle = as_float(nearest) * ((2 if inverse else -2) * pi / length)
    return call("cos", angle), call("sin", angle)


def _radices(length: int) -> list[int] | None:
    """One for each pass, or None if the length has a factor that no pass takes."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _most_points(builder: Builder) -> int:
    held = group_size(builder.features, 512) * builder.tuning.fft_points_per_invocation
    return min(held, power_of_two_below(builder.features.max_shared_bytes // _POINT_BYTES))


def _fits(builder: Builder, length: int) -> bool:
    radices = _radices(length)
    return radices is not None and len(radices) <= _MOST_PASSES and length <= _most_points(builder)


def _can_halve(builder: Builder, length: int) -> bool:
    return length % 2 == 0 and length > 2 and _fits(builder, length // 2)


def _is_interleaved(pairs: Tensor) -> bool:
    """Whether neighbouring rows are nearer in memory than neighbouring points."""
    steps = [step for size, step in zip(pairs.shape[:-2], pairs.strides) if size > 1 and step]
    return bool(steps) and steps[-1] < pairs.strides[-2]


def _passes(length: int, may_load: bool, may_store: bool) -> tuple[list[int], bool, bool]:
    """The fewest passes through shared memory, and whether loading and storing each make one."""
    choices = []
    for loads, stores in product({False, may_load}, {False, may_store}):
        rest, is_uneven = divmod(length, 4 ** (loads + stores))
        if not (loads or stores) or (length % 8 == 0 and rest > 1 and not is_uneven):
            choices.append((_radices(rest) or [], loads, stores))
    return min(choices, key=lambda choice: (len(choice[0]), choice[1] + choice[2], choice[1]))


def _constants(builder: Builder, x: Tensor, result: Tensor, inverse: bool) -> dict[str, int]:
    tuning, length = builder.tuning, min(x.shape[-2], result.shape[-2])
    interleaved, grown = [*map(_is_interleaved, (x, result))], result.shape[-2] - x.shape[-2]
    wanted = tuning.fft_points_per_group * (2 if any(interleaved) else 1)
    rows = max(min(wanted, _most_points(builder)) // max(length, 16), 1)
    size = max(power_of_two_above(ceil_div(rows * length, tuning.fft_points_per_invocation)), 32)
    radices, loads, stores = _passes(
        length, grown >= 0 and not interleaved[0], grown <= 0 and not interleaved[1]
    )
    return {
        "GROUP_SIZE": size,
        "LENGTH": length,
        "ROWS": rows,
        "RADICES": sum(radix << 4 * at for at, radix in enumerate(radices)),
        "HELD": max([8] + [ceil_div(rows * length // each, size) * each for each in radices]),
        "INVERSE": inverse,
        "FROM_REAL": grown > 0,
        "TO_REAL": grown < 0,
        "INTERLEAVED_SOURCE": interleaved[0],
        "INTERLEAVED_SINK": interleaved[1],
        "LOADS_IN_PASS": loads,
        "STORES_IN_PASS": stores,
    }


def _launch(builder: Builder, x: Tensor, result: Tensor, inverse: bool, scale: float) -> None:
    """A real signal is in pairs too, and its spectrum has one point more than it has pairs."""
    if not result.numel:
        return
    # In a tensor that exceeds a binding, a single strided row may do so too.
    if not builder.fits(x) and x.strides[-2] > 2:
        x = builder.copy(x)
    is_reachable = builder.fits(result) or result.is_contiguous
    target, rank = result if is_reachable else builder.empty(result.shape, result.dtype), x.rank - 2
    order = [*(dim for dim in x.order if dim < rank), rank, rank + 1]
    x, ordered = x.permute(order), target.permute(order)
    constants = _constants(builder, x, ordered, inverse)
    length = constants["LENGTH"]
    chains = builder.source(x, x.shape, rank), sink_into(ordered, rank)
    for source, sink in builder.pieces(rank, *chains):
        builder.add(
            Step(
                "fft",
                ceil_div(source.rows, constants["ROWS"]),
                constants,
                pushed(rows=source.rows, scale=float(scale)),
                source=source,
                sink=sink,
                variant=str(length),
                flops=5 * source.rows * length * (length - 1).bit_length(),
            )
        )
    if target is not result:
        builder.write(result, target)
