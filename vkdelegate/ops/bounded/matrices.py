"""Linear algebra on a padded batch. The padding is identities, which never fail a check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Position, as_float, call, where
from vkdelegate.ir.tensor import Tensor
from vkdelegate.ir.unread import Bounded, Padded, Size, cut, holds_unread
from vkdelegate.ops.bounded.padding import broadcast, extents, fitted, is_inside, sizes_of
from vkdelegate.ops.bounded.table import Plain, only_if, rule


def _regular(builder: Builder, x: Padded) -> Tensor:
    only_if(x.rank >= 2 and not holds_unread(x.sizes[-2:]))
    if not x.dims:
        return x.tensor
    rows, columns = x.tensor.shape[-2:]
    ones = as_float(call("equal", Position(rows, 0, 2), Position(columns, 1, 2)))
    return builder.compute(where(is_inside(x), x.tensor, ones), x.tensor.dtype)


def _in_batch(x: Tensor, batch: Sequence[Size]) -> Bounded:
    """A result that was not asked for is empty."""
    return x if x.shape == (0,) else cut(x, [*batch, *x.shape[len(batch) :]])


@rule("linalg_inv_ex", "_linalg_det", "_linalg_slogdet", "linalg_cholesky_ex", "linalg_lu")
@rule("linalg_lu_factor_ex", "linalg_qr", "_linalg_svd", "_linalg_eigh")
def of_each(builder: Builder, plain: Plain, matrices: Padded, *options: Any) -> list[Bounded]:
    x = Padded.of(matrices)
    return [_in_batch(each, x.sizes[:-2]) for each in plain(_regular(builder, x), *options)]


@rule("_linalg_solve_ex")
def solve(builder: Builder, plain: Plain, a: Bounded, b: Bounded, *options: bool) -> list[Bounded]:
    """Right-hand sides of a lower rank are vectors or not by the true sizes, so those wait."""
    a, b = Padded.of(a), Padded.of(b)
    only_if(b.rank >= a.rank and not holds_unread(b.sizes[-2:]))
    batch = broadcast([extents(x)[:-2] for x in (a, b)])
    a, b = (fitted(builder, x, [*batch, None, None]) for x in (a, b))
    x, *factors = plain(_regular(builder, a), b.tensor, *options)
    return [_in_batch(x, sizes_of(batch)), *(_in_batch(each, a.sizes[:-2]) for each in factors)]
