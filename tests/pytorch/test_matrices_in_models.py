import pytest
import torch
from exporting import Wrap, assert_matches, export
from torch import linalg
from torch.export import Dim

import vkdelegate


def cameras(count):
    return torch.tensor([[9.0, 0, 4], [0, 8, 4], [0, 0, 1]]) + torch.rand(count, 3, 3) / 9


def geometry(self, camera, points):
    spread = points @ points.mT
    root = linalg.cholesky(spread)
    return (
        camera.inverse() @ points,
        linalg.solve(camera, points),
        linalg.solve(camera, points[0, :, 0]),
        linalg.matrix_power(camera, -2),
        linalg.tensorinv(camera[0], 1),
        linalg.lu_solve(*linalg.lu_factor(camera), points),
        linalg.cross(camera[:, 0], camera[:, 1]),
        camera.double().inverse().float(),
        camera.det(),
        spread.logdet(),
        torch.cholesky_solve(points, root),
        linalg.solve_triangular(root, points, upper=False),
        self.large.inverse()[:3, :3] @ points,  # a constant may have any size
    )


def test_geometry_is_one_delegate_that_checks_its_matrices():
    model, batch = Wrap(geometry, large=torch.eye(40) + 0.01), {0: Dim("batch", max=9)}
    calls = [(cameras(count), torch.randn(count, 3, 20)) for count in (2, 5)]
    exported = export(model, *calls[0], dynamic_shapes=((batch, batch),))
    assert exported.graph
    assert_matches(exported, model, calls[1])
    _, (camera, points) = calls
    with exported.load() as loaded:
        with pytest.raises(vkdelegate.Error, match="a matrix is singular"):
            loaded(camera * 0, points)
        with pytest.raises(vkdelegate.Error, match="not positive-definite"):
            loaded(camera, points * 0)


def test_fp16_rounds_no_matrix_that_is_inverted(baseline):
    model = Wrap(lambda self, a, x: (a @ a.mT + 1e-3 * torch.eye(3)).inverse() @ x)
    inputs = torch.randn(4, 3, 2), torch.randn(4, 3, 5)
    assert_matches(export(model, *inputs, precision="fp16"), model, inputs, tolerance=1e-2)


def test_a_large_matrix_is_refused_with_the_reason():
    with pytest.raises(vkdelegate.ExportError, match="up to 32x32, not 33x33"):
        export(Wrap(lambda self, a: a.inverse()), torch.eye(33))


def test_what_is_built_on_singular_values():
    def fit(self, a, b):
        u, _, vh = linalg.svd(a.mT @ b)
        flat = a * torch.tensor([1, 1, 0])
        ranks = linalg.matrix_rank(flat)
        return u @ vh, linalg.pinv(flat), linalg.pinv(a, atol=2.0), ranks, linalg.cond(a)

    model, inputs = Wrap(fit), (torch.randn(2, 7, 3), torch.randn(2, 7, 3))
    exported = export(model, *inputs)
    assert exported.graph
    assert_matches(exported, model, inputs)


def test_torch_compile_leaves_a_large_matrix_to_pytorch():
    def inverses(a):
        return a[:3, :3].inverse() * 2, a.inverse()

    a = torch.eye(33) + 0.1
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(inverses, backend="vkdelegate")(a), inverses(a))
