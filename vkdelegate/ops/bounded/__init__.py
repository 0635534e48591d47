"""Rules that run a call on padded tensors and unread numbers, so that the host need not wait."""

from vkdelegate.ops.bounded import (
    draws,
    elementwise,
    indexing,
    layers,
    matrices,
    numbers,
    rows,
    slices,
    views,
)

__all__ = [
    "draws",
    "elementwise",
    "indexing",
    "layers",
    "matrices",
    "numbers",
    "rows",
    "slices",
    "views",
]
