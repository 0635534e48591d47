"""The products that precision="fast" allows: float16 sums, and dot products of bytes."""

import pytest
import torch
from harness import check, rand, record
from torch.nn.functional import conv2d, linear
from torchao import quantization  # noqa: F401 (it defines the operators)

from vkdelegate.errors import InputError
from vkdelegate.format import tuning
from vkdelegate.format.tuning import Tuning
from vkdelegate.vk.device import open_device


@pytest.fixture(autouse=True)
def without_matrix_units(restrict):
    features = open_device().target.features
    if not (features.half_arithmetic and features.packed_dot):
        pytest.skip("the device lacks float16 arithmetic or dot products")
    restrict(fragment=None)


def planned(function, *inputs, fast=True):
    """The names of the kernels."""
    plan = record(function, inputs, half=True, fast=fast).plan([x.numpy() for x in inputs])
    return " ".join(each.kernel for each in plan.executable.dispatches)


def run(function, *inputs):
    delegate = record(function, inputs, half=True, fast=True)
    return torch.from_numpy(delegate.run([x.numpy() for x in inputs])[0])


def quantized_layer(dtype=torch.int8, group=32, has_zeros=False, depth=160):
    limits = torch.iinfo(dtype)
    codes = torch.randint(limits.min, limits.max + 1, (134, depth), dtype=dtype)
    scales = (torch.rand(134, depth // group) / 100).half().float()
    zeros = rand(*scales.shape, dtype=dtype) if has_zeros else None
    return lambda x: linear(
        x, torch.ops.torchao.dequantize_affine(codes, [1, group], scales, zeros, dtype)
    )


def whole_codes(rows, depth):
    """Rows that rounding to int8 leaves as they are, with another scale in each block."""
    codes = torch.randint(-127, 128, (rows, depth // 32, 32)).float()
    codes[:, :, 5] = 127
    return (codes * 2.0 ** torch.randint(-9, -5, (rows, depth // 32, 1))).flatten(1)


@pytest.mark.parametrize(
    ("position", "tile"), list(enumerate(Tuning.half_tiles + tuning.SMALL_TILES[:1])), ids=str
)
def test_sums_in_halves(retune, position, tile):
    retune(half_tiles=(tile,), splits=(1 + position % 2,))
    is_k_by_n = position % 3 > 0
    a, b = rand(137, 200).half(), (rand(200, 136) if is_k_by_n else rand(136, 200)).half()
    kernels = check(
        lambda a, b: a @ (b if is_k_by_n else b.t()), a, b, half=True, fast=True, tolerance=3e-3
    )
    assert f"gemm_portable.half {tile.m}x{tile.n}x{tile.k}" in " ".join(kernels)


def test_a_convolution_sums_in_halves():
    image, filters = rand(2, 12, 9, 7).half(), rand(10, 12, 3, 3).half()
    kernels = check(conv2d, image, filters, half=True, fast=True, tolerance=3e-3)
    assert "gemm_portable.half" in " ".join(kernels)


@pytest.mark.parametrize("trouble", ["overflow", "underflow", "infinity", "nan"])
def test_a_tile_that_leaves_halfs_range_is_done_again_in_floats(retune, trouble):
    retune(splits=(1,))
    a, b = rand(20, 512).half(), rand(24, 512).half()
    if trouble == "overflow":  # on the way to a small result
        a, b = a.round(), b.round()
        a[3, :4], b[:, :4] = torch.tensor([6e4, 6e4, -6e4, -6e4]), 2
    elif trouble == "underflow":
        a[3], b = 1e-4, b.abs() * 1e-4
    else:
        a[3, 7] = torch.inf if trouble == "infinity" else torch.nan
    found = run(linear, a, b)
    assert "gemm_portable.half" in planned(linear, a, b)
    expected = linear(a[3].double(), b.double()).half()
    torch.testing.assert_close(found[3], expected, rtol=2e-3, atol=6e-8, equal_nan=True)


@pytest.mark.parametrize(
    ("position", "tile"),
    list(enumerate(dict.fromkeys(tuning.LARGE_DOT_TILES + tuning.SMALL_DOT_TILES))),
    ids=str,
)
def test_dot_products_round_nothing_but_the_rows(retune, position, tile):
    retune(dot_tiles=(tile,), splits=(1 + position % 2,))
    layouts = [(torch.int8, 32, False), (torch.uint8, 160, False), (torch.uint8, 32, True)]
    layer = quantized_layer(*[*layouts, (torch.int8, 160, True)][position % 4])
    kernels = check(layer, whole_codes(137, 160), half=True, fast=True, tolerance=1e-3)
    assert f"gemm_dot {tile.m}x{tile.n}x{tile.k}" in " ".join(kernels)


def test_each_block_of_a_row_is_rounded_by_itself():
    layer, x = quantized_layer(), rand(9, 160)
    x[0], x[1, 3], x[2, 40], x[3], x[4] = 0, torch.inf, torch.nan, x[3] * 1e-3, x[4] * 1e3
    found = run(layer, x)
    assert "gemm_dot" in planned(layer, x)
    assert not found[0].any()
    assert found[1:3].isnan().all()
    expected = layer(x[3:])
    assert ((found[3:] - expected).norm(dim=1) < 1e-2 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("features", "tiles", "group", "kernel"),
    [
        ({"packed_dot": False}, {}, 32, "gemm_portable.half.packed "),
        ({}, {}, 16, "gemm_portable.half.packed "),
        ({"max_buffers": 5}, {}, 32, "gemm_portable.packed "),
        ({"packed_dot": False, "half_arithmetic": False}, {}, 32, "gemm_portable.packed "),
        ({}, {"dot_tiles": (), "half_tiles": ()}, 32, "gemm_portable.packed "),
    ],
)
def test_what_cannot_run_falls_back(restrict, retune, features, tiles, group, kernel):
    restrict(**features)
    retune(**tiles)
    layer = quantized_layer(group=group)
    assert kernel in planned(lambda x: layer(x.relu()), rand(9, 160))


def test_quantized_weights_sum_in_halves(retune):
    retune(dot_tiles=())
    layer = quantized_layer(has_zeros=True)
    kernels = check(lambda x: layer(x.relu()), rand(9, 160), half=True, fast=True, tolerance=3e-3)
    assert "gemm_portable.half.packed" in " ".join(kernels)


def test_a_weight_that_is_too_large_for_half_is_an_error(retune):
    retune(dot_tiles=(), splits=(2,))
    codes, scales = torch.full((8, 256), 127, dtype=torch.int8), torch.full((8, 8), 1e3)

    def layer(x):
        weights = torch.ops.torchao.dequantize_affine(codes, [1, 32], scales, None, torch.int8)
        return linear(x.relu(), weights)

    with pytest.raises(InputError, match="beyond float16"):
        run(layer, rand(9, 256) * 1e-3)


def test_fp16_uses_neither():
    layer, weight = quantized_layer(), rand(8, 134)
    kernels = planned(lambda x: linear(layer(x.relu()), weight), rand(9, 160), fast=False)
    assert "gemm_dot" not in kernels
    assert "half" not in kernels
