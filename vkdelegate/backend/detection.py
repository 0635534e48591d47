"""An operator for torchvision's `batched_nms`, whose own Python code cannot be traced."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("vkdelegate::batched_nms", mutates_args=())
def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """The boxes that `torchvision::nms` keeps of each group, from the best score down."""
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        (members,) = torch.where(groups == group)
        is_kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], threshold)]] = (
            True
        )
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


@batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
