"""Random arithmetic on `.item()`, as results and as the ends of slices, against Python's."""

import random
from dataclasses import replace

import numpy as np
import pytest

from vkdelegate import InputError
from vkdelegate.check.sketch import Sketch
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Node, Ref, Role, Value
from vkdelegate.ops import OPERATORS
from vkdelegate.runtime.delegate import Delegate
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import open_device

ARITHMETIC = ["add", "add", "sub", "sub", "mul", "floordiv", "mod", "min", "max", "neg", "abs"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
ROW = np.arange(9)


def random_graph(generator):
    """It takes a row and two numbers, checks some bounds, and returns all that it works out."""
    s = Sketch()
    rows = [s.input(ROW)]

    def number(op, *arguments):
        index = s.graph.add_value(Value(op, DType.INT64, role=Role.SCALAR))
        s.graph.nodes.append(Node(op, arguments, (index,)))
        return Ref(index)

    def any_number():
        return generator.choice([*numbers[-4:], generator.randint(-4, 4) or 5])

    numbers = [number("aten._local_scalar_dense", s.input(np.array([0]))) for _ in range(2)]
    for _ in range(3):
        for name in generator.choices(ARITHMETIC, k=3):
            operands = [any_number() for _ in range(1 if name in ("neg", "abs") else 2)]
            operands[1:] = (
                [generator.choice([-2, 2, 3])] if name in ("floordiv", "mod") else operands[1:]
            )
            numbers.append(number(f"sym.{name}", *operands))
        limit = generator.choice([("le", 7), ("gt", -7), ("ge", -3)])
        holds = number(f"sym.{limit[0]}", generator.choice(numbers), limit[1])
        s.graph.nodes.append(Node("sym.check", (holds, "it is small"), ()))
        ends = [generator.choice([None, any_number(), any_number()]) for _ in range(2)]
        operands = generator.choice(rows), 0, *ends, generator.randint(1, 2)
        rows.append(s.call("aten.slice.Tensor", *operands, gives=DType.INT64))
        numbers.append(number("aten.sym_size.int", rows[-1], 0))
    compared = [number(f"sym.{name}", any_number(), any_number()) for name in COMPARISONS]
    rows.append(s.call("aten.cat", tuple(rows[1:]), 0, gives=DType.INT64))
    outputs = [each.index for each in (*rows[1:], *numbers, *compared)]
    return replace(s.graph, outputs=outputs, checks_outputs=False)


def in_python(graph, inputs):
    functions = {
        "aten._local_scalar_dense": np.ndarray.item,
        "aten.slice.Tensor": lambda row, dim, *ends: row[slice(*ends)],
        "aten.cat": np.concatenate,
    }
    values = dict(zip(graph.inputs, inputs))

    def value(argument):
        if isinstance(argument, tuple):
            return list(map(value, argument))
        return values[argument.index] if isinstance(argument, Ref) else argument

    for node in graph.nodes:
        function = functions.get(node.op) or (
            lambda *given, op=node.op: OPERATORS[op].lower(None, *given)
        )
        values.update(zip(node.outputs, [function(*value(node.args))]))
    return [values[index] for index in graph.outputs]


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic(seed):
    generator = random.Random(seed)
    graph = random_graph(generator)
    delegate = Delegate(graph, Weights(open_device(), {}))
    for _ in range(30):
        inputs = [ROW, *(np.array([generator.randint(-8, 11)]) for _ in range(2))]
        try:
            expected = in_python(graph, inputs)
        except InputError:
            with pytest.raises(InputError, match="it is small"):
                delegate.run(inputs)
            continue
        assert [np.asarray(x).tolist() for x in delegate.run(inputs)] == [
            np.asarray(x).tolist() for x in expected
        ]
        assert not delegate.plan(inputs).executable.rest
