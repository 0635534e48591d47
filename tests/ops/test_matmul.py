import pytest
import torch
import torch.nn.functional as F
from harness import check, rand

SHAPES = [
    ((1, 1), (1, 1)),
    ((33, 17), (17, 29)),
    ((64, 64), (64, 64)),
    ((3, 100), (100, 44)),
    ((70, 30), (30, 2)),
    ((9, 1030), (1030, 12)),
    ((2, 3, 20, 16), (2, 3, 16, 24)),
    ((2, 1, 3, 9, 8), (4, 1, 8, 7)),
    ((2, 5, 16), (16, 8)),
    ((10, 16), (3, 16, 8)),
    ((2, 2, 1, 24), (2, 2, 24, 10)),
    ((7,), (7,)),
    ((7,), (2, 7, 5)),
    ((6, 7), (7,)),
    ((0, 4), (4, 5)),
    ((3, 0), (0, 5)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES)
@pytest.mark.parametrize("half", [False, True])
def test_matmul(left, right, half):
    check(torch.matmul, rand(*left), rand(*right), half=half)


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("half", [False, True])
def test_linear(level, rows, half):
    check(torch.nn.Linear(50, 24), rand(rows, 50), half=half)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.int64])
def test_types(dtype):
    check(torch.mm, rand(19, 24, dtype=dtype), rand(24, 16, dtype=dtype))


def test_transposed_operands(level):
    check(lambda a, b: a.t() @ b.t(), rand(40, 24), rand(32, 40), half=True)


def test_addmm_scales():
    check(
        lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2),
        rand(8, 1),
        rand(8, 12),
        rand(12, 6),
    )


def test_addmm_ignores_bias_when_beta_is_zero():
    check(
        lambda c, a, b: torch.addmm(c, a, b, beta=0),
        torch.full((6,), torch.nan),
        rand(8, 12),
        rand(12, 6),
    )


def test_linear_with_a_vector_weight():
    check(F.linear, rand(5, 12), rand(12))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_bilinear(batch):
    weight, bias = rand(5, 7, 4), rand(5)
    check(lambda a, b: F.bilinear(a, b, weight, bias), rand(*batch, 7), rand(*batch, 4))


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_addbmm(count, dtype):
    def results(bias, a, b):
        return torch.addbmm(bias, a, b, beta=2, alpha=-3), torch.addbmm(bias[0], a, b, beta=0)

    check(results, *(rand(*shape, dtype=dtype) for shape in ((9,), (count, 5, 7), (count, 7, 9))))
