"""Check that a device computes correctly: every kernel, on every path that it offers.

examples:
  vkdelegate check
  vkdelegate check --json > report.json      to send with a bug report
  vkdelegate check --quick --only attention softmax
"""

from __future__ import annotations

import argparse
import json
import os
import platform
from time import perf_counter
from typing import TYPE_CHECKING, Any

from vkdelegate import __version__
from vkdelegate.cli.terminal import print_table
from vkdelegate.errors import DeviceError, plain

if TYPE_CHECKING:
    from vkdelegate.check.findings import Findings
    from vkdelegate.vk.device import Device

_DEVICE_FIELDS = ("name", "kind", "driver", "api_version", "memory_bytes")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="a device's index, or part of its name")
    parser.add_argument(
        "--quick", action="store_true", help="try only the path and tile that the device prefers"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="the checks with these in their names"
    )
    parser.add_argument("--json", action="store_true", help="print a report as JSON")


def execute(options: argparse.Namespace) -> None:
    from vkdelegate.vk.device import open_device

    device, start = open_device(options.device), perf_counter()  # says so if there is no Vulkan
    from vkdelegate.check.findings import check, select

    findings = check(device, select(options.only), options.quick)
    report = _report(device, findings, options) | {"seconds": round(perf_counter() - start, 1)}
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if findings.failures:
        advice = f" All pass with {findings.setting}." if findings.setting else ""
        raise DeviceError(
            f"{len(findings.failures)} of {len(findings.trials)} checks failed on {device.name}."
            f"{advice} Please report it, with the output of `vkdelegate check --json`."
        )


def _report(device: Device, findings: Findings, options: argparse.Namespace) -> dict[str, Any]:
    families: dict[str, dict[str, int]] = {}
    for trial in findings.trials:
        counts = families.setdefault(trial.case.family, {"passed": 0, "failed": 0})
        counts["failed" if trial.problem else "passed"] += 1
    failures = [
        {
            "case": trial.case.name,
            "levels": trial.levels,
            "tile": trial.tile,
            "kernels": trial.kernels,
            "problem": trial.problem,
            "remedy": findings.remedy(trial),
        }
        for trial in findings.failures
    ]
    return {
        "version": __version__,
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "device": {name: getattr(device.physical, name) for name in _DEVICE_FIELDS},
        "level": os.environ.get("VKDELEGATE_FEATURES") or "all",
        "quick": options.quick,
        "only": options.only,
        "families": families,
        "failures": failures,
        "setting": findings.setting,
        "target": json.loads(device.target.to_json()),
    }


def _show(report: dict[str, Any]) -> None:
    print(plain("{name}, with {driver}".format(**report["device"])))
    rows = [(name, *counts.values()) for name, counts in report["families"].items()]
    print_table(("family", "passed", "failed"), rows)
    for failure in report["failures"]:
        print(f"\nFAILED: {failure['case']}, with features {' or '.join(failure['levels'])}")
        print(f"  {failure['problem']}.")
        print(f"  Kernels: {', '.join(failure['kernels'])}.")
        print(f"  To avoid it, {failure['remedy']}.")
    if not report["failures"]:
        print(f"All {sum(row[1] for row in rows)} checks passed, in {report['seconds']:.0f} s.")
