"""Draws shapes, types and memory layouts for the property tests of operators that move data."""

import random

import pytest
import torch
from harness import check, record, to_array, to_tensor

import vkdelegate

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def seeds(count):
    """Runs a test with `count` different generators, as its argument `rng`."""
    return pytest.mark.parametrize(
        "rng", [random.Random(n) for n in range(count)], ids=range(count)
    )


def each_type(types=TYPES):
    """Runs a test once for each type, with a generator of its own."""
    cases = [(random.Random(str(dtype)), dtype) for dtype in types]
    return pytest.mark.parametrize(("rng", "dtype"), cases, ids=map(str, types))


def draw_shape(rng, rank, sizes=(1, 2, 3, 4, 5, 8)):
    return [rng.choice(sizes) for _ in range(rank)]


def indices(high, *shape, low=0, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


def channels_last(x):
    """`x` with its last dimension as the channels."""
    return x.permute(0, -1, *range(1, x.dim() - 1))


def _scatter_in_memory(rng, tensor):
    """A larger tensor, and the function that finds `tensor` in it as a strided view."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    spans = [(rng.choice([0, 0, 1]), rng.choice([1, 1, 2])) for _ in order]
    cuts = tuple(slice(start, None, step) for start, step in spans)
    shape = [start + tensor.shape[dim] * step for dim, (start, step) in zip(order, spans)]
    base = torch.ones(shape, dtype=tensor.dtype)
    base[cuts] = tensor.permute(order)
    return base, lambda x: x[cuts].permute([order.index(dim) for dim in range(len(order))])


def check_strided(rng, function, *inputs, **options):
    """`check`, with each input given a random order, offset and step in memory."""
    bases, views = zip(*(_scatter_in_memory(rng, tensor) for tensor in inputs))
    return check(lambda *xs: function(*(view(x) for view, x in zip(views, xs))), *bases, **options)


def check_rejects(function, good, *bad, match="out of range"):
    """Each of the `bad` inputs raises, and the model works after each."""
    delegate, expected = record(function, good), function(*good)
    for inputs in bad:
        with pytest.raises(vkdelegate.Error, match=match):
            delegate.run([to_array(each) for each in inputs])
        (actual,) = delegate.run([to_array(each) for each in good])
        torch.testing.assert_close(to_tensor(actual), expected)
