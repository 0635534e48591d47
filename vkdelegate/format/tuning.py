"""The choices that change a device's speed, and never what it can run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class ProductTile:
    """What one workgroup computes, and its grid of workers: subgroups, or else invocations."""

    m: int
    n: int
    k: int
    workers_m: int
    workers_n: int
    workers_k: int = 1
    # If not, each invocation reads its own operands. Then `k` is 4, and `n` is 4 * `workers_n`.
    # On matrix units it reads only its own weights, which are prepacked for that.
    shared: bool = True
    # Two copies of transposed operands, in floats. A worker's rows must be a multiple of four.
    transposed: bool = False

    @property
    def workers(self) -> int:
        return self.workers_m * self.workers_n * self.workers_k


@dataclass(frozen=True)
class ProductCosts:
    """What the parts of a tiled product take, in microseconds."""

    step: float  # a step along K, for all the workgroups that are on a core together
    start: float  # the same for their start
    loaded_kilobyte: float
    million_products: float
    thousand_results: float
    million_partial_sums: float


@dataclass(frozen=True)
class AttentionTile:
    """In fragments, the queries that each subgroup takes and the keys that each step takes."""

    subgroups: int
    queries: int
    keys: int
    # What it takes to repay a tile this large.
    least_keys: int = 0
    least_rows_per_core: int = 0
    widest_head: int = 256  # for the queries and the results to fit in registers


@dataclass(frozen=True)
class PortableAttentionTile:
    """A workgroup's queries, the keys of a step, and its grid of invocations over the scores."""

    queries: int
    keys: int
    workers_m: int
    workers_n: int
    depth: int  # how much of each query and key is in shared memory at a time
    widest_values: int = 256  # for the results to fit in registers
    # What it takes to repay a tile this large.
    least_rows_per_core: int = 0


# Products without matrix units, by the sums that an invocation holds: up to 64, 32 and 16.
LARGE_TILES = (
    ProductTile(128, 128, 16, 16, 16, transposed=True),
    ProductTile(128, 64, 16, 16, 8, transposed=True),
    ProductTile(64, 32, 32, 16, 8),
    ProductTile(32, 32, 32, 16, 8),
)
MEDIUM_TILES = (
    ProductTile(128, 64, 16, 16, 16),
    ProductTile(64, 64, 16, 8, 16),
    ProductTile(32, 32, 32, 16, 8),
)
SMALL_TILES = (
    ProductTile(64, 64, 16, 16, 16),
    ProductTile(64, 32, 16, 16, 8),
    ProductTile(32, 32, 16, 16, 8),
)
# For mobile GPUs whose shared memory is only their cache.
UNSHARED_TILES = (
    ProductTile(32, 32, 4, 8, 8, shared=False),
    ProductTile(16, 32, 4, 8, 8, shared=False),
)

# For matrix units whose fragments give an invocation eight weights. See glsl/gemm/unshared.glsl.
OWN_WEIGHT_TILES = (
    ProductTile(128, 128, 64, 1, 4, shared=False),
    ProductTile(96, 128, 64, 1, 4, shared=False),
    ProductTile(96, 128, 128, 1, 4, 2, shared=False),
    ProductTile(64, 64, 64, 1, 2, shared=False),
    ProductTile(48, 128, 64, 1, 4, shared=False),
    ProductTile(32, 64, 128, 1, 2, 2, shared=False),
)

# For convolutions on matrix units with 256 registers an invocation. `m` pixels are a block that is
# one fragment wide, and `k` counts channels.
PATCH_TILES = (
    ProductTile(256, 64, 16, 4, 1),
    ProductTile(192, 64, 16, 4, 1),
    ProductTile(128, 64, 16, 2, 2),
    ProductTile(256, 32, 16, 4, 1),
    ProductTile(128, 32, 32, 4, 1),
    ProductTile(64, 32, 32, 2, 2),
)

