"""Decides which float32 values may be float16 under `precision="fp16"`. See docs/precision.md.

Two kinds of value keep float32. A *wide* one may be too large or too fine for half; that spreads
forward until something bounds it. An *exact* one feeds an operator that magnifies rounding, such as
`sin`; that spreads backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from vkdelegate.backend import calls
from vkdelegate.backend.calls import Call
from vkdelegate.backend.symbols import example

_HALF = torch.finfo(torch.float16)
_SHORT_PRODUCT = 16  # a product over so few terms is arithmetic on coordinates, not a layer
_TIGHT_CLAMP = 8


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


_BOUNDED = _aten(
    "sin cos tanh sigmoid hardsigmoid erf erfc atan atan2 sign softmax _softmax _safe_softmax "
    "layer_norm native_layer_norm group_norm native_group_norm rms_norm _fused_rms_norm "
    "instance_norm batch_norm native_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training"
)
_CLAMPS = _aten("clamp hardtanh")
_SUMS = _aten("sum prod cumsum cumprod var var_mean std linalg_vector_norm")
_INVERSES = _aten("rsqrt reciprocal")
_GROWING = _SUMS | _INVERSES | _aten("exp exp2 square cosh sinh arange linspace histc")
_MAGNIFYING = _aten("sin cos tan floor ceil round trunc fmod remainder floor_divide histc")
_MATRIX_PRODUCTS = _aten("mm bmm addmm baddbmm matmul linear mv addmv dot")
_PRODUCTS = _MATRIX_PRODUCTS | _aten(
    "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "scaled_dot_product_attention lstm gru _grouped_mm"
)
_NUMERIC_ARGUMENTS = frozenset(  # where a number is a value, and not a size or an index
    {"self", "other", "s", "value", "fill_value", "exponent", "alpha", "min", "max"}
)
_MOVES = calls.VIEWS | _aten(
    "cat clone copy where roll flip repeat embedding index index_select gather index_put "
    "index_copy scatter slice_scatter select_scatter"
)
_MOVES |= {"vkdelegate.attend"}  # its cache only gains rows
_TAKES_INDICES = _MOVES | _aten("_embedding_bag _grouped_mm index_add scatter_add scatter_reduce")


def peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude. Half holds infinities and NaN as they are."""
    if tensor.numel() == 0:
        return 0.0
    lowest, highest = torch.aminmax(tensor)
    if not (lowest.isfinite() and highest.isfinite()):
        lowest, highest = torch.aminmax(tensor.nan_to_num(0.0, 0.0, 0.0))
    return max(-float(lowest), float(highest))


def recurrent_state(calls_in_order: Mapping[Node, Call], updates: Mapping[Node, Node]) -> set[Node]:
    """The state that is computed from its own old contents, where rounding would add up."""
    bits = {state: 1 << index for index, state in enumerate(updates)}
    moved, computed = dict(bits), dict.fromkeys(bits, 0)
    for node, call in calls_in_order.items():
        moved[node] = computed[node] = 0
        only_moves = call.function in _MOVES and not call.args.get("accumulate")
        for _, operand in call.operands():
            source = calls.producer(operand)
            computed[node] |= computed.get(source, 0)
            if is_float32(node):
                (moved if only_moves else computed)[node] |= moved.get(source, 0)
    return {s for s, new in updates.items() if computed.get(calls.producer(new), 0) & bits[s]}


def is_float32(node: Node) -> bool:
    return any(getattr(value, "dtype", None) == torch.float32 for value in calls.results(node))


