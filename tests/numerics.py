"""What the tests of complex numbers, Fourier transforms and float64 share."""

import math
import random

import torch
from harness import rand, record, to_array
from torch import fft
from torch.utils import _pytree as pytree

SIZES = [0.0, 5e-324, 2e-308, 1e-30, 0.5, 1.0, 1.5, 2.0, 3.0, math.pi, 1e3, 2.0**53, 1e22, 1e308]
EDGES = torch.tensor([*SIZES, math.inf], dtype=torch.float64)
EDGES = torch.cat([EDGES, -EDGES, EDGES[:1] * math.nan])


def noise(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spread(count, decades):
    return torch.cat([EDGES, doubles(count) * 10 ** (doubles(count).clamp(-2, 2) * decades / 2)])


def run(function, *inputs):
    """The GPU's results, and the kernels that ran."""
    arrays, delegate = list(map(to_array, inputs)), record(function, inputs)
    kernels = [dispatch.kernel for dispatch in delegate.plan(arrays).executable.dispatches]
    return list(map(torch.from_numpy, delegate.run(arrays))), kernels


def check_each(function, *inputs, relative=1e-5, absolute=1e-5):
    """Each element is near PyTorch's. Gives the kernels that ran."""
    found, kernels = run(function, *inputs)
    expected = [each.resolve_conj() for each in pytree.tree_leaves(function(*inputs))]
    torch.testing.assert_close(found, expected, rtol=relative, atol=absolute, equal_nan=True)
    return kernels


def check_doubles(function, *inputs, ulps=2):
    check_each(function, *inputs, relative=ulps * 2**-52, absolute=ulps * 5e-324)


def check_spectra(function, *inputs):
    """Each result's error is that of a float32 FFT. Gives the kernels that ran."""
    wide = [each.to(torch.promote_types(each.dtype, torch.float64)) for each in inputs]
    results, kernels = run(function, *inputs)
    for found, expected in zip(results, function(*wide), strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= 5e-7 * expected.norm()
    return kernels


def seeded_transform(seed):
    choose = random.Random(seed)
    name = choose.choice(["fftn", "ifftn", "rfftn", "irfftn", "hfftn", "ihfftn"])
    shape = [choose.choice([2, 3, 4, 5, 9, 16]) for _ in range(choose.randint(1, 3))]
    dims = choose.sample(range(len(shape)), choose.randint(1, min(len(shape), 2)))
    sizes = [choose.choice([shape[dim], choose.randint(2, 40)]) for dim in dims]
    norm = choose.choice(["backward", "ortho", "forward"])
    x = rand(*shape) if name in ("rfftn", "ihfftn") or choose.random() < 0.2 else noise(*shape)
    return lambda x: [getattr(fft, name)(x, sizes, dims, norm)], x
