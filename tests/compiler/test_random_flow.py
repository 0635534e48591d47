"""Seeded graphs of nested branches and loops, against NumPy."""

import os
import random
from contextlib import closing

import numpy as np
import pytest

from vkdelegate.check.sketch import Sketch
from vkdelegate.format import flow
from vkdelegate.format.dtypes import DType
from vkdelegate.runtime.delegate import Delegate
from vkdelegate.runtime.weights import Weights
from vkdelegate.vk.device import open_device

FLOAT, BOOL, INT = DType.FLOAT32, DType.BOOL, DType.INT64


class Program:
    """Each method adds nodes over 4x4 matrices, and returns their values with NumPy's function."""

    def __init__(self, seed):
        self.s, self.rng = Sketch(), random.Random(seed)
        self.matrix = self.s.floats(4, 4, scale=0.5)
        self.weight = self.s.weight(self.matrix)

    def block(self, refs, depth):
        """From two matrices to two, which may be those it was given."""
        refs, steps = list(refs), []
        for _ in range(self.rng.randint(1, 3)):
            picks = [self.rng.randrange(len(refs)) for _ in range(2)]
            kinds = [self.plain] * 2 + [self.cond, self.scan, self.loop] * (depth > 0)
            made, function = self.rng.choice(kinds)([refs[at] for at in picks], depth - 1)
            refs += made
            steps.append((function, picks))
        ends = self.rng.sample([len(refs) - 1, self.rng.randrange(len(refs))], 2)

        def run(*values):
            values = list(values)
            for function, picks in steps:
                values += function(*(values[at] for at in picks))
            return [values[at] for at in ends]

        return [refs[at] for at in ends], run

    def plain(self, refs, depth):
        call, (a, b), w = self.s.call, refs, self.matrix
        make, function = self.rng.choice(
            [
                (
                    lambda: call("aten.sin", call("aten.add.Tensor", a, b, 1)),
                    lambda a, b: np.sin(a + b),
                ),
                (lambda: call("aten.permute", a, (1, 0)), lambda a, b: a.T),
                (lambda: call("aten.mm", a, self.weight), lambda a, b: a @ w),
                (
                    lambda: call("aten.slice.Tensor", call("aten.cat", (a, b), 0), 0, 1, 5, 1),
                    lambda a, b: np.concatenate([a, b])[1:5],
                ),
                (
                    lambda: call("aten.addmm", b, a, self.weight, 1, 1),
                    lambda a, b: b + a @ w,
                ),
            ]
        )
        return [make()], lambda a, b: [function(a, b)]

    def enter(self, whole, rows=(), types=(FLOAT, FLOAT)):
        return self.s.call_for_many(flow.ENTER, tuple(whole), tuple(rows), gives=[BOOL, *types])

    def cond(self, refs, depth):
        total = self.s.call("aten.sum.dim_IntList", refs[0], (0, 1), False, None)
        holds, arguments, runs = self.s.call("aten.gt.Scalar", total, 0, gives=BOOL), [], []
        for _ in range(2):
            body, *inside = self.enter(refs)
            results, run = self.block(inside, depth)
            arguments += [body, tuple(results)]
            runs.append(run)
        made = self.s.call_for_many(flow.COND, holds, *arguments, gives=[FLOAT] * 2)
        return made, lambda a, b: runs[not a.sum() > 0](a, b)

    def scan(self, refs, depth):
        body, carry, row = self.enter(refs[:1], refs[1:])
        (carry, y), run = self.block([carry, self.s.call("aten.expand", row, (4, 4), False)], depth)
        results = carry, self.s.call("aten.select.int", y, 1, 2)

        def function(carry, table):
            rows = []
            for row in table:
                carry, y = run(carry, np.tile(row, (4, 1)))
                rows.append(y[:, 2])
            return [carry, np.stack(rows)]

        return self.s.call_for_many(flow.SCAN, body, results, 1, gives=[FLOAT] * 2), function

    def loop(self, refs, depth):
        call, turns, types = self.s.call, self.rng.randint(0, 2), [FLOAT, FLOAT, INT]
        left = self.s.input(np.array([turns]))
        body, *inside, count = self.enter([*refs, left], types=types)
        results, run = self.block(inside, depth)
        count = call("aten.sub.Tensor", count, 1, 1, gives=INT)
        first, again = (call("aten.gt.Scalar", n, 0, gives=BOOL) for n in (left, count))
        arguments = first, body, (*results, count, again), 2, self.rng.random() < 0.7

        def function(*carries):
            for _ in range(turns):
                carries = run(*carries)
            return list(carries)

        return self.s.call_for_many(flow.WHILE, *arguments, gives=types)[:2], function


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
def test_they_give_what_numpy_gives(seed, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", ("baseline", "all")[seed % 2])
    program = Program(seed)
    s, values = program.s, [program.s.floats(4, 4) for _ in range(2)]
    kind = (program.cond, program.scan, program.loop)[seed % 3]
    results, run = kind([*map(s.input, values)], depth=2)
    for result, expected in zip(results, run(*values)):
        s.expect(result, expected, tolerance=1e-3)
    with (
        closing(Weights(open_device(), s.data)) as weights,
        closing(Delegate(s.graph, weights)) as d,
    ):
        found = d.run(s.inputs)
    assert [answer.mismatch(each) for answer, each in zip(s.answers, found)] == ["", ""]
