import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches, check, rand, record
from torch import nn


@pytest.mark.parametrize(
    ("shape", "dim"), [((), 0), ((5, 12), 1), ((3, 301, 2), 1), ((2, 9001), -1), ((0, 3), 1)]
)
def test_softmax(level, shape, dim):
    check(lambda x: (x.softmax(dim), x.log_softmax(dim)), rand(*shape))


def test_softmax_of_infinities_and_nan():
    x = torch.tensor([[0, -torch.inf, 1], [-torch.inf] * 3, [torch.inf, 0, 1], [torch.nan, 0, 1]])
    check(lambda x: (x.softmax(1), x.log_softmax(1), torch._safe_softmax(x, 1)), x)


@pytest.mark.parametrize("shape", [(7, 384), (2, 3, 5), (2, 10000)])
def test_layer_norm(level, shape):
    check(
        lambda x, w, b: F.layer_norm(x, shape[1:], w, b),
        rand(*shape) + 3,
        rand(*shape[1:]),
        rand(*shape[1:]),
    )


def test_layer_norm_statistics():
    check(lambda x: torch.native_layer_norm(x, (12,), None, None, 1e-5), rand(3, 12))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rms_norm(dtype):
    check(
        lambda x, w: F.rms_norm(x, (40,), w), rand(3, 40, dtype=dtype) / 50, rand(40, dtype=dtype)
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_group_norm(channels_last):
    def norm(x, w, b):
        return F.group_norm(x.permute(0, 3, 1, 2) if channels_last else x, 3, w, b)

    check(norm, rand(2, 12, 5, 12), rand(12), rand(12))


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [((2, 31, 29, 20), 2, torch.float32), ((1, 2900, 9), 3, torch.float16)],
)
def test_large_channels_last_group_norm(level, shape, groups, dtype):
    def norm(x, w, b):
        return F.silu(F.group_norm(x.movedim(-1, 1), groups, w, b))

    x, weight, bias = rand(*shape) + rand(shape[-1]) * 3, rand(shape[-1]), rand(shape[-1])
    x.view(-1, shape[-1])[0] = 300  # the pixel from which distances are measured
    assert "moments" in check(norm, x.to(dtype), weight.to(dtype), bias.to(dtype))


def test_group_norm_of_values_far_from_zero():
    x = rand(1, 50, 50, 8) + 1000
    expected = F.group_norm(x.double().movedim(-1, 1), 2).float()
    (found,) = record(lambda x: F.group_norm(x.movedim(-1, 1), 2), [x]).run([x.numpy()])
    assert_matches(torch.from_numpy(found), expected, 1e-4)


def test_batch_norm(level):
    norm = nn.BatchNorm2d(6).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    check(norm, rand(2, 6, 4, 5))
