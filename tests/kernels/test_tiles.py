"""Every tile of the product and attention kernels runs, and is right at ragged edges."""

from functools import partial

import pytest
import torch
from harness import check, rand, record
from torch.nn.functional import conv2d, max_pool2d, scaled_dot_product_attention

from vkdelegate.kernels import attention, launch, tiles
from vkdelegate.vk.device import open_device

CASES = [(False, at) for at in range(len(tiles.PORTABLE_TILES))]
CASES += [(True, at) for at in range(len(tiles.COOPERATIVE_TILES))]


@pytest.mark.parametrize(("half", "position"), CASES)
def test_product(monkeypatch, kernel_for, half, position):
    used = []

    def choose(problem, features, cooperative, b_is_k_by_n):
        usable = list(tiles.candidates(features, cooperative, b_is_k_by_n))
        used.append(usable[position % len(usable)])
        return used[-1], 1 + position % 2

    monkeypatch.setattr(tiles, "choose", choose)
    right = torch.mm if position % 3 else lambda a, b: a @ b.t()
    kernels = check(
        right, rand(137, 552), rand(*(552, 136)[:: 1 if position % 3 else -1]), half=half
    )
    name = f"{kernel_for('gemm', half)} {used[0].m}x{used[0].n}x{used[0].k}"
    assert name + " split 2" * (position % 2) in kernels


def test_a_deep_product_with_few_tiles_is_split(restrict):
    restrict(cores=128)
    assert any("split" in kernel for kernel in check(torch.mm, rand(8, 16384), rand(16384, 8)))


@pytest.mark.parametrize("conversions", [False, True])
@pytest.mark.parametrize("tile", attention.TILES, ids=str)
def test_attention(monkeypatch, restrict, kernel_for, tile, conversions):
    features = open_device().features
    conversions &= features.fragment_conversions
    restrict(fragment_conversions=conversions)
    monkeypatch.setattr(attention, "_tiles", lambda *_: [tile])
    query, key, value = (rand(1, 1, 150, 24).half().float() for _ in range(3))
    query[:, :, ::9] *= 16  # so that the reference rises along the way
    kernels = check(scaled_dot_product_attention, query, key, value, half=True)
    name = kernel_for("attention", True) + ".conversions" * conversions
    if fragment := features.fragment:
        name += f" {tile.subgroups * tile.queries * fragment.m}x{tile.keys * fragment.n}"
    assert any(kernel.startswith(name) for kernel in kernels)


@pytest.mark.parametrize("keys", [512, 531])
@pytest.mark.parametrize("hidden", ["nothing", "the future", "by a mask"])
def test_long_attention(restrict, many_bindings, keys, hidden):
    restrict(cores=1)
    mask = rand(300, keys) if hidden == "by a mask" else None
    attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=hidden == "the future")
    kernels = check(attend, *[rand(1, 1, rows, 8) for rows in (300, keys, keys)], half=True)
    assert any(kernel.endswith(" long") for kernel in kernels) == bool(
        open_device().features.fragment
    )


@pytest.mark.parametrize(("height", "width"), [(1023, 1025), (349525, 3), (1025, 1025)])
def test_positions_are_exact_on_both_sides_of_the_limit_for_dividing_by_floats(height, width):
    image = torch.arange(height * width).float().view(1, 1, height, width)
    pool = partial(max_pool2d, kernel_size=(1, 3), stride=1, padding=(0, 1))
    check(pool, image, tolerance=0)
    nodes = record(pool, [image]).plan([image.numpy()]).graph.nodes
    (constants,) = [node.step.constants for node in nodes if node.kernel == "pool"]
    assert constants["SMALL_DIVIDENDS"] == (height * width <= 1 << 20)


@pytest.mark.parametrize("half", [False, True])
def test_kernels_that_divide_by_integers(monkeypatch, half):
    monkeypatch.setattr(launch, "_MOST_SMALL_DIVIDENDS", 0)
    check(conv2d, rand(2, 8, 9, 11), rand(24, 8, 3, 3), half=half)
    check(torch.matmul, rand(2, 3, 40, 24), rand(2, 3, 24, 40), half=half)
    check(scaled_dot_product_attention, *[rand(2, 3, 40, 8) for _ in range(3)], half=half)


def test_rows_use_subgroups_where_there_are_any(level):
    suffix = ".subgroups" if open_device().features.subgroup_size else ""
    kernels = check(lambda x, w: (x.softmax(1), x.sum(1), x @ w), rand(3, 200), rand(200, 8))
    assert {name + suffix for name in ("normalize", "reduce", "matvec")} <= {
        each.split()[0] for each in kernels
    }
