"""Factors of small matrices, and the systems that they solve."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType

_WITH_INFO = [DType.FLOAT32, DType.INT32]


@case()
def inverse(s: Sketch) -> None:
    for count, order in ((45, 3), (3, 31)):
        # The large elements lie off the diagonal, so the rows must be swapped.
        a = s.floats(count, order, order) + np.roll(np.eye(order), 1, 0) * 16
        result, _ = s.call_for_many("aten.linalg_inv_ex", s.input(a), True, gives=_WITH_INFO)
        s.expect(result, np.linalg.inv(a), tolerance=1e-3)


@case()
def cholesky(s: Sketch) -> None:
    a = s.floats(11, 13, 40)
    a = a @ a.swapaxes(1, 2)
    s.expect(s.call("aten.cholesky", s.input(a), False), np.linalg.cholesky(a))


@case()
def orthogonal_factors(s: Sketch) -> None:
    a, floats = s.floats(11, 13, 7), [DType.FLOAT32]
    given = s.input(a)
    _, r = s.call_for_many("aten.linalg_qr", given, "r", gives=2 * floats)
    s.expect(r, np.linalg.qr(a)[1])
    _, values, _ = s.call_for_many("aten._linalg_svd", given, False, False, None, gives=3 * floats)
    s.expect(values, np.linalg.svd(a, compute_uv=False))
