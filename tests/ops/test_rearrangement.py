import pytest
import torch
import torch.nn.functional as F
from harness import check, rand
from layouts import TYPES, channels_last, check_strided, draw_shape, each_type, seeds


@seeds(12)
def test_random_cat(rng):
    shape = draw_shape(rng, rng.randint(1, 4))
    dim, parts = rng.randrange(-len(shape), len(shape)), []
    for size in draw_shape(rng, rng.randint(1, 4), rng.choice([(0, 1, 3, 4), (2,)])):
        shape[dim] = size
        parts.append(rand(*shape, dtype=rng.choice(TYPES)))
    check_strided(rng, lambda *parts: torch.cat(parts, dim), *parts, tolerance=0)


def test_cat_of_empty_vectors():
    def join(x, empty):
        return torch.cat([empty, x, x], 1), torch.cat([empty, empty]), torch.cat([x, empty])

    check(join, rand(2, 3, dtype=torch.int32), rand(0))


def test_rotating_halves_is_one_dispatch():
    def rotate(x):
        return x + torch.cat([-x[..., 8:], x[..., :8]], -1) * 0.5

    assert len(check(rotate, rand(2, 3, 16))) == 1


def test_copy_converts_and_broadcasts():
    check(torch.ops.aten.copy, rand(3, 4, dtype=torch.int16), rand(1, 4) * 9)


@each_type()
def test_random_rearrangements(rng, dtype):
    shape = draw_shape(rng, rng.randint(2, 4))
    dims = rng.sample(range(-len(shape), 0), rng.randint(1, 2))
    shifts, diagonal = [rng.randint(-9, 9) for _ in dims], rng.randint(-2, 2)
    counts = draw_shape(rng, len(shape) + rng.randint(0, 1), (1, 2, 3))

    def rearrange(x):
        rolled = x.roll(shifts, dims), x.roll(shifts[0])
        return x.flip(dims), rolled, x.repeat(counts), x.tril(diagonal), x.triu(diagonal)

    check_strided(rng, rearrange, rand(*shape, dtype=dtype), tolerance=0)


@each_type([torch.float32, torch.int64, torch.bool])
def test_scatter_into_views(rng, dtype):
    def scatter(x, y):
        return (
            x.slice_scatter(y[:, :2], 1, -4, None, 2),
            x.slice_scatter(y),
            x.select_scatter(y[0], 0, -1),
            x.diagonal_scatter(y[1, :3], 1),
        )

    check_strided(rng, scatter, rand(3, 5, dtype=dtype), rand(3, 5, dtype=dtype), tolerance=0)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_shuffles(layout):
    def shuffle(x):
        x = layout(x)
        return F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)

    check(shuffle, rand(2, 8, 6, 12), tolerance=0)


def test_as_strided():
    check(lambda x: torch.as_strided_copy(x, (2, 3, 2), (1, 4, 0), 2), rand(3, 4), tolerance=0)


def test_rank_0_and_empty():
    def rearrange(scalar, empty):
        return (
            (scalar.flip(0), scalar.roll(1), scalar.repeat(2, 1), scalar.repeat(0)),
            (empty.flip(0), empty.roll(1, 1), empty.tril(), empty.repeat(2, 2)),
            F.pad(empty, (1, 2), value=4.0),
        )

    check(rearrange, rand(), rand(3, 0))


@each_type()
def test_random_padding(rng, dtype):
    dims = rng.randint(1, 3)
    amounts = draw_shape(rng, 2 * dims, (-1, 0, 1, 3))
    shape = [*draw_shape(rng, rng.randint(1, 2)), *draw_shape(rng, dims, (5, 6, 8))]
    modes = ["circular"] if dtype is torch.bool else ["circular", "reflect", "replicate"]

    def pad(x):
        return F.pad(x, amounts, value=7), [F.pad(x, amounts, mode) for mode in modes]

    check_strided(rng, pad, rand(*shape, dtype=dtype), tolerance=0)


@seeds(5)
def test_random_unfold_and_fold(rng):
    size = draw_shape(rng, 2, (6, 7, 9))
    window = {
        "kernel_size": draw_shape(rng, 2, (1, 2, 3)),
        "dilation": draw_shape(rng, 2, (1, 2)),
        "padding": draw_shape(rng, 2, (0, 1, 2)),
        "stride": draw_shape(rng, 2, (1, 2, 3)),
    }
    x = rand(*draw_shape(rng, rng.randint(1, 2)), *size)
    columns = torch.randn_like(F.unfold(x, **window))
    check_strided(rng, lambda x, y: (F.unfold(x, **window), F.fold(y, size, **window)), x, columns)


def test_as_strided_scatter():
    def results(x, part):
        return [
            torch.as_strided_scatter(x, part, (2, 3), strides, offset)
            for strides, offset in (((3, 1), None), ((1, 4), 5), ((11, 2), 1))
        ]

    check(results, rand(4, 5), rand(2, 3))
