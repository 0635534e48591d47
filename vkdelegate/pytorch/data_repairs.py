"""What compat.py patches in, so that sizes from data get through tracing and lowering."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import cycle, islice
from operator import add
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.utils import _pytree as pytree

from vkdelegate.backend import detection  # noqa: F401 (it registers the operator)
from vkdelegate.backend.guards import is_model_code
from vkdelegate.backend.symbols import depends_on_data, example

aten = torch.ops.aten

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GO_BETWEENS = "vkdelegate.pytorch.", "torch.fx.experimental.sym"
_USUAL_SIZES = 2, 3, 64, 1 << 40, 7, 240
_FAR = 10**6
_VIEWS = {
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.select_copy.int: aten.select.int,
    aten.view_copy.default: aten.reshape.default,
}


def with_copies_as_views(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """ExecuTorch copies each view, but without the data torch finds only a view's shape."""

    def dispatch_view(
        mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _VIEWS and any(map(depends_on_data, pytree.tree_leaves((args, kwargs)))):
            with mode:
                view = _VIEWS[function](*args, **(kwargs or {}))
                offset = free_unbacked_symbols(view.storage_offset())  # a copy has none
                getattr(mode.shape_env, "ignorable_fresh_unbacked_symbols", []).extend(offset)
                return view.new_empty(view.shape)
        return dispatch(mode, function, types, args, kwargs or {})

    return dispatch_view


def with_usual_answers(decide: Callable[..., Any]) -> Callable[..., Any]:
    """torch's operators ask whether a tensor is empty, or how it is laid out, and fail unanswered.

    They get the answer for all sizes above 1, as they do where an input's size is dynamic.
    """

    def decide_or_assume(number: Any, *place: Any) -> Any:
        try:
            return decide(number, *place)
        except GuardOnDataDependentSymNode:
            asker, answer = _asking_file(), _usual_answer(number)
            if answer is None or (is_model_code(asker) and not asker.startswith(_TORCH)):
                raise
        if is_model_code(asker):  # a layer of torch.nn, which might do something else otherwise
            torch._check(torch.SymBool(number if answer else number.sym_not()))
        return answer

    return decide_or_assume


def _asking_file() -> str:
    frame: Any = sys._getframe(1)
    while (name := frame.f_globals.get("__name__", "")) == "torch" or name.startswith(_GO_BETWEENS):
        frame = frame.f_back
    return str(frame.f_code.co_filename)


def _usual_answer(number: Any) -> bool | None:
    environment, question = number.shape_env, number.expr
    symbols = sorted(free_unbacked_symbols(question), key=str)
    limits = [environment.bound_sympy(each) for each in symbols]
    # A symbol from 0 to 1 is the truth of a tensor, which `if x.any():` asks for through torch.
    if not all(each.is_int and each.lower >= 0 and each.upper > 1 for each in limits):
        return None
    # Two sizes that are equal only by chance count as different.
    is_equation, answers = isinstance(question, sympy.Eq | sympy.Ne), set()
    usual = [n + _FAR for n in _USUAL_SIZES] if is_equation else _USUAL_SIZES
    for first in range(len(usual)):
        sizes = zip(limits, islice(cycle(usual), first, None))
        sample = [n if is_equation else min(max(n, r.lower), r.upper) for r, n in sizes]
        answers.add(example(torch.SymBool(number), dict(zip(symbols, sample))))
    return answers.pop() if len(answers) == 1 else None


def with_all_numbers(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Of the numbers that a delegate may return, ExecuTorch recognizes only integers."""
    kinds = {torch.SymFloat: torch.FloatType.get(), torch.SymBool: torch.BoolType.get()}
    return lambda emitter, number: emit(emitter, kinds.get(type(number), number))


def with_plain_sums(_: Callable[..., Any]) -> Callable[..., Any]:
    """torch writes a sum of sizes in a check as `sym_sum`, which ExecuTorch's passes refuse."""
    return partial(reduce, add)


def with_counted_classes(one_hot: Callable[..., Any]) -> Callable[..., Any]:
    """torch makes a plain int of the largest label."""

    def one_hot_of_any(tensor: Any, num_classes: int = -1) -> Any:
        if num_classes != -1:
            return one_hot(tensor, num_classes)
        largest = tensor.max().item()
        torch._check(tensor.min().item() >= 0)
        torch._check(largest >= 0)
        return (tensor[..., None] == torch.arange(largest + 1, device=tensor.device)).long()

    return one_hot_of_any


def with_any_count(_: Callable[..., Any]) -> Callable[..., Any]:
    """This older way to make a size takes it for at least 2. torchvision's `nms` uses it."""
    return lambda context, **bounds: context.new_dynamic_size(**bounds)


def with_type_of_sums(shape_rule: Callable[..., Any]) -> Callable[..., Any]:
    """torch 2.11 gives `bincount` the type of its labels, whatever it adds up."""

    def bincount(mode: Any, op: Any, labels: Any, weights: Any = None, minlength: Any = 0) -> Any:
        bins = shape_rule(mode, op, labels, weights, minlength)
        if weights is None:
            return bins.long()
        return bins.float() if weights.dtype is torch.float32 else bins.double()

    return bincount


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    return torch.ops.vkdelegate.batched_nms(boxes, scores, idxs, iou_threshold)


@contextmanager
def with_whole_batched_nms() -> Iterator[None]:
    """torchvision's branches on the number of boxes. Models import it by name, so its code goes."""
    function = getattr(sys.modules.get("torchvision.ops.boxes"), "batched_nms", None)
    with ExitStack() as stack:
        if function:
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _batched_nms.__code__
        yield
