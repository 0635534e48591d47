"""Notes on nodes that last while ExecuTorch traces and transforms a program again."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

PEAK = "vkdelegate_peak"  # the largest magnitude on the example inputs, if half has no room for it
KEPT = "vkdelegate_kept"  # the entry of `_keep_in_fp32_modules` that covers the call
FLOW = (
    "vkdelegate_flow"  # the number of the outermost branch or loop that the call was inlined from
)
LEFT_OUT = "vkdelegate_left_out"  # why a branch or a loop was not inlined


def mark(node: Node, key: str, value: Any) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}  # nodes may share the dict


def mark_of(node: Node, key: str) -> Any:
    return node.meta.get("custom", {}).get(key)
