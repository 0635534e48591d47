import sys
from types import ModuleType

import pytest
import torch
from exporting import Wrap, assert_matches, export, phases_of
from harness import check, rand, record, to_array
from torch import nn
from vision import nms, random_boxes, roi_align

from vkdelegate import InputError
from vkdelegate.backend.detection import batched_nms
from vkdelegate.kernels import boxes as kernels


@pytest.mark.parametrize("features", ["all", "baseline"])
@pytest.mark.parametrize("count", [0, 1, 32, 700])
def test_nms(features, count, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", features)

    def function(boxes, scores, groups):
        return nms(boxes, scores, 0.3), batched_nms(boxes, scores, groups, 0.1)

    check(function, random_boxes(count), rand(count), torch.randint(3, (count,)) << 32)


def test_nms_with_ties_and_odd_boxes():
    """On a grid many overlaps are exactly a threshold. Some boxes are empty, or inside out."""
    boxes, scores = torch.randint(6, (300, 4)).float(), torch.randint(5, (300,)).float()
    boxes[7, 1], scores[9], scores[11] = torch.nan, torch.nan, -torch.inf
    thresholds = -1, 0, 0.2, 0.25, 0.3, 1 / 3, 0.5, 1
    check(lambda *given: [nms(*given, each) for each in thresholds], boxes, scores)


def test_nms_in_several_turns(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_BLOCKS", 3)

    def function(boxes, scores):
        return [nms(boxes[scores > least], scores[scores > least], 0.2) for least in (-9, 0, 9)]

    assert check(function, random_boxes(400), rand(400)).count("suppress") == 15


def test_roi_align(level):
    boxes = random_boxes(9, side=40.0) - 9
    boxes[0], boxes[1] = boxes[0, [2, 3, 0, 1]], 5.0  # inside out, and empty
    rois = torch.cat([torch.randint(2, (9, 1)), boxes], 1)

    def function(images, rois):
        options = (0.5, 3, 2, 2, False), (0.5, 2, 3, -1, True), (0.25, 7, 7, 0, False)
        last = images[:, :4].contiguous(memory_format=torch.channels_last)
        more = roi_align(last, rois, *options[1]), roi_align(images, rois[:0], *options[0])
        return [roi_align(images, rois, *each) for each in options], more

    check(function, rand(2, 5, 13, 17), rois)


def test_roi_align_of_a_whole_large_image():
    rois = torch.tensor([[0.0, 0, 0, 300, 280]])
    check(lambda x, r: roi_align(x, r, 1.0, 1, 1, -1, True), rand(1, 1, 280, 300) + 1, rois)


@pytest.mark.parametrize(
    ("roi", "problem"), [([2, 0, 0, 4, 4], "names no image"), ([0, 0, 0, 1e9, 1e9], "far larger")]
)
def test_a_bad_region_is_an_error(roi, problem):
    images = rand(2, 1, 5, 5)
    delegate = record(lambda *x: roi_align(*x, 1.0, 2, 2, -1, True), [images, torch.zeros(1, 5)])
    with pytest.raises(InputError, match=problem):
        delegate.run([to_array(images), to_array(torch.tensor([roi]).float())])


def untraceable_batched_nms(boxes, scores, idxs, iou_threshold):
    """Like torchvision's, it asks how many boxes there are."""
    return batched_nms(boxes, scores, idxs, iou_threshold) if boxes.numel() else idxs


@pytest.mark.whole_model
def test_a_two_stage_detector_is_one_submission(monkeypatch):
    module = ModuleType("torchvision.ops.boxes")
    module.batched_nms = untraceable_batched_nms
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def detect(self, features, boxes, logits):
        scores, labels = logits.sigmoid().max(1)
        is_sure = scores > 0.8
        boxes, scores, labels = boxes[is_sure], scores[is_sure], labels[is_sure]
        kept = untraceable_batched_nms(boxes, scores, labels, 0.3)
        best = kept[nms(boxes[kept], scores[kept], 0.6)][:20]
        rois = nn.functional.pad(boxes[best], (1, 0))
        pooled = roi_align(features, rois, 0.125, 3, 3, 2, True)
        return boxes[best], labels[best], self.head(pooled.flatten(1)).softmax(1)

    model = Wrap(detect, head=nn.Linear(36, 3))
    calls = [(rand(1, 4, 16, 16), random_boxes(90), rand(90, 3) + shift) for shift in (0, -1, -9)]
    exported = export(model, *calls[0])
    assert_matches(exported, model, *calls)
    assert phases_of(exported, *calls[0]) == 1
