"""Calls on complex tensors, which lie in memory as pairs of floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import pi
from typing import Any

from vkdelegate.errors import UnsupportedError
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import Expr, as_float
from vkdelegate.ir.tensor import Tensor, wrap_dim
from vkdelegate.kernels.float64 import Double
from vkdelegate.ops import complex_functions, composite
from vkdelegate.ops.arguments import as_tensor, require
from vkdelegate.ops.complex_functions import Complex
from vkdelegate.ops.composite import convert, joined, mapped
from vkdelegate.ops.double_functions import Real, call, where
from vkdelegate.ops.doubles import scaled
from vkdelegate.ops.promotion import floating, result_type
from vkdelegate.ops.reductions import Dims, Over
from vkdelegate.ops.table import apply, for_complex, operator
from vkdelegate.ops.traits import Trait

# Each is linear in its tensors of floats taken together.
_LINEAR = (
    "sum sum.dim_IntList mean mean.dim cumsum index_put _unsafe_index_put put index_add "
    "scatter_add unfold_backward im2col col2im"
)
_CONJUGATES = "_conj", "_conj_copy", "_conj_physical"
_NEGATIVES = "_neg_view", "_neg_view_copy"
_HALF_VARIANCE = 0.5**0.5  # a factor for each part of a normal draw


@operator("view_as_real", "view_as_real_copy", traits=Trait.VIEW | Trait.TAKES_ANY_TYPE)
def view_as_real(builder: Builder, z: Tensor) -> Tensor:
    require(z.dtype.is_complex, "it takes complex numbers")
    return z.pairs


@operator("view_as_complex", "view_as_complex_copy", traits=Trait.VIEW | Trait.TAKES_ANY_TYPE)
def view_as_complex(builder: Builder, x: Tensor) -> Tensor:
    require(x.shape[-1:] == (2,), "it takes pairs")
    return from_parts(builder, x.select(-1, 0), x.select(-1, 1))


@operator("complex", whole=True, traits=Trait.MOVES | Trait.TAKES_ANY_TYPE)
def from_parts(builder: Builder, real: Tensor, imaginary: Tensor) -> Tensor:
    _require_parts(real, imaginary)
    return joined(builder, real, imaginary)


@operator("polar", whole=True, traits=Trait.MAGNIFIES | Trait.TAKES_ANY_TYPE)
def polar(builder: Builder, size: Tensor, angle: Tensor) -> Tensor:
    _require_parts(size, angle)
    return _evaluate(builder, complex_functions.polar, (size, angle))


@operator("angle")
def angle_of_real(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(where(call("isnan", x), x, where(x < 0, pi, 0.0)), floating(x.dtype))


@operator(*_CONJUGATES)
def conjugate_of_real(builder: Builder, x: Tensor) -> Tensor:
    return x


@operator(*_NEGATIVES)
def negative_view(builder: Builder, x: Tensor) -> Tensor:
    return builder.compute(-x, x.dtype)


def _require_parts(first: Tensor, second: Tensor) -> None:
    is_known = first.dtype is second.dtype and first.dtype in (DType.FLOAT32, DType.FLOAT64)
    require(is_known, "its parts must both be float32 or float64")


@for_complex.otherwise
def without_rule(builder: Builder, op: str, arguments: Sequence[Any]) -> list[Any]:
    if composite.only_moves(op, arguments):
        return composite.move(builder, op, arguments)
    if op.removeprefix("aten.") not in _LINEAR.split():
        raise UnsupportedError("the GPU does not run it on complex numbers")
    asked = [each for each in arguments if isinstance(each, DType)]
    if asked:
        arguments = convert(builder, arguments[0], asked[0]), *arguments[1:]
        if not asked[0].is_complex:
            return apply(builder, op, arguments)
    parts = (apply(builder, op, mapped(arguments, partial(_part, at)))[0] for at in (0, 1))
    return [joined(builder, *parts)]


def _part(index: int, argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.dtype.is_complex:
        return argument.parts[index]
    return argument.part if isinstance(argument, DType) else argument


def _evaluate(builder: Builder, formula: Callable[..., Any], arguments: Sequence[Any]) -> Tensor:
    """Gives the formula each tensor with a last dimension of 1, along which the parts will lie."""
    part = result_type(*composite.tensors_in(arguments)).part

    def operand(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return float(x) if isinstance(x, int) else x
        if x.dtype.is_complex:
            return Complex(*map(operand, x.parts))
        if part is DType.FLOAT64:
            return Double.of(builder, x.unsqueeze(-1))
        return as_float(composite.narrowed(builder, x).unsqueeze(-1))

    def lanes(value: Real) -> Expr:
        return Double.of(builder, value).bits if part is DType.FLOAT64 else as_float(value)

    result = formula(*map(operand, arguments))
    if isinstance(result, Complex):
        return composite.interleaved(builder, lanes(result.real), lanes(result.imaginary))
    if isinstance(result, Double):
        return result.to(part).select(-1, 0)
    return as_tensor(builder, result, part if result.is_float else DType.BOOL).select(-1, 0)


def _as_complex(x: Complex | Real, beside: Complex | Real) -> Complex:
    if isinstance(x, Complex):
        return x
    other = beside.real
    return Complex(*map(other.like, (x, 0.0))) if isinstance(other, Double) else Complex(x, 0.0)


def _add(a: Complex | Real, b: Complex | Real) -> Complex:
    return a + b if isinstance(a, Complex) else b + a


def _multiply(a: Complex | Real, b: Complex | Real) -> Complex:
    return a * b if isinstance(a, Complex) else b * a


def _equal(a: Complex | Real, b: Complex | Real) -> Real:
    a, b = _as_complex(a, b), _as_complex(b, a)
    return call("equal", a.real, b.real) & call("equal", a.imaginary, b.imaginary)


def _power(base: Complex | Real, exponent: Complex | Real) -> Complex:
    return complex_functions.power(_as_complex(base, exponent), exponent)


_FORMULAS: dict[str, Callable[..., Any]] = {
    **complex_functions.FUNCTIONS,
    **dict.fromkeys(_CONJUGATES, lambda z: z.conjugate),
    **dict.fromkeys(("neg", *_NEGATIVES), Complex.__neg__),
    "add.Tensor add.Scalar": lambda a, b, alpha: _add(a, scaled(b, alpha)),
    "sub.Tensor sub.Scalar": lambda a, b, alpha: _add(a, -scaled(b, alpha)),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha: _add(b, -scaled(a, alpha)),
    "mul.Tensor mul.Scalar": _multiply,
    "div.Tensor div.Scalar": lambda a, b: _as_complex(a, b) / b,
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
    "eq.Tensor eq.Scalar": _equal,
    "ne.Tensor ne.Scalar": lambda a, b: 1 - _equal(a, b),
    "isnan": lambda z: call("isnan", z.real) | call("isnan", z.imaginary),
    "isinf": lambda z: call("isinf", z.real) | call("isinf", z.imaginary),
}


def _register_formula(name: str, formula: Callable[..., Any]) -> None:
    for_complex(name)(lambda builder, *arguments: _evaluate(builder, formula, arguments))


for _names, _formula in _FORMULAS.items():
    for _name in _names.split():
        _register_formula(_name, _formula)


def _register_draw(name: str, scale: float) -> None:
    @for_complex(name)
    def draw(builder: Builder, shape: Sequence[int], dtype: DType, *placement: object) -> Tensor:
        (pairs,) = apply(builder, f"aten.{name}", ((*shape, 2), dtype.part))
        return _evaluate(builder, _multiply, (view_as_complex(builder, pairs), scale))

    @for_complex(f"{name}_like")
    def draw_like(builder: Builder, z: Tensor, dtype: DType | None, *placement: object) -> Any:
        return apply(builder, f"aten.{name}", (z.shape, z.dtype if dtype is None else dtype))


_register_draw("rand", 1.0)
_register_draw("randn", _HALF_VARIANCE)


@for_complex("uniform")
def uniform(builder: Builder, z: Tensor, *options: Any) -> Tensor:
    return view_as_complex(builder, *apply(builder, "aten.uniform", (z.pairs, *options)))


@for_complex("normal_functional")
def normal(builder: Builder, z: Tensor, mean: float, deviation: float, generator: None) -> Tensor:
    arguments = z.pairs, mean, deviation * _HALF_VARIANCE, None
    return view_as_complex(builder, *apply(builder, "aten.normal_functional", arguments))


@for_complex("mm", "bmm", "mv", "dot", "matmul")
def matmul(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    require(a.dtype is b.dtype, "it takes factors of one type")
    left, right = (list(map(builder.contiguous, each.parts)) for each in (a, b))
    products = [apply(builder, "aten.matmul", (x, y))[0] for x in left for y in right]
    return _evaluate(builder, lambda rr, ri, ir, ii: Complex(rr - ii, ri + ir), products)


@for_complex("linear")
def linear(builder: Builder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = matmul(builder, x, weight.transpose(0, -1))
    return product if bias is None else _evaluate(builder, _add, (product, bias))


@for_complex("addmm", "baddbmm", "addmv")
def addmm(
    builder: Builder, bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    def formula(start: Complex, product: Complex) -> Any:
        return scaled(product, alpha) + scaled(start, beta) if beta else scaled(product, alpha)

    return _evaluate(builder, formula, (bias, matmul(builder, a, b)))


@for_complex("cumprod")
def cumprod(builder: Builder, z: Tensor, dim: int, dtype: DType | None) -> Tensor:
    """Each pass doubles the stretch that an element has multiplied."""
    z, dim, stretch = z if dtype is None else convert(builder, z, dtype), wrap_dim(dim, z.rank), 1
    while z.rank and stretch < z.shape[dim]:
        rest = z.shape[dim] - stretch
        longer = _evaluate(
            builder, _multiply, (z.narrow(dim, 0, rest), z.narrow(dim, stretch, rest))
        )
        (z,) = apply(builder, "aten.cat", ((z.narrow(dim, 0, stretch), longer), dim))
        stretch *= 2
    return z


@for_complex("prod.dim_int")
def product(builder: Builder, z: Tensor, dim: int, keep: bool, dtype: DType | None) -> Tensor:
    shape = Over(builder, z, dim, keep).shape
    if not z.numel:
        return convert(builder, 1, z.dtype if dtype is None else dtype).expand(shape)
    running = cumprod(builder, z, dim, dtype)
    return builder.reshape(running.select(dim, -1) if z.rank else running, shape)


@for_complex("prod")
def product_of_all(builder: Builder, z: Tensor, dtype: DType | None) -> Tensor:
    return product(builder, builder.reshape(z, (z.numel,)), 0, False, dtype)


@for_complex("var.correction", "var.dim")
def variance(builder: Builder, z: Tensor, *options: Any) -> Tensor:
    parts = [apply(builder, "aten.var.correction", (part, *options))[0] for part in z.parts]
    return _evaluate(builder, lambda a, b: a + b, parts)


@for_complex("var_mean.correction")
def variance_and_mean(
    builder: Builder, z: Tensor, dims: Dims, correction: float | None, keep: bool
) -> list[Tensor]:
    mean = apply(builder, "aten.mean.dim", (z, dims, keep, None))
    return [variance(builder, z, dims, correction, keep), *mean]


@for_complex("std.correction", "std.dim")
def deviation(builder: Builder, *arguments: Any) -> list[Tensor]:
    return apply(builder, "aten.sqrt", [variance(builder, *arguments)])


@for_complex("linalg_vector_norm")
def norm(
    builder: Builder, z: Tensor, order: float, dims: Dims, keep: bool, dtype: DType | None
) -> list[Tensor]:
    sizes = apply(builder, "aten.abs", [z if dtype is None else convert(builder, z, dtype)])
    return apply(builder, "aten.linalg_vector_norm", (*sizes, order, dims, keep, None))
