import pytest
import torch
import torch.nn.functional as F
from harness import check, rand
from layouts import FLOATS, channels_last, check_strided, draw_shape, seeds

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ops.table import apply


def draw_target(rng, dims):
    if rng.random() < 0.5:
        return {"size": draw_shape(rng, dims, (1, 3, 7, 8, 14))}
    return {"scale_factor": draw_shape(rng, dims, (0.6, 1.0, 1.7, 2.0, 3.0))}


def draw_image(rng, dims, dtype=torch.float32):
    return rand(2, rng.choice([1, 3, 4]), *draw_shape(rng, dims, (2, 4, 7, 11)), dtype=dtype)


@seeds(8)
def test_random_nearest(rng):
    dims = rng.randint(1, 3)
    x, target = draw_image(rng, dims, rng.choice([*FLOATS, torch.uint8])), draw_target(rng, dims)
    modes = "nearest", "nearest-exact"
    check_strided(
        rng, lambda x: [F.interpolate(x, mode=m, **target) for m in modes], x, tolerance=0
    )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_as_pytorch_does(mode):
    def resize(x):
        sizes = [(length, size) for length in (14, 26, 46, 82) for size in (22, 46, 74, 82, 94)]
        return [F.interpolate(x[..., :length], size, mode=mode) for length, size in sizes]

    check(resize, torch.arange(82.0)[None, None], tolerance=0)


def test_nearest_with_a_scale_that_barely_changes_the_size():
    def resize(x):
        return F.interpolate(x[..., :8], None, (1.1, 2.1)), F.interpolate(x, None, 1.004)

    check(resize, rand(1, 1, 8, 200), tolerance=0)


def test_doubling(level):
    def double(x):
        return [F.interpolate(channels_last(x), None, 2, mode) for mode in ("nearest", "bilinear")]

    check(double, rand(2, 3, 5, 8))


@seeds(10)
def test_random_linear(rng):
    dims = rng.randint(1, 3)
    options = draw_target(rng, dims) | {"align_corners": rng.random() < 0.5}
    mode = ["linear", "bilinear", "trilinear"][dims - 1]
    x = draw_image(rng, dims, rng.choice(FLOATS))
    check_strided(rng, lambda x: F.interpolate(x, mode=mode, **options), x)


@seeds(4)
@pytest.mark.parametrize(
    ("mode", "antialias"), [("bicubic", False), ("bilinear", True), ("bicubic", True)]
)
def test_random_filters(rng, mode, antialias):
    options = draw_target(rng, 2) | {"align_corners": rng.random() < 0.5, "antialias": antialias}
    x = draw_image(rng, 2)
    # With antialiasing and a width of 1, PyTorch's CPU kernel repeats the first row.
    while antialias and F.interpolate(x, mode=mode, **options).shape[-1] == 1:
        options |= {"size": None, "scale_factor": None} | draw_target(rng, 2)
    check_strided(rng, lambda x: F.interpolate(x, mode=mode, **options), x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    def sample(x, grid):
        return [F.grid_sample(x, grid, mode, padding, corners) for corners in (False, True)]

    check(sample, rand(2, 3, 5, 7), rand(2, 4, 5, 2) * 2)


def test_grid_sample_of_a_volume():
    check(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        rand(1, 2, 3, 1, 5),
        rand(1, 2, 3, 5, 3),
    )


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_grid_sample_far_outside(padding):
    grid = torch.tensor([[[[1e30, 0], [0, -1e30], [3e9, 3e9], [0, 0]]]])
    check(
        lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, False), rand(1, 1, 3, 3), grid
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("upsample_nearest2d.vec", (None, (2.0, 2.0))),
        ("upsample_nearest2d.vec", ((5, 5), None)),
        ("upsample_bilinear2d.vec", ((5, 5), False, None)),
        ("upsample_bicubic2d.vec", ((5, 5), False, None)),
        ("_upsample_bilinear2d_aa.vec", ((5, 5), False, None)),
        ("pad", ((1, 1, 1, 1), "reflect", None)),
        ("constant_pad_nd", ((1, 1, 1, 1), 0)),
        ("pixel_shuffle", (2,)),
        ("adaptive_avg_pool2d", ((3, 3),)),
    ],
)
def test_images_stay_channels_last(name, arguments):
    builder = Builder(Target())
    x = builder.empty((2, 8, 4, 4), DType.FLOAT32, order=(0, 2, 3, 1))
    (result,) = apply(builder, f"aten.{name}", (x, *arguments))
    assert result.order == x.order
