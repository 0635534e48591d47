"""The tiles of the matrix-product kernels, and the choice among them."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.target import Features, Fragment, Quirk, Target
from vkdelegate.format.tuning import ProductCosts, ProductTile, Tuning
from vkdelegate.ir.tensor import ceil_div

DOT_BLOCK = 32  # how many elements of a quantized row share a scale
_SPARE_BYTES = (
    64  # of shared memory: a flag, and the arrays of one element that a shader does not use
)


class Arithmetic(Enum):
    """How a product runs without matrix units."""

    FLOATS = auto()
    WIDENED_HALVES = auto()  # in float32 too, but the operands are float16
    HALVES = auto()
    BYTES = auto()

    def tiles(self, tuning: Tuning) -> tuple[ProductTile, ...]:
        own = {Arithmetic.HALVES: tuning.half_tiles, Arithmetic.BYTES: tuning.dot_tiles}
        return own.get(self, tuning.portable_tiles)


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    has_windows: bool = False  # whether the rows of A are windows of an image
    may_reorder: bool = False  # whether B may be prepacked, for a tile that is not shared

    @property
    def flops(self) -> int:
        return 2 * self.batches * self.m * self.n * self.k

    def tile_count(self, tile: ProductTile) -> int:
        return self.batches * ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)


class Work(NamedTuple):
    """What a tiled launch does."""

    groups: int
    steps: int  # of each workgroup
    loaded_bytes: float  # in a step
    products: int  # likewise
    results: int  # of each workgroup
    partial_sums: int  # that another dispatch adds up
    window_loads: float = 0  # an invocation's loads in a step that look for the pixel under a tap


def cooperative_constants(
    tile: ProductTile, features: Features, b_is_k_by_n: bool
) -> dict[str, int] | None:
    """The shader's constants, or None if the device cannot run this tile."""
    assert features.fragment is not None
    height, spare = features.fragment.m, 8
    b_halves = tile.k * (tile.n + spare) if b_is_k_by_n else tile.n * (tile.k + spare)
    a_bytes, b_bytes = 2 * tile.m * (tile.k + spare), 2 * b_halves
    down = tile.m // tile.workers_m // height
    bytes_per_fragment_row = tile.workers_k * tile.workers_m * height * (tile.n + spare) * 4
    # Fewer passes are worth a little more shared memory than the operands need.
    room = min((a_bytes + b_bytes) * 5 // 4, features.max_shared_bytes)
    most = min(room // bytes_per_fragment_row, down)
    fragments = max((count for count in range(1, most + 1) if down % count == 0), default=1)
    operand_bytes = a_bytes + b_bytes * tile.shared
    size = tile.workers * features.subgroup_size
    fits = max(operand_bytes, fragments * bytes_per_fragment_row) <= features.max_shared_bytes
    if not fits or size > features.max_invocations or size % (tile.n // 4):
        return None
    return {
        "GROUP_SIZE": size,
        "SUBGROUPS_M": tile.workers_m,
        "SUBGROUPS_N": tile.workers_n,
        "SUBGROUPS_K": tile.workers_k,
        "PASS_FRAGMENTS": fragments,
        "B_IS_UNSHARED": not tile.shared,
    }


def portable_constants(
    tile: ProductTile, target: Target, arithmetic: Arithmetic
) -> dict[str, int] | None:
    features, tuning = target.features, target.tuning
    constants = {"GROUP_SIZE": tile.workers, "GRID_N": tile.workers_n}
    is_even = tile.m % tile.workers_m == tile.n % (4 * tile.workers_n) == tile.workers_m % 2 == 0
    if not is_even or tile.workers_k > 1 or tile.workers > features.max_invocations:
        return None
    is_float = arithmetic in (Arithmetic.FLOATS, Arithmetic.WIDENED_HALVES)
    if not tile.shared:
        is_one_block = (tile.k, tile.n, tile.transposed) == (4, 4 * tile.workers_n, False)
        return constants | {"UNSHARED": True} if is_float and is_one_block else None
    if tile.transposed:
        if not is_float or tile.m % (4 * tile.workers_m):
            return None
        shared_bytes = 8 * tile.k * (tile.m + tile.n + 4)
        constants["K_MAJOR"] = True
    elif arithmetic is Arithmetic.BYTES:
        shared_bytes = tile.k // DOT_BLOCK * (tile.m + tile.n + 1) * (DOT_BLOCK + 8)
        constants["UNROLLED"] = unrolled_chunks(tile.k, DOT_BLOCK, tuning)
    else:
        halves = arithmetic is Arithmetic.HALVES or (
            arithmetic is Arithmetic.WIDENED_HALVES and tuning.shares_halves
        )
        shared_bytes = (2 if halves else 4) * tile.k * (tile.m + tile.n + 2)
        constants |= {"SHARES_HALVES": halves, "UNROLLED": unrolled_chunks(tile.k, 4, tuning)}
    return constants if shared_bytes + _SPARE_BYTES <= features.max_shared_bytes else None


def unrolled_chunks(depth: int, chunk: int, tuning: Tuning) -> int:
    return gcd(depth // chunk, max(tuning.most_unrolled_depth // chunk, 1))


@lru_cache(maxsize=256)
def candidates(
    target: Target,
    cooperative: bool,
    b_is_k_by_n: bool,
    arithmetic: Arithmetic = Arithmetic.FLOATS,
) -> dict[ProductTile, dict[str, int]]:
    """The tiles that the device can run, each with its specialization constants."""
    features, tuning, found = target.features, target.tuning, {}
    chunk = 8 if cooperative else DOT_BLOCK if arithmetic is Arithmetic.BYTES else 4
    for tile in tuning.cooperative_tiles if cooperative else arithmetic.tiles(tuning):
        if cooperative and (unit := features.fragment):
            if not tile.shared and (b_is_k_by_n or not _holds_one_chunk(target, unit)):
                continue
            tile = scaled(tile, unit)
            constants = cooperative_constants(tile, features, b_is_k_by_n)
        else:
            constants = portable_constants(tile, target, arithmetic)
        row_chunks = max(tile.k, tile.n * b_is_k_by_n) // chunk
        if constants and tile.k % chunk == 0 and constants["GROUP_SIZE"] % row_chunks == 0:
            sizes = {"TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
            found[tile] = constants | sizes | {"B_IS_K_BY_N": b_is_k_by_n}
    return found


def _holds_one_chunk(target: Target, unit: Fragment) -> bool:
    """Whether an invocation has eight elements of a fragment of B. See glsl/fragment_order.comp."""
    is_even = Quirk.DEALS_FRAGMENTS_EVENLY in target.quirks
    return is_even and unit.n * unit.k == 8 * target.features.subgroup_size


def scaled(tile: ProductTile, unit: Fragment) -> ProductTile:
    """A tile for fragments of 16x16x16, with as many of these."""
    return replace(tile, m=tile.m * unit.m // 16, n=tile.n * unit.n // 16, k=tile.k * unit.k // 16)


@lru_cache(maxsize=4096)
def choose(
    problem: Problem,
    target: Target,
    cooperative: bool,
    b_is_k_by_n: bool,
    arithmetic: Arithmetic = Arithmetic.FLOATS,
) -> tuple[ProductTile, int]:
    """The tile, and into how many parts to split K, that should finish first."""
    tuning = target.tuning
    options = [
        (tile, splits)
        for tile in candidates(target, cooperative, b_is_k_by_n, arithmetic)
        if tile.shared or not cooperative or (problem.may_reorder and problem.k % tile.k == 0)
        for splits in tuning.splits
        if splits == tuning.splits[0]
        or (splits * tile.k <= problem.k and splits * problem.tile_count(tile) <= 4 * tuning.cores)
    ]
    if not options:
        raise UnsupportedError(f"the target {target.name!r} lists no tile that the device can run")
    return min(options, key=lambda each: estimate(problem, each, target, cooperative, b_is_k_by_n))


def estimate(
    problem: Problem,
    option: tuple[ProductTile, int],
    target: Target,
    cooperative: bool,
    b_is_k_by_n: bool = False,
) -> float:
    """The microseconds that a tile and a count of splits should take."""
    (tile, splits), tuning = option, target.tuning
    # A row that is shorter than a cache line wastes part of it.
    row_bytes = tile.k * (2 if cooperative else 4)
    charged = (row_bytes + max(row_bytes, tuning.cache_line_bytes)) / 2
    b_bytes = row_bytes if b_is_k_by_n else charged
    if cooperative and not tile.shared:  # each row of subgroups loads B, but only loads it
        b_bytes *= tile.workers_m / 2
    has_windows = problem.has_windows and cooperative
    invocations = tile.workers * target.features.subgroup_size
    work = Work(
        groups=problem.tile_count(tile) * splits,
        steps=ceil_div(ceil_div(problem.k, splits), tile.k),
        loaded_bytes=tile.m * charged + tile.n * b_bytes,
        products=tile.m * tile.n * tile.k,
        results=tile.m * tile.n,
        partial_sums=splits * problem.batches * problem.m * problem.n * (splits > 1),
        window_loads=tile.m * tile.k / 8 / invocations if has_windows else 0,
    )
    costs = tuning.cooperative_costs if cooperative else tuning.portable_costs
    return microseconds(work, resident_groups(tile, target, cooperative), costs, tuning)


def microseconds(work: Work, resident: int, costs: ProductCosts, tuning: Tuning) -> float:
    """With `resident` workgroups on a core at a time."""
    groups = ceil_div(work.groups, tuning.cores)  # on the busiest core
    step = costs.step + tuning.window_load_microseconds * work.window_loads
    busy = work.loaded_bytes / 1e3 * costs.loaded_kilobyte
    busy += work.products / 1e6 * costs.million_products
    time = ceil_div(groups, resident) * (costs.start + work.steps * step)
    time += groups * (work.steps * busy + work.results / 1e3 * costs.thousand_results)
    if work.partial_sums:
        time += tuning.dispatch_microseconds + work.partial_sums / 1e6 * costs.million_partial_sums
    return time


def resident_groups(tile: ProductTile, target: Target, cooperative: bool) -> int:
    """How many fit in a core's registers, roughly."""
    invocations = tile.workers * (target.features.subgroup_size if cooperative else 1)
    registers = 64 * invocations + 3 * tile.m * tile.n * tile.workers_k // 2
    return max(1, target.tuning.registers_per_core // registers)
