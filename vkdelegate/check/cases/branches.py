"""Launches that first read whether their branch is taken."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format import flow
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument


@case(half=True)
def branches(s: Sketch) -> None:
    """Both write the same result, so one that ran unasked would show in one of the two calls."""
    x, weights = s.floats(37, 72), [s.floats(72, 41) for _ in range(2)]
    given, held = s.input(x), [s.weight(each) for each in weights]
    for holds in True, False:
        bodies: list[Argument] = []
        for weight in held:
            body, inside = s.call_for_many(
                flow.ENTER, (given,), (), gives=[DType.BOOL, DType.FLOAT32]
            )
            bodies += [body, (s.call("aten.mm", inside, weight),)]
        s.expect(s.call(flow.COND, s.input(np.array([holds])), *bodies), x @ weights[not holds])
