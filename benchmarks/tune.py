"""Times every candidate tile of the matrix-product kernels on a range of layer shapes.

The tiles and their costs in `vkdelegate/format/tuning.py` come from its output:

    python -m benchmarks.tune fp16 tiles.json
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import warm_up
from vkdelegate.compiler.assembly import assemble
from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import BufferKind, BufferSpec, Executable
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import ProductTile
from vkdelegate.ir.builder import Builder, CallContext, Work
from vkdelegate.ir.expr import call
from vkdelegate.ir.tensor import Place, Storage, Tensor, ceil_div
from vkdelegate.kernels.tiles import Problem, candidates
from vkdelegate.ops.convolution import convolution
from vkdelegate.ops.matmul import product as multiply
from vkdelegate.runtime.device_tensor import upload
from vkdelegate.runtime.recording import Recording
from vkdelegate.vk.device import open_device
from vkdelegate.vk.memory import Allocation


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


# The fields of `Layer`: transformers, convolutional networks, then large batches.
LAYERS = """
    128,384,1152  128,384,384  128,1536,384  32,576,3072  64,6272,1024
    197,768,2304  197,768,768  197,768,3072  197,3072,768
    3136,64,256  3136,256,64  784,512,128  784,128,512  196,1024,256  196,256,1024
    49,2048,512  49,512,2048  12544,16,96  3136,144,24  196,384,64  49,960,160
    224,8,64,7,2  56,64,64,3  28,128,128,3  14,256,256,3  7,512,512,3
    4096,4096,4096  6304,768,3072  6304,768,768  6304,3072,768  18432,320,320  1152,1280,1280
    512,2048,2048  1024,384,1536  100352,64,256  100352,256,64  25088,128,512  25088,512,128
    6272,256,1024  6272,1024,256  1568,512,2048  1568,2048,512  224,8,64,7,2,32  56,64,64,3,1,32
    28,128,128,3,1,32  14,256,256,3,1,32  7,512,512,3,1,32  96,320,320,3,1,2  24,1280,1280,3,1,2
"""
# The fields of `ProductTile`.
COOPERATIVE = """
    256,64,64,4,1  128,64,32,2,2  128,128,64,2,4  128,128,64,2,2  128,128,32,2,2  128,64,64,4,2
    128,64,64,2,2  64,128,64,2,2  64,64,128,2,2,2  64,64,128,2,2  64,64,64,2,2  64,64,32,2,2
    64,32,32,4,1  64,32,128,2,1,4  64,32,128,2,1,2  32,64,128,1,2,2  32,32,128,2,1,4
    32,32,128,1,1,4  32,32,64,2,2  32,32,32,2,2  32,32,256,1,1,8  16,32,256,1,1,8
"""
PORTABLE = """
    128,128,16,16,16,1,1,1  128,64,16,16,8,1,1,1  64,128,16,8,16,1,1,1  64,64,16,8,16,1,1,1
    64,64,32,16,16,1,1,1  64,32,16,16,8,1,1,1  64,32,32,16,8,1,1,1  32,32,32,8,8,1,1,1
    128,128,32,16,16  128,64,16,16,8  64,64,32,16,16  64,32,32,16,8  32,32,32,16,8  16,32,64,16,8
