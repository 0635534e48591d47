import math

import pytest
import torch
from harness import check, rand
from layouts import check_rejects, check_strided, draw_shape, each_type


@pytest.mark.parametrize(
    ("bins", "low", "high"), [(1, 0, 1), (7, 0, 6), (30, -1.5, 1.5), (600, -2, 2.5)]
)
def test_histc(bins, low, high):
    edges = torch.linspace(low, high, bins + 1)
    odd = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    x = torch.cat([edges, odd, torch.arange(8.0), rand(200) * 3])
    check(lambda x: torch.histc(x.expand(2, -1), bins, low, high), x)


def test_histc_finds_its_range():
    def counts(*tensors):
        return [torch.histc(x, bins, 2, 2) for x in tensors for bins in (4, 9)]

    halves = torch.arange(37, dtype=torch.half)
    check(counts, rand(30, 40), torch.full((3,), 1e9), rand(), rand(0, 2), halves)


def test_a_range_that_is_not_finite_is_an_error(baseline):
    bad = [[torch.tensor([1, value])] for value in (math.nan, math.inf, -math.inf)]
    check_rejects(torch.histc, [rand(2)], *bad, match="not finite")


@each_type([torch.float32, torch.half, torch.int64, torch.bool])
def test_mode(rng, dtype):
    """In rows this short, PyTorch too gives the last place."""
    shape, dim, keep = draw_shape(rng, 3), rng.randrange(-3, 3), rng.random() < 0.5
    x = torch.randint(-2, 2, shape).to(dtype)
    check_strided(rng, lambda x: (x.mode(dim, keep), x[0, 0, 0].mode()), x)


def test_mode_of_long_rows():
    def results(x):
        values, places = x.mode(keepdim=True)
        return values, x.gather(1, places)

    check(results, torch.randint(300, (3, 5000)).float())
