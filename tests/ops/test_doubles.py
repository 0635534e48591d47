"""float64 is computed in software: to the bit where IEEE 754 says how, and else to the last few."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import rand, record, to_array
from torch.utils import _pytree as pytree

from vkdelegate.format.dtypes import DType
from vkdelegate.ops.probe import TensorSpec, is_rounded

SIZES = [0.0, 5e-324, 2e-308, 1e-30, 0.5, 1.0, 1.5, 2.0, 3.0, math.pi, 1e3, 2.0**53, 1e22, 1e308]
EDGES = torch.tensor([*SIZES, math.inf], dtype=torch.float64)
EDGES = torch.cat([EDGES, -EDGES, EDGES[:1] * math.nan])


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spread(count, decades):
    return torch.cat([EDGES, doubles(count) * 10 ** (doubles(count).clamp(-2, 2) * decades / 2)])


def results(function, *inputs):
    found = record(function, inputs).run(list(map(to_array, inputs)))
    return zip(map(torch.from_numpy, found), pytree.tree_leaves(function(*inputs)), strict=True)


def check(function, *inputs, ulps=2, floor=1e-320):
    for found, expected in results(function, *inputs):
        torch.testing.assert_close(found, expected, rtol=ulps * 2**-52, atol=floor, equal_nan=True)


def test_arithmetic_gives_the_same_bits():
    def forms(a, b):
        return a + b, a * b, a / b, a < b, a == b, torch.maximum(a, b) + 0.0

    near = 1 + doubles(30) * 1e-9
    a, b = (torch.cat([spread(60, 300), spread(60, 4), near]) for _ in range(2))
    for found, expected in results(forms, a[:, None], b):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.nan_to_num().signbit(), expected.nan_to_num().signbit())


def test_conversions_round_once():
    whole = torch.tensor([0, -1, 2**53 + 1, 2**53 + 3, -(2**63), 2**63 - 1])
    x = spread(300, 45)
    inputs = x, x.float(), whole, x.nan_to_num().clamp(-1e18, 1e18)
    check(
        lambda x, y, n, m: (x.float(), y.double(), n.double(), m.long()), *inputs, ulps=0, floor=0
    )


@pytest.mark.parametrize("name", ["sqrt", "exp", "log", "cos", "round"])
def test_functions(name):
    check(getattr(torch, name), torch.cat([spread(200, 300), spread(400, 3)]))


@pytest.mark.parametrize("function", [torch.pow, torch.atan2])
def test_functions_of_two(function):
    check(function, spread(30, 3)[:, None], spread(30, 2), ulps=4)


def test_long_sums_and_near_differences():
    def forms(x, w):
        return x.sum(), x.cumsum(1), x.var(1), (x - 1e9).mean(0), x @ w

    check(forms, doubles(3, 300) + 1e9, doubles(300, 2).abs(), ulps=1e4)


def test_moving_and_ordering_keep_every_digit():
    def forms(x, y):
        moved = torch.cat([x, y]), F.pad(x, (1, 0), value=0.1), x.masked_fill(y > 0, 1 / 3)
        return *moved, x.sort(1), x.amin(1), x.argmax(0), torch.full_like(x, 0.1)

    x = 1 + doubles(3, 5) * 1e-12
    x[1], x[2, 2] = -x[1], math.nan
    check(forms, x, rand(3, 5), ulps=0, floor=0)


def test_a_call_without_a_rule_is_rounded_and_says_so():
    check(torch.erf, doubles(9), ulps=2**31)
    given = TensorSpec((9,), DType.FLOAT64)
    assert is_rounded("aten.erf", (given,)) and not is_rounded("aten.sin", (given,))
    beside = TensorSpec((9,), DType.FLOAT32), TensorSpec((), DType.FLOAT64)
    assert not is_rounded("aten.mul.Tensor", beside)  # PyTorch too takes that in float32
