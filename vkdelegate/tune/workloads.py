"""What gets timed: single products, and pieces of common networks at their real sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from vkdelegate.check.sketch import Array, Sketch
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Ref, Role, Value
from vkdelegate.ir.tensor import ceil_div
from vkdelegate.kernels.tiles import Problem

_FLOATS = [DType.FLOAT32] * 3
_HEAD, _GROUP = 64, 32

_Shaped = tuple[Ref, tuple[int, ...]]


@dataclass(eq=False)
class Workload:
    name: str
    graph: Graph
    data: Mapping[str, memoryview]
    inputs: Sequence[Any] = ()
    is_repeatable: bool = False  # whether its stages may run several times in one call
    importance: float = 1.0


class Layer(NamedTuple):
    """A linear layer has `rows` rows. A convolution has images of `rows` by `rows`."""

    rows: int
    inputs: int
    outputs: int
    kernel: int = 0
    batch: int = 1

    @property
    def problem(self) -> Problem:
        rows = self.batch * self.rows**2 if self.kernel else self.rows
        return Problem(1, rows, self.outputs, self.inputs * (self.kernel or 1) ** 2)


# Of transformers and convolutional networks, mixed so that any first few have a wide range.
LAYERS = tuple(
    Layer(*map(int, row.split(",")))
    for row in """
    128,384,1152  3136,64,256  128,1536,384  197,768,3072  49,2048,512  512,2048,2048
    128,384,384  784,512,128  196,256,1024  32,576,3072  6272,256,1024  12544,16,96
    56,64,64,3  7,512,512,3  197,3072,768  196,1024,256  49,512,2048  784,128,512
    14,256,256,3  28,128,128,3  3136,256,64  197,768,768  1024,384,1536  64,6272,1024
    3136,144,24  196,384,64  25088,512,128  14,256,256,3,16  56,64,64,3,16  2048,2048,2048
    """.split()  # noqa: SIM905
)


def single(layer: Layer, half: bool) -> Workload:
    return _workload(str(tuple(layer)), partial(_single, layer=layer), half)


def networks(has_matrix_units: bool) -> Iterator[Workload]:
    pieces: dict[str, Callable[[Sketch], _Shaped]] = {
        "ResNet-50 blocks": partial(_bottlenecks, batch=1),
        "MiniLM layer": partial(_encoder, tokens=128, width=384, heads=12),
        "ViT layer": partial(_encoder, tokens=197, width=768, heads=12),
        "diffusion attention": partial(_encoder, tokens=1024, width=320, heads=5),
    }
    for half in (True, False):
        for name, draw in pieces.items():
            yield _workload(f"{name}, {'fp16' if half else 'fp32'}", draw, half)
    yield _workload("ResNet-50 blocks, batch of 8, fp16", partial(_bottlenecks, batch=8), True)
    yield _workload("prompt, int4", partial(_decoder, tokens=128, width=1024, int4=True), True)
    yield _workload("decoding, int4", partial(_decoder, tokens=1, width=2048, int4=True), True)
    yield _workload("decoding, fp16", partial(_decoder, tokens=1, width=576, int4=False), True)
    if not has_matrix_units:  # with them, precision="fast" is the same as "fp16"
        prompt = partial(_decoder, tokens=128, width=1024, int4=True)
        yield _workload("prompt, int4, fast", prompt, True, fast=True)
        yield _workload("ViT layer, fast", pieces["ViT layer"], True, fast=True)


def _workload(
    name: str, draw: Callable[[Sketch], _Shaped], half: bool, fast: bool = False
) -> Workload:
    """Its operands are all weights and it returns a sample, so no time goes to the host's bus."""
    s = Sketch(half, fast)
    result, shape = draw(s)
    for dim, size in enumerate(shape):
        result = s.call("aten.slice.Tensor", result, dim, 0, size, size // 8 | 1)
    sampled = tuple(ceil_div(size, size // 8 | 1) for size in shape)
    s.graph.values[result.index] = Value("sample", DType.FLOAT32, sampled)
    s.graph.outputs.append(result.index)
    return Workload(name, s.graph, s.data, is_repeatable=True)


@cache
def _noise() -> Array:
    return np.random.default_rng(0).standard_normal(1 + (1 << 16), np.float32)


def _random(s: Sketch, *shape: int, scale: float = 1.0) -> Ref:
    noise = np.roll(_noise(), 97 * len(s.data)) * np.float32(scale)
    return s.weight(np.resize(noise, shape))


def _linear(s: Sketch, x: Ref, inputs: int, outputs: int) -> Ref:
    weight = _random(s, outputs, inputs, scale=inputs**-0.5)
    return s.call("aten.linear", x, weight, _random(s, outputs))


def _image(s: Sketch, batch: int, channels: int, side: int) -> Ref:
    return s.call("aten.permute", _random(s, batch, side, side, channels), (0, 3, 1, 2))


def _convolution(s: Sketch, x: Ref, inputs: int, outputs: int, kernel: int, stride: int = 1) -> Ref:
    shape = inputs, kernel, kernel
    weights = _random(s, outputs, *shape, scale=prod(shape) ** -0.5), _random(s, outputs)
    geometry = (stride, stride), (kernel // 2,) * 2, (1, 1), False, (0, 0), 1
    return s.call("aten.convolution", x, *weights, *geometry)


def _add(s: Sketch, a: Ref, b: Ref) -> Ref:
    return s.call("aten.add.Tensor", a, b, 1)


def _single(s: Sketch, layer: Layer) -> _Shaped:
    rows, inputs, outputs, kernel, batch = layer
    if kernel:
        y = _convolution(s, _image(s, batch, inputs, rows), inputs, outputs, kernel)
        return s.call("aten.relu", y), (batch, outputs, rows, rows)
    y = _add(s, _linear(s, _random(s, rows, inputs), inputs, outputs), _random(s, rows, outputs))
    return s.call("aten.relu", y), (rows, outputs)


def _bottlenecks(s: Sketch, batch: int) -> _Shaped:
    """The first two blocks of each stage."""
    x, channels = _image(s, batch, 64, 56), 64
    for width in (64, 128, 256, 512):
        for stride in (1 + (width > 64), 1):
            y = s.call("aten.relu", _convolution(s, x, channels, width, 1))
            y = s.call("aten.relu", _convolution(s, y, width, width, 3, stride))
            y = _convolution(s, y, width, 4 * width, 1)
            if channels != 4 * width:
                x = _convolution(s, x, channels, 4 * width, 1, stride)
            x, channels = s.call("aten.relu", _add(s, y, x)), 4 * width
    return x, (batch, channels, 7, 7)


def _by_head(s: Sketch, x: Ref, tokens: int, heads: int) -> Ref:
    return s.call("aten.permute", s.call("aten.view", x, (1, tokens, heads, -1)), (0, 2, 1, 3))


def _encoder(s: Sketch, tokens: int, width: int, heads: int) -> _Shaped:
    def normalized(x: Ref) -> Ref:
        operands = x, (width,), _random(s, width, scale=0.5), _random(s, width), 1e-5
        return s.call_for_many("aten.native_layer_norm", *operands, gives=_FLOATS)[0]

    x = normalized(_random(s, tokens, width))
    parts = [_by_head(s, _linear(s, x, width, width), tokens, heads) for _ in range(3)]
    y = s.call("aten.scaled_dot_product_attention", *parts, None, 0.0, False, None, False)
    y = s.call("aten.view", s.call("aten.permute", y, (0, 2, 1, 3)), (tokens, width))
    x = normalized(_add(s, x, _linear(s, y, width, width)))
    y = s.call("aten.gelu", _linear(s, x, width, 4 * width), "none")
    return _add(s, x, _linear(s, y, 4 * width, width)), (tokens, width)


def _decoder(s: Sketch, tokens: int, width: int, int4: bool) -> _Shaped:
    """A layer of Llama's kind, with 512 tokens in its cache."""

    def project(x: Ref, inputs: int, outputs: int) -> Ref:
        if not int4:
            return s.call("aten.linear", x, _random(s, outputs, inputs, scale=inputs**-0.5), None)
        codes = np.resize(s.integers(-8, 8, 4099, dtype=np.int8), (outputs, inputs))
        scales = _random(s, outputs, inputs // _GROUP, scale=inputs**-0.5 / 4)
        operands = s.weight(codes, DType.INT4), (1, _GROUP), scales, None, DType.INT8, -8, 7
        weight = s.call("torchao.dequantize_affine", *operands, DType.FLOAT32)
        return s.call("aten.linear", x, weight, None)

    def normalized(x: Ref) -> Ref:
        return s.call("aten.rms_norm", x, (width,), _random(s, width), 1e-5)

    x, heads = _random(s, tokens, width), width // _HEAD
    unit, key_heads = normalized(x), heads // 4 if heads % 4 == 0 else heads
    parts = [
        _by_head(s, project(unit, width, count * _HEAD), tokens, count)
        for count in (heads, key_heads, key_heads)
    ]
    state = Value("cache", DType.FLOAT16, (1, key_heads, 2, 2048, _HEAD), Role.STATE)
    cache = Ref(s.graph.add_value(state))
    operands = *parts, cache, s.weight(np.array([512])), _HEAD**-0.5, None
    new, y = s.call_for_many("vkdelegate.attend", *operands, gives=[DType.FLOAT16, DType.FLOAT32])
    s.graph.updates.append((cache.index, new.index))
    x = _add(s, x, project(s.call("aten.view", y, (tokens, width)), width, width))
    unit = normalized(x)
    gate, up = (project(unit, width, 4 * width) for _ in range(2))
    y = project(s.call("aten.mul.Tensor", s.call("aten.silu", gate), up), 4 * width, width)
    return _add(s, x, y), (tokens, width)
