"""The cases, one module a family. Sizes are odd on purpose, so that every tile has ragged edges."""

from vkdelegate.check.cases import (
    attention,
    boxes,
    branches,
    doubles,
    draws,
    elementwise,
    matrices,
    movement,
    products,
    quantized,
    recurrences,
    rows,
    spectra,
    windows,
)
from vkdelegate.check.table import CASES

__all__ = [
    "CASES",
    "attention",
    "boxes",
    "branches",
    "doubles",
    "draws",
    "elementwise",
    "matrices",
    "movement",
    "products",
    "quantized",
    "recurrences",
    "rows",
    "spectra",
    "windows",
]
