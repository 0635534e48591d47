"""Files that ExecuTorch's own Vulkan partitioner exported."""

import contextlib
import random
from dataclasses import replace

import pytest
import torch
from executorch.backends.vulkan.patterns.rope import RotaryEmbeddingPattern
from executorch.backends.vulkan.patterns.rope_hf import HfRotaryEmbeddingPattern
from executorch.exir import EdgeCompileConfig
from executorch.exir.dialects._ops import ops
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines torch.ops.llama)
from executorch.runtime import Runtime
from exporting import Wrap
from harness import assert_matches
from pte_files import instructions, program, ramp
from their_backend import VulkanPartitioner
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torchao import quantization as ao

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model_file import ModelFile
from vkdelegate.compiler.footprint import footprint
from vkdelegate.format import pte, pte_reader
from vkdelegate.format.source import Source
from vkdelegate.importer import wire
from vkdelegate.importer.kernel_calls import functional_name
from vkdelegate.ops import OPERATORS

pytestmark = pytest.mark.whole_model


def theirs(model, *inputs, dynamic_shapes=None, block=None, **options):
    return program(
        model.eval().requires_grad_(False),
        *inputs,
        dynamic_shapes=dynamic_shapes,
        partitioners=[VulkanPartitioner(options, operator_blocklist=block)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )


def operators(data):
    calls = pte_reader.read_program(Source(data)).methods["forward"].instructions
    blobs = [wire.read_blob(call.blob) for call in calls if isinstance(call, pte.DelegateCall)]
    return {call.op for blob in blobs for call in blob.calls}


def check(data, model, *calls, tolerance=1e-5):
    """Compares with eager over the calls in turn. Returns the kernels of the last one."""
    with vkdelegate.load(data) as loaded:
        for inputs in calls:
            with Inspector(loaded).watching() as made:
                found = pytree.tree_leaves(loaded(*inputs))
            for actual, expected in zip(found, pytree.tree_leaves(model(*inputs)), strict=True):
                assert_matches(actual, expected, tolerance)
        (call,) = made
        return [dispatch.kernel for dispatch in call.executable.dispatches]


@pytest.fixture(scope="module")
def convolutional():
    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        y = F.relu6(self.depthwise(y)) + y
        return self.head(F.max_pool2d(y, 2).mean((2, 3)))

    model = Wrap(
        forward,
        first=nn.Conv2d(3, 8, 3, padding=1),
        norm=nn.BatchNorm2d(8),
        depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        head=nn.Linear(8, 4),
    )
    model.norm.running_mean.normal_()
    x = torch.randn(1, 3, 8, 8) * 20
    return model, x, theirs(model, x, force_fp16=True)


def test_convolutions_fuse_as_in_our_own_export(convolutional, many_bindings):
    model, x, data = convolutional
    assert "et_vk.conv_with_clamp" in operators(data)
    ours = vkdelegate.export(model, x, precision="fp16")
    assert check(data, model, [x], tolerance=4e-3) == check(ours, model, [x], tolerance=4e-3)


def test_attention_that_was_cut_up_is_whole_again(many_bindings):
    def forward(self, tokens, mask):
        x = self.table(tokens)
        q, k, v = (f(x).unflatten(2, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())
        return self.norm(mixed.transpose(1, 2).flatten(2) + x)

    layers = {name: nn.Linear(32, 32) for name in "qkv"}
    model = Wrap(forward, table=nn.Embedding(50, 32), norm=nn.LayerNorm(32), **layers)
    calls = [(torch.randint(50, (1, n)), (torch.arange(n) != 1).long()[None]) for n in (6, 12, 3)]
    sizes = [{1: torch.export.Dim("length", min=2, max=12)}] * 2
    data = theirs(model, *calls[0], dynamic_shapes=(tuple(sizes),), block=[ops.edge.aten.any.dim])
    assert "aten::any.out" in instructions(data)
    ours = vkdelegate.export(model, calls[0], dynamic_shapes=(tuple(sizes),))
    assert check(data, model, *calls) == check(ours, model, *calls)
    with pytest.raises(vkdelegate.InputError, match=r"1\.\.12"):
        vkdelegate.load(data)(*[torch.ones(1, 13).long()] * 2)


def test_what_the_format_loses_is_restored():
    def forward(self, x, wide, narrow):
        return (
            F.hardshrink(x.clamp(0.0, 1.0)).softmax(1).sum(0),  # which stores dimensions as floats
            (wide + 1, narrow * narrow, wide.clamp(2.0, 3.0), x.argmax(1)),
            torch.ops.aten.mul.Scalar(narrow, 2.0),
            (torch.full((2,), 1.0) + x[:, 0], (x > 0).sum(1, dtype=torch.float32)),
            (x[:, wide % 3].view(4).log1p().relu(), *x.topk(2), torch.ones(2, dtype=torch.int32)),
        )

    model, inputs = Wrap(forward), (torch.rand(2, 3), torch.tensor([1, 2**40]), ramp(2).int())
    check(theirs(model, *inputs), model, inputs)


def test_views_that_executorch_leaves_out():
    model, x = Wrap(lambda self, x: (x * x).view(3, 2).relu().view(6) + x.view(6)), ramp(2, 3)
    data = theirs(model, x, block=[ops.edge.aten.view_copy.default])
    assert set(instructions(data)) == {wire.BACKEND_ID} and len(instructions(data)) > 1
    check(data, model, [x])


def test_the_parts_of_a_language_model(monkeypatch):
    def forward(self, x, position):
        start, length = position[0].item(), x.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= 8)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        cos, sin = (table.narrow(0, start, length) for table in (self.cos, self.sin))
        query, key = RotaryEmbeddingPattern()(x, x[:, :, :1].tanh(), cos, sin)
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(x[:, :, 1:].contiguous(), self.values, start)
        return torch.ops.llama.custom_sdpa(query, self.keys, self.values, start, None, 0.0, True)

    tables = {"cos": torch.randn(8, 4), "sin": torch.randn(8, 4), "gain": torch.randn(8)}
    model = Wrap(forward, keys=torch.zeros(1, 8, 1, 8), values=torch.zeros(1, 8, 1, 8), **tables)
    calls = [(torch.randn(1, 2, 2, 8), torch.tensor([start])) for start in (0, 2, 4)]
    data = theirs(model, *calls[0])
    assert operators(data) >= {"et_vk.rms_norm", "et_vk.apply_rotary_emb", "sdpa_with_kv_cache"}
    check(data, model, *calls)

    def read_twice(*arguments):
        blob = read(*arguments)
        return replace(blob, calls=[*blob.calls, *[c for c in blob.calls if "kv_cache" in c.op]])

    read = wire.read_blob
    monkeypatch.setattr(wire, "read_blob", read_twice)
    with pytest.raises(vkdelegate.UnsupportedError, match="something else reads"):
        vkdelegate.load(data)


def test_the_other_fused_operators():
    def forward(self, x, y, angles):
        rotated = HfRotaryEmbeddingPattern()(x, y, self.cos[1:4], self.sin[1:4])
        pairs = torch.ops.et_vk.apply_rotary_emb_interleaved(x[0], angles)
        gated = x * x.sigmoid() * y  # fused from executorch 1.6 on
        return rotated, pairs, gated, torch.ops.et_vk.sdpa(x, y, y, angles[:, :2], 0.3)

    model = Wrap(forward, cos=torch.randn(5, 6), sin=torch.randn(5, 6))
    inputs = torch.randn(1, 3, 2, 8), torch.randn(1, 3, 2, 8), torch.randn(2, 8)
    data = theirs(model, *inputs)
    assert operators(data) >= {"et_vk.apply_rotary_emb_hf", "et_vk.sdpa"}
    check(data, model, inputs)


def test_quantized_weights_stay_packed():
    def forward(self, tokens):
        x = self.table(tokens)
        return self.weight_only(x), self.dynamic(x), self.int8(x)

    layers = {name: nn.Linear(64, 12) for name in ("weight_only", "dynamic", "int8")}
    model, groups = Wrap(forward, table=nn.Embedding(20, 64), **layers), ao.PerGroup(32)
    for name, config in {
        "table": ao.IntxWeightOnlyConfig(torch.int4, groups),
        "weight_only": ao.IntxWeightOnlyConfig(torch.int4, groups),
        "dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, groups),
        "int8": ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)),
    }.items():
        ao.quantize_(getattr(model, name), config, lambda *_: True)
    tokens = torch.randint(20, (1, 6))
    data = theirs(model, tokens)
    fused = {"embedding_q4gsw", "linear_q4gsw", "linear_dq8ca_q4gsw"}
    assert operators(data) >= {f"et_vk.{name}" for name in fused}
    assert sum("int4" in kernel for kernel in check(data, model, [tokens])) == 2


