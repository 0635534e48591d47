"""Puts one chain's code where another loads or stores the memory between them."""

from __future__ import annotations

from operator import mul

from vkdelegate.ir.chain import LOAD, SAME, STORE, Chain, Instruction, View
from vkdelegate.ir.expr import Shape
from vkdelegate.ir.tensor import Storage, dense_strides

_Piece = tuple[int, int, int]  # a size; the guest's dimension that it walks, or -1; and its step


def is_dense(chain: Chain, view: View) -> bool:
    """Whether the chain visits every element of the view's storage exactly once."""
    covered = 1
    for stride, size in sorted(zip(view.strides, chain.shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return view.storage is not None and covered == view.storage.count and not view.extra_reach


def splice(host: Chain, storage: Storage, guest: Chain, max_length: int) -> Chain | None:
    """`host` with `guest` in place of its accesses to `storage`, or None if their indices clash.

    The guest walks the storage in memory order. It replaces loads if it writes the storage, and
    the store if it reads it.
    """
    while view := next((view for view in host.views() if view.storage is storage), None):
        uses = [each for each in host.code if each.view == view]
        if len(host.code) + len(guest.code) > max_length or any(
            each.function == LOAD and each.arguments for each in uses
        ):
            return None
        aligned = _align(host, view, guest)
        if aligned is None:
            return None
        host, view, code = aligned
        if uses[0].function == STORE:
            host.code = _continue_with(host.code, storage, code)
        else:
            host.code = _precede_with(host.code, view, code)
    return host.coalesced()


def _precede_with(
    code: list[Instruction], view: View, producer: list[Instruction]
) -> list[Instruction]:
    value = len(producer) - 1 - producer[-1].arguments[0]
    start = len(producer) - 1
    return producer[:-1] + [
        Instruction(SAME, each.is_float, (start + at - value,)) if each.view == view else each
        for at, each in enumerate(code)
    ]


def _continue_with(
    code: list[Instruction], storage: Storage, consumer: list[Instruction]
) -> list[Instruction]:
    distance = code[-1].arguments[0]
    return code[:-1] + [
        Instruction(SAME, each.is_float, (distance + at,))
        if each.view and each.view.storage is storage
        else each
        for at, each in enumerate(consumer)
    ]


def _align(host: Chain, view: View, guest: Chain) -> tuple[Chain, View, list[Instruction]] | None:
    """Restates both over one space: the host's, with dimensions split where the guest's end."""
    weights = dense_strides(guest.shape)
    starts = [
        view.offset // weight % size for weight, size in zip(weights, guest.shape, strict=True)
    ]
    ends = starts.copy()
    pieces: list[_Piece] = []
    origins: list[tuple[int, int]] = []  # the host's dimension, and how many of its steps make one
    for dim, (size, stride) in enumerate(zip(host.shape, view.strides, strict=True)):
        parts = _walk(size, stride, guest.shape, weights)
        if parts is None:
            return None
        for part_size, walked, step in parts:
            size //= part_size
            origins.append((dim, size))
            if walked >= 0:
                ends[walked] += (part_size - 1) * step
        pieces += parts
    if any(end >= size for end, size in zip(ends, guest.shape, strict=True)):
        return None  # an index would carry into the next dimension

    def refine(old: View) -> View:
        return View(
            old.storage,
            old.offset,
            tuple([old.strides[dim] * scale for dim, scale in origins]),
            old.extra_reach,
        )

    def follow(old: View) -> View:
        offset = old.offset + sum(map(mul, starts, old.strides))
        strides = tuple([old.strides[walked] * step if step else 0 for _, walked, step in pieces])
        return View(old.storage, offset, strides, old.extra_reach)

    shape = [size for size, _, _ in pieces]
    row_rank = sum(dim < host.row_rank for dim, _ in origins)
    code = guest.with_views(shape, row_rank, follow).code
    if len(shape) == len(host.shape):  # nothing was split
        return Chain(host.shape, host.row_rank, host.code), view, code
    return host.with_views(shape, row_rank, refine), refine(view), code


def _walk(size: int, stride: int, shape: Shape, weights: Shape) -> list[_Piece] | None:
    """How `size` steps of `stride` move through a dense `shape`, outermost piece first."""
    if size == 1 or stride == 0:
        return [(size, -1, 0)]
    pieces: list[_Piece] = []
    for dim in reversed(range(len(shape))):
        if stride >= weights[dim] * shape[dim]:
            continue
        step, rest = divmod(stride, weights[dim])
        if rest:
            return None
        if (size - 1) * step < shape[dim]:
            return [(size, dim, step), *pieces]
        inner, rest = divmod(shape[dim], step)
        if rest or size % inner:
            return None
        pieces.insert(0, (inner, dim, step))
        size, stride = size // inner, stride * inner
    return None
