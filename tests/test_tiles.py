"""Every tile of the product and attention kernels runs, and is right at ragged edges."""

import pytest
import torch
from harness import check, rand
from torch.nn.functional import scaled_dot_product_attention

from vkdelegate.kernels import attention, tiles
from vkdelegate.runtime.vk.device import open_device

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


@pytest.mark.parametrize("tile", attention.TILES, ids=str)
def test_attention(monkeypatch, kernel_for, tile):
    monkeypatch.setattr(attention, "_tiles", lambda *_: [tile])
    kernels = check(
        scaled_dot_product_attention, *[rand(1, 1, 150, 16) for _ in range(3)], half=True
    )
    assert any(kernel.startswith(kernel_for("attention", True)) for kernel in kernels)


def test_rows_use_subgroups_where_there_are_any(level):
    suffix = ".subgroups" if open_device().features.subgroup_size else ""
    kernels = check(lambda x, w: (x.softmax(1), x.sum(1), x @ w), rand(3, 200), rand(200, 8))
    assert {name + suffix for name in ("normalize", "reduce", "matvec")} <= {
        each.split()[0] for each in kernels
    }