def test_weights_that_are_quantized_by_row():
    def forward(self, x):
        def linear(codes):
            parameters = self.scales, self.zeros, 0, -128, 127, torch.int8
            return F.linear(
                x, torch.ops.quantized_decomposed.dequantize_per_channel(codes, *parameters)
            )

        return linear(self.small), linear(self.large)

    codes = {
        name: torch.randint(-n, n, (6, 32)).char() for name, n in (("small", 8), ("large", 99))
    }
    model = Wrap(forward, scales=torch.rand(6), zeros=torch.zeros(6).long(), **codes)
    x = torch.randn(2, 32)
    data = theirs(model, x)
    assert operators(data) >= {"et_vk.linear_qcs4w", "aten._weight_int8pack_mm"}
    check(data, model, [x])


def test_buffers_are_updated_or_refused():
    model, x = Wrap(lambda self, x: self.total.add_(x) * x, total=ramp(2)), ramp(2)
    with pytest.raises(vkdelegate.UnsupportedError, match="alias_buffer_mutations"):
        vkdelegate.load(theirs(model, x))
    check(theirs(model, x, alias_buffer_mutations=True), model, [x], [x], [x])


def test_what_is_not_covered_is_named():
    data = theirs(Wrap(lambda self, x: torch.ops.et_vk.grid_priors(x, 2, 0.5)), ramp(1, 1, 2, 2))
    with pytest.raises(vkdelegate.UnsupportedError, match=r"uses et_vk\.grid_priors"):
        vkdelegate.load(data)


