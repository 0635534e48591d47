"""Products of up to a fragment's height of rows, as in a step of several conversations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import check, rand, record

import vkdelegate
from vkdelegate.check import trials
from vkdelegate.check.cases.quantized import quantized_linear
from vkdelegate.check.replay import results_of
from vkdelegate.check.sketch import Sketch
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.tensor import Tensor
from vkdelegate.kernels.batched_projection import suits
from vkdelegate.kernels.projection import Matrix
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import open_device


@pytest.fixture(autouse=True)
def height(matrix_units, retune):
    retune(least_fragment_rows=2, least_int4_fragment_rows=2, cores=2)
    if not suits(
        open_device().target, 2, Matrix(Tensor.allocate(DType.FLOAT16, (8, 8)), DType.FLOAT16)
    ):
        pytest.skip("the device's fragments have another shape")
    return matrix_units.m


def products(kernels):
    return [each for each in kernels if each != "pointwise"]


def test_a_norm_of_values_beyond_half_comes_before_the_product(height):
    gain, weight, x = rand(200), rand(70, 200), rand(height - 1, 200) * 1e6
    kernels = check(lambda x: F.linear(F.rms_norm(x, [200], gain, 1e-5), weight), x, half=True)
    assert products(kernels)[1:] == ["projection_cooperative float16"]


@pytest.mark.parametrize(("rows", "run", "across"), [(2, 2, 4), (3, 4, 1), (8, 8, 2)])
def test_layouts(rows, run, across, retune):
    retune(fragment_run=run, most_fragments_across=across, fragment_invocations_per_core=1)
    weight, x = rand(150, 328), rand(rows, 2, 328)
    kernels = check(lambda x: F.linear(x[:, 1], weight), x, half=True)
    assert products(kernels) == ["projection_cooperative float16"]


@pytest.mark.parametrize(("stored", "with_zeros"), [(DType.INT4, False), (DType.INT8, True)])
def test_quantized_weights(stored, with_zeros, height):
    sketch, device = Sketch(half=True), open_device()
    quantized_linear(sketch, height - 1, stored, with_zeros)
    executable = trials.compile_sketch(sketch, device.target)
    assert f"projection_cooperative {stored}" in [each.kernel for each in executable.dispatches]
    (found,) = results_of(executable, Weights(device, sketch.data), sketch.inputs)
    assert not sketch.answers[0].mismatch(found)


def test_rows_that_overflow_half_are_reported_and_a_nan_keeps_to_its_row():
    weight, x = rand(12, 72) / 100, rand(3, 72)
    delegate, x = record(lambda x: F.linear(x, weight), [x], half=True), x.numpy()
    x[1, 70] = torch.nan
    assert np.isnan(delegate.run([x])[0]).all(1).tolist() == [False, True, False]
    x[1, 70] = 1e5
    with pytest.raises(vkdelegate.InputError, match="float16"):
        delegate.run([x])


@pytest.mark.parametrize(("outputs", "depth"), [(600, 16), (40, 256), (2, 1024)])
def test_what_it_cannot_bind_is_left_to_the_tiled_product(outputs, depth, restrict):
    restrict(max_binding_bytes=8192)
    weight = rand(outputs, depth)
    check(lambda x: F.linear(x, weight), rand(8, depth), half=True)


def test_subgroups_leave_room_in_shared_memory(retune):
    """The validation layer is what would object."""
    retune(fragment_run=4, most_fragments_across=4, fragment_invocations_per_core=1 << 16)
    weight = rand(64, 1024)
    kernels = check(lambda x: F.linear(x, weight), rand(8, 1024), half=True)
    assert products(kernels) == ["projection_cooperative float16"]
