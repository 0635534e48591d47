"""Seeded draws of shapes, layouts and types, for property tests."""

import math
import random

import torch
from harness import rand

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)

    def chance(self, probability=0.5):
        return self.random() < probability

    def order(self, count):
        return self.sample(range(count), count)

    def shape(self, empty=True, most=3000):
        """Of rank 0 to 8."""
        rank = self.choice([0, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8])
        shape = [self.choice([1, 2, 2, 3, 4, 5, 8, 12, 33, 64]) for _ in range(rank)]
        while math.prod(shape) > most:
            dim = self.randrange(rank)
            shape[dim] = max(shape[dim] // 2, 1)
        if rank and empty and self.chance(0.1):
            shape[self.randrange(rank)] = 0
        return shape

    def broadcastable(self, shape):
        return [1 if self.chance(0.3) else size for size in shape[self.randint(0, len(shape)) :]]

    def dim(self, rank):
        return self.randrange(-max(rank, 1), max(rank, 1))

    def dims(self, rank):
        """At least one, unless the rank is 0."""
        chosen = self.sample(range(rank), self.randint(min(rank, 1), rank))
        return [dim - rank if self.chance() else dim for dim in chosen]

    def strided(self, shape, dtype):
        """A tensor, and a function that takes a view of this shape from it."""
        rank, order = len(shape), self.order(len(shape))
        stored, slices = [], []
        for size in (shape[dim] for dim in order):
            start, step = self.choice([(0, 1), (0, 1), (0, 1), (1, 1), (4, 1), (0, 2)])
            size = min(size, 1) if self.chance(0.1) else size
            stored.append(start + size * step)
            slices.append(slice(start, None, step))
        back = [order.index(dim) for dim in range(rank)]
        return rand(*stored, dtype=dtype), lambda x: x[tuple(slices)].permute(back).expand(shape)
