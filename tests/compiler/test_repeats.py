"""Planning reuses the work of earlier calls, and must tell apart those that only look alike."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, rand, record, to_array

import vkdelegate
from vkdelegate.compiler import repeats
from vkdelegate.ir.chain_code import LOAD, Instruction, View, shared_code


@pytest.mark.parametrize("half", [False, True])
def test_repeated_layers_are_lowered_once(half, monkeypatch):
    lowered, apply = [], repeats.apply
    monkeypatch.setattr(repeats, "apply", lambda *call: lowered.append(call[1]) or apply(*call))
    layers = [(rand(16, 16) / 4, rand(16), rand(16)) for _ in range(5)]

    def network(x):
        for weight, bias, gain in layers:
            x = F.layer_norm(x + F.linear(x, weight, bias), [16], gain)
        return x

    check(network, rand(8, 16), half=half)
    # Only the first layer has no norm before it.
    assert lowered.count("aten.linear") == lowered.count("fused.from_sources") == 1
    assert lowered.count("aten.native_layer_norm") == 1


def test_calls_that_differ_in_one_detail():
    def network(x, y, whole):
        aliased = x - x, x - y, y - x
        views = x[:2] + 1, x[2:] + 1, x[::2] + 1, y.t()[:2] + 1
        numbers = 1 / (x * 0.0), 1 / (x * -0.0), whole + 1, whole + 1.0
        return aliased, views, numbers, x.max(1).values, y.max(1)

    check(network, rand(4, 4), rand(4, 4), rand(4, 4, dtype=torch.int32))


def test_each_layer_packs_its_own_weight():
    first, second = rand(8, 8, 3, 3), rand(8, 8, 3, 3)
    check(lambda x: (F.conv2d(x, first), F.conv2d(x, second)), rand(1, 8, 5, 5))


def test_each_layer_reports_its_own_bad_index():
    table, good = rand(4, 4), torch.tensor([1, 2])
    delegate = record(lambda a, b: (F.embedding(a, table), F.embedding(b, table)), [good, good + 1])
    nodes = delegate.graph.nodes
    for node, layer in zip(nodes, ("first", "second"), strict=True):
        object.__setattr__(node, "layer", layer)
    with pytest.raises(vkdelegate.Error, match="in second"):
        delegate.run([to_array(good), to_array(good + 5)])


def test_a_damaged_file_leaves_no_code_for_a_sound_one():
    def code(offset):
        return shared_code((7, 3), 0, (Instruction(LOAD, True, (), View(0, offset, (3, 1))),))

    with pytest.raises(TypeError):
        code(12345.0)
    assert type(code(12345).loads[0].offset) is int
