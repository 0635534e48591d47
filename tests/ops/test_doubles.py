"""float64 is computed in software: to the bit where IEEE 754 says how, and else to the last few."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import rand
from numerics import EDGES, check_doubles, doubles, run, spread

from vkdelegate.format.dtypes import DType
from vkdelegate.ops.probe import TensorSpec, is_rounded


def test_arithmetic_gives_the_same_bits():
    def forms(a, b):
        return a + b, a * b, a / b, a < b, a == b, torch.maximum(a, b) + 0.0

    near = 1 + doubles(30) * 1e-9
    a, b = (torch.cat([spread(60, 300), spread(60, 4), near]) for _ in range(2))
    for found, expected in zip(run(forms, a[:, None], b)[0], forms(a[:, None], b), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.nan_to_num().signbit(), expected.nan_to_num().signbit())


def test_conversions_round_once():
    whole = torch.tensor([0, -1, 2**53 + 1, 2**53 + 3, -(2**63), 2**63 - 1])
    x = spread(300, 45)
    inputs = x, x.float(), whole, x.nan_to_num().clamp(-1e18, 1e18)
    check_doubles(lambda x, y, n, m: (x.float(), y.double(), n.double(), m.long()), *inputs, ulps=0)


@pytest.mark.parametrize("name", ["exp", "log", "cos"])
def test_functions(name):
    check_doubles(getattr(torch, name), torch.cat([spread(200, 300), spread(400, 3)]))


def test_an_infinite_side_makes_the_hypotenuse_infinite_even_beside_nan():
    check_doubles(torch.hypot, EDGES[:, None], EDGES)


def test_long_sums_and_near_differences():
    def forms(x, w):
        return x.sum(), x.cumsum(1), (x - 1e9).var(1), x @ w

    check_doubles(forms, doubles(3, 300) + 1e9, doubles(300, 2).abs(), ulps=1e4)


def test_moving_and_ordering_keep_every_digit():
    def forms(x, y):
        moved = torch.cat([x, y]), F.pad(x, (1, 0), value=0.1), x.masked_fill(y > 0, 1 / 3)
        return *moved, x.sort(1), x.amin(1), x.argmax(0), torch.full_like(x, 0.1)

    x = 1 + doubles(3, 5) * 1e-12
    x[1], x[2, 2] = -x[1], math.nan
    check_doubles(forms, x, rand(3, 5), ulps=0)


def test_a_call_without_a_rule_is_rounded_and_says_so():
    check_doubles(torch.erf, doubles(9), ulps=2**31)
    given = TensorSpec((9,), DType.FLOAT64)
    assert is_rounded("aten.erf", (given,)) and not is_rounded("aten.sin", (given,))
    beside = TensorSpec((9,), DType.FLOAT32), TensorSpec((), DType.FLOAT64)
    assert not is_rounded("aten.mul.Tensor", beside)  # PyTorch too takes that in float32
