"""Rules that run a call on padded tensors and unread numbers, so that the host need not wait."""

from vkdelegate.ops.bounded import elementwise, indexing, layers, numbers, rows, slices, views

__all__ = ["elementwise", "indexing", "layers", "numbers", "rows", "slices", "views"]
