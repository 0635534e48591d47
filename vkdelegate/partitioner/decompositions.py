"""Our own decompositions, where ExecuTorch would go wrong with PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vkdelegate.backend.symbols import depends_on_data

aten = torch.ops.aten


def _checking(extended: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch leaves a matrix's check to a call without results, which cannot be lowered."""

    def decomposition(*arguments: Any, **options: Any) -> Any:
        *results, _ = extended(*arguments, **options, check_errors=True)
        return results[0] if len(results) == 1 else tuple(results)

    return decomposition


def _tensor_inverse(x: torch.Tensor, ind: int = 2) -> Any:
    before, after = x.shape[:ind], x.shape[ind:]
    return torch.linalg.inv(x.reshape(math.prod(after), -1)).reshape(*after, *before)


def _pseudo_inverse(
    x: torch.Tensor, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Any:
    """ExecuTorch has no kernel for it."""
    u, values, vh = torch.linalg.svd(x.tril() + x.tril(-1).mH if hermitian else x, False)
    least = x.new_zeros(()) if atol is None else atol.to(values.dtype)
    if rtol is None:
        rtol = (least <= 0) * (torch.finfo(x.dtype).eps * max(x.shape[-2:]))
    least = torch.maximum(least, rtol.to(values.dtype) * values[..., 0])
    inverses = torch.where(values > least[..., None], 1 / values, 0)
    return (vh.mH * inverses[..., None, :]) @ u.mH


def _empty(shape: Sequence[Any], memory_format: Any = None, **options: Any) -> Any:
    """ExecuTorch's form of `empty` would hold a dynamic size to the example's."""
    if all(isinstance(size, int) for size in shape):
        return NotImplemented
    zeros = torch.zeros(shape, **options)
    return zeros.contiguous(memory_format=memory_format or torch.contiguous_format)


def _copy(x: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """torch drops a copy into a buffer, even one that broadcasts or converts."""
    may_be_buffer = all(isinstance(size, int) for size in (*x.shape, *source.shape))
    if not may_be_buffer or (source.dtype, source.shape) == (x.dtype, x.shape):
        return NotImplemented
    return aten.copy.default(x, source.to(x.dtype).expand(x.shape))


def _nan_to_num(x: torch.Tensor, *numbers: Any, **named: Any) -> Any:
    """PyTorch's own takes no complex numbers."""
    if x.is_complex():
        return torch.complex(*(_nan_to_num(part, *numbers, **named) for part in (x.real, x.imag)))
    return torch._refs.nan_to_num(x, *numbers, **named)


def _isin(x: torch.Tensor, members: torch.Tensor, *, invert: bool = False, **named: bool) -> Any:
    """PyTorch's own reads the first member, though data may leave none."""
    if not depends_on_data(members):
        return torch._decomp.decompositions.isin(x, members, invert=invert, **named)
    dtype = torch.result_type(x, members)
    x, members = x.to(dtype), members.flatten().to(dtype).sort().values
    place = torch.searchsorted(members, x)
    found = (torch.cat([members, members.new_zeros(1)])[place] == x) & (place < members.shape[0])
    return ~found if invert else found


DECOMPOSITIONS = {
    aten.isin.Tensor_Tensor: _isin,
    aten.nan_to_num.default: _nan_to_num,
    aten.copy.default: _copy,
    aten.empty.memory_format: _empty,
    aten.linalg_pinv.atol_rtol_tensor: _pseudo_inverse,
    aten.linalg_tensorinv.default: _tensor_inverse,
    aten.linalg_inv.default: _checking(aten.linalg_inv_ex.default),
    aten.linalg_solve.default: _checking(aten.linalg_solve_ex.default),
    aten.linalg_cholesky.default: _checking(aten.linalg_cholesky_ex.default),
    aten.linalg_lu_factor.default: _checking(aten.linalg_lu_factor_ex.default),
}
