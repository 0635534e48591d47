"""Layers of real networks at their real sizes, as plain graphs without their weights' bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from vkdelegate.check.sketch import Sketch
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import PipelineSpec
from vkdelegate.format.graph import Ref, Role, Value
from vkdelegate.format.packings import INT5
from vkdelegate.format.target import Target
from vkdelegate.kernels.sampler import SETTING_WORDS

_FLOAT = [DType.FLOAT32]


class Network(Sketch):
    """A sketch whose tensors have only shapes."""

    def given(self, *shape: int, dtype: DType = DType.FLOAT32) -> Ref:
        self.graph.inputs.append(self.graph.add_value(Value("input", dtype, shape)))
        return Ref(self.graph.inputs[-1])

    def held(self, *shape: int, dtype: DType = DType.FLOAT32, stored: DType | None = None) -> Ref:
        if self.half and dtype.is_float and len(shape) > 1:
            stored = DType.FLOAT16
        name = f"weight {len(self.graph.values)}"
        return Ref(self.graph.add_value(Value(name, dtype, shape, Role.CONSTANT, name, stored)))

    def cache(self, *shape: int) -> Ref:
        value = Value("cache", DType.FLOAT32, shape, Role.STATE, stored=DType.FLOAT16)
        return Ref(self.graph.add_value(value))

    def returns(self, result: Ref, *shape: int) -> None:
        self.graph.values[result.index] = replace(self.graph.values[result.index], shape=shape)
        self.graph.outputs.append(result.index)

    def linear(self, x: Ref, inputs: int, outputs: int, bits: int = 0) -> Ref:
        """With `bits`, the weights are quantized and there is no bias."""
        if not bits:
            return self.call("aten.linear", x, self.held(outputs, inputs), self.held(outputs))
        group, stored = (inputs, None) if bits == 8 else (32, DType.INT4)
        codes = self.held(outputs, inputs, dtype=DType.INT8, stored=stored)
        if bits == 5:
            fields = self.held(outputs, inputs // group * 3, dtype=INT5.scales)
            return self.call(
                "aten.linear", x, self.call(INT5.op, codes, fields, DType.FLOAT32), None
            )
        scales = self.held(outputs, inputs // group)
        types = DType.INT8, None, None, DType.FLOAT32
        weight = self.call("torchao.dequantize_affine", codes, (1, group), scales, None, *types)
        return self.call("aten.linear", x, weight, None)

    def convolve(self, x: Ref, *filters: int, stride: int = 1, groups: int = 1) -> Ref:
        """`filters` are outputs, inputs and the side of the window."""
        outputs, inputs, side = filters
        weights = self.held(outputs, inputs // groups, side, side), self.held(outputs)
        geometry = (stride, stride), (side // 2, side // 2), (1, 1), False, (0, 0)
        return self.call("aten.convolution", x, *weights, *geometry, groups)

    def layer_norm(self, x: Ref, width: int) -> Ref:
        affine = self.held(width), self.held(width)
        return self.call_for_many(
            "aten.native_layer_norm", x, (width,), *affine, 1e-5, gives=3 * _FLOAT
        )[0]

    def heads(self, x: Ref, tokens: int, width: int) -> Ref:
        apart = self.call("aten.view_copy", x, (1, tokens, -1, width))
        return self.call("aten.permute_copy", apart, (0, 2, 1, 3))


def encoder_block(net: Network, tokens: int, width: int, head: int) -> None:
    x, mask = net.given(1, tokens, width), net.given(1, 1, 1, tokens)
    parts = [net.heads(net.linear(x, width, width), tokens, head) for _ in range(3)]
    mixed = net.call("aten.scaled_dot_product_attention", *parts, mask, 0.0, False, None, False)
    mixed = net.call("aten.permute_copy", mixed, (0, 2, 1, 3))
    mixed = net.linear(net.call("aten.view_copy", mixed, (1, tokens, width)), width, width)
    x = net.layer_norm(net.call("aten.add.Tensor", x, mixed, 1), width)
    hidden = net.call("aten.gelu", net.linear(x, width, 4 * width), "none")
    result = net.call("aten.add.Tensor", x, net.linear(hidden, 4 * width, width), 1)
    net.returns(result, 1, tokens, width)


def decoder_block(net: Network, tokens: int, width: int, head: int, bits: int) -> None:
    def normalized(x: Ref) -> Ref:
        return net.call("aten.rms_norm", x, (width,), net.held(width), 1e-5)

    x, start = net.given(1, tokens, width), net.given(1, dtype=DType.INT64)
    unit, cache = normalized(x), net.cache(1, width // 4 // head, 2, 4096, head)
    sizes = width, width // 4, width // 4
    parts = [net.heads(net.linear(unit, width, size, bits), tokens, head) for size in sizes]
    stored, mixed = net.call_for_many(
        "vkdelegate.attend", *parts, cache, start, head**-0.5, None, gives=2 * _FLOAT
    )
    net.graph.updates.append((cache.index, stored.index))
    mixed = net.linear(net.call("aten.view_copy", mixed, (1, tokens, width)), width, width, bits)
    x = net.call("aten.add.Tensor", x, mixed, 1)
    unit = normalized(x)
    gate, up = (net.linear(unit, width, 4 * width, bits) for _ in range(2))
    hidden = net.call("aten.mul.Tensor", net.call("aten.silu", gate), up)
    result = net.call("aten.add.Tensor", x, net.linear(hidden, 4 * width, width, bits), 1)
    net.returns(result, 1, tokens, width)


def token_head(net: Network, width: int, vocabulary: int) -> None:
    logits = net.linear(net.layer_norm(net.given(1, width), width), width, vocabulary)
    net.returns(logits, 1, vocabulary)


def cached_attention(net: Network, tokens: int, head: int) -> None:
    """With capped scores, sinks, a bias and slots."""
    operands = [net.given(2, heads, tokens, head) for heads in (16, 4, 4)]
    cache, (start, slots) = net.cache(8, 4, 2, 2048, head), [net.given(2, dtype=DType.INT64)] * 2
    extras = head**-0.5, 1024, 50.0, net.held(16), net.held(16, 129), slots
    stored, mixed = net.call_for_many(
        "vkdelegate.attend", *operands, cache, start, *extras, gives=2 * _FLOAT
    )
    net.graph.updates.append((cache.index, stored.index))
    net.returns(mixed, 2, tokens, 16, head)


def bottleneck(net: Network, batch: int, channels: int, side: int) -> None:
    x = net.call("aten.relu", net.given(batch, 4 * channels, side, side))
    y = net.call("aten.relu", net.convolve(x, channels, 4 * channels, 1))
    y = net.call("aten.relu", net.convolve(y, channels, channels, 3))
    result = net.call("aten.add.Tensor", x, net.convolve(y, 4 * channels, channels, 1), 1)
    net.returns(result, batch, 4 * channels, side, side)


def stem(net: Network) -> None:
    x = net.call("aten.relu", net.convolve(net.given(1, 3, 224, 224), 64, 3, 7, stride=2))
    result = net.call("aten.max_pool2d", x, (3, 3), (2, 2), (1, 1), (1, 1), False)
    net.returns(result, 1, 64, 56, 56)


def separable(net: Network, channels: int, side: int, window: int) -> None:
    x = net.convolve(
        net.given(1, channels, side, side), channels, channels, window, groups=channels
    )
    result = net.convolve(net.call("aten.relu", x), channels // 4, channels, 1)
    net.returns(result, 1, channels // 4, side, side)


def diffusion_block(net: Network) -> None:
    x, affine = net.given(2, 320, 64, 64), (net.held(320), net.held(320))
    x = net.convolve(x, 320, 320, 3)
    x = net.call_for_many(
        "aten.native_group_norm", x, *affine, 2, 320, 4096, 32, 1e-5, gives=3 * _FLOAT
    )[0]
    net.returns(net.call("aten.silu", x), 2, 320, 64, 64)


def attention(net: Network, heads: int, tokens: int, head: int, causal: bool) -> None:
    parts = [net.given(1, heads, tokens, head) for _ in range(3)]
    result = net.call("aten.scaled_dot_product_attention", *parts, None, 0.0, causal, None, False)
    net.returns(result, 1, heads, tokens, head)


def product(net: Network, m: int, n: int, k: int) -> None:
    net.returns(net.call("aten.mm", net.given(m, k), net.given(k, n)), m, n)


def integer_product(net: Network) -> None:
    a, b = net.given(512, 2048, dtype=DType.INT8), net.held(2048, 2048, dtype=DType.INT8)
    net.returns(net.call("aten._int_mm", a, b, gives=DType.INT32), 512, 2048)


def classifier(net: Network, width: int, classes: int) -> None:
    result = net.call("aten._softmax", net.linear(net.given(1, width), width, classes), -1, False)
    net.returns(result, 1, classes)


def sampling(net: Network, vocabulary: int) -> None:
    logits, seen = net.given(vocabulary), net.given(vocabulary, dtype=DType.BOOL)
    settings = net.given(SETTING_WORDS, dtype=DType.INT32)
    net.returns(net.call("generation.sample", logits, seen, settings, gives=DType.INT64), 1)


def recurrence(net: Network, heads: int, rows: int, width: int, has_rates: bool) -> None:
    """Mamba's if it has rates, and else the delta rule."""
    query, key, value = (net.given(1, 512, heads, size) for size in (width, width, rows))
    step = net.given(1, 512, heads, rows if has_rates else 1)
    options = (net.held(heads, rows, width), None) if has_rates else (None, step)
    state, start = net.given(1, heads, rows, width), net.given(1, dtype=DType.INT64)
    operands = query, key, value, step, *options, state, start
    _, result = net.call_for_many("vkdelegate.recur", *operands, gives=2 * _FLOAT)
    net.returns(result, 1, 512, heads, rows)