"""
POOL_ELEMENTS = 128 << 20
ACTIVATION_ELEMENTS = 32 << 20
RUNS = 5

Option = tuple[ProductTile, int]


class Bench:
    """Each trial has weights of its own and shares its activations, as a layer in a model does."""

    def __init__(self, half: bool) -> None:
        self.half, self.device = half, open_device()
        dtype = DType.FLOAT16 if half else DType.FLOAT32
        noise = np.random.default_rng(0).standard_normal(POOL_ELEMENTS // 128, np.float32)
        memory = upload(self.device, np.tile(noise.astype(dtype.numpy), 128), dtype)._memory
        self.pool, self.output = (Storage(dtype, POOL_ELEMENTS, Place.CALLER) for _ in range(2))
        self.ends = [memory, self.device.memory.allocate(memory.size)]
        self.arena = self.device.memory.allocate(1 << 30)

    def forcing(self, tile: ProductTile, splits: int) -> Target:
        """The device's target, with no other choice."""
        only = {"cooperative_tiles" if self.half else "portable_tiles": (tile,)}
        return self.device.target.with_tuning(splits=(splits,), **only)

    def options(self, layer: Layer) -> Iterator[Option]:
        problem, tuning = layer.problem, self.device.target.tuning
        tiles = [ProductTile(*row) for row in _rows(COOPERATIVE if self.half else PORTABLE)]
        for tile, splits in product(tiles, tuning.splits):
            groups, steps = problem.tile_count(tile) * splits, ceil_div(problem.k, tile.k * splits)
            is_wasteful = groups > 32 * tuning.cores and tile.m * tile.n < 64 * 32
            may_split = steps > 1 and groups <= 2 * tuning.cores
            runs = candidates(self.forcing(tile, splits), self.half, False)
            if runs and not is_wasteful and (splits == 1 or may_split):
                yield tile, splits

    def executable(self, layer: Layer, options: Iterable[Option]) -> Executable:
        work, size = Work(), layer.outputs * layer.problem.k
        for trial, option in enumerate(options):
            builder = Builder(self.forcing(*option), work, CallContext(self.half), str(trial))
            start = ACTIVATION_ELEMENTS + trial * size % (POOL_ELEMENTS // 2)
            y = self._product(builder, layer, start)
            biased = y + self.tensor(0, layer.outputs)
            if not layer.kernel:  # most of these end in a residual, or in a costly activation
                biased += self.tensor(ACTIVATION_ELEMENTS, *y.shape)
            builder.write(Tensor(self.output, DType.FLOAT32, y.shape), call("maximum", biased, 0.0))
        ends = [Tensor(each, each.dtype, (each.count,)) for each in (self.pool, self.output)]
        return assemble(ComputeGraph(self.device.target, work, ends), {})

    def _product(self, builder: Builder, layer: Layer, start: int) -> Tensor:
        rows, inputs, outputs, kernel, stride, batch = layer
        if not kernel:
            weight = self.tensor(start, outputs, inputs)
            return multiply(builder, self.tensor(0, rows, inputs), weight.transpose())
        x = self.tensor(0, batch, rows, rows, inputs).move(-1, 1)
        weight = self.tensor(start, outputs, kernel, kernel, inputs).move(-1, 1)
        geometry = [stride], [kernel // 2], [1], False, [0], 1
        return convolution(builder, x, weight, None, *geometry).move(1, -1)

    def tensor(self, start: int, *shape: int) -> Tensor:
        whole = Tensor(self.pool, DType.FLOAT32, (POOL_ELEMENTS,))
        return whole.narrow(0, start, prod(shape)).unflatten(0, shape)

    def microseconds(self, executables: list[Executable]) -> Iterator[Counter[str]]:
        """Each one's time by layer. All is recorded first: a GPU that waits clocks down."""
        self.device.pipelines.get(pipeline for each in executables for pipeline in each.pipelines)
        recordings = [
            Recording(self.device, each, partial(self._memory_of, each), timed=True)
            for each in executables
        ]
        warm_up(recordings[0].run)
        runs = [[each.run() or each.seconds() for _ in range(RUNS)] for each in recordings]
        for executable, seconds in zip(executables, runs, strict=True):
            times = Counter[str]()
            for dispatch, median in zip(
                executable.dispatches, np.median(seconds, axis=0), strict=True
            ):
                times[dispatch.layer] += median * 1e6
            yield times

    def _memory_of(self, executable: Executable, number: int, buffer: BufferSpec) -> Allocation:
        if buffer.kind is BufferKind.ARENA:
            return self.arena
        return self.ends[[port.buffer for port in executable.inputs].index(number)]


def _rows(table: str) -> list[list[int]]:
    return [[int(field) for field in row.split(",")] for row in table.split()]


def main(precision: str, path: str) -> None:
    bench = Bench(precision == "fp16")
    layers = [Layer(*row) for row in _rows(LAYERS)]
    trials = {layer: list(bench.options(layer)) for layer in layers}
    executables = [bench.executable(layer, options) for layer, options in trials.items()]
    results = []
    for (layer, options), times in zip(
        trials.items(), bench.microseconds(executables), strict=True
    ):
        timed = sorted(
            (times[str(trial)], astuple(tile), splits)
            for trial, (tile, splits) in enumerate(options)
        )
        results += [(layer, layer.problem, tile, splits, time) for time, tile, splits in timed]
        best = [f"{time:.1f} {','.join(map(str, tile))}/{splits}" for time, tile, splits in timed]
        print(tuple(layer), *best[:3], sep="  ")
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
