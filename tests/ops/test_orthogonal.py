import math

import pytest
import torch
from harness import check, rand
from layouts import check_rejects
from sampling import draw
from torch import linalg

SHAPES = [(1, 1), (3, 3), (4, 31), (32, 32)]


def hard_matrices(rows, columns):
    """Random, of any scale, of low rank, graded, with equal singular values, and 0."""
    x = rand(rows, columns)
    low_rank = rand(rows, 2) @ rand(2, columns), torch.ones_like(x), x * 0
    graded = x * torch.logspace(0, -12, columns)
    return torch.stack([x, x * 1e-25, x * 1e25, *low_rank, graded, -torch.eye(rows, columns)])


def assert_near(found, expected, sizes=1):
    torch.testing.assert_close(found / sizes, expected.float() / sizes, rtol=0, atol=4e-6)


def assert_orthonormal(columns):
    products = columns.mT @ columns
    assert_near(products, torch.eye(columns.shape[-1]).expand_as(products))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_singular_values_and_vectors(shape):
    a, count = hard_matrices(*shape), min(shape)
    u, values, vh = draw(linalg.svd, a)
    exact = linalg.svdvals(a.double())
    sizes = exact[:, :1].float().clamp(min=1e-30)
    assert_near(values, exact, sizes)
    assert_near(u[..., :count] * values[:, None] @ vh[:, :count], a, sizes[..., None])
    assert (u.shape[1:], vh.shape[1:]) == ((shape[0],) * 2, (shape[1],) * 2)
    assert_orthonormal(u)
    assert_orthonormal(vh)


@pytest.mark.parametrize(("order", "triangle"), [(2, "L"), (5, "U"), (32, "L")])
def test_eigenvalues_and_vectors(order, triangle):
    a = hard_matrices(order, order)
    values, vectors = draw(lambda a: linalg.eigh(a, triangle), a)
    exact, exact_vectors = linalg.eigh(a.double(), triangle)
    sizes = exact.abs().amax(1, keepdim=True).float().clamp(min=1e-30)
    assert_near(values, exact, sizes)
    whole = exact_vectors * exact[:, None] @ exact_vectors.mT
    assert_near(vectors * values[:, None] @ vectors.mT, whole, sizes[..., None])
    assert_orthonormal(vectors)


def test_the_other_forms(baseline):
    def results(a):
        u, _, vh = linalg.svd(a, full_matrices=False)
        return u @ vh, linalg.svdvals(a.mT), linalg.eigvalsh(a.mT @ a), linalg.svdvals(a[:0])

    check(results, rand(70, 5, 3))


@pytest.mark.parametrize(
    ("shape", "mode"), [((6, 4), "complete"), ((32, 32), "reduced"), ((2, 5), "r")]
)
def test_qr_has_the_signs_of_lapack(shape, mode):
    a = torch.stack([rand(*shape), rand(*shape).triu(), torch.zeros(shape)])
    check(lambda a: linalg.qr(a, mode), a, tolerance=1e-4)


def test_a_matrix_that_is_not_finite_is_an_error(baseline):
    bad = [[torch.tensor([[1, value], [0, 1]])] for value in (math.nan, math.inf)]
    check_rejects(linalg.svdvals, [rand(2, 2)], *bad, match="infinity or NaN")
