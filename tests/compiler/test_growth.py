"""Large graphs cost no more, node for node, than small ones."""

import sys
from itertools import combinations
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from harness import rand, record, to_array
from torch.export import graph_signature

from vkdelegate.compiler.memory_plan import plan_memory
from vkdelegate.compiler.nodes import Binding
from vkdelegate.format.dtypes import DType
from vkdelegate.ir.tensor import Storage
from vkdelegate.pytorch.compat import less_overhead


def residual(x, weights):
    for weight in weights:
        x = x + torch.relu(x @ weight)
    return x


def unrolled(x, weights):
    """Every turn's result stays alive to the end."""
    return torch.cat([x := torch.tanh(x @ weight) for weight in weights])


def lines_to_plan(function, turns):
    """Counting lines of Python, unlike timing them, gives the same figure on a busy machine."""
    x, weights, lines = rand(1, 8), rand(turns, 8, 8).unbind(), 0
    delegate = record(lambda x: function(x, weights), [x])

    def count(*event):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        delegate.plan([to_array(x)])
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("function", [residual, unrolled])
def test_planning_is_linear_in_the_nodes(function):
    _, few, many = (lines_to_plan(function, turns) for turns in (2, 30, 300))
    assert many <= 12 * few


def test_retracing_reads_the_signature_and_the_siblings_a_few_times(monkeypatch):
    layers = torch.nn.Sequential(*[torch.nn.BatchNorm1d(2) for _ in range(12)]).eval()
    program = torch.export.export(layers, (rand(3, 2),))
    readings, comparisons = Mock(wraps=graph_signature._immutable_dict), Mock(return_value=False)
    monkeypatch.setattr(graph_signature, "_immutable_dict", readings)
    monkeypatch.setattr(sys.modules["torch.export.unflatten"], "_is_call_name", comparisons)
    with less_overhead():
        retraced = program.run_decompositions({})
    assert 0 < readings.call_count < len(program.state_dict)
    assert not comparisons.called
    assert retraced.graph_signature.input_specs == program.graph_signature.input_specs


@pytest.mark.parametrize("stage_count", [1, 15, 16, 17, 256, 600])
def test_live_activations_never_share_bytes(stage_count):
    random, lives = Random(stage_count), {}
    stages = [[SimpleNamespace(bindings=[])] for _ in range(stage_count)]
    for _ in range(200):
        storage, birth = (
            Storage(DType.UINT8, 256 * random.randint(1, 9)),
            random.randrange(stage_count),
        )
        last = min(birth + random.randrange(random.choice([3, 40, 600])), stage_count - 1)
        lives[storage] = birth, last
        for stage in (birth, last):
            stages[stage][0].bindings.append(Binding(storage, 0, storage.count, True))
    plan = plan_memory(stages, 30_000)
    assert plan.peak_live_bytes <= sum(plan.arenas) <= 1.25 * plan.peak_live_bytes
    assert max(plan.arenas) <= 30_000
    for one, other in combinations(lives, 2):
        (arena, start), (other_arena, other_start) = plan.places[one], plan.places[other]
        if arena == other_arena and -one.count < start - other_start < other.count:
            assert lives[one][1] < lives[other][0] or lives[other][1] < lives[one][0]
