"""The tiles of the two matrix-product kernels, and the choice among them."""

from __future__ import annotations

from functools import cache, lru_cache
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
    copies: int = 1
    prefetch: int = 1

    @property
    def workers(self) -> int:
        return self.workers_m * self.workers_n * self.workers_k

    def count(self, problem: Problem) -> int:
        return problem.batches * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)


# For 16x16x16 fragments; tiles shrink with smaller ones.
COOPERATIVE_TILES = (
    Tile(128, 128, 32, 2, 2, copies=2),
    Tile(64, 64, 64, 2, 2),
    Tile(32, 64, 128, 2, 2, 2),
    Tile(32, 32, 128, 2, 2, 2),
    Tile(64, 32, 32, 4, 1),
)

PORTABLE_TILES = (
    Tile(128, 128, 16, 16, 16),
    Tile(64, 64, 16, 8, 16),
    Tile(32, 32, 32, 16, 8),
)

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


def cooperative_constants(
    tile: Tile, features: Features, b_is_k_by_n: bool
) -> dict[str, int] | None:
    """The shader's constants, or None if the device cannot run this tile."""
    assert features.fragment is not None
    height, spare = features.fragment.m, 8
    b_halves = tile.k * (tile.n + spare) if b_is_k_by_n else tile.n * (tile.k + spare)
    operand_bytes = 2 * tile.copies * (tile.m * (tile.k + spare) + b_halves)
    fragments = tile.m // tile.workers_m // height
    bytes_per_fragment_row = tile.workers_k * tile.workers_m * height * (tile.n + 4) * 4
    while fragments > 1 and fragments * bytes_per_fragment_row > min(
        operand_bytes, features.max_shared_bytes
    ):
        fragments //= 2
    size = tile.workers * features.subgroup_size
    fits = max(operand_bytes, fragments * bytes_per_fragment_row) <= features.max_shared_bytes
    if not fits or size > features.max_invocations or size < max(tile.n // 4, tile.k // 8):
        return None
    return {
        "GROUP_SIZE": size,
        "SUBGROUPS_M": tile.workers_m,
        "SUBGROUPS_N": tile.workers_n,
        "SUBGROUPS_K": tile.workers_k,
        "COPIES": tile.copies,
        "PREFETCH": tile.prefetch,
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
        if constants:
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
        for splits in _SPLITS
        if splits == 1
        or (splits * tile.k <= problem.k and splits * tile.count(problem) <= 4 * features.cores)
    ]
    return min(
        options, key=lambda option: _microseconds(problem, *option, features.cores, cooperative)
    )


def _microseconds(
    problem: Problem, tile: Tile, splits: int, cores: int, cooperative: bool
) -> float:
    steps = ceil_div(ceil_div(problem.k, splits), tile.k)
    groups_per_core = ceil_div(tile.count(problem) * splits, cores)
    loads = (tile.m + tile.n) * tile.k * (2 if cooperative else 4) / 50e3
    products = tile.m * tile.n * tile.k / (1.5e6 if cooperative else 1.5e5)
    step = max(0.4, groups_per_core * max(loads, products))
    return steps * step + (3.5 if splits > 1 else 0)
