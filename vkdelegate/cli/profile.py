"""Show where a model's GPU time goes, by layer and by kernel.

examples:
  vkdelegate profile model.pte
  vkdelegate profile model.pte image.npy --top 50
  vkdelegate profile model.pte --trace trace.json     open it in Perfetto
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vkdelegate.api.inspector import Inspector
from vkdelegate.cli import array_files, bench, inputs
from vkdelegate.cli.terminal import print_table
from vkdelegate.errors import Error, plain
from vkdelegate.format.executable import Dispatch

_WARM_UP_SECONDS = 0.5


@dataclass(frozen=True)
class Measured:
    layer: str
    kernel: str
    microseconds: float
    flops: int
    bytes: int


def configure(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument("--top", type=_count, default=20, help="rows in each table (default: 20)")
    parser.add_argument("--repeats", type=_count, default=20, help="timed runs (default: 20)")
    parser.add_argument("--trace", type=Path, metavar="OUT.json", help="write a Perfetto trace")
    parser.add_argument("--json", action="store_true", help="print every dispatch as JSON")


def execute(options: argparse.Namespace) -> None:
    with inputs.load_model(options) as model:
        inspector = Inspector(model)
        name, values = inspector.signature.name, inputs.choose_inputs(options, inspector.signature)
        with inspector.watching() as calls:
            inspector.run(values)
        if not calls:
            raise Error(f"{name} runs nothing on the GPU. See `inspect`.")
        bench.repeat(lambda: inspector.run(values), _WARM_UP_SECONDS)
        dispatches = [
            Measured(each.layer, each.kernel, seconds * 1e6, each.flops, _bytes(each))
            for call in calls
            for each, seconds in call.profile(options.repeats)
        ]
    if options.trace:
        trace = json.dumps(_trace(model.device, dispatches)).encode()
        array_files.write_whole(options.trace, lambda file: file.write(trace))
    if options.json:
        report = {
            "device": model.device,
            "method": name,
            "layers": _totals(dispatches, "layer"),
            "kernels": _totals(dispatches, "kernel"),
            "dispatches": [asdict(each) for each in dispatches],
        }
        print(json.dumps(report, indent=2))
        return
    total = sum(each.microseconds for each in dispatches)
    summary = f"{len(dispatches)} dispatches take {total / 1e3:.3f} ms when each runs alone"
    print(plain(f"{name} on {model.device}: {summary}"))
    for key in ("layer", "kernel"):
        print()
        _print_totals(key, _totals(dispatches, key), total, options.top)
    if options.trace:
        print(plain(f"Wrote {options.trace}"))


def _bytes(dispatch: Dispatch) -> int:
    """The memory that a dispatch can reach. A lookup in a table counts the whole table."""
    return sum(size for _, _, size in set(dispatch.bindings))


def _totals(dispatches: list[Measured], key: str) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for each in dispatches:
        groups[getattr(each, key)].append(each)
    rows = []
    for name, group in groups.items():
        time = sum(each.microseconds for each in group)
        per_second = 1e6 / time if time else 0
        row = {key: name, "dispatches": len(group), "microseconds": time}
        row["tflop_per_s"] = sum(each.flops for each in group) * per_second / 1e12
        row["gb_per_s"] = sum(each.bytes for each in group) * per_second / 1e9
        rows.append(row)
    return sorted(rows, key=lambda row: -row["microseconds"])


def _print_totals(key: str, totals: list[dict[str, Any]], whole: float, top: int) -> None:
    rows = [
        (
            *(row[key] or "(model)", row["dispatches"], f"{row['microseconds']:.1f}"),
            f"{row['microseconds'] / (whole or 1):.1%}",
            *(f"{row['tflop_per_s']:.3g}" if row["tflop_per_s"] else "", f"{row['gb_per_s']:.4g}"),
        )
        for row in totals[:top]
    ]
    print_table((key, "dispatches", "us", "share", "TFLOP/s", "GB/s"), rows)
    if len(totals) > top:
        print(f"... and {len(totals) - top} more; see --top")


def _trace(device: str, dispatches: list[Measured]) -> dict[str, Any]:
    """The Trace Event Format, with the dispatches laid end to end."""
    track = {"pid": 1, "tid": 1}
    events = [{"ph": "M", "name": "thread_name", "args": {"name": device}, **track}]
    now = 0  # in whole nanoseconds, so that no rounding makes two slices overlap
    for each in dispatches:
        duration = round(each.microseconds * 1e3)
        times = {"ts": now / 1e3, "dur": duration / 1e3}
        name = each.layer or each.kernel
        events.append(
            {"ph": "X", "name": name, "cat": each.kernel, "args": asdict(each), **times, **track}
        )
        now += duration + 1
    return {"traceEvents": events}


def _count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError("it must be a whole number above 0")
    return int(word)
