"""Which devices something holds for, as data that a runtime can test with no table of its own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from vkdelegate.format.device_report import DeviceReport


class Pattern(NamedTuple):
    """A device matches if all that is given holds."""

    vendor: int = 0
    driver: int = 0
    driver_version_below: int = 0
    name_prefix: str = ""
    is_software: bool = False
    smallest_subgroup: int = 0
    can_require_full: bool = False
    has_fast_mixed_dot: bool = False

    def matches(self, device: DeviceReport) -> bool:
        return (
            self.vendor in (0, device.vendor)
            and self.driver in (0, device.driver)
            and not 0 < self.driver_version_below <= device.driver_version
            and device.name.startswith(self.name_prefix)
            and self.is_software <= (device.kind == "software")
            and self.smallest_subgroup in (0, device.subgroups.smallest)
            and self.can_require_full <= device.subgroups.can_require_full
            and self.has_fast_mixed_dot <= device.has_fast_mixed_dot
        )


class Condition(NamedTuple):
    """A device that matches any of `when`, or any device if that is empty, must match a `needs`."""

    reason: str  # why a device that fails is passed over
    needs: tuple[Pattern, ...] = ()
    when: tuple[Pattern, ...] = ()

    def holds(self, device: DeviceReport) -> bool:
        applies = not self.when or matches_any(self.when, device)
        return not applies or matches_any(self.needs, device)


def matches_any(patterns: Iterable[Pattern], device: DeviceReport) -> bool:
    return any(pattern.matches(device) for pattern in patterns)
