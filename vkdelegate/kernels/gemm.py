"""Launches matrix products, plain and over the windows of an image."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Features
from vkdelegate.format.tuning import ProductTile
from vkdelegate.ir.builder import Builder, halves
from vkdelegate.ir.chain import Flattened, sink_into
from vkdelegate.ir.expr import Expr, Shape
from vkdelegate.ir.push_constants import PushConstantDataInfo, pushed
from vkdelegate.ir.step import COUNTERS, MAX_BINDINGS, Step
from vkdelegate.ir.tensor import Place, Tensor, ceil_div, round_up
from vkdelegate.kernels import patches, tiles
from vkdelegate.kernels.launch import (
    dividends_below,
    group_size,
    power_of_two_above,
    team_constants,
    team_groups,
    with_subgroups,
)
from vkdelegate.kernels.operands import (
    dense_with_aligned_rows,
    is_half,
    is_ready,
    multiplies_in_half,
    room_like,
    row_strides,
    with_aligned_rows,
)
from vkdelegate.kernels.tiles import Arithmetic
from vkdelegate.kernels.window import Window, image_pieces, image_sizes

MATVEC_ROWS = 4  # up to this many rows, a product is bound by reading B
_SHADERS = {Arithmetic.HALVES: "gemm_portable.half", Arithmetic.BYTES: "gemm_dot"}


def multiply(builder: Builder, a: Tensor, b: Tensor, result: Tensor) -> None:
    """`result = a @ b`, for floats with two batch dimensions each, which may be of size 1."""
    is_matvec = a.shape[2] <= MATVEC_ROWS
    half = not is_matvec and multiplies_in_half(builder, a, b)
    chunk = 8 if half else 4
    b_is_k_by_n = (
        b.strides[3] == 1 and b.shape[3] % chunk == 0 and b.strides[2] != 1 and builder.fits(b)
    )
    b = b if b_is_k_by_n else b.transpose()
    b = _prepared(builder, b, chunk, half, result)
    if is_matvec:
        a = a.expand((*result.shape[:2], *a.shape[2:]))
    else:
        a = _prepared(builder, a, chunk, half, result)
    _multiply_pieces(builder, a, b if b_is_k_by_n else b.transpose(), result, half, b_is_k_by_n)


def _prepared(builder: Builder, operand: Tensor, chunk: int, half: bool, result: Tensor) -> Tensor:
    if not is_ready(operand, chunk, half):
        operand = builder.prepacked(with_aligned_rows, operand.unexpanded(2), chunk, half)
    return operand.expand((*result.shape[:2], *operand.shape[2:]))


def _multiply_pieces(
    builder: Builder, a: Tensor, b: Tensor, result: Tensor, half: bool, b_is_k_by_n: bool
) -> None:
    oversized = [
        (tensor, dims)
        for tensor, dims in ((a, (0, 1, 2)), (b, (0, 1, 3)), (result, (0, 1, 2, 3)))
        if not builder.fits(tensor)
    ]
    for tensor, dims in oversized:
        reach, dim = max(((tensor.shape[at] - 1) * tensor.strides[at], at) for at in dims)
        if not reach:
            continue
        for span in halves(result.shape[dim]):
            left, right = (
                a if dim == 3 else a.narrow(dim, *span),
                b if dim == 2 else b.narrow(dim, *span),
            )
            _multiply_pieces(builder, left, right, result.narrow(dim, *span), half, b_is_k_by_n)
        return
    b = b if b_is_k_by_n else b.transpose()
    if not half and a.shape[2] <= MATVEC_ROWS:
        _matvec(builder, a, b, result, b_is_k_by_n)
    else:
        depth = b.shape[2 if b_is_k_by_n else 3]
        _gemm(builder, a, b, result, depth, half, b_is_k_by_n, {}, image_sizes((), ()))


def convolve(builder: Builder, x: Tensor, weight: Tensor, size: Shape, window: Window) -> Tensor:
    """Convolves [batch, *image, groups, in] by [groups, out, *taps, in].

    The result is [batch, *size, groups * out].
    """
    half = multiplies_in_half(builder, x, weight)
    if half and weight.shape[0] == 1:
        shared = patches.convolve(builder, x.select(-2, 0), weight.select(0, 0), size, window)
        if shared is not None:
            return shared
    chunk = 8 if half else 4
    x = dense_with_aligned_rows(builder, x, chunk, half)
    weight = builder.prepacked(dense_with_aligned_rows, weight, chunk, half)
    (groups, channels), outputs = x.shape[-2:], weight.shape[1]
    filters = builder.reshape(weight, (1, groups, outputs, prod(weight.shape[2:])))
    result = builder.empty((x.shape[0], *size, groups * outputs), DType.FLOAT32)
    for image, target, geometry in image_pieces(builder, x, result, window):
        pixels = builder.reshape(image, (1, prod(image.shape[:-2]), groups, channels)).transpose(
            1, 2
        )
        rows = builder.reshape(target, (1, prod(target.shape[:-1]), groups, outputs)).transpose(
            1, 2
        )
        constants = geometry.constants | {"CHANNELS": channels}
        sizes = image_sizes(image.shape[1:-2], target.shape[1:-1])
        for operands in _filter_pieces(builder, pixels, filters, rows):
            _gemm(builder, *operands, filters.shape[3], half, False, constants, sizes)
    return result


def _filter_pieces(
    builder: Builder, pixels: Tensor, filters: Tensor, rows: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Cuts a convolution by group, then by filter, until the filters fit a binding."""
    _, groups, outputs, _ = filters.shape
    if builder.fits(filters) or groups * outputs == 1:
        yield pixels, filters, rows
    elif groups > 1:
        for span in halves(groups):
            yield from _filter_pieces(
                builder, *(each.narrow(1, *span) for each in (pixels, filters, rows))
            )
    else:
        for span in halves(outputs):
            yield from _filter_pieces(
                builder, pixels, filters.narrow(2, *span), rows.narrow(3, *span)
            )


