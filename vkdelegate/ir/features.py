"""What a device can do, as far as the choice of kernels depends on it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


class Fragment(NamedTuple):
    """The shape of a cooperative-matrix product."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Features:
    """The defaults are what every Vulkan 1.1 device guarantees."""

    max_invocations: int = 128
    max_shared_bytes: int = 16 * 1024
    max_groups: int = 65535
    max_buffers: int = 4
    max_binding_bytes: int = 1 << 27
    max_allocation_bytes: int = 1 << 30
    subgroup_size: int = 0  # 0 unless shaders can shuffle within full subgroups of a fixed size
    lockstep_subgroups: bool = False  # a quirk of lavapipe: see glsl/lib/cooperative.glsl
    packs_halves_exactly: bool = False  # to the nearest even, which Vulkan does not promise
    fragment: Fragment | None = None  # for float16 operands and float32 sums
    fragment_conversions: bool = False  # sums reduce by row, and become left operands, in registers
    int8_fragment: Fragment | None = None  # for int32 sums
    packed_dot: bool = False  # shaders can take the dot product of the bytes of two words
    cores: int = 16  # how many workgroups it takes to occupy the device; only affects speed

    def restricted(self, level: str) -> Features:
        """These features held to one of `LEVELS`."""
        if level == "baseline":
            return Features(cores=self.cores)
        if level == "portable":
            return replace(self, fragment=None, fragment_conversions=False, int8_fragment=None)
        return self


LEVELS = ("all", "portable", "baseline")
