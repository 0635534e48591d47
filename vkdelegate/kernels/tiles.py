"""The tiles of the two matrix-product kernels, and the choice among them."""

from __future__ import annotations

from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

from vkdelegate.ir.features import Features
from vkdelegate.ir.tensor import ceil_div


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int


class Tile(NamedTuple):
    """What one workgroup computes, and its grid of workers: subgroups, or else invocations."""

    m: int
    n: int
    k: int
    workers_m: int
    workers_n: int
    workers_k: int = 1

    @property
    def workers(self) -> int:
        return self.workers_m * self.workers_n * self.workers_k

    def count(self, problem: Problem) -> int:
        return problem.batches * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)


class Costs(NamedTuple):
    """In microseconds."""

    step: float  # a step along K, for all the workgroups that are on a core together
    start: float  # the same for their start
    loaded_kilobyte: float
    million_products: float
    thousand_results: float
    million_partial_sums: float


# These tiles and costs are what benchmarks/tune.py and fit_tiles.py find on an H100.
# Cooperative tiles are for 16x16x16 fragments, and shrink with smaller ones.
COOPERATIVE_TILES = (
    Tile(128, 128, 64, 2, 2),
    Tile(128, 64, 64, 4, 2),
    Tile(64, 64, 64, 2, 2),
    Tile(32, 64, 128, 1, 2, 2),
    Tile(32, 32, 32, 2, 2),
    Tile(32, 32, 64, 2, 2),
    Tile(32, 32, 128, 2, 1, 4),
    Tile(32, 32, 256, 1, 1, 8),
    Tile(16, 32, 256, 1, 1, 8),
)
PORTABLE_TILES = (
    Tile(128, 128, 32, 16, 16),
    Tile(128, 64, 16, 16, 8),
    Tile(64, 32, 32, 16, 8),
    Tile(32, 32, 32, 16, 8),
)
_COOPERATIVE_COSTS = Costs(0.5357, 1.8086, 0.0041, 0.5154, 0.1328, 0.5578)
_PORTABLE_COSTS = Costs(0.3743, 2.0184, 0.0119, 5.4862, 0.1596, 0.184)
DISPATCH_MICROSECONDS = 3.0
_CORE_REGISTERS = 65536
_LINE_BYTES = 128

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


def cooperative_constants(
    tile: Tile, features: Features, b_is_k_by_n: bool
) -> dict[str, int] | None:
    """The shader's constants, or None if the device cannot run this tile."""
    assert features.fragment is not None
    height, spare = features.fragment.m, 8
    b_halves = tile.k * (tile.n + spare) if b_is_k_by_n else tile.n * (tile.k + spare)
    operand_bytes = 2 * (tile.m * (tile.k + spare) + b_halves)
    fragments = tile.m // tile.workers_m // height
    bytes_per_fragment_row = tile.workers_k * tile.workers_m * height * (tile.n + spare) * 4
    # Fewer passes are worth a little more shared memory than the operands need.
    room = min(operand_bytes * 5 // 4, features.max_shared_bytes)
    while fragments > 1 and fragments * bytes_per_fragment_row > room:
        fragments //= 2
    size = tile.workers * features.subgroup_size
    fits = max(operand_bytes, fragments * bytes_per_fragment_row) <= features.max_shared_bytes
    if not fits or size > features.max_invocations or size < tile.n // 4:
        return None
    return {
        "GROUP_SIZE": size,
        "SUBGROUPS_M": tile.workers_m,
        "SUBGROUPS_N": tile.workers_n,
        "SUBGROUPS_K": tile.workers_k,
        "PASS_FRAGMENTS": fragments,
    }


def portable_constants(tile: Tile, features: Features) -> dict[str, int] | None:
    shared_bytes = 4 * tile.k * (tile.m + tile.n + 2)
    if tile.workers > features.max_invocations or shared_bytes > features.max_shared_bytes:
        return None
    return {"GROUP_SIZE": tile.workers, "INVOCATIONS_N": tile.workers_n}


@cache
def candidates(
    features: Features, cooperative: bool, b_is_k_by_n: bool
) -> dict[Tile, dict[str, int]]:
    """The tiles that the device can run, each with its specialization constants."""
    found = {}
    for tile in COOPERATIVE_TILES if cooperative else PORTABLE_TILES:
        if cooperative and features.fragment:
            m, n, k = features.fragment
            scaled = tile._replace(m=tile.m * m // 16, n=tile.n * n // 16, k=tile.k * k // 16)
            constants = cooperative_constants(scaled, features, b_is_k_by_n)
        else:
            scaled, constants = tile, portable_constants(tile, features)
        row_chunks = max(scaled.k, scaled.n * b_is_k_by_n) // (8 if cooperative else 4)
        if constants and constants["GROUP_SIZE"] >= row_chunks:
            sizes = {"TILE_M": scaled.m, "TILE_N": scaled.n, "TILE_K": scaled.k}
            found[scaled] = constants | sizes | {"B_IS_K_BY_N": b_is_k_by_n}
    return found


@lru_cache(maxsize=4096)
def choose(
    problem: Problem, features: Features, cooperative: bool, b_is_k_by_n: bool
) -> tuple[Tile, int]:
    """The tile, and into how many parts to split K, that should finish first."""
    options = [
        (tile, splits)
        for tile in candidates(features, cooperative, b_is_k_by_n)
        for splits in SPLITS
        if splits == 1
        or (splits * tile.k <= problem.k and splits * tile.count(problem) <= 4 * features.cores)
    ]
    costs = costs_of(cooperative)
    times = [estimate(problem, each, features, cooperative, costs, b_is_k_by_n) for each in options]
    return options[times.index(min(times))]


def costs_of(cooperative: bool) -> Costs:
    return _COOPERATIVE_COSTS if cooperative else _PORTABLE_COSTS


def estimate(
    problem: Problem,
    option: tuple[Tile, int],
    features: Features,
    cooperative: bool,
    costs: Costs,
    b_is_k_by_n: bool = False,
) -> float:
    """The microseconds that a tile and a count of splits should take."""
    tile, splits = option
    steps = ceil_div(ceil_div(problem.k, splits), tile.k)
    groups = ceil_div(tile.count(problem) * splits, features.cores)  # on the busiest core
    rounds = ceil_div(groups, _resident_groups(tile, features, cooperative))
    # A row that is shorter than a cache line wastes part of it.
    row_bytes = tile.k * (2 if cooperative else 4)
    charged = (row_bytes + max(row_bytes, _LINE_BYTES)) / 2
    loaded = tile.m * charged + tile.n * (row_bytes if b_is_k_by_n else charged)
    work = loaded / 1e3 * costs.loaded_kilobyte + prod(tile[:3]) / 1e6 * costs.million_products
    time = rounds * (costs.start + steps * costs.step)
    time += groups * (steps * work + tile.m * tile.n / 1e3 * costs.thousand_results)
    if splits > 1:
        partial_sums = splits * problem.batches * problem.m * problem.n
        time += DISPATCH_MICROSECONDS + partial_sums / 1e6 * costs.million_partial_sums
    return time


def _resident_groups(tile: Tile, features: Features, cooperative: bool) -> int:
    """How many fit in a core's registers, roughly."""
    invocations = tile.workers * (features.subgroup_size if cooperative else 1)
    registers = 64 * invocations + 3 * tile.m * tile.n * tile.workers_k // 2
    return max(1, _CORE_REGISTERS // registers)
