import pytest
import torch
from harness import check, rand, record
from torch import nn

CASES = {
    "3x3": (lambda: nn.Conv2d(8, 16, 3, padding=1), (2, 8, 9, 11)),
    "odd channels": (lambda: nn.Conv2d(3, 7, 5, 2, 2), (3, 3, 13, 10)),
    "1x1": (lambda: nn.Conv2d(16, 24, 1, bias=False), (1, 16, 6, 6)),
    "1x1 strided": (lambda: nn.Conv2d(16, 8, 1, 2), (1, 16, 7, 7)),
    "patches": (lambda: nn.Conv2d(3, 16, 4, 4), (2, 3, 18, 16)),
    "grouped dilated": (
        lambda: nn.Conv2d(12, 18, (2, 3), (1, 2), (0, 3), (3, 2), 3),
        (2, 12, 10, 9),
    ),
    "depthwise": (lambda: nn.Conv2d(12, 12, 3, 2, 1, groups=12), (2, 12, 9, 9)),
    "depthwise odd": (lambda: nn.Conv2d(5, 5, 7, 1, 3, groups=5), (1, 5, 8, 9)),
    "depth multiplier": (lambda: nn.Conv2d(4, 8, 3, groups=4), (1, 4, 8, 8)),
    "1-D": (lambda: nn.Conv1d(5, 6, 4, 3, 2), (2, 5, 31)),
    "3-D": (lambda: nn.Conv3d(3, 4, (2, 3, 2), (2, 1, 2), 1), (2, 3, 5, 6, 7)),
    "transposed": (
        lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2, dilation=2),
        (2, 6, 5, 6),
    ),
    "transposed depthwise": (lambda: nn.ConvTranspose1d(4, 4, 4, 3, 1, groups=4), (2, 4, 9)),
    "transposed 3-D": (lambda: nn.ConvTranspose3d(2, 3, 2, 2), (1, 2, 3, 4, 3)),
    "transposed by whole strides": (
        lambda: nn.ConvTranspose2d(6, 4, (4, 9), (2, 3), (1, 4), (1, 2)),
        (2, 6, 5, 4),
    ),
    "transposed beyond its taps": (lambda: nn.ConvTranspose1d(8, 3, 2, 2, 0, 1), (2, 8, 5)),
    "deep": (lambda: nn.Conv2d(128, 8, 3, padding=1), (1, 128, 3, 3)),
    "empty batch": (lambda: nn.Conv2d(3, 4, 3), (0, 3, 5, 5)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("half", [False, True])
def test_convolution(case, half):
    make, shape = CASES[case]
    check(make(), rand(*shape), half=half)


def test_a_vocoders_upsampling_multiplies_no_zeros():
    layer, x = nn.ConvTranspose1d(16, 8, 16, 8, 4), rand(1, 16, 30)
    check(layer, x)
    steps = record(layer, [x]).compute_graph([x.numpy()], False).nodes
    (flops,) = (each.step.flops for each in steps if "convolution" in each.kernel)
    assert flops == 2 * (30 + 1) * layer.weight.numel()


@pytest.mark.parametrize("case", ["odd channels", "depthwise", "deep"])
def test_on_the_weakest_device(baseline, case):
    make, shape = CASES[case]
    check(make(), rand(*shape), half=True)


def test_weights_that_are_inputs():
    check(torch.conv2d, rand(1, 3, 8, 8), rand(4, 3, 3, 3), rand(4))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("odd channels", torch.uint8),
        ("1-D", torch.int32),
        ("3-D", torch.int16),
        ("grouped dilated", torch.int64),
        ("transposed", torch.int64),
    ],
)
def test_integers_are_exact_and_wrap(case, dtype):
    make, shape = CASES[case]
    layer = make().requires_grad_(False)
    for weight in layer.parameters():
        weight.data = rand(*weight.shape, dtype=dtype)
    check(layer, rand(*shape, dtype=dtype) * (2**40 + 1 if dtype is torch.int64 else 1))
