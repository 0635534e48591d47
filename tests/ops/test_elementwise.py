import itertools
import math
import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import check, dtype_of, rand, record, to_array, to_tensor

import vkdelegate
from vkdelegate.compiler.linking import link_chains
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.tensor import Storage, Tensor
from vkdelegate.ops.promotion import result_type

INF, NAN = math.inf, math.nan
DTYPES = [
    getattr(torch, str(dtype)) for dtype in DType if dtype.bits >= 8 and not dtype.is_composite
]
SPECIAL = [0.0, -0.0, INF, -INF, NAN, -NAN, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -13.5, 20, -100]
LONGS = [
    0,
    1,
    -1,
    2,
    -7,
    31,
    32,
    63,
    64,
    2**24 + 1,
    2**31,
    -(2**31),
    2**40 + 3,
    2**63 - 1,
    -(2**62),
]
ULP = 2.0**-23


def run(function, *inputs):
    (result,) = record(function, inputs).run([to_array(tensor).copy() for tensor in inputs])
    return to_tensor(result)


def assert_accurate(function, inputs, ulps, floor=1e-37):
    """Each element is near the float64 result, relative to its own size or else to `floor`."""
    expected = function(*[tensor.double() for tensor in inputs]).float()
    actual = run(function, *inputs)
    torch.testing.assert_close(
        actual, expected, rtol=ulps * ULP, atol=ulps * ULP * floor + 2e-38, equal_nan=True
    )
    return actual, expected


def floats_of_every_size():
    sizes = torch.cat([torch.logspace(-30, 38, 3001), 1 + torch.linspace(-1e-3, 1e-3, 200)])
    dense = torch.cat([torch.linspace(-10, 10, 4000), torch.linspace(-90, 90, 1000)])
    return torch.cat(
        [torch.tensor(SPECIAL), sizes, -sizes, dense, torch.arange(1, 99) * math.pi / 2]
    )


def all_pairs(values):
    return torch.cartesian_prod(*[torch.tensor(values)] * 2).T.contiguous().unbind()


# The most that each may be off, in units of float32's epsilon.
UNARY = {
    **dict.fromkeys(["abs", "neg", "sign", "floor", "ceil", "trunc", "round", "reciprocal"], 0),
    "sqrt": 1,
    **dict.fromkeys(["rsqrt", "exp", "exp2", "log", "log2", "log10", "log1p"], 3),
    **dict.fromkeys(["sin", "cos", "asin", "acos", "atan", "erf"], 3),
    **dict.fromkeys(["tan", "tanh", "asinh", "acosh", "atanh", "expm1", "erfc", "erfinv"], 6),
    **dict.fromkeys(["sinh", "cosh"], 8),
}


@pytest.mark.parametrize("name", UNARY)
def test_unary_function(name):
    actual, expected = assert_accurate(getattr(torch, name), [floats_of_every_size()], UNARY[name])
    assert torch.equal(actual[:2].signbit(), expected[:2].signbit()) or name == "acosh"


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_gamma_function(function):
    """Both have zeros, near which the error is absolute."""
    assert_accurate(function, [floats_of_every_size()], 8, floor=2)


def test_whole_results_are_exact():
    def functions(n):
        return (n * n).sqrt(), n.exp2(), n.exp2().log2(), n.remainder(9) ** n.remainder(7)

    check(functions, torch.arange(-100.0, 100), tolerance=0)


ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "hardtanh": partial(F.hardtanh, min_val=-0.5, max_val=2),
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "mish": F.mish,
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "elu": partial(F.elu, alpha=0.7),
    "selu": F.selu,
    "celu": partial(F.celu, alpha=2.0),
    "softplus": partial(F.softplus, beta=2, threshold=5),
    "logsigmoid": F.logsigmoid,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    assert_accurate(ACTIVATIONS[name], [floats_of_every_size()], ulps=2, floor=0.5)


def test_activations_with_operands():
    check(lambda x, slope: (F.prelu(x, slope), F.glu(x, 1)), rand(2, 6, 5), rand(6))
    check(lambda x: (x.relu(), F.hardtanh(x, -2.5, 7.5)), rand(9, dtype=torch.int32))


def test_classification():
    check(lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.signbit()), torch.tensor(SPECIAL))


