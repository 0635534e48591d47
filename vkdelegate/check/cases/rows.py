"""Reductions, norms, softmax, running totals and sampling."""

from __future__ import annotations

import numpy as np

from vkdelegate.check import answers
from vkdelegate.check.sketch import Sketch
from vkdelegate.check.table import case
from vkdelegate.format.dtypes import DType
from vkdelegate.kernels.sampler import Settings

_WITH_STATISTICS = [DType.FLOAT32] * 3


@case()
def reductions(s: Sketch) -> None:
    x = -np.abs(s.floats(37, 1030))  # below any padding of zeros
    given = s.input(x)
    s.expect(s.call("aten.sum.dim_IntList", given, (1,), False, None), x.sum(1))
    s.expect(s.call("aten.mean.dim", given, (0,), False, None), x.mean(0))
    s.expect(s.call("aten.amax", given, (1,), False), x.max(1), tolerance=0)
    s.expect(s.call("aten.argmax", given, 1, False, gives=DType.INT64), x.argmax(1))


@case()
def long_sum_of_int64(s: Sketch) -> None:
    x = s.integers(-(1 << 40), 1 << 40, 70001)
    s.expect(s.call("aten.sum", s.input(x), None, gives=DType.INT64), x.sum())


@case(finite=False)
def reductions_of_infinities(s: Sketch) -> None:
    x = s.floats(37, 1030)
    x[0], x[1, 7], x[2, 1029], x[3, :2] = -np.inf, np.inf, np.nan, (np.inf, -np.inf)
    given = s.input(x)
    s.expect(s.call("aten.sum.dim_IntList", given, (1,), False, None), x.sum(1))
    s.expect(s.call("aten.amax", given, (1,), False), x.max(1), tolerance=0)


@case()
def masked_softmax(s: Sketch) -> None:
    x, is_hidden = s.floats(37, 203, scale=4) + 100, s.integers(0, 2, 37, 203, dtype=bool)
    is_hidden[0] = np.arange(203) < 202
    masked = s.call("aten.masked_fill.Scalar", s.input(x), s.input(is_hidden), -np.inf)
    expected = answers.softmax(np.where(is_hidden, -np.inf, x))
    s.expect(s.call("aten._softmax", masked, 1, False), expected)


@case()
def log_softmax_of_long_rows(s: Sketch) -> None:
    x = s.floats(3, 20011, scale=4)
    s.expect(s.call("aten._log_softmax", s.input(x), 1, False), np.log(answers.softmax(x)))


@case(finite=False)
def softmax_of_infinities(s: Sketch) -> None:
    x = s.floats(37, 203)
    x[0], x[1, 7], x[2, 202], x[3, :200] = -np.inf, np.inf, np.nan, -np.inf
    s.expect(s.call("aten._softmax", s.input(x), 1, False), answers.softmax(x))


@case()
@case(half=True)
def layer_norm(s: Sketch) -> None:
    x, (gain, bias) = s.floats(37, 384), s.floats(2, 384)
    operands = s.input(x), (384,), s.weight(gain), s.weight(bias), 1e-5
    result, *_ = s.call_for_many("aten.native_layer_norm", *operands, gives=_WITH_STATISTICS)
    s.expect(result, answers.standardized(x, 1e-5) * gain + bias)


@case()
def rms_norm(s: Sketch) -> None:
    x, gain = s.floats(37, 1030), s.floats(1030)
    result = s.call("aten.rms_norm", s.input(x), (1030,), s.weight(gain), 1e-5)
    s.expect(result, answers.rms_normalized(x, 1e-5) * gain)


@case()
def group_norm(s: Sketch) -> None:
    pixels = s.floats(2, 37, 41, 32) + 3
    image = s.call("aten.permute", s.input(pixels), (0, 3, 1, 2))
    operands = image, None, None, 2, 32, 37 * 41, 4, 1e-5
    result, *_ = s.call_for_many("aten.native_group_norm", *operands, gives=_WITH_STATISTICS)
    groups = pixels.transpose(0, 3, 1, 2).reshape(2, 4, -1)
    s.expect(result, answers.standardized(groups, 1e-5).reshape(2, 32, 37, 41))


@case()
def running_totals(s: Sketch) -> None:
    x, counts = np.abs(s.floats(3, 5003)), s.integers(0, 1 << 33, 5, 301)
    s.expect(s.call("aten.cumsum", s.input(x), 1, None), x.cumsum(1))
    s.expect(s.call("aten.cumsum", s.input(counts), 1, None, gives=DType.INT64), counts.cumsum(1))


@case()
def token_sampling(s: Sketch) -> None:
    x, is_seen = s.floats(40001), s.integers(0, 2, 40001, dtype=bool)
    settings = Settings(0.8, top_k=3000, top_p=0.7, repetition_penalty=2.0)
    scores = np.where(is_seen, np.where(x < 0, x * 2, x / 2), x) / settings.temperature
    likeliest = np.argsort(-scores)[: settings.top_k]
    last = np.searchsorted(np.cumsum(answers.softmax(scores[likeliest])), settings.top_p)
    kept = np.append(np.sort(likeliest[:last]), likeliest[last])  # in the order of drawing
    shares = answers.softmax(scores[kept])
    logits, seen = s.input(x), s.input(is_seen)
    for at in (last // 3, last):
        words = s.input(settings.words(shares[:at].sum() + shares[at] / 2))
        s.expect(s.call("generation.sample", logits, seen, words, gives=DType.INT64), kept[[at]])
