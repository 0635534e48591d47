"""Stand-ins for the functions that torch traces only at a fixed size. See compat.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vkdelegate.backend.symbols import depends_on_data

_Function = Callable[..., Any]


def _if_size_varies(stand_in: _Function, position: int, keyword: str, own: _Function) -> _Function:
    """The argument at `position` is a size, or a tensor."""

    def call(*args: Any, **named: Any) -> Any:
        given = args[position] if position < len(args) else named.get(keyword)
        sizes = given.shape if isinstance(given, Tensor) else [given]
        varies = any(isinstance(size, torch.SymInt) for size in sizes) and "out" not in named
        return (stand_in if varies else own)(*args, **named)

    return call


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **options: Any) -> Any:
    """Each half counts from its own end, so that both ends are exact."""
    dtype, at = dtype or torch.get_default_dtype(), torch.arange(steps, **options)
    if not (dtype.is_floating_point or dtype.is_complex):
        start, end = torch.sym_int(start), torch.sym_int(end)
        return _linspace(start, end, steps, dtype=torch.float64, **options).to(dtype)
    gaps = at.new_full((), steps - 1, dtype=torch.promote_types(dtype, torch.float32))
    step = (gaps.new_zeros(()) + end - start) / at.new_full((), steps - 1).clamp(min=1)
    is_early = (at == 0) | (at < steps // 2)
    return torch.where(is_early, step * at + start, step * (at - gaps) + end).to(dtype)


def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any) -> Any:
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)
    return (base ** _linspace(start, end, steps, dtype=wide, **options)).to(dtype)


def _window(
    shape: _Function, window_length: Any, periodic: bool = True, *, dtype: Any = None, **rest: Any
) -> Any:
    """`shape` takes the places from 0 to 1."""
    dtype, at = dtype or torch.get_default_dtype(), torch.arange(window_length, **rest)
    gaps = at.new_full((), window_length - (not periodic))
    places = at.to(torch.promote_types(dtype, torch.float32)) / gaps
    return torch.where(at.new_full((), window_length) == 1, 1, shape(places)).to(dtype)


def _cosines(weights: Sequence[float], places: Tensor) -> Any:
    return sum(weight * (places * (math.tau * n)).cos() for n, weight in enumerate(weights))


def _hamming(
    window_length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **rest: Any
) -> Any:
    return _window(partial(_cosines, (alpha, -beta)), window_length, periodic, **rest)


def _frequencies(is_real: bool, n: Any, d: float = 1.0, *, dtype: Any = None, **rest: Any) -> Any:
    cycles = torch.arange(n // 2 + 1 if is_real else n, **rest)
    cycles = cycles if is_real else torch.where(2 * cycles < n, cycles, cycles - n)
    return cycles.to(dtype or torch.get_default_dtype()) / n / d


def _max_pool1d(*args: Any, **named: Any) -> Any:
    return torch.max_pool1d_with_indices(*args, **named)[0]


def _fill_diagonal(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    rows, *others = torch.meshgrid([torch.arange(n) for n in self.shape], indexing="ij")
    rows = rows % (self.shape[1] + 1) if wrap and self.dim() == 2 else rows
    return self.masked_fill_(torch.stack([rows == each for each in others]).all(0), fill_value)


def _cross(input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    """Without `dim` it takes the first size of 3, which must not be up to the data."""
    for at, size in enumerate(input.shape) if dim is None else ():
        if depends_on_data(size):
            torch._check(size != 3)
        elif size == 3:
            return torch.linalg.cross(input, other, dim=at)
    return torch.linalg.cross(input, other, dim=-1 if dim is None else dim)


def _is_same_size(input: Tensor, other: Tensor) -> bool:
    """The answer goes to the model, so it must not be the usual one of data_repairs.py."""
    return input.shape == other.shape


_WINDOWS: dict[str, _Function] = {
    "hann": partial(_window, partial(_cosines, (0.5, -0.5))),
    "hamming": _hamming,
    "blackman": partial(_window, partial(_cosines, (0.42, -0.5, 0.08))),
    "bartlett": partial(_window, lambda places: 1 - (2 * places - 1).abs()),
}

REPAIRS: dict[str, Callable[[_Function], _Function]] = {
    "torch.linspace": partial(_if_size_varies, _linspace, 2, "steps"),
    "torch.logspace": partial(_if_size_varies, _logspace, 2, "steps"),
    "torch.fft.fftfreq": partial(_if_size_varies, partial(_frequencies, False), 0, "n"),
    "torch.fft.rfftfreq": partial(_if_size_varies, partial(_frequencies, True), 0, "n"),
    "torch.max_pool1d": partial(_if_size_varies, _max_pool1d, 0, "input"),
    "torch.cross": partial(_if_size_varies, _cross, 0, "input"),
    "torch.Tensor.cross": partial(_if_size_varies, _cross, 0, "self"),
    "torch.is_same_size": lambda _: _is_same_size,
    "torch.Tensor.is_same_size": lambda _: _is_same_size,
    "torch.Tensor.fill_diagonal_": partial(_if_size_varies, _fill_diagonal, 0, "self"),
    **{
        f"torch.{name}_window": partial(_if_size_varies, window, 0, "window_length")
        for name, window in _WINDOWS.items()
    },
}
