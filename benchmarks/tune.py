"""Times every candidate tile of the matrix-product kernels on a range of layer shapes.

The tables and the cost model in `vkdelegate/kernels/tiles.py` come from its output:

    python -m benchmarks.tune fp16 tiles.json
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from vkdelegate.format.dtypes import DType
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.expr import call
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Place, Storage, Tensor, ceil_div
from vkdelegate.kernels import tiles
from vkdelegate.kernels.tiles import Problem, Tile
from vkdelegate.ops.convolution import convolution
from vkdelegate.ops.matmul import product as multiply
from vkdelegate.runtime.compute_graph import ComputeGraph
from vkdelegate.runtime.device_tensor import upload
from vkdelegate.runtime.vk.device import open_device


class Layer(NamedTuple):
    """A linear layer has `rows` rows. A convolution has images of `rows` by `rows`."""

    rows: int
    inputs: int
    outputs: int
    kernel: int = 0
    stride: int = 1
    batch: int = 1

    @property
    def problem(self) -> Problem:
        if not self.kernel:
            return Problem(1, self.rows, self.outputs, self.inputs)
        pixels = self.batch * ceil_div(self.rows, self.stride) ** 2
        return Problem(1, pixels, self.outputs, self.inputs * self.kernel**2)


LINEAR = [
    *[(128, 384, 1152), (128, 384, 384), (128, 1536, 384), (32, 576, 3072), (64, 6272, 1024)],
    *[(197, 768, 2304), (197, 768, 768), (197, 768, 3072), (197, 3072, 768)],
    *[(3136, 64, 256), (3136, 256, 64), (784, 512, 128), (784, 128, 512), (196, 1024, 256)],
    *[(196, 256, 1024), (49, 2048, 512), (49, 512, 2048), (12544, 16, 96), (3136, 144, 24)],
    *[(196, 384, 64), (49, 960, 160), (4096, 4096, 4096), (6304, 768, 3072), (100352, 64, 256)],
]
CONVOLUTIONS = [
    *[(224, 8, 64, 7, 2), (56, 64, 64, 3), (28, 128, 128, 3), (14, 256, 256, 3), (7, 512, 512, 3)],
    *[(28, 16, 32, 3, 1, 64), (33, 1288, 1284, 3, 2, 2), (28, 128, 128, 3, 1, 32)],
]
LAYERS = [Layer(*sizes) for sizes in LINEAR + CONVOLUTIONS]

COOPERATIVE = [
    *[Tile(128, 128, 32, *grid, 1, 2) for grid in [(2, 2), (2, 4), (4, 2)]],
    *[Tile(128, 128, 64, *grid) for grid in [(2, 2), (2, 4), (4, 2)]],
    *[Tile(128, 256, 32, 2, 4), Tile(256, 128, 32, 4, 2), Tile(128, 128, 32, 2, 2, 1, 2, 2)],
    *[Tile(128, 64, 32, 2, 2, 1, 2), Tile(128, 64, 64, 2, 2), Tile(128, 64, 64, 4, 2)],
    *[Tile(64, 128, 64, 2, 4), Tile(64, 128, 64, 2, 2, 2, 1, 2), Tile(128, 32, 32, 4, 1, 1, 2)],
    *[
        Tile(64, 32, 32, 4, 1),
        Tile(64, 64, 32, 2, 2),
        Tile(32, 32, 32, 2, 2),
        Tile(32, 32, 64, 2, 2),
    ],
    *[
        tile._replace(prefetch=prefetch)
        for prefetch in (1, 2, 3)
        for tile in [
            *[
                Tile(64, 64, 64, 2, 2, 1, 2),
                Tile(64, 64, 64, 2, 2, 2, 2),
                Tile(64, 64, 128, 2, 2, 2),
            ],
            *[Tile(32, 64, 128, 1, 2, 4), Tile(64, 32, 128, 2, 1, 4), Tile(32, 64, 64, 2, 2, 2, 2)],
            *[
                Tile(32, 32, 128, 2, 1, 4, 2),
                Tile(32, 32, 256, 1, 1, 8),
                Tile(16, 32, 256, 1, 1, 8),
            ],
            *[
                Tile(16, 16, 256, 1, 1, 8, 2),
                Tile(16, 32, 128, 1, 2, 2, 2),
                Tile(64, 64, 128, 2, 2, 4),
            ],
        ]
    ],
]
PORTABLE = [
    *[Tile(128, 128, k, 16, 16) for k in (8, 16, 32)],
    *[
        Tile(128, 64, 16, 16, 8),
        Tile(128, 64, 16, 16, 16),
        Tile(64, 64, 16, 8, 16),
        Tile(64, 64, 16, 16, 8),
    ],
    *[
        Tile(64, 64, 32, 16, 16),
        Tile(64, 32, 32, 16, 8),
        Tile(32, 64, 32, 8, 16),
        Tile(32, 32, 32, 16, 8),
    ],
    *[
        Tile(32, 32, 32, 8, 8),
        Tile(32, 32, 64, 32, 8),
        Tile(16, 32, 64, 16, 8),
        Tile(32, 32, 16, 16, 8),
    ],
]
REPEATS = 4
POOL_ELEMENTS = 96 << 20


class Bench:
    """Weights come from device memory and activations from the cache, as inside a model."""

    def __init__(self, half: bool) -> None:
        self.half, self.device = half, open_device()
        dtype = DType.FLOAT16 if half else DType.FLOAT32
        noise = np.random.default_rng(0).standard_normal(POOL_ELEMENTS // 16, np.float32)
        memory = upload(self.device, np.tile(noise.astype(dtype.numpy), 16), dtype)._memory
        self.pool = Tensor(
            Storage(dtype, POOL_ELEMENTS, Place.CALLER), DType.FLOAT32, (POOL_ELEMENTS,)
        )
        self.output = Storage(dtype, POOL_ELEMENTS, Place.CALLER)
        self.addresses = {
            self.pool.storage: (memory, 0),
            self.output: (self.device.memory.allocate(memory.size), 0),
        }
        self.arenas = [self.device.memory.allocate(1 << 30)]

    def options(self, layer: Layer) -> Iterator[tuple[Tile, int]]:
        problem, features = layer.problem, self.device.features
        for tile, splits in product(tiles.candidates(features, self.half, False), (1, 2, 4, 8, 16)):
            groups = tile.count(problem) * splits
            wasteful = groups > 64 * features.cores and tile.m * tile.n < 64 * 64
            if not wasteful and (
                splits == 1 or (2 * splits * tile.k <= problem.k and groups <= 4 * features.cores)
            ):
                yield tile, splits

    def steps(self, layer: Layer, option: tuple[Tile, int], repeats: int) -> list[Step]:
        builder = Builder(self.device.features)
        builder.half, builder.layer = self.half, "evict"
        builder.write(
            Tensor(self.output, DType.FLOAT32, (32 << 20,)), self.pool.narrow(0, 64 << 20, 32 << 20)
        )
        size = (layer.rows, layer.rows) if layer.kernel else (layer.rows,)
        x = self._slice(0, (layer.batch, *size, layer.inputs))
        with patch.object(tiles, "choose", lambda *_: option):
            for repeat in range(repeats):
                builder.layer = str(repeat)
                start = (16 << 20) + repeat * layer.outputs * layer.problem.k
                if layer.kernel:
                    weight = self._slice(
                        start, (layer.outputs, layer.kernel, layer.kernel, layer.inputs)
                    )
                    geometry = [layer.stride], [layer.kernel // 2], [1], False, [0], 1
                    y = convolution(
                        builder, x.move(-1, 1), weight.move(-1, 1), None, *geometry
                    ).move(1, -1)
                else:
                    y = multiply(
                        builder, x, self._slice(start, (layer.outputs, layer.inputs)).transpose()
                    )
                biased = y + self._slice(0, (layer.outputs,))
                builder.write(
                    Tensor(self.output, DType.FLOAT32, y.shape), call("maximum", biased, 0.0)
                )
        return builder.steps

    def _slice(self, start: int, shape: tuple[int, ...]) -> Tensor:
        return self.pool.narrow(0, start, prod(shape)).unflatten(0, shape)

    def microseconds(self, steps: list[Step]) -> float:
        graph = ComputeGraph(self.device.features, steps)
        submissions = graph.record(self.device, self.arenas, self.addresses, timed=True)
        layers = [node.step.layer for node in graph.nodes]
        totals = []
        for _ in range(3):
            for commands in submissions:
                commands.run()
            seconds = [each for commands in submissions for each in commands.wave_seconds()]
            totals.append(
                sum(each for name, each in zip(layers, seconds) if name not in ("evict", "0"))
            )
        return float(np.median(totals)) / (REPEATS - 1) * 1e6


def main(precision: str, path: str) -> None:
    tiles.COOPERATIVE_TILES, tiles.PORTABLE_TILES = tuple(COOPERATIVE), tuple(PORTABLE)
    bench = Bench(precision == "fp16")
    trials = [(layer, option) for layer in LAYERS for option in bench.options(layer)]
    started = time.perf_counter()
    # Asking for all pipelines at once compiles them side by side.
    distinct = {
        (layer[1:5] if layer.kernel else (), tile, splits > 1): (layer, (tile, splits))
        for layer, (tile, splits) in trials
    }
    graphs = [
        ComputeGraph(bench.device.features, bench.steps(*trial, 1)) for trial in distinct.values()
    ]
    keys = [node.pipeline_key for graph in graphs for node in graph.nodes]
    bench.device.pipelines.get(keys)
    print(
        f"{len(trials)} trials, {len(set(keys))} pipelines in {time.perf_counter() - started:.0f} s"
    )

    results = []
    for layer in LAYERS:
        times = {
            option: bench.microseconds(bench.steps(layer, option, REPEATS))
            for each, option in trials
            if each == layer
        }
        results += [(layer, layer.problem, *option, taken) for option, taken in times.items()]
        best = [
            f"{times[each]:.1f} {tuple(each[0])}/{each[1]}".replace(", ", ",")
            for each in sorted(times, key=times.__getitem__)[:3]
        ]
        print(tuple(layer), *best, sep="  ")
        Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
