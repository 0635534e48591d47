"""Fourier transforms."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType


@case()
def spectrum_and_back(s: Sketch) -> None:
    x = s.floats(37, 240)
    spectrum = s.call("aten._fft_r2c", s.input(x), (1,), 0, True, gives=DType.COMPLEX64)
    s.expect(s.call("aten.abs", spectrum), np.abs(np.fft.rfft(x)))
    s.expect(s.call("aten._fft_c2r", spectrum, (1,), 2, 240), x)
