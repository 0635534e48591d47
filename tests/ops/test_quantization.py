import copy

import pytest
import torch
from exporting import Wrap, assert_matches, export, lower
from harness import check, rand, record
from torch import nn
from torchao import quantization as ao
from torchao.kernel import intmm
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.backend import rounding
from vkdelegate.backend.mxfp4 import dequantize_mxfp4
from vkdelegate.backend.quantization import SCHEMES
from vkdelegate.format.dtypes import DType
from vkdelegate.format.packings import INT4, INT5, INT8, MXFP4
from vkdelegate.vk.device import open_device

dequantize = torch.ops.torchao.dequantize_affine
ROWS = {0: torch.export.Dim("rows", max=64)}


def kernels_of(exported, *inputs):
    with exported.load() as loaded:
        with Inspector(loaded).watching() as calls:
            loaded(*inputs)
        (call,) = calls
        return [dispatch.kernel for dispatch in call.executable.dispatches]


@pytest.mark.parametrize(
    ("rows", "dtype", "group", "has_zeros", "half"),
    [
        (1, torch.int8, 160, False, False),
        (3, torch.uint8, 32, True, False),
        (37, torch.int8, 32, True, True),
        (37, torch.int8, 160, False, False),
    ],
)
def test_products_decode_weights_as_they_read_them(rows, dtype, group, has_zeros, half, level):
    limits = torch.iinfo(dtype)
    codes = torch.randint(limits.min, limits.max + 1, (42, 160), dtype=dtype)
    scales = (torch.rand(42, 160 // group) / 100).half().float()
    zeros = rand(*scales.shape, dtype=dtype) if has_zeros else None

    def layer(x):
        return nn.functional.linear(
            x, dequantize(codes, [1, group], scales, zeros, dtype, output_dtype=x.dtype)
        )

    kernels = " ".join(check(layer, rand(rows, 160), half=half))
    assert ("projection" if rows <= 4 else ".packed") in kernels


def test_sums_of_bare_codes_are_not_stored_as_halves(baseline):
    codes, scales = torch.full((8, 2048), 127, dtype=torch.int8), torch.rand(8) / 1000
    check(lambda x: x @ codes.T.float() * scales, torch.ones(5, 2048), half=True)


@pytest.mark.parametrize("mapping", ["SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR", "ASYMMETRIC"])
def test_activations_get_torchaos_codes_exactly(mapping):
    def quantize(x):
        block = [1, 2, 8]
        scale, zero = torch.ops.torchao.choose_qparams_affine(
            x, mapping, block, torch.int8, None, None, None, torch.float32, torch.int8
        )
        return scale, zero, torch.ops.torchao.quantize_affine(x, block, scale, zero, torch.int8)

    check(quantize, rand(3, 4, 64) + 0.5, tolerance=0)


def test_int8_products_are_exact(level):
    a, b = (torch.randint(-128, 128, size, dtype=torch.int8) for size in ((654, 321), (321, 234)))
    a[0], b[:, 0] = -128, -128
    assert torch.equal(torch._int_mm(a, b), a.int() @ b.int())
    features = open_device().target.features
    variant = ".cooperative" if features.int8_fragment else ".dot" * features.packed_dot
    assert f"gemm_integer{variant}" in check(torch._int_mm, a, b)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch has no such product")
@pytest.mark.parametrize("is_weight", [False, True])
def test_uint8_by_int8_products_are_exact(level, is_weight):
    a = torch.randint(256, (19, 321), dtype=torch.uint8)
    b = torch.randint(-128, 128, (321, 23), dtype=torch.int8)
    a[0], a[1], b[:, 0] = 255, 0, -128
    found = run(lambda a: torch._int_mm(a, b), a) if is_weight else run(torch._int_mm, a, b)
    assert torch.equal(found, a.int() @ b.int())


def test_int8_products_beyond_float32_and_beyond_a_binding(baseline, restrict):
    restrict(max_binding_bytes=32 << 10)
    a, b = (torch.randint(100, 128, size, dtype=torch.int8) for size in ((20, 2048), (40, 2048)))
    assert sum("gemm" in name for name in check(lambda a: torch._int_mm(a, b.T), a)) > 2


def torchao_values(codes, scales):
    exponents = scales.view(torch.float8_e8m0fnu)
    return to_dtype(codes, exponents, torch.float4_e2m1fn_x2, 32, torch.float32)


def run(function, *inputs):
    (result,) = record(function, inputs).run([each.numpy() for each in inputs])
    return torch.from_numpy(result)


def test_every_mxfp4_code_at_every_scale_decodes_as_in_torchao():
    codes = (torch.arange(16, dtype=torch.uint8) * 15 + 15).expand(256, 16).contiguous()
    scales = torch.arange(256, dtype=torch.uint8)[:, None]
    expected = torchao_values(codes, scales)
    assert len(expected[127].unique()) == 15
    on_cpu = dequantize_mxfp4(codes, scales, torch.float32)
    torch.testing.assert_close(on_cpu, expected, rtol=0, atol=0, equal_nan=True)
    found = run(lambda *both: dequantize_mxfp4(*both, torch.float32), codes, scales)
    subnormal = expected.abs() < torch.finfo().tiny  # a device may take these for zero
    expected = torch.where(subnormal & (found == 0), 0, expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [4, 32])
def test_products_decode_every_mxfp4_code_at_extreme_scales(rows, level):
    """Rows of the identity pick single weights, and their scales undo those of the weights."""
    codes = torch.randint(256, (64, 16), dtype=torch.uint8)
    codes[:16, 0] = torch.arange(16) * 17
    ones = vkdelegate.quantize_mxfp4(torch.eye(32)[:rows] * 4)[0]

    def product(*operands):
        return vkdelegate.mxfp4_matmul(operands[:2], operands[2:])

    for lowest, highest in ((0, 3), (100, 110), (110, 136), (110, 137), (150, 160), (251, 254)):
        scales = torch.linspace(lowest, highest, 64).to(torch.uint8)[:, None]
        middle = (lowest + highest) // 2
        undoing = torch.full((rows, 1), 252 - min(middle, 252), dtype=torch.uint8)
        unit = torchao_values(codes, torch.full_like(scales, 127)).double()
        expected = (unit * 2.0 ** (scales.double() - min(middle, 252)))[:, :rows].T.half()
        assert torch.equal(product(ones, undoing, codes, scales), expected)
        assert torch.equal(run(product, ones, undoing, codes, scales), expected)
    scales[5] = 255
    assert run(product, ones, undoing, codes, scales).isnan().any(0).nonzero().tolist() == [[5]]


def test_rounding_to_mxfp4_is_torchaos():
    x = rand(6, 96) * torch.logspace(-30, 30, 6)[:, None]
    x[0, :32] = torch.arange(-8, 24) / 4  # every tie
    x[1, :32] = 0
    scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32)
    found = vkdelegate.quantize_mxfp4(x)
    assert torch.equal(torchao_values(*found), torchao_values(codes, scales))
    x[2, 0], x[3, 40] = torch.inf, torch.nan
    check(vkdelegate.quantize_mxfp4, x)


def test_mxfp4_on_both_sides_with_any_number_of_rows():
    codes, scales = vkdelegate.quantize_mxfp4(rand(70, 160) / 50)

    def forward(self, x):
        weight = self.codes, self.scales
        both = vkdelegate.mxfp4_matmul(vkdelegate.quantize_mxfp4(x), weight)
        return both, vkdelegate.mxfp4_matmul(x, weight)

    model = Wrap(forward, codes=codes, scales=scales)
    exported = export(model, rand(8, 160), dynamic_shapes=((ROWS,),))
    assert sum(map(len, exported.weights.values())) == codes.numel() + scales.numel()
    assert_matches(exported, model, (rand(1, 160),), (rand(45, 160),), tolerance=1e-3)


def test_mxfp4_rows_longer_than_a_slab():
    weight = vkdelegate.quantize_mxfp4(rand(6, 8224) / 50)
    check(lambda x: vkdelegate.mxfp4_matmul(x, weight), rand(1, 8224))


def test_mxfp4_operands_are_checked():
    weight = vkdelegate.quantize_mxfp4(rand(4, 64))
    for call in (
        lambda: vkdelegate.quantize_mxfp4(rand(4, 48)),
        lambda: vkdelegate.mxfp4_matmul(rand(2, 32), weight),
        lambda: vkdelegate.mxfp4_matmul(rand(2, 64), weight[::-1]),
        lambda: vkdelegate.mxfp4_matmul(weight[0], weight),
    ):
        with pytest.raises(vkdelegate.InputError, match=r"32|64"):
            call()


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 64)
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 10)

    def forward(self, tokens):
        x = self.table(tokens)
        return self.down(self.gate(x).sigmoid() * self.up(x))


