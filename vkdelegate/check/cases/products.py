"""Products of floats."""

from __future__ import annotations

import numpy as np

from vkdelegate.check import answers
from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Ref

UNSPLIT = {"splits": (1,)}
SELF_FINISHING = {"splits": (3,), "largest_self_finishing_tile": 128 * 128}


@case(tiled=True, tuning=UNSPLIT)
@case(tiled=True, tuning=UNSPLIT, half=True)
def linear(s: Sketch) -> None:
    x, weight, bias = s.floats(137, 552), s.floats(136, 552), s.floats(136)
    result = s.call("aten.linear", s.input(x), s.weight(weight), s.weight(bias))
    s.expect(result, x @ weight.T + bias)


@case(tiled=True, tuning=UNSPLIT, half=True)
def linear_of_whole_fragments(s: Sketch) -> None:
    """Only such weights suit the tiles that are not shared."""
    x, weight = s.floats(137, 512), s.floats(176, 512)
    s.expect(s.call("aten.linear", s.input(x), s.weight(weight), None), x @ weight.T)


@case(tiled=True, tuning=UNSPLIT, half=True, fast=True)
def fast_linear(s: Sketch) -> None:
    x, weight = s.floats(137, 552), s.floats(136, 552)
    x[3, :4], weight[:, :4] = (6e4, 6e4, -6e4, -6e4), 2  # so one tile is done again in float32
    halves = s.call("aten.neg", s.input(-x))
    s.expect(s.call("aten.linear", halves, s.weight(weight), None), x @ weight.T)


@case(tiled=True, tuning={"splits": (2,)})
@case(tiled=True, tuning={"splits": (2,)}, half=True)
@case(tuning=SELF_FINISHING, half=True)
def split_batched_product(s: Sketch) -> None:
    a, b = s.floats(2, 37, 520), s.floats(2, 520, 136)
    s.expect(s.call("aten.bmm", s.input(a), s.input(b)), a @ b)


@case(tuning=UNSPLIT | {"cores": 1, "work_per_core_and_submission": 1e6})
def product_in_several_submissions(s: Sketch) -> None:
    """Other cases copy their inputs by the same shader, but not in slices."""
    x, weight = s.floats(300, 64), s.floats(264, 64)
    s.expect(s.call("aten.linear", s.input(x), s.weight(weight), None), x @ weight.T)


@case(tuning=UNSPLIT, finite=False)
@case(tuning=UNSPLIT, finite=False, half=True)
def product_of_infinities(s: Sketch) -> None:
    x, weight, bias = s.floats(37, 72), s.floats(40, 72), s.floats(40)
    x[3, 71], x[20, 0], x[36, 9] = np.inf, -np.inf, np.nan
    result = s.call("aten.linear", s.input(x), s.weight(weight), s.weight(bias))
    s.expect(result, (x[:, None] * weight).sum(-1) + bias)


@case()
@case(half=True)
def product_of_few_rows(s: Sketch) -> None:
    x, weight, matrix = s.floats(3, 1100), s.floats(70, 1100), s.floats(1100, 72)
    s.expect(s.call("aten.linear", s.input(x), s.weight(weight), None), x @ weight.T)
    s.expect(s.call("aten.mm", s.input(x[:1]), s.weight(matrix)), x[:1] @ matrix)


@case()
@case(half=True)
def normalized_projection(s: Sketch) -> None:
    x, gain, weight = s.floats(1, 1152), s.floats(1152), s.floats(70, 1152)
    unit = s.call("aten.rms_norm", s.input(x), (1152,), s.weight(gain), 1e-5)
    expected = answers.rms_normalized(x, 1e-5) * gain @ weight.T
    s.expect(s.call("aten.linear", unit, s.weight(weight), None), expected)


@case()
@case(half=True)
def gated_unit(s: Sketch) -> None:
    gate, up = s.floats(2, 72, 136)
    for rows in (1, 37):
        x = s.floats(rows, 136)
        given = s.input(x)
        first, second = (s.call("aten.linear", given, s.weight(w), None) for w in (gate, up))
        result = s.call("aten.mul.Tensor", s.call("aten.relu", first), second)
        s.expect(result, (x @ gate.T).clip(0) * (x @ up.T))


@case(half=True)
def standardized_projection(s: Sketch) -> None:
    """Each team finds a short row's mean by itself."""
    for rows, depth in ((3, 4616), (1, 200)):
        s.expect(*standardized_linear(s, s.floats(rows, depth) + 2, 70))


def standardized_linear(s: Sketch, x: Array, columns: int) -> tuple[Ref, Array]:
    depth = x.shape[-1]
    (gain, bias), weight = s.floats(2, depth), s.floats(columns, depth, scale=depth**-0.5)
    operands = s.input(x), (depth,), s.weight(gain), s.weight(bias), 1e-5
    unit, *_ = s.call_for_many("aten.native_layer_norm", *operands, gives=[DType.FLOAT32] * 3)
    expected = (answers.standardized(x, 1e-5) * gain + bias) @ weight.T
    return s.call("aten.linear", unit, s.weight(weight), None), expected


@case(tuning=UNSPLIT, half=True)
@case(tuning=SELF_FINISHING, half=True)
def product_of_a_source(s: Sketch) -> None:
    x, weight = s.floats(37, 776), s.floats(40, 776)
    rows = s.call("aten.relu", s.input(x))
    s.expect(s.call("aten.linear", rows, s.weight(weight), None), x.clip(0) @ weight.T)


@case()
@case(half=True)
def products_by_expert(s: Sketch) -> None:
    matrices = s.floats(5, 24, 72)
    stack = s.weight(matrices.reshape(-1, 72))
    for tokens in (1, 45):
        x, experts = s.floats(tokens, 2, 72), s.integers(0, 5, tokens, 2)
        result = s.call("vkdelegate.linear_by_expert", s.input(x), stack, s.input(experts), 5)
        s.expect(result, np.einsum("tsk,tsnk->tsn", x, matrices[experts]))