def test_rounding_to_decimals():
    check(lambda x: (x.round(decimals=2), x.round(decimals=-1)), rand(50) * 30, tolerance=0)


BINARY = {
    "add": (partial(torch.add, alpha=2), 0),
    "sub": (partial(torch.sub, alpha=-4), 0),
    "mul": (torch.mul, 0),
    "div": (torch.div, 0),
    "fmod": (torch.fmod, 0),
    "remainder": (torch.remainder, 0),
    "minimum": (torch.minimum, 0),
    "maximum": (torch.maximum, 0),
    "fmin": (torch.fmin, 0),
    "fmax": (torch.fmax, 0),
    "copysign": (torch.copysign, 0),
    "hypot": (torch.hypot, 2),
    "atan2": (torch.atan2, 3),
    "pow": (torch.pow, 24),
}


@pytest.mark.parametrize("name", BINARY)
def test_binary_function(name):
    function, ulps = BINARY[name]
    drawn = [rand(2000) * 10 ** rand(2000).clamp(max=0.5) * 3 for _ in range(2)]
    inputs = [torch.cat(parts) for parts in zip(all_pairs(SPECIAL), drawn, strict=True)]
    assert_accurate(function, inputs, ulps)


def test_logaddexp():
    assert_accurate(torch.logaddexp, all_pairs(SPECIAL), ulps=2, floor=1)


def test_rounded_division_at_and_beside_exact_multiples():
    divisors = torch.cat([torch.arange(1.0, 120), torch.tensor([0.1, 0.3, -0.7, -3, 1e-20])])
    multiples = torch.arange(-40.0, 40)[:, None] * divisors
    beside = [multiples.nextafter(multiples + side).where(multiples != 0, 0) for side in (-99, 99)]

    def divisions(a, b):
        return a / b, a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a / 7, a // 0.1

    check(divisions, torch.cat([multiples, *beside]), divisors, tolerance=0)
    check(lambda a, b: (a // b, a.div(b, rounding_mode="trunc")), *all_pairs(SPECIAL), tolerance=0)


def test_fmod_of_huge_quotients():
    assert_accurate(torch.fmod, [rand(99) * 1e30, rand(99) * 1e-3], ulps=0)


@pytest.mark.parametrize("exponents", [(0, 1, 2, 3, 5), (-1, -2, 0.5, -0.5, 1.7)])
def test_powers_of_a_number(exponents):
    x = torch.tensor([-3, -0.5, 0, 2, 9, NAN, INF])
    check(lambda x: [x**exponent for exponent in exponents], x, tolerance=2e-7)


def test_large_powers_stay_accurate():
    assert_accurate(lambda x: 10000.0**x, [torch.linspace(-9, 9, 500)], ulps=4)


def test_comparisons():
    def compare(a, b):
        return a == b, a != b, a < b, a <= b, a > b, a >= b

    check(compare, *all_pairs(SPECIAL))
    check(compare, *all_pairs(LONGS))


def test_scalars_are_compared_in_the_tensors_type():
    check(lambda x: (x == 0.1, x > 0.1), torch.tensor([0.1, 0.2], dtype=torch.float16))


@pytest.mark.parametrize("stored", [False, True])
def test_rounding_to_half_is_exact_at_and_around_every_tie(stored, level):
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves + torch.cat([halves[1:], torch.tensor([65536.0])])) / 2
    around = [ties.nextafter(torch.tensor(toward)) for toward in (0.0, torch.inf)]
    sizes = torch.cat([halves, ties, *around, torch.tensor([1e30, torch.inf, torch.nan])])
    function = torch.Tensor.half if stored else lambda x: x.half().float() * 2
    check(function, torch.cat([sizes, -sizes]), tolerance=0)


def test_a_half_that_is_stored_is_not_rounded_twice():
    x = rand(8)
    graph = record(lambda x: (x.half().float() * 3).half(), [x]).compute_graph([x.numpy()])
    linked = link_chains(graph.nodes[0].step, graph.target.features).linked
    (sink,) = [body for body in linked._stub_bodies.values() if body.stub == "emit_vector"]
    results = ["row", "column", "given", *(function for function, _ in sink.statements)]
    store, (_, *stored) = sink.statements[-1]
    assert (store, [results[at] for at in stored]) == ("result_store4", ["float_multiply"] * 4)


def test_scalars_may_exceed_a_half():
    check(lambda x: (x * 1e5, x / 1e5), torch.tensor([0.0, 0.25, 900], dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_integer_arithmetic_is_exact(dtype):
    a, b = (each.to(dtype) for each in all_pairs(LONGS))
    functions = [operator.add, operator.sub, operator.mul, operator.pow, torch.minimum]
    functions += [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
    check(lambda a, b: [~a, -a, a.abs(), a.sign(), *(each(a, b) for each in functions)], a, b)
    a, b = a[b != 0], b[b != 0]
    check(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b), a, b)


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, torch.fmod])
def test_integer_division_by_zero_raises(divide):
    inputs = torch.tensor([4, 5]), torch.tensor([2, 1])
    delegate = record(divide, inputs)
    with pytest.raises(vkdelegate.Error, match="divided by zero"):
        delegate.run([inputs[0].numpy(), inputs[1].numpy() - 1])


def test_logic():
    def logic(a, b, x):
        return ~a, a ^ b, a + b, a * b, x.logical_and(a), x.logical_xor(b), x.logical_not()

    x = torch.tensor(SPECIAL)
    check(logic, rand(3, len(x), dtype=torch.bool), rand(len(x), dtype=torch.bool), x)


def test_choosing(baseline):
    def choose(x, mask, low, whole):
        return (
            torch.where(mask, x, whole),
            x.masked_fill(mask, -INF),
            whole.masked_fill(mask, 2.7),
            x.clamp(-1, 2),
            x.clamp(2, -1),
            x.clamp_max(NAN),  # torch 2.11's clamp(max=NAN) ignores the bound
            x.clamp(low, whole),
            whole.clamp(min=0.5),
        )

    x = torch.tensor(SPECIAL)
    check(choose, x, rand(len(x), dtype=torch.bool), rand(3, 1), rand(len(x), dtype=torch.int16))


def test_promotion_agrees_with_pytorch():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((), (1,))]

    def stand_in(operand):
        if not isinstance(operand, torch.Tensor):
            return operand
        dtype = dtype_of(operand.dtype)
        return Tensor(Storage(dtype, 1), dtype, tuple(operand.shape))

    for a, b in itertools.product([*tensors, True, 1, 1.0], repeat=2):
        assert result_type(stand_in(a), stand_in(b)) is dtype_of(torch.result_type(a, b)), (a, b)


