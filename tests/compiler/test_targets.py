"""The table of families, given what their drivers report."""

from dataclasses import replace

import pytest

import vkdelegate
from vkdelegate.compiler import targets
from vkdelegate.format.device_report import DeviceReport, Driver, Subgroups, Vendor
from vkdelegate.format.target import LEVELS, Features, Fragment, Quirk, Target
from vkdelegate.format.tuning import OWN_WEIGHT_TILES, PATCH_TILES, Tuning
from vkdelegate.kernels import tiles
from vkdelegate.kernels.attention import portable_tiling

MATRICES = Features(1024, 49152, fragment=Fragment(16, 16, 16), int8_fragment=Fragment(16, 16, 32))


def report(vendor, size, span=None, **more):
    """Every one advertises matrices. With a `span`, a pipeline may require a size within it."""
    subgroups = Subgroups(size, *span, True, True, 64) if span else Subgroups(size)
    return DeviceReport(vendor=vendor, features=MATRICES, subgroups=subgroups, **more)


def on_metal(vendor, size, version=10401):
    subgroups = Subgroups(size, 4, size, can_require_full=True)
    return DeviceReport("", "integrated", vendor, Driver.MOLTENVK, version, subgroups=subgroups)


@pytest.mark.parametrize(
    ("device", "family", "subgroup_size", "has_matrices"),
    [
        (report(Vendor.NVIDIA, 32, (32, 32)), "nvidia", 32, True),
        (report(Vendor.AMD, 64, (32, 64), has_fast_mixed_dot=True), "rdna3", 32, True),
        (report(Vendor.AMD, 64, (32, 64)), "rdna2", 32, False),
        (replace(report(Vendor.AMD, 64), subgroups=Subgroups(64, 64, 64, True)), "gcn", 64, False),
        (report(Vendor.INTEL, 32, (16, 32), has_fast_mixed_dot=True), "xe2", 16, True),
        (report(Vendor.INTEL, 32, (8, 32), has_fast_mixed_dot=True), "xe", 8, False),
        (report(Vendor.INTEL, 32), "xe", 0, False),  # it may fill only 8 of the 32 lanes
        (report(Vendor.QUALCOMM, 128, (64, 128)), "adreno", 64, False),
        (report(Vendor.QUALCOMM, 64), "adreno", 0, False),
        (report(Vendor.ARM, 16), "mali", 16, False),
        (report(Vendor.ARM, 16, (16, 16), driver=Driver.PANVK), "mali", 0, False),
        (report(Vendor.ARM, 0), "mali", 0, False),
        (report(0x10005, 32, (32, 32), name="Apple M1 (G13G B1)"), "apple", 32, False),
        (on_metal(Vendor.APPLE, 32), "apple", 32, False),
        (on_metal(Vendor.AMD, 64), "gcn", 0, False),
        (on_metal(Vendor.INTEL, 32), "xe", 0, False),
        (report(0x1234, 16, (16, 16)), "unknown", 16, False),
        (report(0x1234, 16), "unknown", 0, False),
        (report(0x1234, 1, (1, 1)), "unknown", 0, False),
    ],
)
def test_what_a_device_gets_to_use(device, family, subgroup_size, has_matrices):
    verdict = targets.judge(device)
    features, notes = verdict.target.features, " ".join(verdict.notes)
    assert (verdict.family, features.subgroup_size) == (family, subgroup_size)
    assert bool(features.fragment) == bool(features.int8_fragment) == has_matrices
    assert ("Subgroups are not used" in notes) == (not subgroup_size)
    assert ("Matrix units" in notes) == (features.fragment != device.features.fragment)


def test_nvidia_keeps_all_that_it_offers_and_the_measured_tuning():
    h100 = report(Vendor.NVIDIA, 32, (32, 32), name="H100", driver=Driver.NVIDIA, cores=132)
    exact = Quirk.PACKS_HALVES_EXACTLY, Quirk.UNPACKS_HALVES_EXACTLY, Quirk.KEEPS_INFINITIES
    quirks = frozenset({*exact, Quirk.DEALS_FRAGMENTS_EVENLY})
    tiles = *Tuning.cooperative_tiles, *OWN_WEIGHT_TILES
    own = {"most_head_weight_bytes": 128 << 10, "folds_sizes": True}
    expected = Target(
        "H100",
        replace(MATRICES, subgroup_size=32),
        quirks,
        Tuning(cores=132, cooperative_tiles=tiles, patch_tiles=PATCH_TILES, **own),
    )
    assert targets.judge(h100).target == expected


def test_narrow_subgroups_make_workgroups_smaller():
    assert targets.judge(report(Vendor.INTEL, 32, (8, 32))).target.features.max_invocations == 512


def test_phones_and_unknown_gpus_get_small_workgroups():
    for vendor in (Vendor.APPLE, Vendor.ARM, Vendor.QUALCOMM, 0x1234):
        assert targets.judge(report(vendor, 32)).target.features.max_invocations == 256


def test_cores_come_from_the_driver_then_from_the_name():
    def cores(**given):
        return targets.judge(report(Vendor.INTEL, 32, (8, 32), **given)).target.tuning.cores

    name = "Intel(R) Arc(tm) A770 Graphics (DG2)"
    assert (cores(), cores(name=name), cores(name=name, cores=3)) == (6, 32, 3)


@pytest.mark.parametrize("level", LEVELS)
def test_old_moltenvk_gets_baked_constants(level):
    old, new = (targets.judge(on_metal(Vendor.APPLE, 32, at)).target for at in (10211, 10300))
    assert Quirk.NEEDS_BAKED_CONSTANTS in old.restricted(level).quirks - new.quirks


@pytest.mark.parametrize("name", targets.NAMES)
def test_a_named_target_has_tiles_at_every_level(name):
    whole = targets.named(name)
    assert Target.from_json(whole.to_json()) == whole
    for target in map(whole.restricted, LEVELS):
        for is_k_by_n in (False, True):
            assert tiles.candidates(target, False, is_k_by_n)
            assert not target.features.fragment or tiles.candidates(target, True, is_k_by_n)
        assert all(portable_tiling(target, 1, 1, width, width) for width in range(4, 257, 4))


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(vkdelegate.UnsupportedError, match=r"'voodoo'.*baseline, .*rdna3"):
        targets.named("voodoo")
