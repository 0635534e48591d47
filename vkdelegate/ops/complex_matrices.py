"""Linear algebra on complex matrices, by way of real ones of twice the order.

Each element a + bi becomes the block [[a, -b], [b, a]], whose first column is the element's parts.
"""

from __future__ import annotations

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.factors import LARGEST_ORDER
from vkdelegate.ops.arguments import require
from vkdelegate.ops.composite import joined
from vkdelegate.ops.table import apply, for_complex


def _real_rows(builder: Builder, z: Tensor) -> Tensor:
    """Each row becomes a row of real parts and one of imaginary parts."""
    *batch, rows, columns = z.shape
    return builder.reshape(z.pairs.transpose(), (*batch, 2 * rows, columns))


def _complex_rows(builder: Builder, x: Tensor) -> Tensor:
    return joined(builder, *(x.narrow(-2, part, x.shape[-2] // 2, 2) for part in (0, 1)))


def _blocks(builder: Builder, z: Tensor) -> Tensor:
    most = LARGEST_ORDER // 2
    problem = f"the GPU takes complex matrices up to {most}x{most}"
    require(z.rank >= 2 and max(z.shape[-2:]) <= most, problem)
    real, imaginary = z.parts
    (negated,) = apply(builder, "aten.neg", [imaginary])
    turned = joined(builder, negated, real)
    (both,) = apply(builder, "aten.cat", ((z.unsqueeze(-1), turned.unsqueeze(-1)), -1))
    return _real_rows(builder, builder.reshape(both, (*z.shape[:-1], 2 * z.shape[-1])))


def _info(builder: Builder, real_info: Tensor) -> Tensor:
    return builder.compute((real_info + 1) // 2, DType.INT32)


def _register(name: str) -> None:
    @for_complex(name)
    def lower(builder: Builder, z: Tensor, *options: bool) -> list[Tensor]:
        """Its real result is made of such blocks too."""
        x, info = apply(builder, f"aten.{name}", (_blocks(builder, z), *options))
        return [_complex_rows(builder, x.narrow(-1, 0, z.shape[-1], 2)), _info(builder, info)]


_register("linalg_inv_ex")
_register("linalg_cholesky_ex")


@for_complex("_linalg_solve_ex")
def solve(
    builder: Builder, a: Tensor, b: Tensor, is_left: bool, checks: bool
) -> list[Tensor | None]:
    """It gives no factors or pivots, which only PyTorch's gradients read."""
    require(a.dtype is b.dtype, "it takes matrices of one type")
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    require(is_left or not is_vector, "a vector must be on the right of its matrix")
    sides = b.unsqueeze(-1) if is_vector else b if is_left else b.transpose()
    real = _blocks(builder, a if is_left else a.transpose()), _real_rows(builder, sides)
    x, _, _, info = apply(builder, "aten._linalg_solve_ex", (*real, True, checks))
    z = _complex_rows(builder, x)
    z = z.select(-1, 0) if is_vector else z if is_left else z.transpose()
    return [z, None, None, _info(builder, info)]
