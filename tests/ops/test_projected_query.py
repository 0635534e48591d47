"""Attention to an encoder's cache that runs its query's linear layer."""

import pytest
import torch
from harness import check, rand
from torch.nn import functional

from vkdelegate.backend.operators import cross_attend

HEADS, WIDTH = 4, 16


@pytest.fixture(autouse=True)
def roomy(retune):
    retune(cores=64, most_head_weight_bytes=1 << 20, crossed_keys_per_split=50)


def layer_of(norm, depth, has_bias=True, dtype=torch.float32):
    gain, shift = rand(2, depth, dtype=dtype).clone().unbind()
    weight = rand(HEADS * WIDTH, depth, dtype=dtype) / depth**0.5
    bias = rand(HEADS * WIDTH, dtype=dtype) if has_bias else None
    normalize = {
        "none": lambda x: x,
        "layer": lambda x: functional.layer_norm(x, (depth,), gain, shift),
        "bare": lambda x: functional.layer_norm(x, (depth,)),
        "rms": lambda x: functional.rms_norm(x, (depth,), gain, 0.1),
    }[norm]
    return lambda x: functional.linear(normalize(x), weight, bias)


def split(x):
    return x.view(*x.shape[:2], HEADS, WIDTH).transpose(1, 2)


def is_projected(query_of, x, half=False):
    """Checks the result too. Two rows attend to slots that hold NaN wherever no token is."""
    cache = rand(3, 2, 2, 150, WIDTH, dtype=x.dtype)
    cache[0, :, :, 101:] = cache[1] = cache[2, :, :, 4:] = torch.nan
    kernels = check(
        lambda x, cache, length, slots: cross_attend(query_of(x), cache, length, 0.3, 5.0, slots),
        *(x, cache, torch.tensor([101, 4]), torch.tensor([0, 2])),
        half=half,
    )
    found = any("attention_cached.projected" in kernel for kernel in kernels)
    assert found != any(kernel.startswith(("projection", "matvec", "gemm")) for kernel in kernels)
    return found


@pytest.mark.parametrize(
    ("norm", "depth", "half"), [("layer", 192, True), ("rms", 64, False), ("none", 128, True)]
)
def test_each_norm(norm, depth, half):
    layer = layer_of(norm, depth, has_bias=norm != "rms")
    assert is_projected(lambda x: split(layer(x) * 0.25), rand(2, 1, depth), half)


def test_bfloat16():
    layer = layer_of("layer", 64, dtype=torch.bfloat16)
    assert is_projected(lambda x: split(layer(x)), rand(2, 1, 64, dtype=torch.bfloat16))


def test_a_long_row_far_from_zero():
    layer = layer_of("bare", 576)
    assert is_projected(lambda x: split(layer(x)), rand(2, 1, 576) + 30)


@pytest.mark.parametrize(
    "case", ["other order", "two tokens", "odd depth", "too large", "few bindings"]
)
def test_what_is_left_to_a_stage_of_its_own(case, retune, restrict):
    depth = 72 if case == "odd depth" else 64
    layer = layer_of("none", depth)
    if case == "too large":
        retune(cores=64, most_head_weight_bytes=WIDTH * depth * 4 - 1)
    if case == "few bindings":
        restrict(max_buffers=8)

    def query_of(x):
        if case == "other order":
            return layer(x).view(2, 1, WIDTH, HEADS).permute(0, 3, 1, 2)
        return split(layer(x))

    assert not is_projected(query_of, rand(2, 1 + (case == "two tokens"), depth))
