"""Every tile of the product and attention kernels runs, and is right at ragged edges."""

from functools import partial

import pytest
import torch
from harness import check, rand, record
from torch.nn.functional import conv2d, max_pool2d, scaled_dot_product_attention

from vkdelegate.format.tuning import AttentionTile, Tuning
from vkdelegate.kernels import launch, tiles
from vkdelegate.vk.device import open_device

CASES = [(False, *each) for each in enumerate(Tuning.portable_tiles)]
CASES += [(True, *each) for each in enumerate(Tuning.cooperative_tiles)]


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
    assert name + " split 2" * (splits - 1) in kernels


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


def test_portable_attention(restrict):
    restrict(fragment=None)
    assert "attention_portable 16x32" in check_rising_attention()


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
