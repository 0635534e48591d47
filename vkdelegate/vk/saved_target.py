"""The target that `vkdelegate tune` saved for a device. Only its tuning is ever used."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from dataclasses import replace
from pathlib import Path

from vkdelegate.errors import Error, FormatError, plain
from vkdelegate.format.target import LEVELS, Target
from vkdelegate.vk import disk_cache
from vkdelegate.vk.physical import PhysicalDevice


def target_for(physical: PhysicalDevice, level: str) -> Target:
    """The saved target, or else the built-in one."""
    try:
        saved = load(physical, level)
    except FormatError as error:
        warnings.warn(str(error), stacklevel=1)
        saved = None
    return saved or physical.target.restricted(level)


def load(physical: PhysicalDevice, level: str) -> Target | None:
    file = path(physical, level)
    if not os.path.lexists(file):
        return None
    try:
        origin, _, target = disk_cache.read(file).partition(b"\n")
        driver, built_in = json.loads(origin)
        if built_in != _fingerprint(physical) or driver != _driver(physical):
            other = "driver" if driver != _driver(physical) else "release of vkdelegate"
            problem = f"was made with another {other}"
        else:
            tuning = Target.from_json(target).tuning
            return replace(physical.target.restricted(level), tuning=tuning)
    except (FormatError, TypeError, ValueError):
        problem = "is damaged or unreadable"
    raise FormatError(
        plain(f"The tuned target of {physical.name} in {file} {problem}, so it is not used. ")
        + "Run `vkdelegate tune` again, or `vkdelegate tune --remove`."
    )


def save(physical: PhysicalDevice, level: str, target: Target) -> None:
    file, origin = path(physical, level), json.dumps([_driver(physical), _fingerprint(physical)])
    contents = f"{origin}\n{target.to_json()}".encode()
    disk_cache.write(file, contents)
    if disk_cache.read(file) != contents:
        raise Error(f"Cannot write {file}. Set VKDELEGATE_CACHE to a folder that can be written.")


def remove(physical: PhysicalDevice, levels: tuple[str, ...] = LEVELS) -> bool:
    """Whether there was one."""
    files = [file for level in levels if os.path.lexists(file := path(physical, level))]
    try:
        for file in files:
            file.unlink()
    except OSError as error:
        raise Error(f"Cannot remove {error.filename}: {error.strerror}.") from None
    return bool(files)


def path(physical: PhysicalDevice, level: str) -> Path:
    """It stays the same when the driver is updated, so that the user learns of a stale one."""
    vendor, model, *_ = physical.cache_id.split("-")
    return disk_cache.folder() / "targets" / f"{vendor}-{model}-{physical.report.driver}-{level}"


def _driver(physical: PhysicalDevice) -> str:
    return f"{physical.name} {physical.driver} {physical.cache_id}"


def _fingerprint(physical: PhysicalDevice) -> str:
    """A tuned target is only known to beat the built-in one that it was timed against."""
    return hashlib.sha256(physical.target.to_json().encode()).hexdigest()