TOKENS = [(torch.tensor([49]),), (torch.arange(37),)]
TORCHAO_CONFIGS = {
    "int4 with zeros": (
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
        "int4",
    ),
    "dynamic by int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4), "int4"),
    "int8": (ao.Int8WeightOnlyConfig(), "int8"),
    "dynamic by int8": (ao.Int8DynamicActivationInt8WeightConfig(), "gemm_integer"),
    "unsigned by int8": (ao.Int8DynamicActivationInt8WeightConfig(), "gemm_integer"),
}


@pytest.mark.whole_model
@pytest.mark.parametrize("name", TORCHAO_CONFIGS)
def test_torchao_configs(name, monkeypatch):
    # torchao writes another graph on a host that has VNNI and lacks AMX.
    monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: name.startswith("unsigned"))
    model, (config, kernel) = Small(), TORCHAO_CONFIGS[name]
    kinds = (nn.Linear, nn.Embedding) if name.startswith("int4") else nn.Linear
    model.down = nn.Identity()  # its input's last bits, and so its codes, may differ from eager's
    ao.quantize_(model, config, lambda module, _: isinstance(module, kinds))
    exported = export(model, *TOKENS[1], dynamic_shapes=(ROWS,))
    assert exported.graph
    assert not any(op.startswith("aten.sum") and "by int8" in name for op in exported.ops)
    assert_matches(exported, model, *TOKENS)
    for tokens in TOKENS:
        kernels = kernels_of(exported, *tokens)
        products = [each for each in kernels if each.startswith(("gemm", "matvec", "projection"))]
        assert products
        assert all(kernel in each for each in products)


