"""Puts one chain's code where another loads or stores the memory between them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import mul

from vkdelegate.ir.chain import Chain
from vkdelegate.ir.chain_code import (
    GATE,
    GIVEN,
    LOAD,
    NO_SLOT,
    SAME,
    STORE,
    ChainCode,
    Instruction,
    View,
    coalesced,
    memoized,
    with_views,
)
from vkdelegate.ir.expr import Shape
from vkdelegate.ir.tensor import Storage, dense_strides

_Piece = tuple[int, int, int]  # a size; the guest's dimension that it walks, or -1; and its step


_MAX_INSTRUCTIONS = 400


def is_dense(shape: Shape, view: View, storage: Storage) -> bool:
    """Whether a walk through `view` visits every element of the storage exactly once."""
    return _dense_count(shape, view.strides) == storage.count and not view.extra_reach


@memoized
def _dense_count(shape: Shape, strides: Shape) -> int | None:
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != covered:
            return None
        covered *= size
    return covered


def splice(host: Chain, storage: Storage, guest: Chain) -> Chain | None:
    """`host` with `guest` in place of its accesses to `storage`, or None if their indices clash.

    The guest walks the storage in memory order. It replaces loads if it writes the storage, and
    the store if it reads it.
    """
    if host.code.is_gated:
        return None
    storages = list(host.storages)
    storages += [each for each in guest.storages if each not in storages]
    slots = tuple(map(storages.index, guest.storages))
    spliced = _splice(host.code, storages.index(storage), guest.code, slots)
    storages.remove(storage)
    return Chain(spliced, tuple(storages)) if spliced else None


def gated(sink: Chain, reader: Chain) -> Chain | None:
    """`reader` as a kernel's sink, if it combines each four neighbours that `sink` stores.

    A recurrent cell makes one or two values of its four gates, and a gated unit one of each pair.
    """
    slot = reader.storages.index(sink.stored)
    code = _gated(sink.code, reader.code, slot)
    return Chain(code, reader.storages[:slot] + reader.storages[slot + 1 :]) if code else None


@memoized
def _gated(sink: ChainCode, reader: ChainCode, slot: int) -> ChainCode | None:
    is_plain = len(sink.instructions) == 2 and sink.instructions[0] == Instruction(GIVEN, True)
    if not is_plain or sink.width != 4 or sink.target[1:] != (0, dense_strides(sink.shape), 0):
        return None
    rows, columns = prod(sink.shape[: sink.row_rank]), prod(sink.shape[sink.row_rank :])
    last = max(view for view in reader.loads if view.slot == slot)
    aligned = _align(reader, last, ChainCode((rows, columns // 4, 4), 0, ()), ())
    if aligned is None:
        return None
    reader, (_, _, strides, _), _ = aligned
    views = [view for view in reader.loads if view.slot == slot]
    by_stride = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    moving = [dim for dim in by_stride if strides[dim] >= 4]
    within = by_stride[len(moving) :]  # a quad
    shape = tuple(reader.shape[dim] for dim in moving)
    counts = [prod(shape[:rank]) for rank in range(len(shape) + 1)]
    if not (
        all(view.offset < 4 and view[2:] == (strides, 0) for view in views)
        and (4 * counts[-1], *[strides[dim] for dim in moving])
        == (rows * columns, *dense_strides((*shape, 4))[:-1])
        and rows in counts
        and len(within) <= 1
        and (parts := prod(reader.shape[dim] for dim in within)) <= 4
    ):
        return None

    def reordered(view: View) -> View:
        steps = *[view.strides[dim] for dim in moving], sum(view.strides[dim] for dim in within)
        return view._replace(slot=view.slot - (view.slot > slot), strides=steps)

    instructions = [
        Instruction(GATE, True, number=each.view.offset + 4 * reordered(each.view).strides[-1])
        if each.view in views and each.view
        else each
        for each in reader.instructions
    ]
    return ChainCode((*shape, parts), counts.index(rows), with_views(instructions, reordered))


@memoized
def _splice(
    host: ChainCode, slot: int, guest: ChainCode, guest_slots: tuple[int, ...]
) -> ChainCode | None:
    """The guest's slots become `guest_slots`, and then those after `slot` close the gap."""
    while view := next((view for view in host.accesses if view.slot == slot), None):
        uses = [each for each in host.instructions if each.view == view]
        if len(host.instructions) + len(guest.instructions) > _MAX_INSTRUCTIONS or any(
            each.function == LOAD and each.arguments for each in uses
        ):
            return None
        aligned = _align(host, view, guest, guest_slots)
        if aligned is None:
            return None
        host, view, instructions = aligned
        if uses[0].function == STORE:
            instructions = _continue_with(host.instructions, slot, instructions)
        else:
            instructions = _precede_with(host.instructions, view, instructions)
        host = ChainCode(host.shape, host.row_rank, instructions)

    def close_gap(view: View) -> View:
        return view if view.slot < slot else View(view.slot - 1, *view[1:])

    return coalesced(ChainCode(host.shape, host.row_rank, with_views(host.instructions, close_gap)))


def _precede_with(
    instructions: Sequence[Instruction], view: View, producer: list[Instruction]
) -> list[Instruction]:
    value = len(producer) - 1 - producer[-1].arguments[0]
    start = len(producer) - 1
    return producer[:-1] + [
        Instruction(SAME, each.is_float, (start + at - value,)) if each.view == view else each
        for at, each in enumerate(instructions)
    ]


def _continue_with(
    instructions: Sequence[Instruction], slot: int, consumer: list[Instruction]
) -> list[Instruction]:
    distance = instructions[-1].arguments[0]
    return [*instructions[:-1]] + [
        Instruction(SAME, each.is_float, (distance + at,))
        if each.view and each.view.slot == slot
        else each
        for at, each in enumerate(consumer)
    ]


def _align(
    host: ChainCode, view: View, guest: ChainCode, guest_slots: tuple[int, ...]
) -> tuple[ChainCode, View, list[Instruction]] | None:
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
            old.slot,
            old.offset,
            tuple([old.strides[dim] * scale for dim, scale in origins]),
            old.extra_reach,
        )

    def follow(old: View) -> View:
        offset = old.offset + sum(map(mul, starts, old.strides))
        strides = tuple([old.strides[walked] * step if step else 0 for _, walked, step in pieces])
        slot = NO_SLOT if old.slot == NO_SLOT else guest_slots[old.slot]
        return View(slot, offset, strides, old.extra_reach)

    instructions = with_views(guest.instructions, follow)
    if len(pieces) == len(host.shape):  # nothing was split
        return host, view, instructions
    shape = tuple([size for size, _, _ in pieces])
    row_rank = sum(dim < host.row_rank for dim, _ in origins)
    return (
        ChainCode(shape, row_rank, with_views(host.instructions, refine)),
        refine(view),
        instructions,
    )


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
