"""Quantized linear layers and embeddings, in torchao's operators. Weights stay packed."""

from __future__ import annotations

from typing import Any

import numpy as np

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Ref
from vkdelegate.importer.rules import Site, rule
from vkdelegate.importer.writer import Writer

# Where each schema has the type of its codes. A dequantizer's last argument is its result's type.
_CODE_POSITIONS = {
    "torchao.quantize_affine": 4,
    "torchao.dequantize_affine": 4,
    **{
        f"quantized_decomposed.{direction}_per_{unit}": position
        for direction in ("quantize", "dequantize")
        for unit, position in (("tensor", 5), ("tensor.tensor", 5), ("channel", 6))
    },
}
_INT8_RANGE = (-128, 127)


@rule(*_CODE_POSITIONS)
def _with_types(site: Site, *given: Any) -> tuple[Ref, ...]:
    args, position = list(given), _CODE_POSITIONS[site.op]
    if "dequantize" in site.op:
        args[position], args[-1] = site.writer.value(args[0]).dtype, site.types[0]
    else:
        args[position] = site.types[0]
    return site.as_written(*args)


@rule("torchao.choose_qparams_affine")
def _choose_parameters(site: Site, *args: Any) -> tuple[Ref, ...]:
    """The backend quantizes activations only to int8, so the file does not say so."""
    return site.as_written(*args[:3], DType.INT8, *args[4:7], *site.types, *args[9:])


@rule("quantized_decomposed.choose_qparams.tensor")
def _choose_for_tensor(site: Site, *args: Any) -> tuple[Ref, ...]:
    return site.as_written(*args[:4], DType.INT8)


@rule("aten._weight_int8pack_mm")
def _linear_int8(site: Site, x: Ref, codes: Ref, scales: Ref) -> Ref:
    return _linear(site, x, codes, site.writer.aten("unsqueeze", scales, 1), site.shapes[0][-1])


@rule("et_vk.linear_qcs4w")
def _linear_int4_by_row(site: Site, x: Ref, packed: Ref, scales: Ref) -> Ref:
    return _linear_int8(site, x, _int4(site.writer, packed, low_first=False), scales)


@rule("et_vk.linear_q4gsw")
def _linear_int4(site: Site, x: Ref, packed: Ref, scales: Ref, group: int, bias: Ref | None) -> Ref:
    """Scales are [group, row]. They and the bias are padded to a multiple of four rows."""
    writer = site.writer
    count = len(writer.elements(packed))
    by_row = writer.array(writer.elements(scales)[:, :count].T, writer.value(scales).dtype)
    if bias is not None:
        bias = _first(writer, bias, 0, count)
    return _linear(site, x, _int4(writer, packed, low_first=True), by_row, group, bias)


@rule("et_vk.linear_dq8ca_q4gsw")
def _linear_dynamic(
    site: Site, x: Ref, scale: Ref, zero: Ref, packed: Ref, sums: Ref, *rest: Any
) -> Ref:
    writer, shape = site.writer, site.shapes[0]
    block = (*[1] * (len(shape) - 1), shape[-1])
    parameters = block, scale, zero, DType.INT8, *_INT8_RANGE
    dtype = writer.value(x).dtype
    (codes,) = writer.calls("torchao.quantize_affine", (x, *parameters), [DType.INT8])
    (rounded,) = writer.calls("torchao.dequantize_affine", (codes, *parameters, dtype), [dtype])
    return _linear_int4(site, rounded, packed, *rest)


@rule("et_vk.embedding_q4gsw")
def _embedding_int4(
    site: Site, packed: Ref, scales: Ref, group: int, indices: Ref, low_first: bool = False
) -> Ref:
    writer = site.writer
    scales = writer.aten("view", scales, (site.shapes[0][0], -1))
    table = _dequantized(site, _int4(writer, packed, low_first), scales, group)
    return writer.aten("embedding", table, indices, -1, False, False)


def _linear(
    site: Site, x: Ref, codes: Ref, scales: Ref, group: int, bias: Ref | None = None
) -> Ref:
    writer = site.writer
    weight = _dequantized(site, _first(writer, codes, 1, site.shapes[0][-1]), scales, group)
    return writer.aten("linear", x, weight, bias)


def _dequantized(site: Site, codes: Ref, scales: Ref, group: int) -> Ref:
    arguments = codes, (1, group), scales, None, DType.INT8, None, None, site.types[0]
    return site.writer.calls("torchao.dequantize_affine", arguments, site.types)[0]


def _first(writer: Writer, constant: Ref, dim: int, count: int) -> Ref:
    """Without the padding along one dimension."""
    if writer.value(constant).shape[dim] == count:
        return constant
    return writer.aten("narrow", constant, dim, 0, count)


def _int4(writer: Writer, packed: Ref, low_first: bool) -> Ref:
    """The file holds each code plus 8, and we hold two's complement, the low nibble first."""
    pairs: Any = writer.elements(packed).view(np.uint8) ^ 0x88
    if not low_first:
        pairs = pairs << 4 | pairs >> 4
    count, width = pairs.shape
    return writer.constant(pairs.reshape(-1).data, (count, 2 * width), DType.INT8, DType.INT4)
