import pytest
import torch
from harness import check, rand
from layouts import TYPES, check_strided, draw_shape, each_type, seeds


def draw_view(rng, shape):
    """A random view operator that suits a tensor of this shape."""
    rank, dim = len(shape), rng.randrange(len(shape) or 1)
    order, place = rng.sample(range(rank), rank), rng.randint(-rank - 1, rank)
    cut = slice(rng.choice([None, 1, -2]), rng.choice([None, 99, -1]), rng.choice([1, 2, 3]))
    choices = [lambda x: x.permute(order), lambda x: x.squeeze(), lambda x: x.clone()]
    if rank < 8:
        choices += [lambda x: x.unsqueeze(place), lambda x: x.expand(2, *shape)]
    if rank:
        choices += [
            lambda x: x[(slice(None),) * dim + (cut,)],
            lambda x: x.transpose(dim, -1),
            lambda x: x.reshape(shape[::-1]),
            lambda x: x.flatten(dim),
            lambda x: x.chunk(2, dim)[-1],
        ]
    if rank and shape[dim]:
        choices += [lambda x: x.select(dim, -1), lambda x: x.unbind(dim)[0]]
    if 0 < rank < 8 and shape[dim] > 1:
        choices.append(lambda x: x.unfold(dim, 2, 1))
    if rank > 1:
        choices.append(lambda x: x.diagonal(place, order[0], order[1]))
    return rng.choice(choices)


@seeds(27)
def test_random_chains_of_views(rng, request):
    seed = int(request.node.callspec.id)
    x = rand(*draw_shape(rng, seed % 9, (1, 2, 3, 4)), dtype=TYPES[seed * 4 // 3 % 9])
    views, result = [], x
    for _ in range(4):
        views.append(draw_view(rng, result.shape))
        result = views[-1](result)

    def apply(x):
        for view in views:
            x = view(x)
        return x

    check_strided(rng, apply, x, tolerance=0)


@each_type()
def test_splits(rng, dtype):
    check_strided(
        rng, lambda x: (x.split(3, 1), x.split([1, 0, 2])), rand(3, 5, dtype=dtype), tolerance=0
    )


def test_empty_tensors():
    def views(x):
        return x.transpose(0, 2), x.reshape(0, 7), x[:, 1:, 2], x.split(2, 1), x.expand(2, 3, 0, 4)

    check(views, rand(3, 0, 4))


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((33, 65), (1, 0), torch.float32),
        ((260, 300), (1, 0), torch.float32),
        ((3, 17, 2, 40), (2, 3, 0, 1), torch.float16),
    ],
)
def test_large_transposes_are_tiled(level, shape, order, dtype):
    assert "transpose" in check(lambda x: x.permute(order), rand(*shape, dtype=dtype), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_large_transposes_of_integers(dtype):
    check(lambda x: x.t(), rand(33, 65, dtype=dtype))
