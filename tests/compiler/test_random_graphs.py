"""Short random graphs that mix families. What they mostly test is fusion."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from drawing import Draw
from harness import check, rand

MOST_ELEMENTS = 40_000


class RandomGraph:
    """Each method named in `KINDS` draws a function of `x`, with any further values it takes.

    All functions are continuous, so that rounding cannot flip a choice.
    """

    KINDS = (
        *("unary", "binary", "binary", "binary", "choose", "permute", "permute", "slice", "expand"),
        *("reshape", "reshape", "reduce", "matmul", "normalize", "cat", "gather", "scan"),
    )

    def __init__(self, seed):
        self.draw = draw = Draw(seed)
        self.values, self.input_places, self.steps = [], [], []
        latest = self.new_input(draw.shape(empty=False, most=draw.choice([200, 3000, 20_000])))
        for _ in range(draw.randint(4, 12)):
            first = latest if draw.chance(0.8) else draw.randrange(len(self.values))
            x = self.values[first]
            kind = draw.choice(self.KINDS if x.dim() else ("unary", "binary", "expand"))
            function, *others = getattr(self, kind)(x)
            operands = [first, *others]
            result = function(*[self.values[place] for place in operands])
            if result.numel() <= MOST_ELEMENTS and result.dim() <= 8:
                latest = len(self.values)
                self.values.append(result)
                self.steps.append((latest, function, operands))
        self.outputs = sorted({latest, draw.randrange(len(self.values))})
        self.inputs = [self.values[place] for place in self.input_places]

    def __call__(self, *inputs):
        values = dict(zip(self.input_places, inputs, strict=True))
        for place, function, operands in self.steps:
            values[place] = function(*[values[operand] for operand in operands])
        return [values[place] for place in self.outputs]

    def new_input(self, shape, dtype=torch.float32):
        self.input_places.append(len(self.values))
        self.values.append(rand(*shape, dtype=dtype))
        return self.input_places[-1]

    def partner(self, x):
        """An earlier value that broadcasts to `x`, or a new input that does."""
        fitting = [
            place
            for place, value in enumerate(self.values)
            if value is not x
            and value.dim() <= x.dim()
            and all(a in (1, b) for a, b in zip(value.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self.draw.chance(0.7):
            return self.draw.choice(fitting)
        return self.new_input(self.draw.broadcastable(x.shape))

    def unary(self, x):
        return [
            self.draw.choice([torch.tanh, F.gelu, torch.relu, torch.cos, lambda x: 1 - x * 0.7])
        ]

    def binary(self, x):
        return self.draw.choice([operator.add, operator.mul, torch.maximum]), self.partner(x)

    def choose(self, x):
        shape = self.draw.broadcastable(x.shape)
        mask, size = rand(*shape, dtype=torch.bool), x.shape[-1]
        return (lambda x, y: torch.where(mask | (torch.arange(size) % 3 == 1), x, y)), self.partner(
            x
        )

    def permute(self, x):
        order = self.draw.order(x.dim())
        return [lambda x: x.permute(order)]

    def slice(self, x):
        dim = self.draw.randrange(x.dim())
        start, end = sorted(self.draw.sample(range(x.shape[dim] + 1), 2))
        chosen = self.draw.choice([start, slice(start, end), slice(start, None, 2), slice(end)])
        return [lambda x: x[(*[slice(None)] * dim, chosen)]]

    def expand(self, x):
        dim, shape = self.draw.randint(0, x.dim()), list(x.shape)
        shape.insert(dim, self.draw.choice([2, 3, 4, 16]))
        return [lambda x: x.unsqueeze(dim).expand(shape)]

    def reshape(self, x):
        shape, left = [], x.numel()
        for _ in range(self.draw.randint(0, 3)):
            shape.append(self.draw.choice([size for size in range(1, 65) if left % size == 0]))
            left //= shape[-1]
        shape.insert(self.draw.randint(0, len(shape)), left)
        return [lambda x: x.reshape(shape)]

    def reduce(self, x):
        dims, keep = self.draw.dims(x.dim())[:2], self.draw.chance(0.7)
        function = self.draw.choice([torch.amax, torch.logsumexp, lambda x, *to: x.abs().mean(*to)])
        return [lambda x: function(x, dims, keep)]

    def matmul(self, x):
        inner, columns = x.shape[-1], self.draw.choice([1, 4, 7, 32])
        batch = self.draw.broadcastable(x.shape[:-2])
        if inner * columns * math.prod(batch) > MOST_ELEMENTS:
            return self.unary(x)
        return (lambda x, y: x @ y / inner**0.5), self.new_input([*batch, inner, columns])

    def normalize(self, x):
        dim = self.draw.dim(x.dim())
        return [self.draw.choice([lambda x: x.softmax(dim), lambda x: F.rms_norm(x, x.shape[-1:])])]

    def cat(self, x):
        dim = self.draw.dim(x.dim())
        return (lambda x, y: torch.cat([x, y.expand_as(x)], dim)), self.partner(x)

    def gather(self, x):
        dim = self.draw.dim(x.dim())
        index = torch.randint(x.shape[dim], (self.draw.choice([1, 4, 5]),))
        return [lambda x: x.index_select(dim, index)]

    def scan(self, x):
        dim = self.draw.dim(x.dim())
        return [lambda x: x.cumsum(dim) / x.shape[dim] ** 0.5]


@pytest.mark.parametrize("seed", range(24))
def test_random_graph(seed):
    graph = RandomGraph(seed)
    check(graph, *graph.inputs, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(24, 36))
def test_random_graph_with_four_bindings(baseline, seed):
    graph = RandomGraph(seed)
    check(graph, *graph.inputs, tolerance=1e-4)
