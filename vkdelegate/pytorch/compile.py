"""The backend of `torch.compile(model, backend="vkdelegate")`, for inference.

Dynamo passes weights as arguments. They are exported as constants, so that they stay on the GPU,
and the graph is exported again when they change.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from vkdelegate.api.model import load
from vkdelegate.errors import ExportError, UnsupportedError
from vkdelegate.pytorch.compat import repaired_shapes
from vkdelegate.pytorch.export import export
from vkdelegate.runtime.conversion import unwrap

_OPTIONS = ("precision", "device", "allow", "block")
_MOST_VARIANTS = 32
_SAMPLES = 16  # per weight; a write through `.data` shows only in the elements


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` takes `precision`, `allow` and `block` as `export` does, and `load`'s `device`."""
    options = dict(options or {})
    if unknown := [*(options.keys() - _OPTIONS), *([f"mode={mode}"] if mode else [])]:
        raise ExportError(f"Unknown option {unknown[0]!r}. The options are {', '.join(_OPTIONS)}.")
    placeholders = graph.graph.find_nodes(op="placeholder")
    weights = {
        position
        for position, (node, example) in enumerate(zip(placeholders, example_inputs))
        if isinstance(example, torch.nn.Parameter)
        or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    }
    return _Compiled(graph, weights, options)


class _Compiled:
    """One graph, with a variant for each set of shapes, numbers and weights that it meets."""

    def __init__(
        self, graph: torch.fx.GraphModule, weights: set[int], options: dict[str, Any]
    ) -> None:
        self._graph, self._weights, self._options = graph, weights, options
        self._variants: OrderedDict[Hashable, _Variant] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args):
            return _WithoutGradient.apply(self, *args)  # type: ignore[no-untyped-call]
        key = tuple(
            (x.shape, x.dtype, (x.data_ptr(), x.stride()) if position in self._weights else None)
            if isinstance(x, torch.Tensor)
            else repr(x)
            for position, x in enumerate(args)
        )
        with self._lock:
            variant = self._variants.pop(key, None)
            if variant is None or variant.is_stale():
                variant = _Variant(self._graph, args, self._weights, dict(self._options))
            self._variants[key] = variant
            if len(self._variants) > _MOST_VARIANTS:
                self._variants.popitem(last=False)
        return variant(args)


class _Variant:
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        args: Sequence[Any],
        weights: set[int],
        options: dict[str, Any],
    ) -> None:
        if any(isinstance(x, torch.Tensor) and x.device.type != "cpu" for x in args):
            raise UnsupportedError("vkdelegate takes CPU tensors. Move the model and its inputs.")
        closure, program = _trace(graph, args, weights)
        # What the graph writes to must be passed in, so that the caller's copy changes too.
        changed = program.run_decompositions({}).graph_signature.buffers_to_mutate.values()
        if written := {int(name.removeprefix("weight")) for name in changed}:
            closure, program = _trace(graph, args, weights - written)
        self._passed = closure.passed
        self._held = [args[position] for position in closure.held]
        self._samples = [_sample(weight) for weight in self._held]
        self._stamp = self._current_stamp()
        device = options.pop("device", None)
        self._model = load(export(program, **options) or b"", device=device)

    def __call__(self, args: Sequence[Any]) -> Any:
        results = self._model(*[args[position] for position in self._passed], _MARKER)
        return tuple(results)

    def is_stale(self) -> bool:
        return self._current_stamp() != self._stamp

    def _current_stamp(self) -> object:
        versions = [weight._version for weight in self._held if not weight.is_inference()]
        return versions, [sample.tobytes() for sample in self._samples]


_MARKER = torch.zeros(1)  # results are torch tensors only if an input is one


class _Closure(torch.nn.Module):
    """The graph with its weights as buffers and its numbers fixed."""

    def __init__(self, graph: torch.fx.GraphModule, args: Sequence[Any], weights: set[int]) -> None:
        super().__init__()
        self.graph = graph
        tensors = [position for position, x in enumerate(args) if isinstance(x, torch.Tensor)]
        self.held = [position for position in tensors if position in weights]
        self.passed = [position for position in tensors if position not in weights]
        self._numbers = [None if isinstance(x, torch.Tensor) else x for x in args]
        for position in self.held:
            self.register_buffer(f"weight{position}", args[position].detach())

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = dict(enumerate(self._numbers)) | dict(zip(self.passed, inputs))
        given |= {position: getattr(self, f"weight{position}") for position in self.held}
        return tuple(self.graph(*given.values()))


def _trace(
    graph: torch.fx.GraphModule, args: Sequence[Any], weights: set[int]
) -> tuple[_Closure, torch.export.ExportedProgram]:
    closure = _Closure(graph, args, weights)
    plain = torch.contiguous_format
    examples = [args[position].detach().clone(memory_format=plain) for position in closure.passed]
    try:
        with repaired_shapes():
            return closure, torch.export.export(closure, (*examples, _MARKER), strict=False)
    except Exception as error:
        raise ExportError(f"torch.export cannot trace the compiled graph: {error}") from error


def _sample(weight: torch.Tensor) -> Any:
    """A view of a few elements, spread over the weight's memory."""
    elements = unwrap(weight, "A weight")[0]
    if elements.flags.c_contiguous:
        elements = elements.reshape(-1)
        return elements[:: max(1, elements.size // _SAMPLES) | 1]
    return elements[tuple(slice(None, None, max(1, size // 2)) for size in elements.shape)]


class _WithoutGradient(torch.autograd.Function):
    """Makes training fail, where results without a history would let it go on in silence."""

    @staticmethod
    def forward(context: Any, compiled: _Compiled, *args: Any) -> Any:
        return compiled(*args)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnsupportedError("The vkdelegate backend is for inference. Train without it.")
