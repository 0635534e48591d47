"""Which devices a stored target admits, beside what the table of families lets them use."""

import json
from dataclasses import asdict, fields, replace
from itertools import product

import pytest

from vkdelegate.compiler import ladder, targets
from vkdelegate.compiler.library import describe_sizes
from vkdelegate.format.device_report import DeviceReport, Driver, Subgroups, Vendor
from vkdelegate.format.native_layout import NeedsField
from vkdelegate.format.target import FAULTS, Features, Fragment, Quirk

OFFERED = Features(1024, 49152, fragment=Fragment(16, 16, 16))
MAKERS = [
    {"vendor": Vendor.NVIDIA, "driver": Driver.NVIDIA},
    {"vendor": Vendor.NVIDIA},
    {"vendor": Vendor.AMD, "has_fast_mixed_dot": True},
    {"vendor": Vendor.AMD, "driver": Driver.MOLTENVK, "driver_version": 10401},
    {"vendor": Vendor.APPLE, "driver": Driver.MOLTENVK, "driver_version": 10300},
    {"vendor": Vendor.APPLE, "driver": Driver.MOLTENVK, "driver_version": 10211},
    {"name": "llvmpipe (LLVM 20)", "kind": "software"},
    {"driver": Driver.SWIFTSHADER, "kind": "software"},
    *({"vendor": each} for each in (Vendor.AMD, Vendor.INTEL, Vendor.ARM, Vendor.QUALCOMM, 0x1234)),
]
SUBGROUPS = [Subgroups(32), *(Subgroups(32, least, 64, True, True, 64) for least in (8, 16, 32))]
DEVICES = [
    DeviceReport(features=OFFERED, subgroups=subgroups, **maker)
    for maker, subgroups in product(MAKERS, SUBGROUPS)
]


def admits(rung, device):
    return all(condition.holds(device) for condition in rung.conditions)


def test_no_device_gets_more_from_a_rung_than_from_its_own_target():
    own = {device: targets.judge(device).target for device in DEVICES}
    rungs = list(map(ladder.rung, [*targets.NAMES, *(each.to_json() for each in own.values())]))
    admitted = [(r.target, own[d]) for r, d in product(rungs, DEVICES) if admits(r, d)]
    assert len(DEVICES) < len(admitted) < len(rungs) * len(DEVICES) / 2
    for stored, target in admitted:
        assert target.quirks & FAULTS <= stored.quirks <= target.quirks
        assert target.features.subgroup_size or not stored.features.subgroup_size
        if stored.features.fragment:
            assert target.features.fragment
            assert Quirk.LOCKSTEP_SUBGROUPS not in target.quirks - stored.quirks


def test_a_device_may_use_what_was_compiled_from_its_report_or_its_target():
    for device in DEVICES:
        target = targets.judge(device).target
        for choice in (json.dumps(asdict(device)), target.to_json()):
            rung = ladder.rung(choice)
            assert rung.target == target
            assert admits(rung, device)


def test_the_default_ladder_ends_with_what_every_sound_driver_runs():
    last = ladder.rung(ladder.DEFAULT[-1])
    assert (last.target.name, last.target.features) == ("baseline", Features())
    for device in DEVICES:
        assert admits(last, device) == (not targets.judge(device).target.quirks & FAULTS)


def test_a_familys_rung_is_for_that_family():
    amd = replace(DEVICES[1], vendor=Vendor.AMD, driver=0, has_fast_mixed_dot=True)
    assert [admits(ladder.rung(name), amd) for name in ("nvidia", "rdna3")] == [False, True]


def test_every_feature_is_stored():
    """A new one needs a field in native.fbs, and a runtime that tests and enables it."""
    assert {each.name.upper() for each in fields(Features)} <= NeedsField.__members__.keys()


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ([5], "n = 5"),
        (range(1, 513), "n = 1 to 512"),
        ([1, 2, 4, 8, 16], "n = 1, 2, 4, 8, 16"),
        ([1, *range(8, 65, 8), 100], "n = 1, 8 to 64 in steps of 8, 100"),
    ],
)
def test_sizes_are_described_briefly(numbers, text):
    assert describe_sizes([(("n", number),) for number in numbers]) == text