def test_mixed_types():
    x = torch.tensor([-7.0, -1, 0, 7])
    check(lambda x, n: (x // n, n / n, 1 - n, n.sin(), n.floor(), 2**n), x, torch.tensor([2]))


def test_conversions():
    x = torch.tensor([0, -0.0, 0.9, -1.9, 100.5, 2049, 2051, 65519, 65520, 6e-8, -1e9])
    check(lambda x: [x.to(dtype) for dtype in DTYPES[1:5]] + [x.bool()], x, tolerance=0)
    check(lambda x: [x.to(dtype) for dtype in DTYPES], torch.tensor(LONGS), tolerance=0)


def test_fills():
    def fills(x):
        return (
            torch.full((2, 3), 2**40),
            torch.full((5,), True),
            torch.full_like(x, 2.5),
            torch.zeros_like(x, dtype=torch.float16),
            torch.ones(0, 2),
            x.new_full((2,), -INF, dtype=torch.float32),
            x.new_ones(()),
            torch.scalar_tensor(3),
        )

    check(fills, rand(3, 4, dtype=torch.int32))


def test_ranges():
    def ranges(x):
        return (
            torch.arange(7),
            torch.arange(2**40, 2**40 - 10, -3),
            torch.arange(3, 3),
            torch.arange(-1, 1, 0.15),
            torch.arange(2, 11, dtype=torch.bfloat16),
            torch.linspace(-1, 2, 8),
            torch.linspace(4, 9, 1),
            torch.linspace(0, 49, 8, dtype=torch.int64),
        )

    check(ranges, rand(1))


@pytest.mark.parametrize("large", [1.5 * 2**23, -1.5 * 2**15])
def test_rounding_by_a_large_number(large):
    check(lambda x: x + large - large, rand(5, 8) * 3)
