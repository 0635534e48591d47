"""Branches and loops for tests: torch's while exporting, and plain Python as the reference."""

import torch
from exporting import Wrap
from torch import nn
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan as torch_scan


def cond(holds, first, second, *operands):
    if torch.compiler.is_exporting():
        return torch.cond(holds, first, second, operands)
    return (first if holds else second)(*operands)


def loop(test, step, *carries):
    if torch.compiler.is_exporting():
        return tuple(torch.while_loop(test, step, carries))
    while test(*carries):
        carries = step(*carries)
    return tuple(carries)


def scan(step, carry, table):
    if torch.compiler.is_exporting():
        return torch_scan(step, carry, table)
    rows = []
    for row in table:
        carry, result = step(carry, row)
        rows.append(result)
    return carry, torch.stack(rows)


def each(function, table):
    if torch.compiler.is_exporting():
        return torch_map(function, table)
    return torch.stack([function(row) for row in table])


def guarded():
    """Its first branch is a trap unless it is taken: a bad index, a NaN and an endless loop."""

    def forward(self, x, ids):
        def taken(x, ids):
            self.count.add_(1)
            rows = torch.cat([self.table(ids), x.log()])[None, None]
            mixed = nn.functional.scaled_dot_product_attention(rows, rows * 2, rows + 1)[0, 0, 2:]
            (grown,) = loop(lambda y: y.sum() < 100, lambda y: (y * 4,), x)
            return self.mix(mixed) + grown, ids.sum()

        y, n = cond(x.min() > 0, taken, lambda x, ids: (x * torch.tensor(2.0), ids.max()), x, ids)
        return y, n, self.count.clone()

    return Wrap(forward, table=nn.Embedding(5, 4), mix=nn.Linear(4, 4), count=torch.zeros(1))


def guarded_calls():
    x, ids = torch.rand(2, 4) + 0.5, torch.tensor([4, 0])
    return [(x, ids), (-x, ids + 9), (x * 30, ids)]


def nested():
    """A loop in a branch in a scan. The loop swaps its carries, and may take no turn."""

    def forward(self, table):
        def fibonacci(a, b):
            turns = torch.zeros((), dtype=torch.int64)
            step = lambda n, a, b: (n + 1, b.clone(), a + b)  # noqa: E731
            turns, a, b = loop(lambda n, a, b: b.sum() < 9, step, turns, a.abs(), b.abs() + 1)
            return a * turns

        def step(carry, row):
            carry = cond(row[0] > 0, fibonacci, lambda a, b: self.mix(a) + b, carry, row)
            return carry.tanh(), carry * 2

        return scan(step, torch.zeros(4), table)

    return Wrap(forward, mix=nn.Linear(4, 4))


def nested_calls():
    table = torch.tensor([[0.5, 0, 0, 0], [-1, 2, 3, 4], [9, 9, 9, 9]])
    return [(table,), (-table[:2],)]