def multiply_adapted(
    builder: Builder,
    a: Tensor,
    b: Tensor,
    result: Tensor,
    half: bool,
    adapt: Callable[[Step], Step],
    arithmetic: Arithmetic | None,
) -> None:
    """`result = a @ b.T`, by the launch that `adapt` makes of the plain one."""
    _gemm(
        builder, a, b, result, a.shape[3], half, False, {}, image_sizes((), ()), adapt, arithmetic
    )


def float_arithmetic(builder: Builder, are_halves: bool, b_is_k_by_n: bool = False) -> Arithmetic:
    """The fastest that the call allows and the device has."""
    if not are_halves:
        return Arithmetic.FLOATS
    is_allowed = builder.context.fast and builder.features.half_arithmetic
    if is_allowed and tiles.candidates(builder.target, False, b_is_k_by_n, Arithmetic.HALVES):
        return Arithmetic.HALVES
    return Arithmetic.WIDENED_HALVES


def _gemm(
    builder: Builder,
    a: Tensor,
    b: Tensor,
    result: Tensor,
    depth: int,
    cooperative: bool,
    b_is_k_by_n: bool,
    constants: dict[str, int],
    sizes: list[PushConstantDataInfo],
    adapt: Callable[[Step], Step] | None = None,
    arithmetic: Arithmetic | None = None,
) -> None:
    outer, inner, m, n = result.shape
    arithmetic = arithmetic or float_arithmetic(builder, is_half(a) and is_half(b), b_is_k_by_n)
    kind = builder.target, cooperative, b_is_k_by_n, arithmetic
    may_reorder = (
        cooperative and not (constants or adapt or b_is_k_by_n) and _may_reorder(builder, b)
    )
    problem = tiles.Problem(outer * inner, m, n, depth, bool(constants), may_reorder)
    tile, splits = tiles.choose(problem, *kind)
    if cooperative and not tile.shared:
        b = builder.prepacked(_in_fragment_order, b)
    split_length = round_up(ceil_div(depth, splits), tile.k)
    splits = ceil_div(depth, split_length)
    sums_apart = splits > 1 and not (cooperative and _finishes_itself(builder, problem, tile))
    target = builder.empty((splits, *result.shape), DType.FLOAT32) if sums_apart else result
    push = pushed(
        m=m, n=n, k=depth, split_length=split_length, batches=problem.batches, inner_batches=inner
    )
    words = [
        f"{tile.m}x{tile.n}x{tile.k}",
        "unshared" * (cooperative and not tile.shared),
        "convolution" * bool(constants),
        f"split {splits}" * (splits > 1),
    ]
    groups, tiling = problem.tile_count(tile) * splits, tiles.candidates(*kind)[tile]
    step = Step(
        "gemm_cooperative" if cooperative else _SHADERS.get(arithmetic, "gemm_portable"),
        groups,
        tiling | constants | dividends_below(max(groups, m if constants else 0)),
        [*push, row_strides("a", a), row_strides("b", b), *sizes],
        {"a": a, "b": b},
        sink=sink_into(target, target.rank - 1),
        variant=" ".join(filter(None, words)),
        flops=problem.flops,
    )
    if splits > 1 and not sums_apart:
        step.shader += ".split"
        step.constants["SPLITS"], step.scratch_bytes = splits, groups * tile.m * tile.n * 4
    if cooperative:
        step.with_source = _with_sourced_a
    builder.add(adapt(step) if adapt else step)
    if sums_apart:
        parts: list[Expr] = [target.select(0, split) for split in range(splits)]
        builder.write(result, sum(parts[1:], parts[0]))