# For sums in float16, of which an invocation holds as many again. SMALL_TILES serve for those too.
LARGE_HALF_TILES = (
    ProductTile(128, 64, 64, 16, 8),
    ProductTile(64, 32, 32, 16, 8),
    ProductTile(32, 32, 32, 16, 8),
)
# For dot products of bytes, whose `k` is a multiple of 32.
LARGE_DOT_TILES = (
    ProductTile(128, 64, 128, 16, 16),
    ProductTile(64, 64, 128, 8, 16),
    ProductTile(32, 32, 128, 16, 8),
)
SMALL_DOT_TILES = (ProductTile(64, 64, 64, 16, 16), ProductTile(32, 32, 64, 16, 8))

# Attention without matrix units. An invocation of a small tile holds at most 16 results.
SMALL_ATTENTION_TILES = (
    PortableAttentionTile(32, 32, 16, 8, 16, widest_values=64, least_rows_per_core=32),
    PortableAttentionTile(16, 32, 16, 8, 32, widest_values=128),
    PortableAttentionTile(8, 64, 8, 16, 16),
)
LARGE_ATTENTION_TILES = (
    PortableAttentionTile(64, 128, 8, 16, 16, widest_values=128, least_rows_per_core=96),
    PortableAttentionTile(32, 64, 16, 16, 64, least_rows_per_core=16),
    PortableAttentionTile(16, 32, 16, 8, 64, widest_values=128),
    PortableAttentionTile(8, 64, 8, 16, 16),
)


@dataclass(frozen=True)
class ProjectionLayout:
    group_size: int
    team_size: int
    most_turns: int  # chunks of each column that a member of a team has in flight


