from math import prod

import pytest
import torch
from harness import check, rand
from layouts import check_rejects, check_strided, draw_shape, each_type, indices, seeds

import vkdelegate
from vkdelegate.compiler.fusion import fuse
from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder, CallContext
from vkdelegate.ir.tensor import Place, Storage, Tensor
from vkdelegate.ops.table import apply


def draw_scatter(rng, dtype):
    """A dimension, then a tensor, indices with repeats, and a source."""
    shape = draw_shape(rng, rng.randint(1, 4))
    dim = rng.randrange(-len(shape), len(shape))
    counts = [rng.randint(1, size) for size in shape]
    counts[dim] = rng.choice([1, 3, 6, 12])
    source = rand(*[count + rng.randint(0, 1) for count in counts], dtype=dtype)
    return dim, rand(*shape, dtype=dtype), indices(shape[dim], *counts), source


@each_type()
def test_random_scatter(rng, dtype):
    dim, *inputs = draw_scatter(rng, dtype)

    def scatter(x, index, source):
        return x.scatter(dim, index, source), x.scatter(dim, index, 1)

    check_strided(rng, scatter, *inputs, tolerance=0)


@each_type([torch.float32, torch.int8])
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "amax", "amin"])
def test_random_scatter_reduce(rng, dtype, name):
    dim, *inputs = draw_scatter(rng, dtype)

    def scatter(x, index, source):
        return [x.scatter_reduce(dim, index, source, name, include_self=k) for k in (True, False)]

    check_strided(rng, scatter, *inputs)


@seeds(8)
def test_random_index_put(rng):
    shape = draw_shape(rng, rng.randint(1, 4))
    dims = sorted(rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 2))))
    block = draw_shape(rng, rng.randint(1, 2), (1, 2, 5))
    given = [indices(shape[dim], *block[at:], 1, low=-shape[dim]) for at, dim in enumerate(dims)]
    x = rand(*shape, dtype=rng.choice([torch.float32, torch.int64, torch.uint8, torch.bool]))

    def spread(given):
        return [dict(zip(dims, given)).get(dim) for dim in range(dims[-1] + 1)]

    def put(x, *others):
        # PyTorch goes through the updates in the order in which they lie in memory.
        values, *given = (each.contiguous() for each in others)
        return [torch.ops.aten.index_put(x, spread(given), values, add) for add in (False, True)]

    selected = torch.ops.aten.index(x, spread(given)).shape
    values = rand(*selected[rng.randint(0, 1) :], dtype=x.dtype)
    check_strided(rng, put, x, values, *given, tolerance=0)


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_updates_of_slices(level):
    def update(x, index, source):
        return (
            x.index_copy(1, index, source),
            x.index_add(1, index, source, alpha=-2),
            x.index_fill(1, index - 5, 3),
            x.index_reduce(1, index, source, "amax", include_self=False),
        )

    check(update, rand(2, 5, 4), indices(5, 11), rand(2, 11, 4))


def test_sums_round_as_they_do_in_order():
    """The runs are longer than one dispatch folds."""
    source = rand(40000) * 10 ** (rand(40000) * 2)
    check(
        lambda *xs: xs[0].scatter_add(0, *xs[1:]), rand(2), indices(2, 40000), source, tolerance=0
    )


def test_the_last_of_many_updates_wins():
    check(
        lambda *xs: xs[0].scatter(0, *xs[1:]),
        rand(900),
        indices(900, 3001),
        rand(3001),
        tolerance=0,
    )


def test_masks():
    def put(x, mask, rows):
        return (
            x.index_put([mask], torch.tensor(2.0)),
            x.index_put([mask], rows[0], accumulate=True),
            x.index_put([mask], rows),
            torch.ops.aten.index_put(x, [None, mask[0]], rows[:2, None]),
            x.masked_scatter(mask[..., None], rows),
        )

    mask = torch.tensor([[True, False, True], [False, True, False]])
    check(put, rand(2, 3, 4), mask, rand(3, 4), tolerance=0)


def test_rank_0_and_empty():
    def update(x, scalar, zero, none):
        return (
            (scalar.scatter(0, zero, 2), scalar.scatter_add(0, zero, scalar)),
            (scalar.index_add(0, zero, scalar), x.index_put([zero], scalar), x.put(zero, scalar)),
            (x.scatter(0, none, x), x.index_put([none], scalar), x.index_add(0, none, x[:0])),
        )

    check(update, rand(3), rand(), torch.tensor(0), indices(1, 0))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, at, y: x.index_put([at], y),
        lambda x, at, y: x.index_put([at], y, accumulate=True),
        lambda x, at, y: x.scatter(0, at, y),
        lambda x, at, y: x.scatter_add(0, at, y),
    ],
)
def test_an_index_out_of_range_raises(update):
    x, y = rand(5), rand(2)
    bad = [(x, torch.tensor([1, at]), y) for at in (5, -6, 1 << 32)]
    check_rejects(update, (x, torch.tensor([4, 0]), y), *bad)


@pytest.mark.parametrize(
    "update", [lambda x, mask, y: x.index_put([mask], y), torch.masked_scatter]
)
def test_a_mask_that_selects_too_much_raises(update):
    x, y, mask = rand(3), rand(2), torch.tensor([True, False, True])
    check_rejects(update, (x, mask, y), (x, mask | True, y), match="mask")


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, 16, 8))

    def forward(self, positions, keys):
        self.keys.index_copy_(2, positions, keys)
        return self.keys * 2


@pytest.mark.parametrize("count", [1, 4])
def test_a_cache_write_is_one_small_dispatch(count):
    cache, positions, keys = (
        Tensor(Storage(dtype, prod(shape), Place.STATE), dtype, shape)
        for dtype, shape in [
            (DType.FLOAT32, (1, 2, 1024, 8)),
            (DType.INT64, (count,)),
            (DType.FLOAT32, (1, 2, count, 8)),
        ]
    )
    builder = Builder(Target().with_features(max_buffers=8), context=CallContext(expendable=cache))
    assert (
        apply(builder, "aten.index_put", (cache, (None, None, positions), keys, False))[0] is cache
    )
    (step,) = fuse(builder.work.steps, builder.target)
    assert prod(step.sink.shape) == keys.numel


def test_a_bad_position_leaves_a_cache_as_it_was():
    eager, keys = Cache(), rand(3, 1, 2, 2, 8)
    model = vkdelegate.load(vkdelegate.export(Cache(), (torch.tensor([0, 1]), keys[0])))
    for positions, written in ((torch.tensor([0, 1]), keys[0]), (torch.tensor([5, 5]), keys[1])):
        torch.testing.assert_close(model(positions, written), eager(positions, written))
        with pytest.raises(vkdelegate.Error, match="out of range"):
            model(torch.tensor([16, 17]), keys[2])


def test_tensors_larger_than_a_binding(level, restrict):
    def update(x, index, source):
        return x.index_copy(0, index, source), x.index_add(0, index, source)

    restrict(max_binding_bytes=8192)
    check(update, rand(300, 12), indices(300, 200), rand(200, 12), tolerance=0)
