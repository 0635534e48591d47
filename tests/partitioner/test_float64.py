"""float64 does not split a model, and loses no digits unless export says so."""

import warnings

import numpy as np
import pytest
import torch
from exporting import Wrap, assert_matches, export, lower
from harness import rand

import vkdelegate
from vkdelegate.format.dtypes import DType

X = rand(2, 4)


def rotary(self, positions, x):
    rates = 1.0 / 10000 ** (torch.arange(0, 8, 2, dtype=torch.float64) / 8)
    angles = torch.outer(positions, rates) * 0.1
    return x * angles.cos().float() + angles.sin().to(x.dtype)


def test_large_rotary_angles_under_fp16(baseline):
    model, inputs = Wrap(rotary), (torch.tensor([3.0, 16_000_001.0]), X)
    exported = export(model, inputs[0] * 0, X, precision="fp16")
    assert exported.graph and "aten.pow.Scalar" not in exported.ops
    assert_matches(exported, model, inputs, tolerance=2e-3)


def test_a_numpy_constant_makes_a_result_in_float64():
    table = np.linspace(0, 1, 4)
    model = Wrap(lambda self, x, y: x * torch.from_numpy(table) + 0.1 - y)
    inputs, partitioner = (X, X.double() * 1e200), vkdelegate.VulkanPartitioner()
    exported = lower(model, *inputs, route="transform", partitioner=partitioner)
    assert exported.graph and "float64, computed in full by software" in str(partitioner.report)
    assert_matches(exported, model, inputs, (X, X.double()), tolerance=0)
    with exported.load() as loaded:  # `to_device` would make float32 of such a result
        assert loaded(loaded.to_device(X), inputs[1]).dtype == torch.float64


def test_what_is_constant_or_a_lone_number_leaves_no_trace():
    def forward(self, x):
        return x * torch.arange(4, dtype=torch.float64).erf().float() * self.gain

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exported = export(Wrap(forward, gain=torch.tensor(0.3).double()), X, float64="cpu")
    assert DType.FLOAT64 not in {value.dtype for value in exported.graph.values}


def test_rounding_to_float32_is_reported_and_can_be_refused():
    model = Wrap(lambda self, x: x.double().erf().float())
    with pytest.warns(UserWarning, match=r"computed in float32.*\n  aten.erf at \w+.py"):
        assert export(model, X).graph
    with pytest.warns(UserWarning, match="float64='cpu' keeps it there"):
        assert "aten::erf.out" in export(model, X, float64="cpu").on_cpu
    with pytest.raises(vkdelegate.ExportError, match="float64 must be 'auto'"):
        export(model, X, float64=True)


def test_a_result_in_float64_is_not_rounded_unasked():
    model = Wrap(lambda self, x: x.double().erf() * 2)
    with pytest.warns(UserWarning, match="float64='gpu' allows that"):
        exported = export(model, X)
    assert_matches(exported, model, (X,), tolerance=1e-15)
    with pytest.warns(UserWarning, match="computed in float32"):
        assert export(model, X, float64="gpu").graph


def test_quantize_and_fp16_leave_it_alone():
    layers = {"narrow": torch.nn.Linear(32, 2), "wide": torch.nn.Linear(32, 2).double()}
    model = Wrap(lambda self, x: (self.narrow(x), self.wide(x.double())), **layers)
    held = export(model, rand(2, 32), quantize="int8", precision="fp16").held()
    assert (held["wide.weight"].stored_type, held["narrow.weight"].dtype) == (
        DType.FLOAT64,
        DType.INT8,
    )


def test_no_pattern_takes_float64_for_float32():
    def norm(self, x):
        x = x.double()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    assert_matches(export(Wrap(norm), X), Wrap(norm), (X,), tolerance=1e-14)
