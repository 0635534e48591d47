"""Plain references for torchvision's operators, to stand in where it is not installed."""

import importlib.util
import math

import numpy as np
import torch


def plain_nms(boxes, scores, threshold):
    corners = boxes.float().numpy()
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    left, kept = scores.argsort(descending=True, stable=True).numpy(), []
    while len(left):
        best, left = left[0], left[1:]
        kept.append(best)
        low = np.maximum(corners[best, :2], corners[left, :2])
        both = (np.minimum(corners[best, 2:], corners[left, 2:]) - low).clip(0).prod(1)
        with np.errstate(invalid="ignore", divide="ignore"):
            overlap = both / (areas[best] + areas[left] - both)
        left = left[~(overlap.astype(np.float64) > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


def _weights(start, end, bins, samples, aligned, length):
    """How much each pixel along one axis counts in each bin."""
    step = (end - start if aligned else max(end - start, 1)) / bins
    samples = samples if samples > 0 else math.ceil(step)
    weights = torch.zeros(bins, length)
    for cell in range(bins):
        for turn in range(samples):
            at = start + (cell + (turn + 0.5) / samples) * step
            if -1 <= at <= length:
                nearness = 1 - (torch.arange(length) - min(max(at, 0), length - 1)).abs()
                weights[cell] += nearness.clamp(min=0) / samples
    return weights


def plain_roi_align(images, rois, scale, height, width, samples, aligned):
    pooled = images.new_zeros(len(rois), images.shape[1], height, width)
    for at, roi in enumerate(rois.float()):
        left, top, right, bottom = (roi[1:] * scale - 0.5 * aligned).tolist()
        down = _weights(top, bottom, height, samples, aligned, images.shape[2])
        across = _weights(left, right, width, samples, aligned, images.shape[3])
        pooled[at] = down @ images[int(roi[0])].float() @ across.T
    return pooled


if importlib.util.find_spec("torchvision"):
    importlib.import_module("torchvision")
else:
    torch.library.define(
        "torchvision::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )
    torch.library.define(
        "torchvision::roi_align",
        "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
    )
    torch.library.impl("torchvision::nms", "cpu", plain_nms)
    torch.library.impl("torchvision::roi_align", "cpu", plain_roi_align)

    @torch.library.register_fake("torchvision::nms")
    def _(boxes, scores, threshold):
        count = torch.library.get_ctx().create_unbacked_symint()  # as in torchvision
        return boxes.new_empty(count, dtype=torch.int64)

    @torch.library.register_fake("torchvision::roi_align")
    def _(images, rois, scale, height, width, samples, aligned):
        return images.new_empty(rois.shape[0], images.shape[1], height, width)


nms, roi_align = torch.ops.torchvision.nms, torch.ops.torchvision.roi_align


def random_boxes(count, side=100.0):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + torch.rand(count, 2) * 30], 1)
