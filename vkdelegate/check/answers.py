"""What operators should give, in NumPy and float64. Nothing here is shared with the kernels."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkdelegate.check.sketch import Array

erf = np.vectorize(math.erf)


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def standardized(x: Array, epsilon: float) -> Array:
    spread = np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return np.asarray((x - x.mean(-1, keepdims=True)) / spread)


def rms_normalized(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon))


def attention(query: Array, key: Array, value: Array, bias: Array | float = 0.0) -> Array:
    """A query that sees no key gives zeros."""
    key, value = (each.repeat(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1]) + bias
    return np.asarray(np.nan_to_num(softmax(scores)) @ value)


def hiding(is_visible: Array) -> Array:
    return np.where(is_visible, 0, -np.inf)


def windows(image: Array, size: int, stride: int, outside: float = 0.0) -> Array:
    """[batch, channel, y, x, size, size], where the image is padded by half a window."""
    border = [(0, 0)] * 2 + [(size // 2, size // 2)] * 2
    padded = np.pad(image, border, constant_values=outside)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def convolution(image: Array, filters: Array, stride: int) -> Array:
    patches = windows(image, filters.shape[-1], stride)
    return np.moveaxis(np.tensordot(patches, filters, ((1, 4, 5), (1, 2, 3))), -1, 1)


def mxfp4(codes: Array, scales: Array) -> Array:
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    powers = 2.0 ** (scales.astype(np.int64) - 127)
    return np.asarray(np.concatenate([sizes, -sizes])[nibbles] * powers.repeat(32, 1))