def _may_reorder(builder: Builder, b: Tensor) -> bool:
    """Another kernel might want the weight as it is, which would then be held twice."""
    unit, (*_, n, k) = builder.features.fragment, b.shape
    is_whole = b.storage.place is Place.WEIGHT and b.numel == n * k == b.storage.count
    return bool(
        is_whole
        and b.is_contiguous
        and builder.work.is_only_use(b.storage)
        and unit
        and n % unit.n == 0
    )


def _in_fragment_order(builder: Builder, b: Tensor) -> Tensor:
    """The result has the shape of `b`, but only glsl/gemm/unshared.glsl can read it."""
    result, size = room_like(builder, b.shape, b), group_size(builder.features, 128)
    push = pushed(n=b.shape[2], k=b.shape[3])
    groups, constants = ceil_div(b.numel, 8 * size), {"GROUP_SIZE": size}
    builder.add(Step("fragment_order", groups, constants, push, {"weights": b}, {"result": result}))
    return result


def _finishes_itself(builder: Builder, problem: tiles.Problem, tile: ProductTile) -> bool:
    """Whether the launch can add up its splits. It must then run in one submission."""
    tuning = builder.tuning
    return (
        tile.m * tile.n <= tuning.largest_self_finishing_tile
        and problem.tile_count(tile) <= COUNTERS.count
        and problem.flops <= tuning.cores * tuning.work_per_core_and_submission
        and builder.features.max_buffers >= MAX_BINDINGS
        and builder.features.max_binding_bytes >= Features.max_binding_bytes
    )


def _with_sourced_a(step: Step) -> Step | None:
    """See glsl/gemm/sourced.glsl."""
    a, numbers = step.inputs["a"], {info.name: info.value for info in step.push}
    outer, inner, rows, length = a.shape
    pitch = power_of_two_above(length)
    if step.source or "scales" in step.inputs or outer * inner * rows * pitch >= 1 << 31:
        return None
    m, n, k = (int(numbers[name]) for name in "mnk")  # type: ignore[arg-type]
    strides = inner * rows * pitch, rows * pitch, pitch
    return replace(
        step,
        shader=f"{step.shader}.sourced",
        constants=step.constants | {"ROW_CHUNK_BITS": (pitch // 8).bit_length() - 1},
        push=[info for info in step.push if info.name != "a_strides"]
        + pushed(a_offset=0, a_strides=strides),
        inputs={"b": step.inputs["b"]},
        source=Flattened(a.shape, [a]).source(3).coalesced(),
        source_reads=ceil_div(n, step.constants["TILE_N"]) * ceil_div(m * k, rows * length),
        rounds_operands=a.storage.is_narrowed,
        with_source=None,
    )


def _matvec(builder: Builder, a: Tensor, b: Tensor, result: Tensor, b_is_k_by_n: bool) -> None:
    features, (outer, inner, rows, n), depth = builder.features, result.shape, a.shape[3]
    teams, blocks = outer * inner * ceil_div(n, 4), ceil_div(depth, 4)
    # As many members as fill the device, but at least enough for loads to coalesce.
    team = power_of_two_above(min(blocks, max(32, builder.tuning.filling_invocations // teams)))
    constants = team_constants(features, min(team, 32) if b_is_k_by_n else team, b_is_k_by_n)
    unroll = min(ceil_div(blocks, constants["TEAM_SIZE"]), 4)
    step = Step(
        with_subgroups("matvec", features),
        team_groups(constants, teams),
        constants | {"ROWS": rows, "B_IS_K_BY_N": b_is_k_by_n, "UNROLL": unroll},
        [*pushed(n=n, k=depth, batches=outer * inner, inner_batches=inner), row_strides("b", b)],
        {"b": b},
        source=builder.source(a, a.shape, 3),
        sink=sink_into(result, 3),
        source_reads=ceil_div(n, 4),
        flops=2 * result.numel * depth,
    )
    builder.add(step)
