"""Times a detector's filtering and NMS beside torchvision's, and compares their results."""

from __future__ import annotations

import argparse
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import ops

import vkdelegate
from benchmarks import results
from benchmarks.timing import median_milliseconds, require_close
from vkdelegate.api.inspector import Inspector

_CLASSES, _SIDE, _IMAGES = 80, 640, 8


class _Filter(torch.nn.Module):
    """What follows a YOLO head. A row is a box's centre, its size, and a score for each class."""

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        scores, labels = rows[:, 4:].max(1)
        is_sure = scores > 0.25
        sure, scores, labels = rows[:, :4][is_sure], scores[is_sure], labels[is_sure]
        boxes = torch.cat([sure[:, :2] - sure[:, 2:] / 2, sure[:, :2] + sure[:, 2:] / 2], 1)
        kept = ops.nms(boxes, scores, 0.45)
        return torch.cat([boxes, scores[:, None], labels[:, None].float()], 1)[kept]


class _Operators(torch.nn.Module):
    def forward(self, images: Any, boxes: Any, scores: Any, labels: Any) -> Any:
        rois = torch.cat([labels[:200, None] % 2, boxes[:200] - 60], 1)
        forms = product((7, (3, 5)), (1 / 16, 0.3), (-1, 2), (False, True))
        return (
            [
                ops.nms(each, scores, t)
                for each in (boxes, boxes // 16)
                for t in (0, 0.25, 0.5, 0.7)
            ],
            [ops.batched_nms(boxes, scores, labels, t) for t in (0.1, 0.5)],
            [ops.roi_align(images, rois, *form) for form in forms],
        )


class _Pooler(torch.nn.Module):
    def forward(self, images: torch.Tensor, rois: torch.Tensor) -> Any:
        return ops.roi_align(images, rois, 7, 1 / 8, 2, True)


def _loaded(module: torch.nn.Module, *inputs: torch.Tensor) -> vkdelegate.Model:
    program = vkdelegate.export(module, inputs)
    assert program is not None
    return vkdelegate.load(program)


def _boxes(count: int) -> torch.Tensor:
    corners = torch.rand(count, 2) * _SIDE
    return torch.cat([corners, corners + 10 + torch.rand(count, 2) * 120], 1)


def _head_output(count: int, candidates: int) -> torch.Tensor:
    """About ten candidates crowd around each object."""
    objects = torch.rand(max(candidates // 10, 1), 4) * torch.tensor([_SIDE, _SIDE, 80, 80]) + 20
    boxes = objects[torch.randint(len(objects), (count,))] + torch.randn(count, 4) * 3
    scores = torch.rand(count, _CLASSES) * 0.2
    (sure,) = torch.where(torch.rand(count) < candidates / count)
    scores[sure, torch.randint(_CLASSES, sure.shape)] = 0.3 + torch.rand(sure.shape) * 0.7
    return torch.cat([boxes, scores], 1)


def _timed(row: results.Row, model: Any, module: Any, calls: list[Any], profile: bool) -> Any:
    """The calls take turns."""
    ours = cycle([[model.to_device(each) for each in call] for call in calls])
    row |= {"device": model.device, "ms": median_milliseconds(lambda: model(*next(ours)))}
    if torch.cuda.is_available():
        theirs = cycle([[each.cuda() for each in call] for call in calls])
        row["cuda_eager_ms"] = median_milliseconds(
            lambda: (module(*next(theirs)), torch.cuda.synchronize())
        )
    print(row, flush=True)
    if profile:
        with Inspector(model).watching() as phases:
            model(*next(ours))
        times = [f"{d.kernel} {s * 1e6:.0f}" for each in phases for d, s in each.profile()]
        print(f"  {len(phases)} phase, in us: {', '.join(times)}", flush=True)
    return row


def measure_filters(count: int, candidates: list[int], profile: bool) -> list[results.Row]:
    module, rows = _Filter(), []
    with _loaded(module, _head_output(count, 10)) as model:
        for wanted in candidates:
            name = f"Filtering and NMS, about {wanted:,} of {count:,} boxes"
            calls = [[_head_output(count, wanted)] for _ in range(_IMAGES)]
            for call in calls:
                np.testing.assert_array_equal(model(*call), module(*call), name, strict=True)
            rows.append(_timed({"name": name, "error": 0.0}, model, module, calls, profile))
    return rows


def measure_pooling(count: int, profile: bool) -> results.Row:
    module, name = _Pooler(), f"RoI align, {count:,} regions of 256 channels"
    call = torch.randn(1, 256, 96, 96), torch.nn.functional.pad(_boxes(count), (1, 0))
    with _loaded(module, *call) as model:
        error = require_close(name, model(*call), module(*call), 1e-5)
        return _timed({"name": name, "error": error}, model, module, [call], profile)


def compare_operators(count: int) -> None:
    inputs = torch.randn(2, 6, 37, 41), _boxes(count), torch.randperm(count) / count
    module, labels = _Operators(), torch.randint(5, (count,))
    with _loaded(module, *inputs, labels) as model:
        torch.testing.assert_close(
            model(*inputs, labels), module(*inputs, labels), rtol=0, atol=1e-4
        )
    print("nms, batched_nms and roi_align agree with torchvision's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--boxes", type=int, default=8400)
    parser.add_argument("--candidates", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--profile", action="store_true", help="also time each dispatch")
    parser.add_argument("--json", type=Path, default=results.PATH)
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = measure_filters(options.boxes, options.candidates, options.profile)
    rows.append(measure_pooling(options.boxes // 8, options.profile))
    results.save(options.json, "detection", rows)
    compare_operators(options.boxes)


if __name__ == "__main__":
    main()