def detector(net: Network, boxes: int, regions: int) -> None:
    kept = net.call(
        "torchvision.nms", net.given(boxes, 4), net.given(boxes), 0.5, gives=DType.INT64
    )
    net.returns(kept, boxes)
    operands = net.given(1, 256, 96, 96), net.given(regions, 5), 0.125, 7, 7, 2, True
    net.returns(net.call("torchvision.roi_align", *operands), regions, 256, 7, 7)


def norm(net: Network, rows: int, width: int) -> None:
    net.returns(net.layer_norm(net.given(rows, width), width), rows, width)


def draws(net: Network, count: int) -> None:
    given = net.given(count)
    net.returns(net.call("aten.normal.Tensor_float", given, 1.0, None), count)
    net.returns(net.call("aten._standard_gamma", given, None), count)
    net.returns(net.call("aten.binomial", given, net.given(count), None), count)


def small_matrices(net: Network, *shape: int) -> None:
    given, types = net.given(*shape), [DType.FLOAT32, DType.INT32]
    net.returns(net.call_for_many("aten.linalg_inv_ex", given, True, gives=types)[0], *shape)
    net.returns(net.call("aten.cholesky", given, False), *shape)
    vectors = net.call_for_many("aten._linalg_svd", given, True, True, None, gives=3 * _FLOAT)[0]
    net.returns(vectors, *shape)