@pytest.mark.whole_model
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_pt2e_flow(is_dynamic):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)]
    x = rand(2, 3, 6, 6)
    config = xnnpack.get_symmetric_quantization_config(is_dynamic, is_dynamic=is_dynamic)
    model = torch.export.export(nn.Sequential(*layers).eval(), (x,)).module()
    model = prepare_pt2e(model, xnnpack.XNNPACKQuantizer().set_global(config))
    model(x)
    model = convert_pt2e(model)
    exported = export(model, x) if is_dynamic else lower(model, x)
    assert any("choose_qparams" in node.op for node in exported.graph.nodes) == is_dynamic
    assert_matches(exported, model, (x,))
    assert any("int8" in kernel for kernel in kernels_of(exported, x))


def rounded(weight, packing):
    """What a packing makes of a weight."""
    if packing is MXFP4:
        return torchao_values(*to_mx(weight, torch.float4_e2m1fn_x2, 32)[::-1])
    if packing is INT8:
        scales = weight.abs().amax(1, keepdim=True) / 127
        return (weight / scales).round() * scales
    if packing is INT5:
        return rounding.from_int5(*rounding.to_int5(weight), torch.float32)
    codes, scales = rounding.to_int4(weight)
    return codes * scales.repeat_interleave(32, 1)


