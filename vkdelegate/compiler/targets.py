"""The table of GPU families, which turns what a driver reports into a target.

Only NVIDIA's row was timed. The others follow from the hardware's sizes, and from the registers and
spills that the vendors' compilers report under `make drivers`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.device_needs import Pattern, matches_any
from vkdelegate.format.device_report import DeviceReport, Driver, Vendor
from vkdelegate.format.target import Features, Fragment, Quirk, Target
from vkdelegate.format.tuning import (
    MEDIUM_TILES,
    OWN_WEIGHT_TILES,
    PATCH_TILES,
    SMALL_ATTENTION_TILES,
    SMALL_DOT_TILES,
    SMALL_TILES,
    UNSHARED_TILES,
    AttentionTile,
    PortableAttentionTile,
    ProductTile,
    Tuning,
)

_ANY = 1 << 16
_SOUND_MOLTENVK = 10300  # 1.3.0, as its `driverVersion`


@dataclass(frozen=True)
class Family:
    """The defaults are the cautious ones."""

    includes: tuple[Pattern, ...]
    tuning: Tuning  # its `cores` are those of a small member
    typical: Features = field(default_factory=Features)  # for a target without a device
    typical_driver: int = 0
    subgroup_size: int = 32  # or the nearest that the device offers
    # A larger workgroup must share one core's registers, and Metal may refuse to run it at all.
    most_invocations: int = 256
    has_one_width: bool = False  # so subgroups are full even where no pipeline can require that
    matrix_objection: str = "nobody has tried them on this kind of GPU"  # empty if they are used
    cores_by_name: Mapping[str, int] = field(default_factory=dict)  # where the driver does not say


class Verdict(NamedTuple):
    target: Target
    family: str
    notes: tuple[str, ...]  # what the device offers and does not get to use, and why


def _features(shared_kib: int, subgroup_size: int, fragment: Fragment | None = None) -> Features:
    limits = Features(max_invocations=256, max_shared_bytes=shared_kib * 1024, max_buffers=16)
    return replace(limits, subgroup_size=subgroup_size, fragment=fragment)


_UP_TO_MEDIUM = (MEDIUM_TILES[0], *SMALL_TILES)
# For about 100 registers an invocation.
_CAUTIOUS = Tuning(
    cores=4,
    portable_tiles=SMALL_TILES,
    half_tiles=SMALL_TILES,
    dot_tiles=(),  # many drivers emulate dot products of bytes, as on Vega and Apple's GPUs
    portable_attention_tiles=SMALL_ATTENTION_TILES,
    most_unrolled_depth=16,
    lean_integer_products=True,
    least_winograd_channels=_ANY,  # it trades arithmetic for memory, which small GPUs lack more
    # Watchdogs allow about two seconds. A core that makes 50 GFLOP/s gets through this in 10 ms.
    work_per_core_and_submission=0.5e9,
)
# An invocation may have 256 registers, but these tiles leave a SIMD six waves or more.
_RDNA = replace(
    _CAUTIOUS,
    cores=8,
    portable_tiles=(ProductTile(128, 64, 16, 16, 16, transposed=True), *MEDIUM_TILES[1:]),
    cooperative_tiles=(
        ProductTile(128, 128, 32, 2, 4),
        ProductTile(128, 64, 32, 4, 2),
        ProductTile(64, 64, 32, 2, 2),
        ProductTile(32, 32, 64, 2, 2),
        ProductTile(32, 32, 128, 2, 1, 4),
    ),
    # Both halves of a wave hold a copy of each operand, so wide heads outgrow the registers.
    attention_tiles=(
        AttentionTile(4, 1, 2, least_rows_per_core=16, widest_head=128),
        AttentionTile(2, 1, 2, widest_head=64),
        AttentionTile(4, 1, 2, widest_head=128),
    ),
    dot_tiles=SMALL_DOT_TILES,
    most_unrolled_depth=32,
    least_winograd_channels=512,  # twice NVIDIA's, for about half its bandwidth an operation
    work_per_core_and_submission=2e9,  # as ggml, which met the watchdog on small parts
)
_NVIDIA = Tuning(
    cooperative_tiles=(*Tuning.cooperative_tiles, *OWN_WEIGHT_TILES),
    patch_tiles=PATCH_TILES,
    most_head_weight_bytes=128 << 10,
    folds_sizes=True,
)
# A thread has 128 registers for each lane of the narrowest subgroup. A core is like one of RDNA's.
_XE = replace(
    _CAUTIOUS,
    cores=6,
    registers_per_core=114688,
    cache_line_bytes=64,
    # Mesa keeps an address for each element that it loads, so a subgroup affords two fragments.
    cooperative_tiles=(
        ProductTile(128, 128, 32, 4, 8),
        ProductTile(128, 64, 32, 4, 4),
        ProductTile(64, 64, 32, 2, 4),
        ProductTile(32, 32, 64, 2, 2),
        ProductTile(32, 32, 128, 2, 2, 4),
    ),
    attention_tiles=(AttentionTile(8, 1, 2, widest_head=32),),
    most_projected_rows=2,
    dot_tiles=SMALL_DOT_TILES,
    work_per_core_and_submission=2e9,
)
# An invocation has 64 registers, and shared memory is only cached main memory.
_MALI = replace(
    _CAUTIOUS,
    cache_line_bytes=64,
    portable_tiles=UNSHARED_TILES[1:],
    half_tiles=SMALL_TILES[2:],
    portable_attention_tiles=(
        PortableAttentionTile(16, 32, 16, 8, 16, widest_values=64),
        PortableAttentionTile(8, 64, 8, 16, 8, widest_values=128),
        PortableAttentionTile(8, 128, 8, 32, 8),
        SMALL_ATTENTION_TILES[-1],
    ),
    most_unrolled_depth=4,
    most_projected_rows=1,
    most_projection_turns=1,
    most_held_quads=4,
    quads_when_crowded=4,
    depthwise_strip=2,
    fft_points_per_invocation=4,  # with more, passes of radix 7 and above spill
    work_per_core_and_submission=0.25e9,  # a small core makes 40 GFLOP/s at best
)

# The first row that includes a device is its family.
FAMILIES = {
    # lavapipe emulates matrix units, and that is how the tests reach their kernels.
    "software": Family(
        (Pattern(is_software=True),),
        replace(_NVIDIA, cores=4, folds_sizes=False),  # it compiles too slowly for that
        _features(32, 8),
        most_invocations=_ANY,
        has_one_width=True,
        matrix_objection="",
    ),
    "nvidia": Family(
        (Pattern(Vendor.NVIDIA),),
        _NVIDIA,
        _features(48, 32, fragment=Fragment(16, 16, 16)),
        typical_driver=Driver.NVIDIA,
        most_invocations=_ANY,
        has_one_width=True,
        matrix_objection="",
    ),
    # RDNA3 and later. Their matrix instructions came together with this dot product.
    "rdna3": Family(
        (Pattern(Vendor.AMD, has_fast_mixed_dot=True),),
        _RDNA,
        _features(32, 32, fragment=Fragment(16, 16, 16)),
        most_invocations=_ANY,
        matrix_objection="",
    ),
    # RDNA1 and RDNA2. Waves of 32 have twice the registers of those of 64.
    "rdna2": Family(
        (Pattern(Vendor.AMD, smallest_subgroup=32),),
        _RDNA,
        _features(32, 32),
        most_invocations=_ANY,
        matrix_objection="the driver emulates them before RDNA3",
    ),
    # Vega and earlier. A SIMD has 256 registers a lane, so three waves get 84 each.
    "gcn": Family(
        (Pattern(Vendor.AMD),),
        replace(_CAUTIOUS, cores=8, cache_line_bytes=64, portable_tiles=_UP_TO_MEDIUM),
        _features(32, 64),
        matrix_objection="the driver emulates them before RDNA3",
    ),
    # Lunar Lake, Battlemage and later. The narrowest subgroup leaves a lane the most registers.
    "xe2": Family(
        (Pattern(Vendor.INTEL, smallest_subgroup=16),),
        replace(_XE, cores=8),
        _features(48, 16, fragment=Fragment(8, 16, 16)),
        subgroup_size=16,
        most_invocations=_ANY,
        matrix_objection="",
        cores_by_name={"B570": 18, "B580": 20, "B50": 16, "B60": 20},
    ),
    # Iris Xe, Arc A-series and earlier.
    "xe": Family(
        (Pattern(Vendor.INTEL),),
        _XE,
        _features(32, 8),
        subgroup_size=8,
        most_invocations=_ANY,
        matrix_objection="before Xe2 they are emulated, or ggml found them slower than none",
        cores_by_name={"HD Graphics": 2, "A380": 8, "A580": 24, "A750": 28, "A770": 32},
    ),
    # Halves widen for free as operands, and a core has little shared memory.
    "apple": Family(
        (Pattern(Vendor.APPLE), Pattern(name_prefix="Apple ")),
        replace(
            _CAUTIOUS,
            cores=8,
            portable_tiles=_UP_TO_MEDIUM,
            shares_halves=True,
            most_projection_turns=2,  # with four, a layer norm's rows spill
            work_per_core_and_submission=2e9,
        ),
        _features(32, 32),
        has_one_width=True,
        cores_by_name={" Pro": 14, " Max": 24, " Ultra": 48},
    ),
    # Its waves are 64 or 128 wide, as the compiler likes. The narrow ones have more registers.
    # All the workgroups on a core have 32 KiB of shared memory between them.
    "adreno": Family(
        (Pattern(Vendor.QUALCOMM),),
        replace(_CAUTIOUS, cache_line_bytes=64, shares_halves=True, dot_tiles=SMALL_DOT_TILES[1:]),
        _features(32, 64),
        subgroup_size=64,
        matrix_objection="ncnn refuses them on Adreno too",
    ),
    "mali": Family(
        (Pattern(Vendor.ARM),),
        _MALI,
        _features(32, 16),
        has_one_width=True,
    ),
    "unknown": Family((Pattern(),), _CAUTIOUS),
}
_FOR_ANY_VENDOR = {"baseline": Features(), "common": _features(32, 0)}
NAMES = (*_FOR_ANY_VENDOR, *FAMILIES)

_LAVAPIPE, _SWIFTSHADER = Pattern(name_prefix="llvmpipe"), Pattern(driver=Driver.SWIFTSHADER)
_OLD_MOLTENVK = Pattern(driver=Driver.MOLTENVK, driver_version_below=_SOUND_MOLTENVK)
_DESKTOP = map(Pattern, (Vendor.NVIDIA, Vendor.AMD, Vendor.INTEL, Vendor.APPLE))
QUIRKS = {
    Quirk.LOCKSTEP_SUBGROUPS: (_LAVAPIPE,),
    Quirk.PACKS_HALVES_EXACTLY: (Pattern(driver=Driver.NVIDIA),),
    # Desktop GPUs widen a half with one instruction, which keeps subnormal ones.
    Quirk.UNPACKS_HALVES_EXACTLY: (*_DESKTOP, _LAVAPIPE, _SWIFTSHADER),
    Quirk.KEEPS_INFINITIES: (Pattern(driver=Driver.NVIDIA),),
    Quirk.DEALS_FRAGMENTS_EVENLY: (Pattern(driver=Driver.NVIDIA), _LAVAPIPE),
    Quirk.PRECISE_IS_SLOW: (Pattern(driver=Driver.MOLTENVK),),
    Quirk.NEEDS_BAKED_CONSTANTS: (_OLD_MOLTENVK, _SWIFTSHADER),
    Quirk.STALLS_ON_BRANCHES: (_SWIFTSHADER,),
}


def named(name: str) -> Target:
    """A target without a device: for a small member of a family, for most devices, or for all."""
    if name in _FOR_ANY_VENDOR:
        # Stored sizes share less the more often their work is cut. The weakest core needs 25 ms.
        tuning = replace(_CAUTIOUS, work_per_core_and_submission=1e9)
        return Target(name, _FOR_ANY_VENDOR[name], tuning=tuning)
    if name not in FAMILIES:
        raise UnsupportedError(f"There is no target {name!r}. Choose from {', '.join(NAMES)}.")
    family = FAMILIES[name]
    member = DeviceReport(vendor=family.includes[0].vendor, driver=family.typical_driver)
    return Target(name, family.typical, _quirks(member), family.tuning)


def judge(device: DeviceReport) -> Verdict:
    name, family = next(row for row in FAMILIES.items() if matches_any(row[1].includes, device))
    tuning = replace(family.tuning, cores=_cores(device, family))
    target, notes = Target(device.name, device.features, _quirks(device), tuning), []
    most = min(device.features.max_invocations, family.most_invocations)
    target = target.with_features(max_invocations=most)
    if objection := _subgroup_objection(device, family):
        notes.append(f"Subgroups are not used: {objection}.")
    else:
        target = _with_subgroups(target, device, family)
    objection = family.matrix_objection or (objection and "they need subgroups")
    if objection and (device.features.fragment or device.features.int8_fragment):
        notes.append(f"Matrix units are not used: {objection}.")
        target = target.restricted("portable")
    if Quirk.NEEDS_BAKED_CONSTANTS in target.quirks:
        notes.append("Specialization constants are baked into shaders: the driver mishandles them.")
    return Verdict(target, name, tuple(notes))


def _subgroup_objection(device: DeviceReport, family: Family) -> str:
    """Shaders number invocations by subgroup, so each must be full and of the size they assume."""
    if not device.subgroups.size:
        return "compute shaders cannot shuffle and vote"
    if device.driver == Driver.MOLTENVK and family is not FAMILIES["apple"]:
        return "on this GPU, Metal may run narrower ones than MoltenVK reports"
    if device.driver == Driver.PANVK:
        return "PanVK compiles each shuffle to a loop over the lanes"
    if not (device.subgroups.can_require_full or family.has_one_width):
        return "the driver cannot promise that they are full"
    if _most_invocations(device, _subgroup_size(device, family)) < Features.max_invocations:
        return "too few of them fit in a workgroup"
    return ""


def _with_subgroups(target: Target, device: DeviceReport, family: Family) -> Target:
    size = _subgroup_size(device, family)
    most = min(target.features.max_invocations, _most_invocations(device, size))
    return target.with_features(subgroup_size=size, max_invocations=most)


def _subgroup_size(device: DeviceReport, family: Family) -> int:
    offered = device.subgroups
    if not offered.can_require_size:
        return offered.size
    return min(max(family.subgroup_size, offered.smallest), offered.largest)


def _most_invocations(device: DeviceReport, subgroup_size: int) -> int:
    most, offered = device.features.max_invocations, device.subgroups
    return min(most, subgroup_size * offered.most_per_group) if offered.can_require_size else most


def _cores(device: DeviceReport, family: Family) -> int:
    by_name = (cores for part, cores in family.cores_by_name.items() if part in device.name)
    return device.cores or next(by_name, family.tuning.cores)


def _quirks(device: DeviceReport) -> frozenset[Quirk]:
    return frozenset(quirk for quirk, patterns in QUIRKS.items() if matches_any(patterns, device))
