import math

import pytest
import torch
from layouts import FLOATS
from sampling import draw

WHOLE = {4: torch.int32, 2: torch.int16}


def landmarks(dtype):
    """Where the spacing of floats changes or ends, and some between."""
    kind = torch.finfo(dtype)
    least = kind.tiny * kind.eps
    sizes = [0, least, 3 * least, kind.tiny - least, kind.tiny, 0.3, 1, 2, kind.max, math.inf]
    return torch.tensor([math.nan, *sizes, *(-float(size) for size in sizes)], dtype=dtype)


def assert_same_bits(function, *inputs):
    for found, expected in zip(draw(function, *inputs), function(*inputs), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(*(each.nan_to_num(0).signbit() for each in (found, expected)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_parts_and_neighbours(dtype):
    def results(x, powers):
        return *torch.frexp(x), torch.nextafter(x[:, None], x), torch.ldexp(x[:, None], powers)

    powers = torch.tensor([-300, -277, -150, -127, -24, -1, 0, 1, 24, 128, 200, 276, 300])
    assert_same_bits(results, landmarks(dtype), powers)


def test_ldexp_promotes():
    def results(whole, floats):
        return torch.ldexp(whole, whole), torch.ldexp(whole, floats), torch.ldexp(floats, floats)

    assert_same_bits(results, torch.arange(-4, 5), torch.arange(5.0, -4, -1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_views_as_another_type(dtype):
    x, whole = landmarks(dtype)[1:], WHOLE[dtype.itemsize]
    assert_same_bits(lambda x, bits: (x.view(whole), bits.view(dtype)), x, x.view(whole).clone())
