"""How a call in the file becomes calls of the plain graph.

Most ATen calls carry over. The rules here restore what the file's format loses, and write out the
fused operators; our own fusion joins them again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vkdelegate.errors import FormatError, UnsupportedError
from vkdelegate.format.blob_checks import damaged
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Ref
from vkdelegate.importer.writer import Writer
from vkdelegate.ops import OPERATORS

Rule = TypeVar("Rule", bound=Callable[..., Any])

_FLOAT32_MAX = 3.4e38
# Where the schema has the result's type. The file leaves types out, so the result says it.
TYPE_POSITIONS = {
    f"aten.{name}": position
    for position, names in {
        1: "arange empty.memory_format mean ones ones_like prod scalar_tensor zeros zeros_like",
        2: "cumsum full full_like",
        3: "arange.start_step mean.dim prod.dim_int sum.dim_IntList",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Site:
    """The call that a rule is translating."""

    writer: Writer
    op: str
    types: Sequence[DType]  # of its results
    shapes: Sequence[tuple[int, ...]]  # of its arguments, as upper bounds

    def as_written(self, *args: Any) -> tuple[Ref, ...]:
        return self.writer.calls(self.op, args, self.types)


RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a function of a `Site` and the call's arguments, which returns its results."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def is_covered(op: str) -> bool:
    is_public = op.startswith(("aten.", "torchao.", "quantized_decomposed."))
    return op in RULES or (is_public and op in OPERATORS)


def translate(site: Site, args: Sequence[Any]) -> Sequence[Any]:
    try:
        results = RULES[site.op](site, *args) if site.op in RULES else site.as_written(*args)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # These graphs have no checksum, so damage cannot be told from a rule that falls short.
        raise FormatError(
            f"vkdelegate cannot read the arguments of the file's call of {site.op} "
            f"({type(error).__name__}: {error}). Copy or export it again. If the file is sound, "
            "this is a bug: please report it, with the file."
        ) from error
    results = results if isinstance(results, tuple) else (results,)
    if len(results) != len(site.types):
        raise damaged(f"its call of {site.op} has {len(site.types)} results")
    return results


def require(site: Site, condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"vkdelegate cannot import {site.op} {what}.")


@rule(
    *("et_vk.prepack", "aten.clone", "aten.alias_copy", "aten._to_copy"),
    *("dim_order_ops._to_dim_order_copy", "dim_order_ops._clone_dim_order"),
)
def _convert(site: Site, x: Ref, *placement: object) -> Ref:
    return site.writer.cast(x, site.types[0])


@rule(*TYPE_POSITIONS)
def _with_type(site: Site, *args: Any) -> tuple[Ref, ...]:
    writer, dtype = site.writer, site.types[0]
    is_implied = dtype.is_float and writer.is_tensor(args[0])
    is_implied = is_implied and writer.value(args[0]).dtype is dtype
    return site.as_written(*args[: TYPE_POSITIONS[site.op]], None if is_implied else dtype)


@rule("aten.clamp", "aten.mul.Scalar", "aten.pow.Tensor_Scalar")
def _promoting(site: Site, x: Ref, *numbers: Any) -> tuple[Ref, ...]:
    """The file does not tell 2.0 from 2."""
    return site.as_written(site.writer.cast(x, site.types[0]), *numbers)


@rule(*(f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")))
def _arithmetic(site: Site, a: Ref, b: Ref, *alpha: Any) -> tuple[Ref, ...]:
    """Export makes tensors of numbers, which hides attention and norms from their rewrites."""
    writer = site.writer
    keeps_type = writer.value(a).dtype is site.types[0] is writer.value(b).dtype
    return site.as_written(a, writer.numbers.get(b, b) if keeps_type else b, *alpha)


@rule("aten.hardshrink")
def _hardshrink(site: Site, x: Ref, limit: float) -> Ref:
    writer = site.writer
    is_small = writer.aten("le.Scalar", writer.aten("abs", x), limit, dtype=DType.BOOL)
    return writer.aten("masked_fill.Scalar", x, is_small, 0)


@rule("et_vk.swiglu")
def _swiglu(site: Site, gate: Ref, up: Ref) -> Ref:
    return site.writer.aten("mul.Tensor", site.writer.aten("silu", gate), up)


@rule("et_vk.conv_with_clamp")
def _convolve_and_clamp(site: Site, *args: Any) -> Ref:
    *convolution, low, high = args
    result = site.writer.aten("convolution", *convolution)
    if low == 0 and (high is None or high > _FLOAT32_MAX):
        return site.writer.aten("relu", result)
    return site.writer.aten("clamp", result, low, high)


@rule("et_vk.rms_norm")
def _rms_norm(site: Site, x: Ref, gain: Ref, epsilon: float) -> Ref:
    writer = site.writer
    result = writer.aten("rms_norm", x, site.shapes[0][-1:], gain, float(epsilon))
    return writer.cast(result, site.types[0])
