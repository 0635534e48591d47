import math

import pytest
import torch
from harness import check, rand
from sampling import draw
from torch import special

ENDS = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])
SIZES = torch.cat([torch.logspace(-30, 18, 500), torch.linspace(0, 15, 1501)])
FAR = torch.logspace(18, 37, 50)
CHANCES = torch.cat([torch.logspace(-37, 0, 500), torch.linspace(0, 1, 1001)])
BELOW_ZERO = -torch.arange(300) * 0.1 - 0.03


def polygamma(order):
    return lambda x: torch.polygamma(order, x)


@pytest.mark.parametrize(
    ("function", "x", "tolerance"),
    [
        (special.i1, torch.cat([SIZES, -SIZES, torch.linspace(15, 88, 99)]), 2e-6),
        (special.i1e, torch.cat([SIZES, -SIZES, FAR]), 2e-6),
        (special.erfcx, torch.cat([SIZES, -SIZES, FAR, torch.tensor([-9.38, -9.385])]), 2e-6),
        (special.log_ndtr, torch.cat([SIZES, -SIZES, FAR, -FAR]), 2e-6),
        (special.ndtri, torch.cat([CHANCES, 1 - CHANCES, -CHANCES, 0.5 + CHANCES]), 2e-6),
        (polygamma(1), torch.cat([SIZES, FAR, BELOW_ZERO]), 2e-6),
        (polygamma(2), torch.cat([SIZES, FAR, BELOW_ZERO, -torch.arange(4)]), 5e-6),
        (polygamma(7), torch.cat([SIZES, BELOW_ZERO]), 5e-6),
        (polygamma(30), torch.cat([SIZES[300:], torch.linspace(15, 200, 99)]), 2e-5),
    ],
    ids=["i1", "i1e", "erfcx", "log_ndtr", "ndtri", *(f"polygamma {n}" for n in (1, 2, 7, 30))],
)
def test_each_element_is_accurate(function, x, tolerance):
    x = torch.cat([x, ENDS])
    if len(x) % 4 == 0:  # a chain that is four wide takes longer to compile
        x = torch.cat([x, ENDS])
    (found,), exact = draw(function, x), function(x.double()).float()
    overflows = function(x).isinf()  # i1 does so early, with its exponential
    expected = torch.where(overflows, function(x), exact.where(~function(x).isnan(), math.nan))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=2e-38, equal_nan=True)


def test_zeta():
    powers = torch.tensor([0.5, 1, 1.01, 2, 2.5, 3, 11, 40.5, math.nan])[:, None]
    starts = torch.tensor([-3.25, -2, 0, 1e-3, 0.5, 1, 7.5, 20, 1e5])
    (found,) = draw(special.zeta, powers, starts)
    expected = special.zeta(powers.double(), starts.double()).float()
    torch.testing.assert_close(found[:-1], expected[:-1], rtol=2e-6, atol=2e-38, equal_nan=True)
    assert found[-1].isnan().all()


def test_other_types():
    def results(half, whole):
        return special.i1(half), special.erfcx(whole), torch.polygamma(0, whole)

    check(results, rand(3, 5, dtype=torch.float16).T, torch.arange(1, 8))
