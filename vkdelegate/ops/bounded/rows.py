"""Calls that work along some dimensions. Where those are padded, the padding is made neutral."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_float, call, clamp, positions, where
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.ir.unread import Bounded, Padded, Size, Unread, bounds, cut, holds_unread, operand
from vkdelegate.kernels.rows import Reduction, reduce
from vkdelegate.ops.arithmetic import power, quotient
from vkdelegate.ops.bounded.numbers import calculate, ensure_that, product
from vkdelegate.ops.bounded.padding import extreme, filled, is_inside, sorting_last
from vkdelegate.ops.bounded.table import Plain, only_if, rule
from vkdelegate.ops.views import with_copies


def _dims(x: Padded, dims: Any) -> list[int]:
    """Naming none means all."""
    named = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({wrap_dim(dim, x.rank) for dim in named})


def _all_cut(results: Any, sizes: Sequence[Size]) -> Any:
    if isinstance(results, Tensor):
        return cut(results, sizes)
    return [cut(each, sizes) for each in results]


def _reduced(x: Padded, dims: Sequence[int], keep: bool) -> list[Size]:
    return [1 if dim in dims else n for dim, n in enumerate(x.sizes) if keep or dim not in dims]


def _register_reduction(names: str, neutral: Callable[[DType], float], needs_one: bool) -> None:
    @rule(*names.split())
    def lower(builder: Builder, plain: Plain, x: Padded, *options: Any) -> Any:
        """The overloads that name dimensions take them and `keep` next."""
        x, (dims, keep, *_) = Padded.of(x), options if len(options) > 1 else (None, False)
        only_if(dims != () or not names.startswith(("any", "all")))  # there none means none
        over = _dims(x, dims)
        only_if(dims is not None or "arg" not in names or x.dims in ([], [0]))
        for dim in over if needs_one else ():
            ensure_that(builder, "gt", x.sizes[dim], 0, "an empty dimension has no extreme")
        results = plain(filled(builder, x, neutral(x.tensor.dtype), over), *options)
        return _all_cut(results, _reduced(x, over, keep))


_register_reduction("sum sum.dim_IntList", lambda _: 0, False)
_register_reduction("prod prod.dim_int", lambda _: 1, False)
_register_reduction("any any.dim any.dims", lambda _: 0, False)
_register_reduction("all all.dim all.dims", lambda _: 1, False)
for _names in ("max amax max.dim", "argmax"):
    _register_reduction(_names, lambda dtype: extreme(dtype, False), True)
for _names in ("min amin min.dim", "argmin"):
    _register_reduction(_names, lambda dtype: extreme(dtype, True), True)


@rule("logsumexp")
def logsumexp(builder: Builder, plain: Plain, x: Padded, dims: Any, keep: bool) -> Bounded:
    only_if(x.tensor.is_float)
    over = _dims(x, dims)
    return cut(plain(filled(builder, x, -inf, over), dims, keep), _reduced(x, over, keep))


@rule("linalg_vector_norm")
def norm(
    builder: Builder, plain: Plain, x: Padded, order: float, dims: Any, keep: bool, dtype: Any
) -> Bounded:
    only_if(not holds_unread(order))
    over = _dims(x, dims)
    only_if(0 <= order < inf or set(over).isdisjoint(x.dims))
    result = plain(filled(builder, x, 0, over), order, dims, keep, dtype)
    return cut(result, _reduced(x, over, keep))


class _Sample:
    """The true elements along some dimensions."""

    def __init__(self, builder: Builder, x: Padded, dims: Any, keep: bool) -> None:
        self._builder, self._x, self._over, self._keep = builder, x, _dims(x, dims), keep
        self.count = operand(product(builder, [x.sizes[dim] for dim in self._over]))
        self.mean = builder.compute(quotient(self.total(x.tensor), self.count), DType.FLOAT32)

    def total(self, value: Expr) -> Expr:
        inside = where(is_inside(self._x, self._over), as_float(value), 0.0)
        return reduce(self._builder, inside, self._over, Reduction.SUM)

    def result(self, value: Expr, dtype: DType) -> Bounded:
        whole = Padded.of(self._x.tensor)
        shape: Any = _reduced(whole, self._over, self._keep)
        tensor = self._builder.reshape(self._builder.compute(value, dtype), shape)
        return cut(tensor, _reduced(self._x, self._over, self._keep))


@rule("mean", "mean.dim")
def mean(builder: Builder, plain: Plain, x: Padded, *options: Any) -> Bounded:
    dims, keep = options[:-1] or (None, False)
    sample = _Sample(builder, Padded.of(x), dims, keep)
    return sample.result(sample.mean, x.tensor.dtype if options[-1] is None else options[-1])


def _register_spread(name: str, is_root: bool) -> None:
    @rule(f"{name}_mean.correction")
    def with_mean(
        builder: Builder, plain: Plain, x: Padded, dims: Any, correction: Any, keep: bool
    ) -> tuple[Bounded, Bounded]:
        only_if(not holds_unread(correction))
        x = Padded.of(x)
        sample, dtype = _Sample(builder, x, dims, keep), x.tensor.dtype
        freedom = as_float(sample.count) - (1 if correction is None else correction)
        squares = sample.total(power(x.tensor - sample.mean, 2))
        variance = quotient(squares, call("maximum", freedom, 0))
        spread = call("sqrt", variance) if is_root else variance
        return sample.result(spread, dtype), sample.result(sample.mean, dtype)

    rule(f"{name}.correction")(lambda *arguments: with_mean(*arguments)[0])


_register_spread("var", is_root=False)
_register_spread("std", is_root=True)


@rule("_softmax", "_log_softmax", "_safe_softmax")
def softmax(builder: Builder, plain: Plain, x: Padded, dim: int, *options: Any) -> Bounded:
    x = Padded.of(x)
    return cut(plain(filled(builder, x, -inf, _dims(x, dim)), dim, *options), x.sizes)


@rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
def running(builder: Builder, plain: Plain, x: Padded, *options: Any) -> Any:
    """The padding comes last, and so changes nothing."""
    return _all_cut(plain(x.tensor, *options), x.sizes)


@rule("sort", "sort.stable")
def sort(builder: Builder, plain: Plain, x: Padded, *options: Any) -> Any:
    x, (*_, dim, descending) = Padded.of(x), options
    tensor = sorting_last(builder, x, wrap_dim(dim, x.rank), descending)
    return _all_cut(plain(tensor, *options), x.sizes)


@rule("topk")
def topk(
    builder: Builder, plain: Plain, x: Bounded, k: Size, dim: int, largest: bool, *in_order: bool
) -> Any:
    x = Padded.of(x)
    only_if(x.rank)
    dim, sizes = wrap_dim(dim, x.rank), list(x.sizes)
    problem = "topk asks for more elements than there are, or for fewer than none"
    ensure_that(builder, "ge", k, 0, problem)
    ensure_that(builder, "le", k, sizes[dim], problem)
    length = int(min(bounds(k)[1], x.tensor.shape[dim])) if isinstance(k, Unread) else k
    sizes[dim] = calculate(builder, "min", k, length)
    return _all_cut(plain(sorting_last(builder, x, dim, largest), length, dim, largest), sizes)


@rule("flip")
def flip(builder: Builder, plain: Plain, x: Padded, dims: Sequence[int]) -> Bounded:
    at = positions(x.tensor.shape)
    for dim in {wrap_dim(dim, x.rank) for dim in dims}:
        at[dim] = clamp(operand(x.sizes[dim]) - 1 - at[dim], 0, max(x.tensor.shape[dim] - 1, 0))
    return cut(builder.compute(builder.take(x.tensor, at), x.tensor.dtype, x.tensor.shape), x.sizes)


def _register_across(position: int, *names: str) -> None:
    @rule(*names)
    def lower(builder: Builder, plain: Plain, x: Bounded, *options: Any) -> Any:
        """The option at `position` names dimensions, which must not be padded."""
        x = Padded.of(x)
        only_if(not holds_unread(options) and set(_dims(x, options[position])).isdisjoint(x.dims))
        return _all_cut(plain(x.tensor, *options), x.sizes)


_register_across(0, "glu", "_fft_r2c", "_fft_c2c", "_fft_c2r")
_register_across(1, "roll", *with_copies("split_with_sizes", "split.Tensor"))
