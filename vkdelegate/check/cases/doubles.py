"""Arithmetic in float64."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType


@case()
def sines_of_large_angles(s: Sketch) -> None:
    x = s.floats(37, 5, scale=1e7)
    wide = s.call("aten._to_copy", s.input(x), DType.FLOAT64, gives=DType.FLOAT64)
    angles = s.call("aten.div.Tensor", wide, 0.3, gives=DType.FLOAT64)
    sines = s.call("aten.sin", angles, gives=DType.FLOAT64)
    powers = s.call("aten.exp", sines, gives=DType.FLOAT64)
    s.expect(s.call("aten._to_copy", powers, DType.FLOAT32), np.exp(np.sin(x / 0.3)))
