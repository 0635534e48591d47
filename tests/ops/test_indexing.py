import pytest
import torch
import torch.nn.functional as F
from harness import check, rand
from layouts import check_rejects, check_strided, draw_shape, each_type, indices


def test_embedding(level):
    table = rand(30522, 8)
    check(lambda ids: F.embedding(ids, table), torch.tensor([[16383, 16384], [30521, 0]]))


def test_index_places_the_block_as_numpy_does():
    def select(x, a, b):
        return x[a], x[:, a, b], x[a, :, b], x[..., b], x[:, b, :, a]

    check(select, rand(3, 4, 5, 6), indices(3, 2, 1, low=-3), indices(4, 3, dtype=torch.int32))


@each_type()
def test_random_selections(rng, dtype):
    shape = draw_shape(rng, rng.randint(1, 5))
    dim = rng.randrange(-len(shape), len(shape))
    counts = [rng.randint(1, size) for size in shape]
    counts[dim] = rng.randint(1, 9)

    def select(x, spread, vector):
        return x.gather(dim, spread), x.index_select(dim, vector), x.take(spread)

    inputs = rand(*shape, dtype=dtype), indices(shape[dim], *counts), indices(shape[dim], 6)
    check_strided(rng, select, *inputs, tolerance=0)


def test_rank_0_and_empty():
    def select(x, scalar, zero, none):
        return (
            (x.index_select(1, zero), x.index_select(0, none), x[:, none], F.embedding(none, x)),
            (scalar.gather(0, zero), scalar.index_select(0, zero), x.gather(0, none[None])),
        )

    check(select, rand(3, 4), rand(), torch.tensor(0), indices(1, 0))


@pytest.mark.parametrize(
    ("select", "lowest"),
    [
        (lambda x, at: F.embedding(at, x), 0),
        (lambda x, at: x[at], -5),
        (lambda x, at: x.index_select(0, at), 0),
        (lambda x, at: x.gather(0, at[None]), 0),
    ],
)
def test_an_index_out_of_range_raises(select, lowest):
    x = rand(5, 4)
    bad = [(x, torch.tensor([1, at])) for at in (5, lowest - 1, 1 << 32, -(1 << 63))]
    check_rejects(select, (x, torch.tensor([4, lowest])), *bad)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(level, mode):
    def bags(table, ids, offsets):
        return (
            F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=2),
            F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True),
        )

    check(bags, rand(7, 12), indices(7, 20), torch.tensor([0, 3, 3, 4, 15, 20]))


@pytest.mark.parametrize("padding", [None, 2])
def test_embedding_bag_with_indices_past_the_last_offset(padding):
    def bags(table, ids, offsets):
        options = {"include_last_offset": True, "padding_idx": padding}
        modes = "sum", "mean", "max"
        return [F.embedding_bag(ids, table, offsets, mode=mode, **options) for mode in modes]

    check(bags, rand(7, 4), torch.arange(7), torch.tensor([0, 2, 4]))


def test_embedding_bag_with_weights():
    def bags(table, ids, offsets, weights):
        return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)

    check(bags, rand(7, 5), indices(7, 9), torch.tensor([0, 2, 8]), rand(9))


def test_embedding_bag_rejects_bad_indices_and_offsets():
    def bags(ids, offsets):
        return F.embedding_bag(ids, table, offsets)

    table, ids, offsets = rand(7, 4), torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2])
    check_rejects(bags, (ids, offsets), (ids + 4, offsets))
    bad = [(ids, torch.tensor(each)) for each in ([1, 1, 2], [0, 2, 1], [0, 1, 4], [0, -1, 2])]
    check_rejects(bags, (ids, offsets), *bad, match="offsets")


def test_searchsorted():
    def search(rows, values, order):
        return (
            torch.searchsorted(rows, values),
            torch.searchsorted(rows.flip(1), values, side="right", sorter=order),
            torch.bucketize(values, rows[0], out_int32=True, right=True),
        )

    values = (rand(2, 9) * 3).round()
    values[0, :2] = torch.tensor([torch.nan, -torch.inf])
    check(search, indices(4, 2, 6, low=-4).sort()[0], values, torch.arange(5, -1, -1).repeat(2, 1))
