"""Time tiles and thresholds on a device, and save the fastest for all later loads.

examples:
  vkdelegate tune
  vkdelegate tune model.pte image.npy --seconds 300      with more weight on this model
  vkdelegate tune --from rdna3                           or from a file that --export wrote
  vkdelegate tune --show
  vkdelegate tune --export target.json
  vkdelegate tune --remove
"""

from __future__ import annotations

import argparse
import json
import math
from contextlib import ExitStack
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vkdelegate.api.inspector import Inspector
from vkdelegate.cli import inputs
from vkdelegate.cli.array_files import write_whole
from vkdelegate.cli.terminal import print_table
from vkdelegate.compiler import targets
from vkdelegate.errors import InputError, plain
from vkdelegate.format.target import Target

if TYPE_CHECKING:
    from vkdelegate.tune.session import Report
    from vkdelegate.vk.device import Device


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser, needs_model=False)
    parser.add_argument(
        "--seconds", type=inputs.positive, default=150.0, help="the time to spend (default: 150)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--from",
        dest="start",
        metavar="FILE_OR_NAME",
        help=f"the target to start from: an exported one, or {', '.join(targets.NAMES)}",
    )
    action.add_argument("--show", action="store_true", help="show the target that loads use")
    action.add_argument("--export", type=Path, metavar="FILE", help="write that target as JSON")
    action.add_argument("--remove", action="store_true", help="go back to the built-in target")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(options: argparse.Namespace) -> None:
    from vkdelegate.vk import saved_target
    from vkdelegate.vk.device import open_device
    from vkdelegate.vk.instance import choose_device

    if options.model and (options.show or options.export or options.remove):
        raise InputError("A target belongs to a device, so that option takes no model.")
    if options.remove:
        physical = choose_device(options.device)
        removed = saved_target.remove(physical)
        text = f"Removed the tuned target of {physical.name}." if removed else "None was saved."
        print(json.dumps({"removed": removed}) if options.json else plain(text))
        return
    device = open_device(options.device)
    if options.export:
        write_whole(options.export, lambda file: file.write(device.target.to_json().encode()))
    elif options.show and options.json:
        print(device.target.to_json())
    elif options.show:
        _show_target(device)
    elif options.json:
        print(json.dumps(_details(device, _tune(device, options)), indent=2))
    else:
        _show_report(device, _tune(device, options))


def _tune(device: Device, options: argparse.Namespace) -> Report:
    from vkdelegate.tune import session
    from vkdelegate.tune.workloads import Workload

    start = None if options.start is None else _read_target(options.start).tuning
    session.require_sense(start)
    with ExitStack() as stack:
        own, layers = [], []
        if options.model:
            inspector = Inspector(stack.enter_context(inputs.load_model(options)))
            values = inputs.choose_inputs(options, inspector.signature)
            with inspector.watching() as calls:
                inspector.run(values)
            # A delegate that is called in a loop is timed once.
            calls = list({call.delegate: call for call in calls}.values())
            if not calls:
                raise InputError("No part of this model runs on the GPU, so tuning cannot help it.")
            name, data = Path(options.model).name, inspector.weights.named_data
            for number, call in enumerate(calls, 1):
                part = f", part {number}" * (len(calls) > 1)
                own.append(Workload(name + part, call.delegate.graph, data, call.inputs))
            layers = session.heaviest_products(calls)
            for call in calls:  # the bench needs the room for its own copy
                call.delegate.close()
            inspector.weights.close()
        return session.tune(device, options.seconds, start, own, layers)


def _read_target(word: str) -> Target:
    if word in targets.NAMES:
        return targets.named(word)
    try:
        return Target.from_json(Path(word).read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {word}: {error.strerror}. "
            f"Give a file that --export wrote, or one of {', '.join(targets.NAMES)}."
        ) from None


def _details(device: Device, report: Report) -> dict[str, Any]:
    milliseconds = {
        workload.name: {name: 1e3 * s if s < math.inf else None for name, s in times.items()}
        for workload, times in report.outcome.seconds.items()
    }
    return {
        "device": device.name,
        "winner": report.outcome.winner,
        "saved": report.is_saved,
        "seconds": report.seconds,
        "ran_out_of_time": report.ran_out,
        "milliseconds": milliseconds,
        "wrong_tiles": [{"list": name, "tile": asdict(tile)} for name, tile in report.wrong_tiles],
        "target": json.loads(device.target.to_json()),
    }


def _show_report(device: Device, report: Report) -> None:
    outcome = report.outcome
    print(plain(f"{device.name}, in {report.seconds:.0f} s"))
    rows = [
        (
            workload.name,
            *(f"{1e3 * s:.3f} ms" if s < math.inf else "failed" for s in times.values()),
        )
        for workload, times in outcome.seconds.items()
    ]
    print_table(("workload", *outcome.targets), rows)
    for name, tile in report.wrong_tiles:
        print(f"The tile {astuple(tile)} of {name} is wrong here. Please run `vkdelegate check`.")
    if report.ran_out:
        print("There was no time for every candidate. More --seconds may find a faster target.")
    if report.is_saved:
        print(f"Later loads use the {outcome.winner} target. `vkdelegate tune --show` shows it.")
    else:
        print("Nothing beat the built-in target, so later loads use that.")


def _show_target(device: Device) -> None:
    from vkdelegate.vk import saved_target

    own, usual = (
        json.loads(each.to_json())["tuning"] for each in (device.target, device.physical.target)
    )
    if own == usual:
        print(
            plain(f"{device.name} uses the built-in target of the family {device.physical.family}.")
        )
        return
    path = saved_target.path(device.physical, device.level)
    print(plain(f"{device.name} uses the tuned target in {path}."))
    for name in (name for name in own if own[name] != usual[name]):
        print(f"\n{name}\n  tuned:    {_brief(own[name])}\n  built-in: {_brief(usual[name])}")


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(map(_brief, value.values()))
    return "  ".join(map(_brief, value)) if isinstance(value, list) else str(value)
