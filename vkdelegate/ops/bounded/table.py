"""The table of rules. A call that has none, or that its rule declines, waits for the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from vkdelegate.errors import UnsupportedError
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.unread import NeedsHost, Padded, holds_unread
from vkdelegate.ops.table import OPERATORS, lower_call, qualified

Plain: TypeAlias = Callable[..., Any]  # the operator's own lowering, without its builder
Rule = TypeVar("Rule", bound=Callable[..., Any])

# Beyond these, work on padding costs more than waiting for the host and planning again.
MOST_PADDED_ELEMENTS = 1 << 26
_MOST_PADDED_FLOPS = 1 << 36
TOO_LARGE = "its size has no bound, or one so large that padding would not pay"

RULES: dict[str, Callable[..., Any]] = {}
FAMILY_RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """A rule takes a builder, the `Plain` lowering, and then the call's arguments."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(map(qualified, names), function))
        return function

    return register


def take_unread(*names: str) -> None:
    """The lowerings of these operators need no rule, as they take what is unread themselves."""
    rule(*names)(lambda builder, plain, *arguments: plain(*arguments))


def only_if(condition: object) -> None:
    if not condition:
        raise NeedsHost


def apply_bounded(builder: Builder, op: str, arguments: Sequence[Any]) -> list[Any]:
    """Lowers one call that is given something unread, or raises `NeedsHost`."""
    first_step = len(builder.work.steps)
    try:
        results = _apply(builder, op, partial(lower_call, builder, op), arguments)
    except UnsupportedError as error:  # of the padded sizes, so the true ones may do
        raise NeedsHost from error
    results = list(results) if isinstance(results, tuple | list) else [results]
    padded = [each.tensor for each in results if isinstance(each, Padded)]
    flops = sum(step.flops for step in builder.work.steps[first_step:])
    is_large = any(each.numel > MOST_PADDED_ELEMENTS or not builder.fits(each) for each in padded)
    if is_large or flops > _MOST_PADDED_FLOPS:
        raise NeedsHost(TOO_LARGE)
    return results


def _apply(builder: Builder, op: str, plain: Plain, arguments: Sequence[Any]) -> Any:
    function = RULES.get(op) or FAMILY_RULES.get(OPERATORS[op].family)
    if function is None:
        raise NeedsHost
    return function(builder, plain, *arguments)


@rule("fused::from_sources")
def from_sources(
    builder: Builder, plain: Plain, op: str, arguments: Sequence[Any], sources: Sequence[Any]
) -> Any:
    known = tuple(each for each in sources if not holds_unread(each))
    return _apply(builder, op, lambda *given: plain(op, given, known), arguments)