@dataclass(frozen=True)
class Tuning:
    """The defaults were measured on an H100, in the way that `vkdelegate tune` measures."""

    # The device.
    cores: int = 16  # how many workgroups it takes to occupy it
    invocations_per_core: int = 1024  # roughly what it takes to hide memory latency
    registers_per_core: int = 65536
    cache_line_bytes: int = 128
    dispatch_microseconds: float = 3.0
    folds_sizes: bool = False  # into the pipelines. See compiler/folding.py.
    least_lent_bytes: int = 512 << 10  # a smaller result is copied faster than it is lent

    # Products. Cooperative tiles are for 16x16x16 fragments, and shrink with smaller ones.
    cooperative_tiles: tuple[ProductTile, ...] = (
        ProductTile(128, 128, 64, 2, 2),
        ProductTile(96, 128, 64, 2, 2),
        ProductTile(128, 64, 64, 4, 2),
        ProductTile(128, 32, 64, 4, 1),
        ProductTile(64, 64, 64, 2, 2),
        ProductTile(32, 64, 128, 1, 2, 2),
        ProductTile(32, 32, 32, 2, 2),
        ProductTile(32, 32, 64, 2, 2),
        ProductTile(32, 32, 128, 2, 1, 4),
        ProductTile(32, 32, 256, 1, 1, 8),
        ProductTile(16, 32, 256, 1, 1, 8),
    )
    patch_tiles: tuple[ProductTile, ...] = ()  # see glsl/convolution_patches.comp
    portable_tiles: tuple[ProductTile, ...] = LARGE_TILES
    # Float16 operands stay so in shared memory: half the room and traffic, but more conversions.
    shares_halves: bool = False
    most_unrolled_depth: int = 128  # along K. Less of it leaves a compiler fewer loads to hoard.
    # For precision="fast". Leave them empty where that arithmetic is no faster than float32.
    half_tiles: tuple[ProductTile, ...] = LARGE_HALF_TILES
    dot_tiles: tuple[ProductTile, ...] = LARGE_DOT_TILES
    cooperative_costs: ProductCosts = ProductCosts(0.5357, 1.8086, 0.0041, 0.5154, 0.1328, 0.5578)
    portable_costs: ProductCosts = ProductCosts(0.4862, 2.5301, 0.0091, 3.7427, 0.1018, 0.2141)
    patch_costs: ProductCosts = ProductCosts(0.1608, 2.939, 0.0202, 0.2802, 0.1004, 1.6047)
    window_load_microseconds: float = 0.05  # in a step, for each of an invocation's loads
    splits: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 12, 16)  # of K. The first is always an option.
    largest_self_finishing_tile: int = 32 * 32  # beyond it, another dispatch adds up the splits
    lean_integer_products: bool = False  # an invocation holds half the sums and half the loads

    # Products with a few rows.
    projection_layout: ProjectionLayout | None = None  # None lets it follow from the sizes
    most_projected_rows: int = 4  # whose sums are in registers during one pass over the weights
    most_projection_turns: int = 4  # see ProjectionLayout
    # The same on matrix units, up to a fragment's height of rows.
    least_fragment_rows: int = 5
    least_int4_fragment_rows: int = 3  # sooner, since arithmetic and not memory bounds those
    fragment_run: int = 8  # the chunks of a column that neighbouring invocations load
    most_fragments_across: int = 2  # whose weights are in a subgroup's registers at once
    fragment_invocations_per_core: int = 512

    # Attention. The first tile that suits is taken.
    attention_tiles: tuple[AttentionTile, ...] = (
        AttentionTile(4, 2, 2, least_keys=512, least_rows_per_core=256),
        AttentionTile(4, 1, 4, least_keys=512, least_rows_per_core=32),
        AttentionTile(4, 1, 2, least_rows_per_core=16),
        AttentionTile(2, 1, 2),
        AttentionTile(1, 1, 2),
    )
    portable_attention_tiles: tuple[PortableAttentionTile, ...] = LARGE_ATTENTION_TILES
    keys_for_two_loops: int = 512  # enough to repay a second loop, for tiles that hide no key
    cached_keys_per_split: int = 1024  # what a workgroup gets through in the time of a dispatch
    crossed_keys_per_split: int = 256  # the same for an encoder's cache, which is usually full
    most_cache_splits: int = 8
    most_head_weight_bytes: int = 0  # up to which a workgroup projects its head's query
    least_tiled_queries: int = 32  # from here on, sharing cached keys is worth fewer workgroups

    # 3x3 convolutions without matrix units. See kernels/winograd.py.
    least_winograd_channels: int = 256
    least_winograd_blocks: int = 128  # of 2x2 results. Fewer do not repay the larger filters.

    # 3x3 convolutions after doubling an image. See kernels/doubled.py.
    least_doubled_products: int = 1 << 25  # its pixels before, times both counts of channels

    # Grouped and depthwise convolutions.
    least_group_width: int = 32  # channels. On matrix units, narrower groups are joined.
    depthwise_strip: int = 4  # the neighbouring pixels that share their loads
    least_taps_for_strips: int = 16
    most_strips_for_teams: int = 256  # on a core. With fewer, each row of taps gets an invocation.

    # Rows.
    quads_when_crowded: int = 4  # of a norm's row, for each invocation, where rows fill the device
    quads_when_idle: int = 1
    most_held_quads: int = 8  # of a norm's row or of cached values, in an invocation's registers
    longest_serial_run: int = 128  # elements that an invocation reduces before a second pass pays
    least_transposed_side: int = 16  # for going through shared memory to pay

    # Fourier transforms.
    fft_points_per_invocation: int = 8  # in registers, during a pass
    fft_points_per_group: int = 1024  # shorter rows share a workgroup

    # Fusion.
    free_recomputation: int = 1 << 22  # instructions that run in the time of a dispatch
    free_product_recomputation: int = 1 << 25  # the same within a product, which waits for memory
    free_scattered_accesses: int = 1 << 13  # elements that may be accessed in a slow pattern

    # Scheduling. Moving work earlier keeps its result alive, so only small work moves, and not far.
    most_stages_earlier: int = 6
    most_moved_bytes: int = 4 << 20
    most_per_stage: int = 16
    work_per_core_and_submission: float = 4e9  # floating-point operations; a watchdog bounds it

    @property
    def filling_invocations(self) -> int:
        """How many it takes to keep the whole device busy."""
        return self.cores * self.invocations_per_core
