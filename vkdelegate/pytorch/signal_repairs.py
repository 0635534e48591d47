"""Stand-ins for the functions of signal processing that torch cannot trace in all their forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vkdelegate.backend.symbols import depends_on_data, example

_Function = Callable[..., Any]
_ISTFT_OPTIONS = (
    *("hop_length", "win_length", "window", "center"),
    *("normalized", "onesided", "length", "return_complex"),
)


def _with_odd_frames(istft: _Function) -> _Function:
    """torch traces only frames of even length, unless they are complex."""

    def invert(input: torch.Tensor, n_fft: int, *values: Any, **options: Any) -> Any:
        if n_fft % 2 == 0:
            return istft(input, n_fft, *values, **options)
        options = dict(zip(_ISTFT_OPTIONS, values), **options)
        if options.get("return_complex") or input.shape[-2] not in (n_fft, n_fft // 2 + 1):
            return istft(input, n_fft, **options)
        half = input[..., : n_fft // 2 + 1, :]
        whole = torch.cat([half, half[..., 1:, :].flip(-2).conj_physical()], -2)
        return istft(whole, n_fft, **options | {"onesided": False, "return_complex": True}).real

    return invert


def _without_guards(lay_out: _Function) -> _Function:
    """To lay out a transform's result, torch assumes things of sizes that no `Dim` can promise."""

    def arrange(out: Any, x: Any, sizes: Any, dims: Any, **options: Any) -> Any:
        if getattr(x, "fake_device", x.device).type != "cpu" or depends_on_data(x):
            return lay_out(out, x, sizes, dims, **options)
        batch = [dim for dim in range(x.dim()) if dim not in dims]
        order = [*sorted(batch, key=lambda dim: -example(x.stride(dim))), *dims]
        strides, step = [1] * x.dim(), 1
        for dim in reversed(order):
            strides[dim], step = step, step * sizes[dim]
        return out.new_empty_strided(sizes, strides)

    return arrange


REPAIRS: dict[str, Callable[[_Function], _Function]] = {
    "torch._meta_registrations._exec_fft": _without_guards,
    "torch.istft": _with_odd_frames,
}