def test_inside_executorchs_runtime():
    def forward(self, x, counts):
        return torch.view_as_real(torch.fft.rfft(x * self.weight)).relu(), counts + counts

    model, inputs = Wrap(forward, weight=ramp(3)), [torch.randn(2, 3), ramp(2).int()]
    data = theirs(model, *inputs)
    assert "aten::_fft_r2c.out" in instructions(data)
    vkdelegate.register()
    native = Runtime.get().load_program(data).load_method("forward")
    torch.testing.assert_close(tuple(native.execute(inputs)), model(*inputs))
    torch.testing.assert_close(vkdelegate.load(data)(*inputs), model(*inputs))


def test_out_forms_have_the_arguments_of_their_operators():
    def arguments(name, optional=("dtype", "layout", "device", "pin_memory")):
        function, _, overload = name.partition(".")
        schema = getattr(getattr(torch.ops.aten, function), overload or "default")._schema
        kept = [each for each in schema.arguments if not each.is_out and each.name not in optional]
        return [(each.name, str(each.real_type)) for each in kept]

    functions = {name.split(".")[1] for name in OPERATORS if name.startswith("aten.")}
    forms = [f"{f}.{overload}" for f in functions for overload in getattr(torch.ops.aten, f)]
    pairs = [(form, op[5:]) for form in forms if (op := functional_name(f"aten::{form}"))]
    assert len(pairs) > 200
    assert sorted(form for form, op in pairs if arguments(form) != arguments(op)) == []


def test_damage_raises_only_our_errors(convolutional):
    original = convolutional[2]
    blob = pte_reader.read_program(Source(original)).methods["forward"].instructions[0].blob
    start, generator, accepted = original.index(blob), random.Random(0), 0
    for _ in range(400):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            data[start + generator.randrange(len(blob))] = generator.choice([0, 1, 5, 9, 127, 255])
        with contextlib.suppress(vkdelegate.Error):
            file = ModelFile(data)
            footprint(file.method(None), file.graphs(file.method(None)))
            accepted += 1
    assert 0 < accepted < 400
    for size in range(0, len(blob) - 32, 37):
        with pytest.raises(vkdelegate.FormatError):
            wire.read_blob(blob[:size])
