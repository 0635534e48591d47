"""The formats that hold a matrix of weights in few bits."""

from __future__ import annotations

from typing import NamedTuple

from vkdelegate.format.dtypes import DType

GROUP = 32  # how many weights of a row share a scale, where the whole row does not
AFFINE = "torchao.dequantize_affine"


class Packing(NamedTuple):
    """A weight is its code times its group's scale."""

    op: str  # makes floats of the codes and the scales
    bits: int  # of a code
    codes: DType  # as they are stored
    scales: DType  # likewise. See glsl/packed/codes.glsl for those that are integers.
    has_groups: bool = True


INT8 = Packing(AFFINE, 8, DType.INT8, DType.FLOAT32, has_groups=False)
INT5 = Packing("vkdelegate.dequantize_int5", 5, DType.INT4, DType.INT16)
INT4 = Packing(AFFINE, 4, DType.INT4, DType.BFLOAT16)
MXFP4 = Packing("vkdelegate.dequantize_mxfp4", 4, DType.FLOAT4_E2M1, DType.UINT8)

# Our own operators take the codes, the scales and the result's type.
BY_OPERATOR = {each.op: each for each in (INT8, INT5, INT4, MXFP4) if each.op != AFFINE}