class Precision:
    """The policy, applied to calls in their order of execution.

    `peaks` holds the magnitudes of the constants that are known. `wide` and `exact` name values
    that are so for reasons outside these calls.
    """

    def __init__(
        self,
        calls_in_order: Mapping[Node, Call],
        peaks: Mapping[Node, float],
        wide: Iterable[Node] = (),
        exact: Iterable[Node] = (),
    ) -> None:
        self._calls = calls_in_order
        self._peaks = peaks
        self.wide = {*wide, *(node for node, size in peaks.items() if _is_beyond_half(size))}
        self.exact = set(exact)
        self._bounded: set[Node] = set()
        self._statistics: set[Node] = set()  # wide reductions, and what is made of them alone
        self._inverted: set[Node] = set()  # the reciprocals among those
        self._subtracted = {
            call.args["other"] for call in calls_in_order.values() if call.function == "aten.sub"
        }
        for node, call in calls_in_order.items():
            if is_float32(node):
                self._spread_wide(node, call)
        for node, call in reversed(list(calls_in_order.items())):
            self._spread_exact(node, call)

    def halves(self, live: Mapping[Node, Call], kept: Callable[[Node], bool]) -> set[Node]:
        """The live calls that may round to half, and the held tensors that may be stored so."""
        halves = set()
        unrounded = self._unrounded(live, kept)
        read_in_full: set[Node] = set()
        for node, call in reversed(list(live.items())):
            only_views = call.function in calls.VIEWS
            if (
                self._may_round(node)
                and node not in unrounded
                and not (only_views and node in read_in_full)
            ):
                halves.add(node)
            # Scales and zero points belong to the operators outside ATen.
            if node not in halves or not call.op.startswith("aten."):
                read_in_full.update(calls.producer(operand) for _, operand in call.operands())
        for node in self._peaks:
            source = calls.producer(node)
            if source not in read_in_full and self._may_round(source) and not _is_vector(node):
                halves.add(node)
        return halves

    def _unrounded(self, live: Mapping[Node, Call], kept: Callable[[Node], bool]) -> set[Node]:
        """The kept calls, and what is made of their results up to the next layer or bound.

        So a module whose results overflow half can add them to a residual stream.
        """
        found, large = set(), set()
        for node, call in live.items():
            inherits = not _is_layer(call) and any(
                calls.producer(operand) in large for _, operand in call.operands()
            )
            if kept(node):
                found.add(node)
            if (inherits or node in found) and is_float32(node) and node not in self._bounded:
                large.add(node)
        return found | large

    def _may_round(self, node: Node) -> bool:
        picks_statistics = node in self._bounded and any(
            calls.is_getitem(user) and user.args[1] != 0 for user in node.users
        )
        picks_scales = "choose_qparams" in calls.name_of(node)
        return is_float32(node) and not (
            node in self.wide or node in self.exact or picks_statistics or picks_scales
        )

    def _spread_wide(self, node: Node, call: Call) -> None:
        if call.function in _BOUNDED or _clamps_tightly(call) or self._normalizes(call):
            self._bounded.add(node)
            return
        if 0 <= self._peaks.get(node, -1) <= 1:  # a folded mask or table
            return
        operands = [(name, calls.producer(operand)) for name, operand in call.operands()]
        inherits = any(
            each in self.wide for name, each in operands if self._counts(call, name, each)
        )
        is_mean = call.function == "aten.mean"
        if not (inherits or _grows(call) or (is_mean and node in self._subtracted)):
            return
        self.wide.add(node)
        varying = [each for _, each in operands if _is_float(each) and not _is_rank_0(each)]
        sources = varying or [each for _, each in operands if each in self._statistics]
        if is_mean or call.function in _SUMS:
            self._statistics.add(node)
        elif sources and self._statistics.issuperset(sources):
            self._statistics.add(node)
            if _inverts(call) or self._inverted.issuperset(sources):
                self._inverted.add(node)

    def _counts(self, call: Call, name: str, operand: Node) -> bool:
        """Whether a wide operand makes the result wide. Masks and negligible biases do not."""
        is_addend = name == "bias" or (name == "self" and call.function == "aten.addmm")
        return name != "attn_mask" and not (is_addend and self._peaks.get(operand, 1) < _HALF.tiny)

    def _normalizes(self, call: Call) -> bool:
        """Whether this is the last step of a hand-written norm or softmax."""
        if call.function not in ("aten.div", "aten.mul"):
            return False
        left, right = call.args["self"], call.args["other"]
        if call.function == "aten.mul" and left in self._inverted:
            left, right = right, left
        return (
            right in self._statistics
            and (right in self._inverted) == (call.function == "aten.mul")
            and isinstance(left, Node)
            and not (left in self._statistics or _is_rank_0(left))
        )

    def _spread_exact(self, node: Node, call: Call) -> None:
        if node in self._bounded or _is_layer(call):
            self.exact.discard(node)
        if call.function.startswith("aten.grid_sampler"):
            self.exact.add(calls.producer(call.args["grid"]))
        truncates = call.op == "aten._to_copy" and not _is_float(node)
        if node in self.exact or truncates or call.function in _MAGNIFYING:
            self.exact.update(calls.producer(x) for _, x in call.operands() if _is_float(x))


def _grows(call: Call) -> bool:
    if call.function in _GROWING or _inverts(call):
        return True
    if call.function == "aten.pow" and not _is_number(call.args["exponent"], 0, 1):
        return True
    if call.function == "aten.mul" and call.args["self"] is call.args["other"]:
        return True
    numbers = [call.args[name] for name in _NUMERIC_ARGUMENTS & call.args.keys()]
    if any(isinstance(n, int | float) and _is_beyond_half(abs(n)) for n in numbers):
        return True
    takes_integers = call.op.startswith("aten.") and call.function not in _TAKES_INDICES
    for name, operand in call.operands():
        value = operand.meta.get("val")
        if not isinstance(value, torch.Tensor):
            if name in _NUMERIC_ARGUMENTS:
                return True
        elif takes_integers and value.dtype in (torch.int16, torch.int32, torch.int64):
            return True
    return False


def _inverts(call: Call) -> bool:
    exponent = call.args.get("exponent")
    return call.function in _INVERSES or (isinstance(exponent, int | float) and exponent < 0)


def _clamps_tightly(call: Call) -> bool:
    limits = list(call.args.values())[1:]
    return call.function in _CLAMPS and all(
        _is_number(limit, -_TIGHT_CLAMP, _TIGHT_CLAMP) and not _is_beyond_half(abs(limit))
        for limit in limits
    )


def _is_layer(call: Call) -> bool:
    if call.function not in _MATRIX_PRODUCTS:
        return call.function in _PRODUCTS
    operands = [operand for _, operand in call.operands()]
    left = operands[1 if "add" in call.function else 0]
    return bool(example(left.meta["val"].shape[-1]) > _SHORT_PRODUCT)


def _is_number(value: Any, lowest: float, highest: float) -> bool:
    return isinstance(value, int | float) and lowest <= value <= highest


def _is_beyond_half(magnitude: float) -> bool:
    return 0 < magnitude < _HALF.tiny or _HALF.max < magnitude < float("inf")


def _is_float(node: Node) -> bool:
    return any(isinstance(v, torch.Tensor) and v.is_floating_point() for v in calls.results(node))


def _is_rank_0(node: Node) -> bool:
    return all(getattr(value, "ndim", 0) == 0 for value in calls.results(node))


def _is_vector(node: Node) -> bool:
    return sum(size > 1 for size in node.meta["val"].shape) <= 1