@pytest.mark.parametrize("packing", [INT4, INT5], ids=["int4", "int5"])
def test_searched_scales_beat_those_that_only_fit_the_largest_weight(packing):
    groups, limit = torch.randn(400, 32), 2 ** (packing.bits - 1)
    groups[0], groups[1, 1:], groups[2], groups[3] = 0, 0, groups[2] * 1e30, groups[3] * 1e-30
    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    plain = (groups / peaks * -limit).round().clamp(max=limit - 1) * peaks / -limit
    found = rounded(groups.view(-1, 160), packing).view(-1, 32)
    assert not found[0].any()
    searched, usual = (((each - groups) / peaks)[1:] for each in (found, plain))
    assert searched.abs().max() < 2 / limit
    assert searched.norm() < 0.98 * usual.norm()


def test_five_bit_codes_that_are_stored_as_bytes_are_expanded_first():
    codes, scales = rounding.to_int5(rand(42, 160))
    kernels = check(lambda x: x @ rounding.from_int5(codes, scales, x.dtype).T, rand(3, 160))
    assert not any("int5" in name for name in kernels)


def test_sensitive_weights_keep_more_bits():
    def forward(s, tokens):
        x = s.table(tokens)
        x = s.out(nn.functional.scaled_dot_product_attention(*[s.qkv(x * s.gain)[None]] * 3)[0])
        return nn.functional.linear(s.down(s.up(x) * x.sigmoid()), s.table.weight)

    layers = {name: nn.Linear(32, 32, bias=False) for name in ("qkv", "out", "up", "down")}
    model = Wrap(forward, table=nn.Embedding(40, 32), gain=nn.Parameter(rand(32)), **layers)
    tokens = torch.randint(40, (2, 5))
    exported = export(model, tokens, quantize="int4")
    held = exported.held()
    packings = {"table": INT8, "qkv": INT5, "out": INT4, "up": INT4, "down": INT5}
    for name, packing in packings.items():
        assert held[f"{name}.weight.scales"].stored_type is packing.scales
        weight = getattr(model, name).weight.data
        weight.copy_(rounded(weight, packing))
    assert_matches(exported, model, (tokens,))


def quantized_export(scheme):
    model = Small()
    model.square = nn.Parameter(rand(10, 10) / 3)  # its rows hold no whole group
    model.columns = nn.Parameter(rand(64, 10) / 8)  # as in GPT-2
    whole = Wrap(
        lambda s, t: s.inner(t) @ s.inner.square + s.inner.table(t) @ s.inner.columns, inner=model
    )
    options = {"quantize": scheme, "keep_fp32": ["inner.down"], "dynamic_shapes": ((ROWS,),)}
    exported, reference = export(whole, *TOKENS[1], **options), copy.deepcopy(whole)
    inner = reference.inner
    for weight in (inner.table.weight, inner.gate.weight, inner.up.weight, inner.columns.T):
        weight.data.copy_(rounded(weight.data.contiguous(), SCHEMES[scheme].usual))
    return exported, reference


@pytest.mark.parametrize(
    ("scheme", "bits"), [("int8", 8.5), ("int5", 5.5), ("int4-only", 4.5), ("mxfp4", 4.25)]
)
def test_quantize_matches_the_dequantized_model(scheme, bits):
    exported, reference = quantized_export(scheme)
    assert_matches(exported, reference, *TOKENS)
    held = exported.held()
    size = sum(len(exported.weights[held[f"inner.up.weight{s}"].data_key]) for s in ("", ".scales"))
    assert size * 8 == bits * 64 * 96
    assert held["inner.down.weight"].dtype is held["inner.square"].dtype is DType.FLOAT32
    packed = [name for name in kernels_of(exported, *TOKENS[0]) if "projection" in name]
    assert len(packed) == 2  # the gate and the up projection are one


def test_quantize_says_when_it_cannot():
    for scheme, reason in (("int3", "must be one of"), ("int4", "nothing to quantize")):
        with pytest.raises(vkdelegate.ExportError, match=reason):
            export(nn.Linear(5, 2), rand(1, 5), quantize=scheme)


def test_an_empty_tensor_is_one_block():
    def expand(codes):
        return dequantize(codes, (0, 4), torch.ones(()), None, torch.int8)

    (found,) = record(expand, [codes := rand(0, 4, dtype=torch.int8)]).run([codes.numpy()])
    assert found.shape == (0, 4)
