import math
from random import Random

import pytest
import torch
from harness import assert_matches, check, rand
from layouts import check_rejects, check_strided, seeds
from sampling import draw
from torch import linalg


def regular(*shape):
    """Well conditioned, but only with its rows swapped."""
    order = shape[-1]
    return (rand(*shape, order) + 3 * order**0.5 * torch.eye(order))[..., torch.randperm(order), :]


def positive(*shape):
    root = rand(*shape, 2 * shape[-1] + 3)
    return root @ root.mT


def draw_sizes(rng):
    batch = rng.choice([(), (1,), (37,), (2, 3)])
    return batch, rng.choice([1, 2, 3, 4, 6, 9, 17, 31, 32]), rng.choice([1, 3, 4, 70])


@pytest.mark.parametrize(("batch", "order", "count"), [((), 1, 3), ((37,), 3, 70), ((2, 3), 32, 1)])
def test_systems(batch, order, count):
    rng = Random(order)

    def results(a, b):
        solutions = linalg.solve_ex(a, b), linalg.solve_ex(a, b.mT.contiguous(), left=False)
        return linalg.inv_ex(a), solutions, linalg.det(a / order**0.5), linalg.slogdet(a)

    sides = rand(*rng.choice([batch, batch[1:], (2, *batch)]), order, count)
    check_strided(rng, results, regular(*batch, order), sides)


@seeds(3)
def test_random_cholesky_factors(rng):
    (batch, order, count), upper = draw_sizes(rng), rng.random() < 0.5

    def results(a, b):
        root, info = linalg.cholesky_ex(a, upper=upper, check_errors=True)
        return root, info, b.cholesky_solve(root, upper), root.cholesky_inverse(upper)

    # The other triangle is not read.
    unread = torch.full((order, order), 7.0).triu(1)
    a = positive(*batch, order) + (unread.T if upper else unread)
    check_strided(rng, results, a, rand(*batch, order, count))


@seeds(4)
def test_random_triangular_systems(rng):
    batch, order, count = draw_sizes(rng)
    upper, left, unit, transposed = (rng.random() < 0.5 for _ in range(4))

    def results(a, b):
        options = {"upper": upper, "left": left, "unitriangular": unit}
        x = linalg.solve_triangular(a, b if left else b.mT, **options)
        return x, torch.ops.aten.triangular_solve(b, a, upper, transposed, unit)

    a = rand(*batch[1:], order, order) / order + 2 * torch.eye(order)
    check_strided(rng, results, a, rand(*batch, order, count))


def test_factors_and_their_uses(baseline):
    def results(a, b):
        packed, pivots, info = linalg.lu_factor_ex(a)
        solutions = [
            linalg.lu_solve(packed, pivots, b, left=left, adjoint=adjoint)
            for left, adjoint in ((True, False), (True, True), (False, False))
        ]
        vectors = linalg.solve_ex(a, b[..., 0]), linalg.solve_ex(a, b[0, 0])
        return (
            packed,
            pivots,
            info,
            solutions,
            vectors,
            linalg.lu(a),
            torch.lu_unpack(packed, pivots),
        )

    kernels = check(results, regular(7, 5), rand(7, 5, 5))
    assert {"factor", "substitute"} <= set(kernels)


def test_a_batch_that_exceeds_a_binding(restrict):
    restrict(max_binding_bytes=4096)
    check(lambda a, b: (linalg.inv_ex(a), linalg.solve_ex(a, b)), regular(100, 4), rand(100, 4, 3))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_matrices(shape):
    def results(a):
        return linalg.inv_ex(a), linalg.det(a), linalg.slogdet(a), linalg.cholesky_ex(a)

    check(results, regular(*shape))


def test_matrices_of_any_scale():
    scales = torch.tensor([1e-18, 1e18])[:, None, None]
    check(lambda a: (linalg.inv_ex(a)[0] * scales, linalg.slogdet(a)), regular(2, 20) * scales)


def flawed():
    """Powers of two keep them singular whether rows or columns are eliminated."""
    a = positive(5, 3)
    a[1], a[2, :, 1], a[3] = 1, 0, torch.tensor([[1.0, 2, 4], [2, 4, 8], [1, 0, 2]])
    return a


def test_the_unchecked_forms_say_where_they_failed():
    def results(a):
        return linalg.inv_ex(a)[1], linalg.cholesky_ex(a)[1], linalg.det(a), linalg.slogdet(a)

    check(results, flawed())


@pytest.mark.parametrize(
    ("function", "problem", "others"),
    [
        (lambda a: linalg.inv_ex(a, check_errors=True)[0][0], "singular", []),
        (lambda a: linalg.solve_ex(a, a[0, 0], check_errors=True)[0], "singular", []),
        (lambda a: a.cholesky_inverse(), "singular", []),
        (lambda a: torch.ops.aten.cholesky(a), "not positive-definite", [-1, math.nan]),
    ],
)
def test_the_checked_forms_raise(baseline, function, problem, others):
    valid = positive(5, 3)
    invalid = [[flawed()], *([valid * each] for each in others)]
    check_rejects(function, [valid], *invalid, match=problem)


def test_matrix_exponentials():
    turns = rand(4, 3, 3) * torch.tensor([0, 1e-3, 1, 20])[:, None, None]
    a = torch.cat([turns - turns.mT, rand(2, 3, 3), -30 * torch.eye(3)[None]])
    for found, exact in zip(*draw(torch.matrix_exp, a), a.double().matrix_exp(), strict=True):
        assert_matches(found, exact.float())
    check_rejects(torch.matrix_exp, [a * 0], [a * 1e9], match="too large")
