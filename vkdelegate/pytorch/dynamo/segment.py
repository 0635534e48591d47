"""A pure graph that runs on the GPU, exported when a call first needs it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.export import Dim
from torch.utils._python_dispatch import _disable_current_modes

from vkdelegate.api.model import Model
from vkdelegate.backend import calls
from vkdelegate.backend.constants import returned
from vkdelegate.errors import ExportError, InputError
from vkdelegate.pytorch.dynamo.weights import Snapshot, snapshot
from vkdelegate.runtime.device_tensor import DeviceTensor

Load = Callable[[fx.GraphModule, tuple[Any, ...], Any], Model]  # takes `export`'s dynamic_shapes

aten = torch.ops.aten

_MOST_PROGRAMS = 32
_LARGE = 1 << 20
_RESIDENT = {theirs for theirs, ours in calls.DTYPES.items() if not ours.is_composite}


class Segment(torch.nn.Module):
    """Weights start as constants of the program, which lets the GPU pack and fold them. One that
    changes becomes an input instead, and from then on a change costs only its upload."""

    def __init__(
        self, module: fx.GraphModule, weights: Sequence[int], *, load: Load, freeze: bool
    ) -> None:
        super().__init__()
        self._module, self._load, self._freeze = module, load, freeze
        self._fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        self._layouts = [_Layout(node.meta["val"]) for node in returned(module.graph)]
        self._weights = [at for at in weights if _has_fixed_shape(self._fakes[at])]
        self._numbers = [at for at, x in enumerate(self._fakes) if not torch.is_tensor(x)]
        self._constants: dict[int, weakref.ref[Snapshot]] | None = None
        self._has_changed = False
        self._programs: list[_Program] = []  # the newest comes first
        self._lock = threading.Lock()

    def forward(self, *args: Any) -> list[torch.Tensor]:
        with self._lock:
            snapshots = {at: snapshot(args[at], freeze=self._freeze) for at in self._weights}
            results = self._run(args, snapshots)
        return [layout.arrange(result) for layout, result in zip(self._layouts, results)]

    def _run(self, args: Sequence[Any], snapshots: dict[int, Snapshot]) -> Any:
        constants = self._choose_constants(snapshots)
        # A trace holds for no other float, and takes an integer that varies to be at least 2.
        fixed = {at: repr(args[at]) for at in self._numbers if not _may_vary(args[at])}
        sizes = tuple(getattr(x, "shape", x) for x in args)
        fitting = [program for program in self._programs if program.fixed == fixed]
        for program in fitting:
            if sizes in program.sizes:
                return program.run(args, snapshots)
        for program in fitting:
            with suppress(InputError):  # export may have assumed more of sizes than Dynamo did
                results = program.run(args, snapshots)
                program.sizes.add(sizes)
                return results
        program = self._export(args, constants, fixed)
        program.sizes.add(sizes)
        self._programs[:] = [program, *self._programs[: _MOST_PROGRAMS - 1]]
        return program.run(args, snapshots)

    def _choose_constants(self, snapshots: dict[int, Snapshot]) -> Sequence[int]:
        """Drops those that have changed, and all at the second time, so there is no third."""
        if self._constants is None:
            programs = self._programs  # which are freed as soon as one of their weights is
            self._constants = {
                at: weakref.ref(each, lambda _: programs.clear())
                for at, each in snapshots.items()
                if each.is_first
            }
        same = {at: known for at, known in self._constants.items() if known() is snapshots[at]}
        if len(same) < len(self._constants):
            self._constants, self._has_changed = {} if self._has_changed else same, True
            self._programs.clear()
        return list(self._constants)

    def _export(
        self, args: Sequence[Any], constants: Sequence[int], fixed: dict[int, str]
    ) -> _Program:
        # AOTAutograd watches the first call through a dispatch mode, which would break the trace.
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            module, passed = _specialize(self._module, args, constants, fixed)
            inputs = tuple(_example(args[at]) for at in passed)
            shapes = tuple(_dynamic_shape(self._fakes[at]) for at in passed)
            if any(shapes):
                with suppress(ExportError):  # some operators export only with fixed sizes
                    return _Program(self._load(module, inputs, shapes), passed, fixed)
            return _Program(self._load(module, inputs, None), passed, fixed)


class _Program:
    def __init__(self, model: Model, passed: list[int], fixed: dict[int, str]) -> None:
        self._model, self._passed, self.fixed = model, passed, fixed
        self.sizes: set[Hashable] = set()  # those that it is known to take

    def run(self, args: Sequence[Any], snapshots: Mapping[int, Snapshot]) -> Any:
        inputs = [
            snapshots[at].on_device(args[at], self._model)
            if at in snapshots and args[at].dtype in _RESIDENT
            else args[at]
            for at in self._passed
        ]
        return self._model(*inputs)


class _Layout:
    """The type and the order in memory that eager gives a result."""

    def __init__(self, fake: torch.Tensor) -> None:
        self._dtype = fake.dtype
        sizes, strides = ([_estimate(n) for n in each] for each in (fake.shape, fake.stride()))
        self._order = sorted(range(fake.dim()), key=lambda dim: (-strides[dim], sizes[dim] == 1))
        self._strides = fake.stride() if _is_static(fake) else None

    def arrange(self, result: Any) -> torch.Tensor:
        """Always a copy: a tensor in NumPy's memory could not be resized."""
        if isinstance(result, DeviceTensor):
            result = result.numpy()
        result = torch.as_tensor(result)
        if self._strides is None:
            return torch.empty_permuted(result.shape, self._order, dtype=self._dtype).copy_(result)
        return torch.empty_strided(result.shape, self._strides, dtype=self._dtype).copy_(result)


