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
