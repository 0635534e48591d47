"""Operators on complex tensors, which are pairs of floats."""

import pytest
import torch
import torch.nn.functional as F
from harness import rand, record
from numerics import check_each, noise
from torch import linalg

from vkdelegate.errors import UnsupportedError


def test_arithmetic_with_reals_integers_and_numbers():
    def forms(z, w, x, n):
        return z * w, x - z, z.add(n, alpha=2), x / z, z / w, z**w, z**2, 1 - z, z == w, z.log()

    z = noise(3, 4)
    check_each(forms, z, z[0].clone(), rand(3, 1), torch.arange(4))


def test_quotients_and_powers_at_the_ends_of_the_range():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j])
    check_each(
        lambda z, w: (z / w, z.abs() / w.abs(), (z * 0).sqrt(), (z * 0) ** 1.5), z, z * (1 + 2j)
    )


def test_views_move_nothing():
    def turn(x, table):
        return torch.view_as_real(torch.view_as_complex(x).transpose(0, 1)[1:] * table)

    assert len(check_each(turn, rand(3, 5, 2), noise(3))) == 1


def test_elements_move_in_pairs():
    def forms(z, x, rows):
        written = z.index_put((rows,), z[:2] * 2), z.index_put((rows * 0,), z[:2], accumulate=True)
        joined = torch.cat([z, x]), torch.where(x > 0, z, x), torch.complex(x, x[0])
        return *written, *joined, z.T.reshape(-1), z[rows].flip(1), F.pad(z, (1, 2), value=3)

    check_each(forms, noise(3, 4), rand(3, 4), torch.tensor([2, 0]))


def test_complex128_keeps_its_digits():
    def turn(x, angles):
        z = torch.view_as_complex(x.double()) * torch.polar(angles.abs(), angles * 1e9)
        return z, z.sum(0)

    check_each(turn, rand(3, 4, 2), rand(4, dtype=torch.float64), relative=1e-14, absolute=1e-14)


def test_matrices_are_inverted_solved_with_and_factored():
    def forms(a, b):
        positive = a @ a.mH
        solutions = linalg.solve_ex(a, b), linalg.solve_ex(a, b.mT, left=False)
        roots = linalg.cholesky_ex(positive), linalg.cholesky_ex(positive, upper=True)
        failures = linalg.inv_ex(a.triu(1))[1], linalg.cholesky_ex(positive.triu(1))[1]
        vectors = linalg.solve_ex(a, b[..., 0])[0]
        return linalg.inv_ex(a), solutions, roots, failures, vectors

    check_each(forms, noise(2, 3, 3) + 3 * torch.eye(3), noise(2, 3, 2))


def test_an_operator_without_a_rule_is_refused():
    z = noise(2, 2)
    with pytest.raises(UnsupportedError, match="does not run it on complex numbers"):
        record(lambda z: torch.logsumexp(z, 0), [z]).run([z.numpy()])
