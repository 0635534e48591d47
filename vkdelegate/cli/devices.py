"""List the Vulkan devices, and mark the one that models run on.

examples:
  vkdelegate devices
  VKDELEGATE_DEVICE=intel vkdelegate devices --json
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from vkdelegate.cli.terminal import print_table
from vkdelegate.errors import DeviceError
from vkdelegate.format.target import Quirk

if TYPE_CHECKING:
    from vkdelegate.vk.physical import PhysicalDevice

_FIELDS = ("index", "name", "kind", "driver", "api_version", "memory_bytes")
_VERDICT = ("family", "notes")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print every detail as JSON")


def execute(options: argparse.Namespace) -> None:
    from vkdelegate.vk.instance import choose_device, list_devices

    devices = list_devices()
    try:
        chosen = choose_device().index
    except DeviceError:
        if devices:  # the list is what helps to correct VKDELEGATE_DEVICE
            _show(devices, None, options.json)
        raise
    _show(devices, chosen, options.json)


def _show(devices: list[PhysicalDevice], chosen: int | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps([_details(device, chosen) for device in devices], indent=2))
        return
    rows = [
        (
            f"{device.index}{'*' if device.index == chosen else ''}",
            *(device.name, device.kind, device.family, f"{device.memory_bytes / 2**30:.1f} GiB"),
            "x".join(map(str, _flat_features(device)["fragment"] or ["no"])),
            *(device.api_version, device.driver),
        )
        for device in devices
    ]
    heads = "index", "name", "kind", "family", "memory", "matrix units", "Vulkan", "driver"
    print_table(heads, rows)
    for device in devices:
        for note in device.notes:
            print(f"{device.index}: {note}")


def _details(device: PhysicalDevice, chosen: int | None) -> dict[str, Any]:
    return {
        **{name: getattr(device, name) for name in _FIELDS + _VERDICT},
        "default": device.index == chosen,
        "features": _flat_features(device),
        "target": json.loads(device.target.to_json()),
    }


def _flat_features(device: PhysicalDevice) -> dict[str, Any]:
    target = device.target
    names = [each.name for each in dataclasses.fields(target.features)]
    quirks = {quirk.value: quirk in target.quirks for quirk in Quirk}
    features = dict(zip(names, dataclasses.astuple(target.features)))
    return features | quirks | {"cores": target.tuning.cores}
