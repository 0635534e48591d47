"""Every tile of the product and attention kernels runs, and is right at ragged edges."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from harness import assert_matches, check, rand, record
from torch.nn.functional import conv2d, linear, max_pool2d, scaled_dot_product_attention
from torchao import quantization  # noqa: F401 (it defines the operators)

from vkdelegate.compiler.targets import FAMILIES
from vkdelegate.format import tuning
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import AttentionTile, ProductTile, Tuning
from vkdelegate.kernels import attention, launch, tiles
from vkdelegate.vk.device import open_device

PORTABLE = {*tuning.LARGE_TILES, *tuning.MEDIUM_TILES, *tuning.SMALL_TILES, *tuning.UNSHARED_TILES}
PORTABLE |= {tile for family in FAMILIES.values() for tile in family.tuning.portable_tiles}
COOPERATIVE = {tile for family in FAMILIES.values() for tile in family.tuning.cooperative_tiles}
COOPERATIVE -= set(tuning.OWN_WEIGHT_TILES)  # tests/compiler/test_folding.py runs those
CASES = [(False, *each) for each in enumerate(sorted(PORTABLE))]
CASES += [(True, *each) for each in enumerate(sorted(COOPERATIVE))]


@pytest.mark.parametrize(("half", "position", "tile"), CASES, ids=str)
def test_product(request, retune, half, position, tile):
    if half:
        request.getfixturevalue("matrix_units")
    is_k_by_n, splits = position % 3 > 0, 1 + position % 2
    retune(cooperative_tiles=(tile,), portable_tiles=(tile,), splits=(splits,))
    if not (usable := list(tiles.candidates(open_device().target, half, is_k_by_n))):
        pytest.skip("the device cannot run this tile")
    b = rand(552, 136) if is_k_by_n else rand(136, 552)
    kernels = check(lambda a, b: a @ (b if is_k_by_n else b.t()), rand(137, 552), b, half=half)
    name = f"gemm_{'cooperative' if half else 'portable'} {usable[0].m}x{usable[0].n}x{usable[0].k}"
    # A small tile adds up its own splits, in a variant of the shader.
    assert name + " split 2" * (splits - 1) in [each.replace(".split", "") for each in kernels]


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("UNSHARED", {"portable_tiles": tuning.UNSHARED_TILES[:1]}),
        ("K_MAJOR", {"portable_tiles": (ProductTile(64, 32, 16, 16, 8, transposed=True),)}),
        (
            "SHARES_HALVES",
            {
                "portable_tiles": tuning.SMALL_TILES[1:],
                "shares_halves": True,
                "most_unrolled_depth": 4,
            },
        ),
    ],
)
def test_every_kind_of_operand_in_every_form(restrict, retune, form, changes):
    restrict(fragment=None)
    retune(splits=(2,), **changes)
    codes = torch.randint(-128, 128, (42, 96), dtype=torch.int8)
    scales = torch.rand(42, 3).half().float() / 64

    def products(image, filters, a, b):
        weights = torch.ops.torchao.dequantize_affine(
            codes, [1, 32], scales, None, torch.int8, output_dtype=a.dtype
        )
        return conv2d(image, filters, padding=1), a @ b, linear(a, weights)

    operands = rand(2, 12, 9, 7), rand(10, 12, 3, 3), rand(37, 96), rand(96, 44)
    inputs = [each.half() for each in operands]
    check(products, *inputs, half=True, tolerance=2e-3)
    nodes = record(products, inputs, half=True).compute_graph([x.numpy() for x in inputs]).nodes
    steps = [node.step for node in nodes if node.kernel.startswith("gemm_portable")]
    assert [step.constants[form] for step in steps] == [True] * 3
    assert any(step.shader.endswith(".packed") for step in steps)


def test_a_deep_product_with_few_tiles_is_split(retune):
    retune(cores=128)
    assert any("split" in kernel for kernel in check(torch.mm, rand(8, 16384), rand(16384, 8)))


def check_rising_attention():
    query, key, value = (rand(1, 1, 150, 24).half().float() for _ in range(3))
    query[:, :, ::9] *= 16  # so that the reference rises along the way
    return check(scaled_dot_product_attention, query, key, value, half=True)


@pytest.mark.parametrize(
    ("tile", "conversions"),
    [(tile, True) for tile in Tuning.attention_tiles]
    + [(tile, False) for tile in Tuning.attention_tiles if tile.queries == 1],
    ids=str,
)
def test_cooperative_attention(restrict, retune, matrix_units, tile, conversions):
    if conversions and not open_device().target.features.fragment_conversions:
        pytest.skip("the device converts no fragments")
    restrict(fragment_conversions=conversions)
    retune(attention_tiles=(AttentionTile(tile.subgroups, tile.queries, tile.keys),))
    size = f"{tile.subgroups * tile.queries * matrix_units.m}x{tile.keys * matrix_units.n}"
    assert f"attention_cooperative{'.conversions' * conversions} {size}" in check_rising_attention()


@pytest.mark.parametrize(
    "tile", dict.fromkeys(tuning.LARGE_ATTENTION_TILES + tuning.SMALL_ATTENTION_TILES), ids=str
)
def test_portable_attention(restrict, retune, tile):
    restrict(fragment=None)
    retune(portable_attention_tiles=(replace(tile, least_rows_per_core=0),))
    if not attention.portable_tiling(open_device().target, 1, 150, 24, 24):
        pytest.skip("the device cannot run this tile")
    assert f"attention_portable {tile.queries}x{tile.keys}" in check_rising_attention()


@pytest.mark.parametrize("tiles", [tuning.LARGE_ATTENTION_TILES, tuning.SMALL_ATTENTION_TILES])
def test_some_attention_tile_suits_every_head_on_every_device(tiles):
    target, widths = Target().with_tuning(portable_attention_tiles=tiles), range(1, 257, 5)
    assert all(attention.portable_tiling(target, 1, 1, *each) for each in product(widths, widths))


@pytest.mark.parametrize(("width", "value_width"), [(84, 100), (256, 12)])
def test_portable_attention_hides_later_keys_in_ragged_slices(restrict, retune, width, value_width):
    restrict(fragment=None)
    retune(cores=1)
    query, key, value = rand(1, 2, 150, width), rand(1, 2, 150, width), rand(1, 2, 150, value_width)
    attend = partial(scaled_dot_product_attention, is_causal=True)
    expected = attend(query, key, value)
    key[:, :, 140, -1] = expected[:, :, 140:] = torch.nan
    (found,) = record(attend, [query, key, value]).run([x.numpy() for x in (query, key, value)])
    assert_matches(torch.from_numpy(found), expected)


@pytest.mark.parametrize("keys", [512, 531])
@pytest.mark.parametrize("hidden", ["nothing", "the future", "by a mask"])
def test_long_attention(retune, matrix_units, keys, hidden):
    retune(cores=1)
    mask = rand(300, keys) if hidden == "by a mask" else None
    attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=hidden == "the future")
    kernels = check(attend, *[rand(1, 1, rows, 8) for rows in (300, keys, keys)], half=True)
    assert any(kernel.endswith(" long") for kernel in kernels)


@pytest.mark.parametrize(("height", "width"), [(1023, 1025), (349525, 3), (1025, 1025)])
def test_positions_are_exact_on_both_sides_of_the_limit_for_dividing_by_floats(height, width):
    image = torch.arange(height * width).float().view(1, 1, height, width)
    pool = partial(max_pool2d, kernel_size=(1, 3), stride=1, padding=(0, 1))
    check(pool, image, tolerance=0)
    nodes = record(pool, [image]).compute_graph([image.numpy()]).nodes
    (constants,) = [node.step.constants for node in nodes if node.kernel == "pool"]
    assert constants["SMALL_DIVIDENDS"] == (height * width <= 1 << 20)


@pytest.mark.parametrize("half", [False, True])
def test_kernels_that_divide_by_integers(monkeypatch, half):
    monkeypatch.setattr(launch, "_MOST_SMALL_DIVIDENDS", 0)
    check(conv2d, rand(2, 8, 9, 11), rand(24, 8, 3, 3), half=half)
    check(torch.matmul, rand(2, 3, 40, 24), rand(2, 3, 24, 40), half=half)
    check(scaled_dot_product_attention, *[rand(2, 3, 40, 8) for _ in range(3)], half=half)


def test_rows_use_subgroups_where_there_are_any(level):
    suffix = ".subgroups" if open_device().target.features.subgroup_size else ""
    kernels = check(lambda x, w: (x.softmax(1), x.sum(1), x @ w), rand(3, 200), rand(200, 8))
    assert {name + suffix for name in ("normalize", "reduce", "matvec")} <= {
        each.split()[0] for each in kernels
    }
