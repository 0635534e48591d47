"""Element-wise operators, reductions, scans and sorts on drawn shapes, strides and types."""

import operator
from functools import partial

import pytest
import torch
from drawing import DTYPES, FLOATS, INTEGERS, Draw
from harness import check, rand

from vkdelegate.vk.device import open_device

ON_ANY_TYPE = [operator.add, operator.mul, operator.truediv, operator.lt, operator.eq, operator.ge]
ON_NUMBERS = [operator.sub, partial(torch.add, alpha=3), torch.rsub, torch.clamp_min]
ON_TENSORS = [torch.maximum, torch.logical_xor, lambda a, b: torch.where(a > b, a, b), torch.atan2]
ON_INTEGERS = [operator.and_, operator.xor, operator.rshift, lambda a, b: a // (b | 1)]
UNARY = [torch.sigmoid, torch.cos, torch.erf, torch.sign, torch.logical_not, torch.sqrt]


@pytest.mark.parametrize("seed", range(16))
def test_elementwise(seed):
    draw = Draw(seed)
    shape = draw.shape()
    a, view_a = draw.strided(shape, draw.choice(DTYPES))
    b, view_b = draw.strided(draw.broadcastable(shape), draw.choice(DTYPES))
    types, number = {a.dtype, b.dtype}, draw.choice([3, 1, 0.25, -1.5])
    general = ON_ANY_TYPE + (ON_NUMBERS if torch.bool not in types else [])
    binary = draw.sample(general + ON_TENSORS + (ON_INTEGERS if types <= {*INTEGERS} else []), 2)
    with_number, unary, dtype = draw.choice(general), draw.choice(UNARY), draw.choice(FLOATS)

    def function(a, b):
        a, b = view_a(a), view_b(b)
        return binary[0](a, b), binary[1](b, a), with_number(a, number), unary(a.to(dtype))

    check(function, a, b)


@pytest.mark.parametrize("seed", range(16))
def test_reductions(seed):
    draw = Draw(seed)
    shape, dtype, keep = draw.shape(), draw.choice(DTYPES), draw.chance()
    x, view = draw.strided(shape, dtype)
    x = x.abs() if dtype in FLOATS else x  # sums that cancel have no relative accuracy
    dims, dim = draw.dims(len(shape)), draw.dim(len(shape))
    choices = [
        lambda x: x.sum(dims, keep),
        lambda x: x.any(dims, keep),
        lambda x: x.all(dim, keep),
        lambda x: x.float().mean(dims, keep),
        lambda x: x.logsumexp(dims or 0, keep),
    ]
    if 0 not in shape:
        choices += [
            lambda x: x.amax(dims, keep),
            lambda x: x.min(dim, keep),
            lambda x: (x * 1).argmax(keepdim=keep),
            lambda x: x.float().var(dims, correction=0.5, keepdim=keep),
            lambda x: torch.linalg.vector_norm(x.float(), 3, dims, keep),
        ]
    chosen = draw.sample(choices, 3)
    check(lambda x: [reduction(view(x)) for reduction in chosen], x)


@pytest.mark.parametrize("seed", range(10))
def test_scans_and_sorts(seed):
    draw = Draw(seed)
    shape, dtype, descending = draw.shape(), draw.choice(DTYPES), draw.chance()
    x, view = draw.strided(shape, dtype)
    dim = draw.dim(len(shape))
    k = draw.randint(0, shape[dim]) if shape else 1
    scan = draw.choice([torch.cumsum, torch.cummax, torch.cummin])
    order = draw.choice(
        [
            lambda x: x.sort(dim=dim, descending=descending, stable=True),
            lambda x: (x * 1).topk(k, dim, descending).values,  # PyTorch breaks ties anyhow
        ]
    )
    check(lambda x: (scan(view(x), dim), order(view(x))), x)


@pytest.fixture
def small_bindings(baseline, monkeypatch):
    device = open_device()
    monkeypatch.setattr(device, "target", device.target.with_features(max_binding_bytes=8192))


def test_a_row_that_exceeds_a_binding(small_bindings):
    check(lambda x: (x.cumsum(0), x.argsort(stable=True), x.argmax()), rand(2100))


def test_neighbours_that_are_a_binding_apart(small_bindings):
    check(lambda x: (x.cumsum(0), x.argsort(dim=0, stable=True)), rand(2, 2100))