def _specialize(
    module: fx.GraphModule, args: Sequence[Any], constants: Sequence[int], fixed: Mapping[int, str]
) -> tuple[fx.GraphModule, list[int]]:
    """The graph with its constants inside, and the positions of the inputs that remain."""
    placeholders = module.graph.find_nodes(op="placeholder")
    fakes = [node.meta["val"] for node in placeholders]
    dims = {
        size.node.expr: (placeholders[at], dim)
        for at, fake in enumerate(fakes)
        for dim, size in enumerate(getattr(fake, "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    # A size is read from a tensor that has it, or export would not know that the two are equal.
    sizes = {
        at: dims[fake.node.expr]
        for at, fake in enumerate(fakes)
        if isinstance(fake, torch.SymInt) and fake.node.expr in dims
    }
    inside = {*constants, *fixed, *sizes}
    passed = [at for at in range(len(args)) if at not in inside]

    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {
        placeholders[at]: graph.placeholder(placeholders[at].name) for at in passed
    }
    held = {n.target: getattr(module, n.target) for n in module.graph.find_nodes(op="get_attr")}
    for at in constants:
        weight = args[at].detach().resolve_conj().contiguous()
        is_parameter = isinstance(args[at], torch.nn.Parameter)
        held[f"weight{at}"] = torch.nn.Parameter(weight, False) if is_parameter else weight
        copies[placeholders[at]] = graph.get_attr(f"weight{at}")
    for at, (tensor, dim) in sizes.items():
        size = graph.call_function(aten.sym_size.int, (copies[tensor], dim))
        copies[placeholders[at]] = size
    copies |= {placeholders[at]: args[at] for at in fixed}
    results: Any = graph.graph_copy(module.graph, copies)
    graph.output(tuple(results))
    for node in graph.nodes:
        node.meta = {key: node.meta[key] for key in ("stack_trace",) if key in node.meta}
    return fx.GraphModule(held, graph), passed


def _example(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


def _dynamic_shape(fake: Any) -> Any:
    if not torch.is_tensor(fake):
        return Dim.AUTO
    return {dim: Dim.AUTO for dim, size in enumerate(fake.shape) if _is_symbolic(size)} or None


def _has_fixed_shape(fake: Any) -> bool:
    return torch.is_tensor(fake) and not any(map(_is_symbolic, fake.shape))


def _may_vary(number: Any) -> bool:
    return type(number) is int and number >= 2


def _is_static(fake: torch.Tensor) -> bool:
    return all(isinstance(n, int) for n in (*fake.shape, *fake.stride()))


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _estimate(size: Any) -> int:
    """Good for comparing strides. Unlike `int()`, this adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _LARGE)))
