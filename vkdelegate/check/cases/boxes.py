"""What detectors do with their boxes."""

from __future__ import annotations

import numpy as np

from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType


@case()
def suppression(s: Sketch) -> None:
    corners, scores = s.integers(0, 90, 1103, 2), s.floats(1103)
    low, high = corners, corners + s.integers(1, 30, 1103, 2)
    both = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0).prod(2)
    areas = (high - low).prod(1)
    are_rivals = 4 * both > areas[:, None] + areas - both
    kept: list[int] = []
    for box in np.argsort(-scores, kind="stable").tolist():
        kept += [] if are_rivals[box, kept].any() else [box]
    operands = s.input(np.hstack([low, high]).astype(float)), s.input(scores), 0.25
    found = s.call("torchvision.nms", *operands, gives=DType.INT64)
    # A result of a fixed size, in which a box too many or too few shows too.
    flags = s.call("aten.index_fill.int_Scalar", s.input(scores * 0), 0, found, 1.0)
    s.expect(flags, np.isin(np.arange(1103), kept), tolerance=0)


@case()
def region_pooling(s: Sketch) -> None:
    """Each bin is 2 by 2 whole pixels, so it is their mean."""
    images, places = s.floats(2, 13, 23, 29), s.integers(0, 12, 37, 3) % (2, 12, 12)
    rois = np.hstack([places, places[:, 1:] + (10, 6)]).astype(float)
    crops = np.stack([images[n, :, y : y + 6, x : x + 10] for n, x, y in places])
    pooled = s.call("torchvision.roi_align", s.input(images), s.input(rois), 1.0, 3, 5, -1, True)
    s.expect(pooled, crops.reshape(37, 13, 3, 2, 5, 2).mean((3, 5)))
