"""Lets attention to an encoder's cache run the linear layer before it, which saves a stage.

Each workgroup then reads its head's weights by itself, so this pays only for a narrow model.
"""

from __future__ import annotations

from dataclasses import dataclass

from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr
from vkdelegate.ir.step import MAX_BINDINGS
from vkdelegate.ir.tensor import VECTOR_BYTES, Place, Tensor

_DEPTH_MULTIPLE = 64  # see glsl/attention/projected.glsl
_LEAST_SHARERS = 8  # of a column, so that together they load whole cache lines


@dataclass(frozen=True)
class ProjectedQuery:
    """It is `factor * (norm(x) @ weights.T + offsets)`."""

    vectors: tuple[Expr, ...]  # `x`, which is [batch, 1, 1, 1, 1, depth], any gain, and any bias
    epsilon: float
    weights: Tensor
    offsets: Tensor | None
    factor: float

    @property
    def inputs(self) -> dict[str, Tensor]:
        offsets = self.weights if self.offsets is None else self.offsets
        return {"weights": self.weights, "offsets": offsets}

    def constants(self, builder: Builder, width: int, spare_bytes: int) -> dict[str, int]:
        """Empty if the layer needs a stage of its own. `spare_bytes` are of shared memory."""
        depth, tuning = self.weights.shape[-1], builder.tuning
        row_bytes = self.weights.storage.dtype.byte_size(depth)
        if not (0 < width * row_bytes <= tuning.most_head_weight_bytes and self._suits(builder)):
            return {}
        chunks, counts = row_bytes // VECTOR_BYTES, range(1, tuning.most_held_quads + 1)
        loads = max((each for each in counts if chunks // _LEAST_SHARERS % each == 0), default=1)
        floats = (len(self.vectors) + 1) * depth + chunks // loads * (width + 4) + 32
        constants = {"NORM": len(self.vectors) - 1, "DEPTH": depth, "LOADS": loads}
        constants["HAS_OFFSETS"] = self.offsets is not None
        return constants if 4 * floats <= spare_bytes else {}

    def _suits(self, builder: Builder) -> bool:
        weights, offsets = self.weights, self.offsets
        return (
            builder.features.max_buffers >= MAX_BINDINGS
            and weights.rank == 2
            and weights.is_float
            and weights.storage.place is Place.WEIGHT  # a quantized one is better read as it is
            and weights.is_contiguous
            and weights.has_aligned_rows(_DEPTH_MULTIPLE)
            and builder.fits(weights)
            and (
                offsets is None
                or (offsets.shape == weights.shape[:1] and offsets.has_aligned_rows(4))
            )
        )
