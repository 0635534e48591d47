"""Products, convolutions, norms and attention on drawn shapes, strides, types and arguments."""

import pytest
import torch
import torch.nn.functional as F
from drawing import FLOATS, Draw
from harness import rand
from layouts import check_strided

seeds = pytest.mark.parametrize("seed", range(4))


def check_drawn(draw, function, *shapes):
    dtype = draw.choice([torch.float32, *FLOATS])
    inputs = [rand(*shape, dtype=dtype) for shape in shapes]
    check_strided(draw, function, *inputs)


@seeds
def test_products(seed):
    draw = Draw(seed)
    batch = [draw.choice([1, 2, 3]) for _ in range(draw.randint(0, 3))]
    m, n, k = (draw.choice([1, 3, 4, 8, 17, 40, 70]) for _ in range(3))
    left = (k,) if draw.chance(0.15) else (*draw.broadcastable(batch), m, k)
    right = (k,) if draw.chance(0.15) else (*draw.broadcastable(batch), k, n)
    check_drawn(draw, torch.matmul, left, right)


@seeds
def test_convolutions(seed):
    draw = Draw(seed)
    dims, groups, transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 4]), draw.chance(0.3)
    inputs, outputs = (draw.choice([1, 1, 3, 8]) for _ in range(2))
    kernel, stride, dilation = ([draw.randint(1, top) for _ in range(dims)] for top in (3, 3, 2))
    padding = [draw.randrange(size) for size in kernel]
    extra = [draw.randrange(step) * transposed for step in stride]
    image = [draw.choice([1, 2]), groups * inputs, *(draw.randint(5, 9) for _ in range(dims))]
    filters = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)

    def convolve(x, weight, bias):
        options = stride, padding, dilation, transposed, extra, groups
        return torch.convolution(x, weight, bias, *options)

    check_drawn(draw, convolve, image, (*filters, *kernel), (groups * outputs,))


@seeds
def test_norms(seed):
    draw = Draw(seed)
    groups = draw.choice([1, 2, 3])
    image = [draw.choice([3, 4, 9, 32]) for _ in range(draw.randint(1, 2))]
    shape = [draw.randint(1, 3), groups * draw.choice([1, 2, 4, 10]), *image]
    trailing, dim = shape[draw.randrange(1, len(shape)) :], draw.dim(len(shape))

    def normalize(x, gain, shift, channel):
        return (
            x.softmax(dim),
            F.layer_norm(x, trailing, gain, shift, 1e-3),
            F.rms_norm(x, trailing, gain),
            F.group_norm(x, groups, channel),
        )

    check_drawn(draw, normalize, shape, trailing, trailing, shape[1:2])


@seeds
def test_attention(seed):
    draw = Draw(seed)
    batch, key_heads, shared = draw.choice([1, 2]), draw.choice([1, 2]), draw.choice([1, 3])
    queries, keys = (draw.choice([1, 5, 33, 70]) for _ in range(2))
    width, value_width = (draw.choice([3, 8, 20]) for _ in range(2))
    heads, kind = key_heads * shared, draw.choice(["plain", "causal", "added", "boolean"])
    options = {"is_causal": kind == "causal", "scale": draw.choice([None, 0.7]), "enable_gqa": True}

    def attend(query, key, value, mask):
        mask = {"added": mask, "boolean": mask > 0}.get(kind)
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    mask = (*draw.broadcastable([batch, heads]), queries, keys)
    held = [(batch, key_heads, keys, size) for size in (width, value_width)]
    check_drawn(draw, attend, (batch, heads, queries, width), *held, mask)
