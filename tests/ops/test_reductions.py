import math

import pytest
import torch
import torch.nn.functional as F
from exporting import Wrap, assert_matches, export
from harness import check, rand
from torch.export import Dim

INF, NAN = math.inf, math.nan
ODD_ROWS = [[1, NAN, 3, NAN], [-INF] * 4, [2, INF, INF, 0], [-5, -2, -2, -5], [0, -0.0, 0, -0.0]]


@pytest.mark.parametrize(("dims", "keep"), [((0, 2), True), (-1, False), (None, False)])
def test_floats(dims, keep):
    def reductions(x):
        every = tuple(range(3)) if dims is None else dims
        return (
            x.sum(dims, keep),
            x.mean(dims, keep),
            x.amin(every, keep),
            x.logsumexp(every, keep),
            *torch.var_mean(x, dims, keepdim=keep),
            x.std(dims, correction=0, keepdim=keep),
        )

    check(reductions, rand(5, 9, 12) + 1)


def test_variance_far_from_zero():
    check(lambda x: x.var(1), rand(3, 500) + 1000)


def test_integers_accumulate_in_64_bits(baseline):
    x = rand(6, 5, dtype=torch.int32) * 2**24
    check(lambda x: (x.sum(), x.prod(1), (x > 0).sum(0), x.sum(1, dtype=torch.int8), x.max()), x)


def test_nan_infinity_and_ties():
    def reductions(x):
        return *x.max(1), *x.min(1, True), x.argmax(), x.logsumexp(1), x.prod(1), x.all(1)

    check(reductions, torch.tensor(ODD_ROWS))


def test_argmax_of_all_counts_in_row_major_order():
    check(lambda x: x.t().argmax(), rand(6, 7, dtype=torch.int8) // 50)


def test_any_and_all():
    def quantify(x):
        return x.any(), x.all(1), x.any((0, 2), True), x.to(torch.uint8).all(0), x.any(())

    check(quantify, rand(2, 2, 3, dtype=torch.bool))


def test_rank_zero():
    def reductions(x):
        return x.amax() - x.amin(), x.sum(0), *x.max(-1), x.cumsum(0), *x.sort(), x.median()

    check(reductions, rand())


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_empty():
    def reductions(x):
        return x.sum(1), x.prod(), x.mean(1), x.var(1), x.all(1), x.logsumexp(1), x.amax(0)

    check(reductions, rand(3, 0))


def test_vector_norms():
    orders = (0, 1, 2, 3.5, -1, INF, -INF)
    check(lambda x: [torch.linalg.vector_norm(x, order, 1) for order in orders], rand(4, 9))


@pytest.mark.parametrize("order", [1, 2, INF])
def test_distances(order):
    check(lambda a, b: (torch.cdist(a, b, order), F.pdist(b, order)), rand(2, 5, 7), rand(23, 7))


@pytest.mark.parametrize(
    ("shape", "dim"), [((9, 3), 1), ((2, 2500), 1), ((70, 19), 0), ((2, 20001), 1), ((1100, 9), 0)]
)
def test_running_sums(shape, dim):
    check(lambda x, n: (x.cumsum(dim), n.cumsum(dim)), rand(*shape), rand(*shape, dtype=torch.int8))


def test_a_long_running_sum_is_parallel(baseline):
    assert check(lambda x: x.cumsum(0), torch.rand(300_000)).count("scan sum") > 1


def test_running_products_and_extremes():
    check(lambda x: (x.cumprod(1), *x.cummax(1), *x.cummin(0)), torch.tensor(ODD_ROWS))
    check(lambda x: (x.cumprod(0), *x.cummax(0)), rand(40, dtype=torch.int64) | 1)


def test_running_sums_of_exponentials():
    check(lambda x: (x.logcumsumexp(1), x[0, 0].logcumsumexp(0)), torch.tensor(ODD_ROWS))
    check(lambda x: x.logcumsumexp(0), rand(37, 3) * 100 - torch.arange(37, 0, -1)[:, None] * 50)


def stable_sorts(x, dim=-1):
    return *x.sort(dim=dim, stable=True), x.argsort(dim=dim, descending=True, stable=True)


@pytest.mark.parametrize(("shape", "dim"), [((300, 3), 1), ((37, 4, 2), 0), ((2, 17000), 1)])
def test_sort(shape, dim):
    check(lambda x: stable_sorts(x, dim), (rand(*shape) * 9).round())


def test_sort_puts_nan_last(baseline):
    check(stable_sorts, torch.tensor(ODD_ROWS).flatten().repeat(110))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bfloat16, torch.bool])
def test_sort_of_other_types(dtype):
    words = torch.randint(-2, 2, (2, 3, 50))
    check(stable_sorts, ((words[0] << 62) + (words[1] << 30)).to(dtype))


@pytest.mark.parametrize("k", [0, 50, 700])
def test_topk_of_a_vocabulary(k):
    kernels = check(lambda x: x.topk(k), torch.randperm(50257).float()[None] - 999)
    assert k > 50 or "merge_runs" not in kernels


def test_picking_by_rank():
    def pick(x):
        return *x.median(0), *x.kthvalue(3, 1, True), x.median(), *x.topk(2, 0, largest=False)

    check(pick, rand(6, 7))


def test_medians_with_nan():
    x = torch.tensor([[1, NAN, 3, 2], [4, 2, 3, 1], [NAN, 5, NAN, NAN]])
    check(lambda x: (*x.median(1), *x.nanmedian(1), x.median(), x.nanmedian()), x)


def test_exported_with_a_dynamic_length():
    model = Wrap(lambda _, x: (x.cumsum(1), *x.topk(2), *x.median(1), x.var(1), F.normalize(x)))
    exported = export(model, rand(2, 9), dynamic_shapes=(({1: Dim("n", min=3, max=3000)},),))
    assert "aten.linalg_vector_norm" in [node.op for node in exported.graph.nodes]
    assert_matches(exported, model, (rand(2, 2100),), (rand(2, 3),))


def test_dist():
    orders = 2, 1, 0, 3.5, float("inf"), -float("inf")
    check(lambda a, b: [*(a.dist(b, p) for p in orders), a[0, 0].dist(b[0])], rand(4, 9), rand(9))
