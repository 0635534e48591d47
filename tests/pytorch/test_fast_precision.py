"""precision="fast", by every route."""

from dataclasses import replace

import pytest
import torch
from exporting import assert_matches, export, lower
from torch import nn

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.compiler import targets
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.vk.device import open_device


def layers():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 40), nn.Linear(40, 8)).eval()


def kernels_of(exported, x):
    with exported.load() as loaded, Inspector(loaded).watching() as calls:
        loaded(x)
        return [each.kernel.split()[0] for each in calls[0].executable.dispatches]


def test_the_file_is_that_of_fp16_with_a_mark_on_what_may_round():
    model, x = layers(), torch.randn(9, 64)
    plain, fast = (
        lower(model, x, partitioner=vkdelegate.VulkanPartitioner(precision=each, keep_fp32=["3"]))
        for each in ("fp16", "fast")
    )
    assert fast.graph.nodes == [replace(node, fast=node.half) for node in plain.graph.nodes]
    assert fast.graph.values == plain.graph.values
    assert {node.fast for node in fast.graph.nodes} == {False, True}
    assert not any(node.fast for node in plain.graph.nodes)


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(0)
    model, x = layers(), torch.randn(9, 64)
    return x, *(export(model, x, precision=each, quantize="int4") for each in ("fp16", "fast"))


def test_it_is_close_to_fp16(quantized, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", "portable")
    x, plain, fast = quantized
    with plain.load() as reference:
        assert_matches(fast, reference, (x,), tolerance=1e-2)
    features, kernels = open_device().target.features, kernels_of(fast, x)
    assert kernels.count("gemm_dot") == 2 * features.packed_dot
    assert ("gemm_portable.half" in kernels) == features.half_arithmetic


@pytest.mark.parametrize("target", ["baseline", "nvidia"])
def test_it_changes_nothing_without_the_features_or_with_matrix_units(quantized, target):
    x, *files = quantized
    device = targets.named(target)
    if device.features.fragment:
        device = device.with_features(packed_dot=True, half_arithmetic=True)
    plain, fast = (
        Compiler(device, each.weights).prepare(each.graph).compile([Input(tuple(x.shape))])
        for each in files
    )
    assert (fast.pipelines, fast.dispatches) == (plain.pipelines, plain.dispatches)


def test_a_result_beyond_half_is_an_error(quantized, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", "portable")
    x, _, fast = quantized
    with fast.load() as loaded, pytest.raises(vkdelegate.Error, match="beyond float16"):
        loaded(x * 1e6)


def test_verify_and_torch_compile(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", "portable")
    model, x = layers(), torch.randn(9, 64)
    assert vkdelegate.verify(model, x, precision="fast")
    compiled = torch.compile(model, backend="vkdelegate", options={"precision": "fast"})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=3e-3)
