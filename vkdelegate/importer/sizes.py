"""Integers that are known only during a call.

Sizes stay on the host. An integer that is read from a tensor, such as a position in a cache, stays
on the GPU as a tensor of rank 0, so that a new value needs no new plan.
"""

from __future__ import annotations

from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Ref
from vkdelegate.importer.rules import Site, require, rule
from vkdelegate.importer.writer import Writer

_ON_TENSORS = {"add": "add.Tensor", "sub": "sub.Tensor", "mul": "mul.Tensor"}
_ON_HOST = ("floordiv", "mod", "neg", "max", "min")


@rule("sym_size.int", "aten.sym_size.int")
def _size(site: Site, x: Ref, dim: int) -> Ref:
    return site.writer.size(x, dim)


@rule("et_vk.select_as_symint")
def _item(site: Site, x: Ref, dim: int, index: int) -> Ref:
    writer = site.writer
    element = writer.cast(writer.aten("select.int", x, dim, index), DType.INT64)
    return writer.aten("view", element, ())


@rule(*_ON_TENSORS, *_ON_HOST)
def _arithmetic(site: Site, *operands: Any) -> Ref:
    writer = site.writer
    if not any(map(writer.is_tensor, operands)):
        return writer.number(f"sym.{site.op}", *operands)
    require(site, site.op in _ON_TENSORS, "of an integer that is read from a tensor")
    alpha = () if site.op == "mul" else (1,)
    return writer.aten(_ON_TENSORS[site.op], *operands, *alpha, dtype=DType.INT64)


@rule("aten.slice_copy.Tensor")
def _slice(site: Site, x: Ref, dim: int, start: Any, end: Any, step: int) -> Any:
    writer = site.writer
    if not (writer.is_tensor(start) or writer.is_tensor(end)):
        return site.as_written(x, dim, start, end, step)
    length = None
    match writer.matcher.call(end):
        case "aten.add.Tensor", (first, second, 1) if start in (first, second):
            length = second if first == start else first
    is_known = length is not None and not writer.is_tensor(length)
    require(site, is_known and step == 1, "with a length that is read from a tensor")
    return rows(writer, x, dim, start, length)


def rows(writer: Writer, x: Ref, dim: int, start: Any, length: Any) -> Ref:
    if not writer.is_tensor(start):
        return writer.aten("narrow", x, dim, start, length)
    steps = writer.aten("arange", length, DType.INT64, dtype=DType.INT64)
    return writer.aten("index_select", x, dim, writer.aten("add.Tensor", steps, start, 1))
