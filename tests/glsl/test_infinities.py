"""Finite inputs on a device that, as Vulkan allows, makes nonsense of infinite operands."""

import math
from functools import cache, partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from harness import check, rand, record

from vkdelegate.format.target import Quirk
from vkdelegate.glsl.instructions import Op, assembled, instruction, instructions, words_of
from vkdelegate.kernels import rows
from vkdelegate.vk.device import open_device
from vkdelegate.vk.pipelines import Pipelines

LARGEST = torch.finfo(torch.float32).max
CONSTRUCT, EXTRACT, IS_INFINITE, SELECT = 80, 81, 157, 169
# Where the operands start: of GLSL's functions, of arithmetic, and of comparisons.
OPERANDS = {12: 5} | dict.fromkeys([127, 129, 131, 133, 136, 142, 148, *range(180, 192)], 3)


@cache
def careless(pipeline):
    """The pipeline, with 3 in place of each infinite operand."""
    words = words_of(pipeline.spirv)
    ids, code, widths, types = count(words[3]), [], {}, {}
    real = boolean = three = None

    def add(op, kind, *operands):
        code.append(instruction(op, kind, result := next(ids), *operands))
        return result

    def spoiled(value):
        if types.get(value) == real:
            return add(SELECT, real, add(IS_INFINITE, boolean, value), three, value)
        if value not in types:
            return value
        parts = [add(EXTRACT, real, value, at) for at in range(widths[types[value]])]
        types.update(dict.fromkeys(parts, real))
        return add(CONSTRUCT, types[value], *list(map(spoiled, parts)))

    for each in instructions(words[5:]):
        op = each[0] & 0xFFFF
        if op == Op.TYPE_BOOL:
            boolean = each[1]
        elif op == Op.TYPE_FLOAT and each[2] == 32:
            real, widths[each[1]] = each[1], 1
        elif op == Op.TYPE_VECTOR and each[2] == real:
            widths[each[1]] = each[3]
        elif op == Op.FUNCTION and not three:
            three = add(Op.CONSTANT, real, 0x40400000)
        elif len(each) > 2 and each[1] in widths:
            types[each[2]] = each[1]
        start = OPERANDS.get(op, len(each))
        code.append((*each[:start], *map(spoiled, each[start:])))
    return pipeline._replace(spirv=assembled(words, next(ids), code))


@pytest.fixture
def careless_device(monkeypatch, quirks):
    get = Pipelines.get
    monkeypatch.setattr(Pipelines, "get", lambda self, specs: get(self, map(careless, specs)))
    quirks(without=[Quirk.KEEPS_INFINITIES])


def extremes(*shape):
    sizes = torch.tensor([0, 0.5, 3, 50, 95, 200, 1e14, 1e20, 1e38, LARGEST])
    return torch.cat([sizes, -sizes])[torch.randint(20, shape)]


def activations():
    def bounded(x):
        gated = F.silu, F.mish, F.gelu, partial(F.gelu, approximate="tanh"), F.elu, F.softplus
        flat = torch.sigmoid, torch.tanh, torch.erf, F.hardsigmoid
        # Clamped, or the largest results would set a tolerance that hides all others.
        return [each(x.clamp(-math.inf, 1e38)).clamp(max=9) for each in gated + flat]

    check(bounded, extremes(400))


def softmaxes():
    def masked(x, hidden):
        x = x.masked_fill(hidden, -math.inf)
        return x.softmax(-1), torch._safe_softmax(x, -1)

    hidden = rand(9, 7, dtype=torch.bool)
    hidden[0] = True
    check(masked, extremes(9, 7), hidden)


def maxima():
    def pooled(x):
        windows = F.max_pool2d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(x, 2)
        return windows, x.max(-1), (-x).min(-1)

    check(pooled, -rand(1, 4, 5, 5).abs(), tolerance=0)


def attention(width=16, half=False):
    def attend(query, key, value, seen):
        sdpa = partial(F.scaled_dot_product_attention, query, key, value)
        return sdpa(is_causal=True), sdpa(seen)

    seen = rand(9, 9, dtype=torch.bool)
    seen[0] = False
    return check(attend, *(rand(1, 2, 9, width) for _ in range(3)), seen, half=half)


@pytest.mark.parametrize("case", [activations, softmaxes, maxima, attention])
def test_finite_inputs_need_no_infinite_arithmetic(case, careless_device):
    case()


def test_nor_on_the_other_paths(careless_device, monkeypatch):
    monkeypatch.setattr(rows, "_LONGEST_NORMALIZED_ROW", 4)
    monkeypatch.setattr("vkdelegate.ops.attention.flash_attention", lambda *_, **__: None)
    assert not any("normalize" in name or "attention" in name for name in attention())


def test_nor_on_matrix_units(careless_device, matrix_units):
    attention(half=True)


@pytest.mark.parametrize("case", [activations, softmaxes, maxima, attention])
def test_a_driver_that_keeps_infinities_goes_without_guards(case, quirks, request):
    quirks(Quirk.KEEPS_INFINITIES)
    case()
    request.getfixturevalue("careless_device")
    quirks(Quirk.KEEPS_INFINITIES)
    with pytest.raises(AssertionError):
        case()


def test_shaders_ask_to_keep_infinities_where_they_can_and_must(quirks, restrict):
    def asks():
        x = rand(4)
        (pipeline,) = record(torch.exp, [x]).plan([x.numpy()]).executable.pipelines
        return b"SPV_KHR_float_controls" in pipeline.spirv

    if not open_device().target.features.float_controls:
        pytest.skip("the device has no float controls")
    quirks(Quirk.KEEPS_INFINITIES)
    assert not asks()
    quirks(without=[Quirk.KEEPS_INFINITIES])
    assert asks()
    restrict(float_controls=False)
    assert not asks()