def spectra(net: Network, rows: int, length: int) -> None:
    given = net.given(rows, length)
    half = net.call("aten._fft_r2c", given, (1,), 0, True, gives=DType.COMPLEX64)
    half = net.call("aten._fft_c2c", half, (0,), 0, True, gives=DType.COMPLEX64)
    net.returns(net.call("aten._fft_c2r", half, (1,), 2, length), rows, length)


def doubles(net: Network, count: int) -> None:
    x = net.call("aten._to_copy", net.given(count), DType.FLOAT64, gives=DType.FLOAT64)
    for op in ("aten.div.Tensor", "aten.pow.Tensor_Tensor", "aten.atan2", "aten.mul.Tensor"):
        x = net.call(op, x, x, gives=DType.FLOAT64)
    net.returns(x, count)


_BOTH, _HALF, _SINGLE = ("fp16", "fp32"), ("fp16",), ("fp32",)
_FAST, _ALL = ("fp16", "fast"), ("fp16", "fp32", "fast")
# Each with the precisions that it is built for.
WORKLOADS: dict[str, tuple[Callable[[Network], None], tuple[str, ...]]] = {
    "MiniLM": (partial(encoder_block, tokens=128, width=384, head=32), _HALF),
    "BERT": (partial(encoder_block, tokens=512, width=768, head=64), _ALL),
    "BERT token": (partial(encoder_block, tokens=1, width=768, head=64), _HALF),
    "Llama-1B int4 prompt": (
        partial(decoder_block, tokens=512, width=2048, head=64, bits=4),
        _FAST,
    ),
    "Llama-1B int4 token": (partial(decoder_block, tokens=1, width=2048, head=64, bits=4), _HALF),
    "Llama-1B int4 draft": (partial(decoder_block, tokens=4, width=2048, head=64, bits=4), _HALF),
    "Llama-1B int4 batch": (partial(decoder_block, tokens=8, width=2048, head=64, bits=4), _HALF),
    "Llama-1B int5 prompt": (
        partial(decoder_block, tokens=512, width=2048, head=64, bits=5),
        _FAST,
    ),
    "Llama-1B int5 token": (partial(decoder_block, tokens=1, width=2048, head=64, bits=5), _HALF),
    "Llama-1B batch": (partial(decoder_block, tokens=16, width=2048, head=64, bits=0), _HALF),
    "Whisper's head": (partial(token_head, width=512, vocabulary=51865), _HALF),
    "Phi-2's head": (partial(token_head, width=2560, vocabulary=51200), _HALF),
    "biased prompt": (partial(cached_attention, tokens=256, head=64), _HALF),
    "biased token": (partial(cached_attention, tokens=1, head=128), _HALF),
    "Llama-1B token": (partial(decoder_block, tokens=1, width=2048, head=64, bits=0), _HALF),
    "Llama-8B int8 prompt": (
        partial(decoder_block, tokens=64, width=4096, head=128, bits=8),
        _FAST,
    ),
    "Llama-8B int8 token": (partial(decoder_block, tokens=1, width=4096, head=128, bits=8), _HALF),
    "ResNet stem": (stem, _HALF),
    "ResNet early": (partial(bottleneck, batch=8, channels=64, side=56), _ALL),
    "ResNet wide": (partial(bottleneck, batch=8, channels=512, side=14), _ALL),
    "ResNet late": (partial(bottleneck, batch=1, channels=512, side=7), _HALF),
    "MobileNet 3x3": (partial(separable, channels=144, side=56, window=3), _HALF),
    "ConvNeXt 7x7": (partial(separable, channels=384, side=14, window=7), _HALF),
    "diffusion block": (diffusion_block, _HALF),
    "diffusion attention": (
        partial(attention, heads=16, tokens=4096, head=40, causal=False),
        _HALF,
    ),
    "attention 128": (partial(attention, heads=32, tokens=2048, head=128, causal=True), _BOTH),
    "attention 256": (partial(attention, heads=8, tokens=2048, head=256, causal=True), _HALF),
    "square product": (partial(product, m=4096, n=4096, k=4096), _BOTH),
    "vector product": (partial(product, m=1, n=4096, k=4096), _SINGLE),
    "int8 product": (integer_product, _SINGLE),
    "classifier": (partial(classifier, width=2048, classes=1000), _BOTH),
    "vocabulary": (partial(classifier, width=768, classes=50257), _HALF),
    "Mamba": (partial(recurrence, heads=1, rows=1536, width=16, has_rates=True), _SINGLE),
    "delta rule": (partial(recurrence, heads=16, rows=128, width=128, has_rates=False), _SINGLE),
    "sampling": (partial(sampling, vocabulary=128256), _SINGLE),
    "draws": (partial(draws, count=65536), _SINGLE),
    "small matrices": (lambda net: small_matrices(net, 4096, 32, 32), _SINGLE),
    "detector": (partial(detector, boxes=8400, regions=300), _SINGLE),
    "spectra": (partial(spectra, rows=1001, length=2048), _SINGLE),
    "float64": (partial(doubles, count=65536), _SINGLE),
    "wide norm": (partial(norm, rows=512, width=8192), _SINGLE),
}
QUICK = ("MiniLM", "Llama-1B int4 prompt", "Llama-1B int4 token", "ResNet early", "attention 128")


def pipelines(target: Target, names: tuple[str, ...]) -> dict[PipelineSpec, str]:
    """What the target chooses for these workloads, each with its kernel and its first user."""
    found: dict[PipelineSpec, str] = {}
    for name in names:
        for pipeline, label in _pipelines_of(name, target):
            found.setdefault(pipeline, label)
    return found


def _pipelines_of(name: str, target: Target) -> Iterator[tuple[PipelineSpec, str]]:
    build, precisions = WORKLOADS[name]
    for precision in precisions:
        net = Network(half=precision != "fp32", fast=precision == "fast")
        build(net)
        graph = net.graph
        inputs = [Input(graph.values[index].shape, on_device=True) for index in graph.inputs]
        executable = Compiler(target).prepare(graph).compile(inputs, on_device=True)
        for each in executable.dispatches:
            label = f"{each.kernel} in {name}, {precision}"
            yield executable.pipelines[each.pipeline], label
