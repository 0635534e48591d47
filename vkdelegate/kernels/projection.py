"""Launches products of a few rows with a matrix of weights, which may be quantized."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from vkdelegate.format.dtypes import DType
from vkdelegate.format.packings import GROUP, INT5
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.chain import sink_into
from vkdelegate.ir.expr import Expr, Position, where
from vkdelegate.ir.push_constants import pushed
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import BINDING_ALIGNMENT, VECTOR_BYTES, Tensor, ceil_div
from vkdelegate.kernels.launch import (
    group_size,
    power_of_two_above,
    team_groups,
    with_subgroups,
)

MOST_ROWS = 4  # that one pass over the weights serves
_MOST_CODES = 1 << 31  # in one binding, since shaders count them in 32 bits
_OWN_BUFFERS = 3  # weights, scales and the result


class Mode(IntEnum):
    """What the later parts of a row mean. See glsl/projection.comp."""

    PLAIN = 0
    NORMALIZED = 1
    BLOCK_SCALED = 2
    CHOSEN = 3
    STANDARDIZED = 4


_LABELS = {
    mode: f" {mode.name.lower()}" for mode in (Mode.NORMALIZED, Mode.CHOSEN, Mode.STANDARDIZED)
}


@dataclass(frozen=True)
class Matrix:
    """N by K weights as shaders read them: rows of whole, aligned 16-byte chunks.

    `scales` is dense: [N, groups], or [N, groups, 2] with each group's zero. E2M1 `codes` are bytes
    that hold two each, and their scales are E8M0 bytes. Five-bit codes have scales of int16.
    """

    codes: Tensor
    format: DType
    scales: Tensor | None = None

    @property
    def depth(self) -> int:
        return self.codes.shape[1] * self.codes.storage.dtype.bits // self.format.bits

    @property
    def pitch(self) -> int:
        """In chunks."""
        return self.codes.strides[0] // chunk_length(self.codes.storage.dtype)

    @property
    def constants(self) -> dict[str, int]:
        """For glsl/packed/codes.glsl."""
        group = 0 if self.scales is None else self.depth // self.scales.shape[1]
        return {
            "FORMAT": self.format,
            "SCALE_GROUP": GROUP if self.has_fifth_bits else group,
            "HAS_ZEROS": self.scales is not None and self.scales.rank == 3,
            "HAS_FIFTH_BITS": self.has_fifth_bits,
        }

    @property
    def has_fifth_bits(self) -> bool:
        return self.scales is not None and self.scales.dtype is INT5.scales

    @property
    def label(self) -> str:
        return "int5" if self.has_fifth_bits else str(self.format)

    @property
    def scales_to_bind(self) -> Tensor:
        return self.codes if self.scales is None else self.scales

    def fits(self, builder: Builder) -> bool:
        return builder.fits(self.codes) and 2 * self.codes.reach < _MOST_CODES

    def narrow(self, start: int, length: int) -> Matrix:
        scales = None if self.scales is None else self.scales.narrow(0, start, length)
        return replace(self, codes=self.codes.narrow(0, start, length), scales=scales)

    def pieces(self, builder: Builder, result: Tensor) -> Iterator[tuple[Matrix, Tensor]]:
        """Parts that fit a binding, each with its columns of `result`. Scales start a binding."""
        count = self.codes.shape[0]
        middle = count // (2 * BINDING_ALIGNMENT) * BINDING_ALIGNMENT or BINDING_ALIGNMENT
        if middle >= count or self.fits(builder):
            yield self, result
            return
        for span in ((0, middle), (middle, count - middle)):
            yield from self.narrow(*span).pieces(builder, result.narrow(1, *span))


def chunk_length(dtype: DType) -> int:
    return 8 * VECTOR_BYTES // dtype.bits


def project(
    builder: Builder,
    rows: Expr,
    matrix: Matrix,
    result: Tensor,
    mode: Mode = Mode.PLAIN,
    *later_parts: Expr,
    epsilon: float = 0.0,
) -> None:
    """`result = rows @ matrix.T`. The rows are [M, 1, ...], and K spans all later dimensions."""
    parts = 1 + len(later_parts)
    for at, later in enumerate(later_parts, 1):
        rows = where(Position(parts, 1, len(rows.shape)) < at, rows, later)
    if later_parts and builder.features.max_buffers < _OWN_BUFFERS + parts:
        rows = builder.compute(rows, DType.FLOAT32, order=range(len(rows.shape)))
    whole = builder.source(rows, rows.shape, 2, _OWN_BUFFERS)
    for part, columns in matrix.pieces(builder, result):
        teams = ceil_div(columns.shape[1], 4)
        for source, sink in builder.pieces(1, whole, sink_into(columns, 1)):
            apart = sink.rows if mode is Mode.CHOSEN else 1
            together = min(sink.rows // apart, MOST_ROWS)
            constants = _layout(builder.target, part, teams * apart, together)
            groups = team_groups(constants, teams)
            if mode is Mode.STANDARDIZED:
                quads = together * part.depth // (4 * constants["TEAM_SIZE"])
                constants["IS_SHORT"] = quads <= builder.tuning.most_held_quads
            step = Step(
                with_subgroups("projection", builder.features),
                groups * apart,
                constants | part.constants | {"MODE": mode},
                pushed(
                    rows=sink.rows, n=sink.columns, k=part.depth, pitch=part.pitch, epsilon=epsilon
                ),
                {"weights": part.codes, "scales": part.scales_to_bind},
                source=source,
                sink=sink,
                source_reads=groups,
                variant=f"{part.label}{_LABELS.get(mode, '')}",
                flops=2 * together * apart * sink.columns * part.depth,
            )
            builder.add(step)


def _layout(target: Target, matrix: Matrix, teams: int, rows: int) -> dict[str, int]:
    features, tuning, given = target.features, target.tuning, target.tuning.projection_layout
    length, rows = chunk_length(matrix.format), min(rows, max(tuning.most_projected_rows, 1))
    chunks, wanted = matrix.depth // length, tuning.filling_invocations
    largest_group = group_size(features, given.group_size) if given else group_size(features)
    room = features.max_shared_bytes - 16 * largest_group - 64
    most_chunks = room // (rows * (length // 4 | 1) * 20)
    most_turns = 1 if matrix.format.bits == 4 else 4 if rows <= 2 else 2
    most_turns = min(most_turns, max(tuning.most_projection_turns, 1))

    # Teams grow until one slab covers K or the device is full, as far as shared memory allows.
    team = min(power_of_two_above(chunks), 32)
    while team * most_turns < chunks and 4 * team * teams <= wanted and team < largest_group:
        team *= 2
    if given:
        team, most_turns = min(given.team_size, largest_group), given.most_turns
    while team > most_chunks:
        team //= 2
    is_full = given is not None or 8 * team * teams >= wanted
    size = largest_group if is_full else max(team, group_size(features, 128))
    if not given and 2 * team == chunks <= min(most_chunks, size):
        # So short a row takes one turn on an idle device, and four on a crowded one.
        is_crowded = most_turns >= 4 and chunks * teams >= 4 * wanted
        team = chunks if 2 * chunks * teams <= wanted else chunks // 4 if is_crowded else team
    turns = min(ceil_div(chunks, team), most_turns, most_chunks // team)
    constants = {"GROUP_SIZE": size, "TEAM_SIZE": team, "TURNS": turns, "ROWS": rows}
    return constants | {"BY_WORDS": length > max(tuning.most_unrolled_depth, 8)}
