"""Decompositions in which a matrix operator checks its own result.

PyTorch's leave that to a call without results, which ExecuTorch cannot lower.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _checking(extended: Callable[..., Any]) -> Callable[..., Any]:
    def decomposition(*arguments: Any, **options: Any) -> Any:
        *results, _ = extended(*arguments, **options, check_errors=True)
        return results[0] if len(results) == 1 else tuple(results)

    return decomposition


def _tensor_inverse(x: torch.Tensor, ind: int = 2) -> Any:
    before, after = x.shape[:ind], x.shape[ind:]
    return torch.linalg.inv(x.reshape(math.prod(after), -1)).reshape(*after, *before)


DECOMPOSITIONS = {
    aten.linalg_tensorinv.default: _tensor_inverse,
    aten.linalg_inv.default: _checking(aten.linalg_inv_ex.default),
    aten.linalg_solve.default: _checking(aten.linalg_solve_ex.default),
    aten.linalg_cholesky.default: _checking(aten.linalg_cholesky_ex.default),
    aten.linalg_lu_factor.default: _checking(aten.linalg_lu_factor_ex.default),
}
