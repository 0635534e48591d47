"""Random numbers. Whatever the seed, a tolerance is ten standard errors or more."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.check.table import case
from vkdelegate.format.graph import Ref

_COUNT = 40_001


def _expect_moments(s: Sketch, draws: Ref, means: Array, variances: Array) -> None:
    squares = s.call("aten.mul.Tensor", draws, draws)
    for powers, expected in ((draws, means), (squares, variances + means**2)):
        s.expect(s.call("aten.mean.dim", powers, (1,), False, None), expected, tolerance=0.06)


def _rows(s: Sketch, values: Array) -> Ref:
    return s.call("aten.expand", s.input(values[:, None]), (len(values), _COUNT), False)


@case()
def normal_draws(s: Sketch) -> None:
    means = np.array([-3.0, 5.0])
    draws = s.call("aten.normal.Tensor_float", _rows(s, means), 2.0, None)
    _expect_moments(s, draws, means, np.full(2, 4.0))


@case()
def draws_by_rejection(s: Sketch) -> None:
    means = np.array([6.0, 40.0])
    rows = _rows(s, means)
    for op in ("aten.poisson", "aten._standard_gamma"):
        _expect_moments(s, s.call(op, rows, None), means, means)
    draws = s.call("aten.binomial", rows, _rows(s, np.full(2, 0.625)), None)
    _expect_moments(s, draws, means * 0.625, means * 0.625 * 0.375)
