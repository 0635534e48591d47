"""The GPUs that Mesa can compile for without having them, and what their statistics are called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Driver(NamedTuple):
    name: str
    shim: str
    selector: str  # the variable that tells the shim which GPU to play
    spills: tuple[str, ...]
    registers: str
    occupancy: str
    architecture: str = "amd64"


class Gpu(NamedTuple):
    name: str
    family: str  # the row of the table of targets that it must get
    driver: Driver
    model: str
    least_product_occupancy: int = 0

    def spills(self, statistics: Mapping[str, float]) -> int:
        return int(sum(statistics[name] for name in self.driver.spills))


RADV = Driver(
    "radeon",
    "amdgpu",
    "AMDGPU_GPU_ID",
    ("Spilled VGPRs", "Spilled SGPRs"),
    "VGPRs",
    "Subgroups per SIMD",
)
# A thread's registers are fixed here, so what varies is how many lanes share them.
ANV = Driver(
    "intel",
    "intel",
    "INTEL_STUB_GPU_PLATFORM",
    ("Spills",),
    "Max live registers",
    "Max dispatch width",
)
# It counts stores to private memory, which is where spills go.
TURNIP = Driver(
    "freedreno", "freedreno", "FD_GPU_ID", ("STP Count",), "Registers used", "Max Waves Per Core"
)
HONEYKRISP = Driver("asahi", "asahi", "", ("Spills",), "GPRs", "Threads")
# Debian builds it only for Arm.
PANVK = Driver(
    "panfrost", "panfrost", "PAN_GPU_ID", ("Spills",), "Registers used", "Threads", "arm64"
)

GPUS = (
    Gpu("rdna2", "rdna2", RADV, "navi21"),
    Gpu("rdna3", "rdna3", RADV, "navi31"),
    Gpu("vega", "gcn", RADV, "vega10", least_product_occupancy=3),
    Gpu("iris-xe", "xe", ANV, "tgl"),
    Gpu("arc", "xe", ANV, "dg2"),
    Gpu("lunar-lake", "xe2", ANV, "lnl"),
    Gpu("adreno", "adreno", TURNIP, "740"),
    Gpu("m1", "apple", HONEYKRISP, ""),
    Gpu("mali", "mali", PANVK, "a867"),
)
