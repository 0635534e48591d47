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
from vkdelegate.kernels.projection import Matrix, suits_fragments
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import open_device


@pytest.fixture(autouse=True)
def height(matrix_units, retune):
    retune(least_fragment_rows=2, cores=2)
    if not suits_fragments(open_device().target, 2, Matrix(None, DType.FLOAT16)):
        pytest.skip("the device's fragments have another shape")
    return matrix_units.m


def products(kernels):
    return [each for each in kernels if each != "pointwise"]


def test_a_norm_of_values_beyond_half_joins_the_product(height):
    gain, weight, x = rand(200), rand(70, 200), rand(height // 2 - 1, 200) * 1e6
    kernels = check(lambda x: F.linear(F.rms_norm(x, [200], gain, 1e-5), weight), x, half=True)
    assert products(kernels) == ["projection_cooperative float16 normalized"]


def test_a_layer_norm_joins_the_product_unless_it_would_be_repeated_too_often(height, retune):
    (gain, bias), weight, x = rand(2, 72), rand(12, 72), rand(height, 72) + 3

    def layer(x):
        return F.linear(F.layer_norm(x, [72], gain, bias), weight)

    assert products(check(layer, x, half=True)) == ["projection_cooperative float16 standardized"]
    retune(most_remeasured_values=0)
    assert products(check(layer, x, half=True))[1:] == ["projection_cooperative float16"]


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
