"""A graph that no exporter would write cannot make the GPU leave its tensors."""

import numpy as np
import pytest

import vkdelegate
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Node, Ref, Value
from vkdelegate.ir import builder as builders
from vkdelegate.ir.expr import Position
from vkdelegate.ops.table import OPERATORS, Operator
from vkdelegate.ops.traits import Trait
from vkdelegate.runtime.delegate import Delegate
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import open_device


@pytest.fixture
def run(monkeypatch):
    """Runs a careless operator on 0, 1, 2, 3."""

    def run(lower):
        monkeypatch.setitem(OPERATORS, "careless", Operator("careless", lower, False, Trait.NONE))
        values = [Value(name, DType.FLOAT32, (4,)) for name in "xy"]
        graph = Graph(values, [Node("careless", (Ref(0),), (1,))], [0], [1])
        return Delegate(graph, Weights(open_device(), {})).run([np.arange(4, dtype="f")])[0]

    return run


def test_a_computed_address_stays_inside_its_tensor(run):
    def lower(builder, x):
        return builder.compute(builder.take(x, [(Position(4, 0, 1) - 1) * 1000]), x.dtype)

    assert run(lower).tolist() == [3, 0, 3, 3]


@pytest.mark.parametrize(("stride", "shift"), [(2, 0), (1, 1), (1, -1), (-1, 0)])
def test_a_view_that_leaves_its_tensor_is_refused(run, stride, shift):
    with pytest.raises(vkdelegate.Error, match=r"outside a tensor|does not fit in 32 bits"):
        run(lambda builder, x: x.restride([4], [stride], shift))


def test_a_chain_of_the_wrong_types_is_refused(run):
    with pytest.raises(vkdelegate.InternalError, match="given a float"):
        run(lambda builder, x: builder.compute(builder.take(x, [x]), x.dtype))


def test_absurd_sizes_and_endless_lowerings_are_refused(run, monkeypatch):
    def endless(builder, x):
        while True:
            builder.copy(x)

    monkeypatch.setattr(builders, "MAX_STEPS_PER_CALL", 100)
    with pytest.raises(vkdelegate.UnsupportedError, match="limit is 100 launches"):
        run(endless)
    with pytest.raises(vkdelegate.UnsupportedError, match="more than 1,099,511,627,776 elements"):
        run(lambda builder, x: builder.empty([2**30] * 2, x.dtype))


def test_any_exception_in_an_operator_asks_for_a_report(run):
    def lower(builder, x):
        raise KeyError("\x1b[2J")

    with pytest.raises(vkdelegate.InternalError, match=r"careless \(KeyError") as raised:
        run(lower)
    assert str(raised.value).isprintable()
