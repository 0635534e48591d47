import pytest
import torch
import torch.nn.functional as F
from harness import check, rand
from layouts import FLOATS, channels_last, check_strided, draw_shape, seeds


def draw_image(rng):
    dims = rng.randint(1, 3)
    batch = [2] if rng.random() < 0.7 else []
    shape = [*batch, rng.choice([1, 3, 4]), *draw_shape(rng, dims, (5, 6, 7, 9))]
    return dims, rand(*shape, dtype=rng.choice(FLOATS) if dims < 3 else torch.float32)


def draw_window(rng, dims):
    kernel = draw_shape(rng, dims, (1, 2, 3))
    return {
        "kernel_size": kernel,
        "stride": rng.choice([None, draw_shape(rng, dims, (1, 2, 3))]),
        "padding": [rng.randint(0, size // 2) for size in kernel],
        "ceil_mode": rng.random() < 0.5,
    }


def test_common_pooling(level):
    def pool(x):
        x = channels_last(x)
        return F.max_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, 1), F.avg_pool2d(x, 2)

    check(pool, rand(2, 9, 10, 8))


@seeds(8)
def test_random_max_pooling(rng):
    dims, x = draw_image(rng)
    window = draw_window(rng, dims) | {"dilation": draw_shape(rng, dims, (1, 2))}
    pool = getattr(F, f"max_pool{dims}d")
    # Rounding makes ties.
    check_strided(rng, lambda x: pool(x, return_indices=True, **window), x.round(), tolerance=0)


@seeds(12)
def test_random_average_pooling(rng):
    dims, x = draw_image(rng)
    window = draw_window(rng, dims) | {"count_include_pad": rng.random() < 0.5}
    if dims > 1:
        window["divisor_override"] = rng.choice([None, None, 3])
    check_strided(rng, lambda x: getattr(F, f"avg_pool{dims}d")(x, **window), x)


@seeds(6)
def test_random_adaptive_pooling(rng):
    dims, x = draw_image(rng)
    size = draw_shape(rng, dims, (1, 3, 4, 11))
    average, maximum = (getattr(F, f"adaptive_{kind}_pool{dims}d") for kind in ("avg", "max"))
    check_strided(rng, lambda x: (average(x, size), maximum(x, size, return_indices=True)), x)


def test_indices_of_nan_and_infinity():
    x = rand(1, 2, 4, 4)
    x[0, 0, :2, :2], x[0, 1, 0, 1:], x[0, 1, 1, 1] = -torch.inf, torch.nan, torch.nan
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)


def test_indices_are_exact_when_maxima_are_stored_as_half():
    check(lambda x: F.max_pool2d(x, 2, return_indices=True), rand(1, 4, 4, 4), half=True)


def test_integers():
    x = rand(2, 3, 5, 5, dtype=torch.int64)
    check(lambda x: (F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 2, 2, 1)), x)


def test_large_windows():
    check(lambda x: (F.max_pool2d(x, 17, 8, 3), F.avg_pool2d(x, 20)), rand(1, 2, 40, 40))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_empty_batch(size):
    check(lambda x: (F.adaptive_avg_pool2d(x, size), F.max_pool2d(x, size)), rand(0, 3, 4, 4))
