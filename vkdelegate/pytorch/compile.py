"""The backend of `torch.compile(model, backend="vkdelegate")`, for inference.

AOTAutograd turns Dynamo's graph into a pure one that ends with its writes. The arithmetic in that
is exported and runs on the GPU. Views and writes stay with PyTorch, and so keep their meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from vkdelegate.api.loaded_file import LoadedFile
from vkdelegate.api.model import Model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.errors import ExportError, UnsupportedError, only_our_errors
from vkdelegate.pytorch.dynamo import gradients, operators
from vkdelegate.pytorch.dynamo.overlaps import Overlaps
from vkdelegate.pytorch.dynamo.segment import Segment
from vkdelegate.pytorch.dynamo.splitting import split
from vkdelegate.pytorch.export import export

if TYPE_CHECKING:
    from vkdelegate.runtime.weights import SharedWeights

_OPTIONS = ("precision", "float64", "device", "allow", "block", "freeze")


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` takes `export`'s `precision`, `float64`, `allow` and `block`, and `device`.

    With `freeze`, a call does not compare the weights' elements with those that the GPU has.
    """
    options = dict(options or {})
    if unknown := [*(options.keys() - _OPTIONS), *([f"mode={mode}"] if mode else [])]:
        raise ExportError(f"Unknown option {unknown[0]!r}. The options are {', '.join(_OPTIONS)}.")
    freeze, device = options.pop("freeze", False), options.pop("device", None)
    if not isinstance(freeze, bool):
        raise ExportError(f"freeze must be True or False, not {freeze!r}.")
    return _Backend(options, device, freeze).compile(graph, example_inputs)


@dataclass(frozen=True)
class _Backend:
    export_options: dict[str, Any]
    device: int | str | None
    freeze: bool

    def compile(
        self, graph: fx.GraphModule, examples: Sequence[Any], *, nested: bool = False
    ) -> Callable[..., Any]:
        if any(isinstance(x, torch.Tensor) and x.device.type != "cpu" for x in examples):
            raise UnsupportedError("vkdelegate takes CPU tensors. Move the model and its inputs.")
        weights = {
            position
            for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if isinstance(examples[position], torch.nn.Parameter)
            or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        }
        written: set[int] = set()
        reshaped: set[int] = set()

        @only_our_errors("splitting a compiled graph")
        def compile_pure(pure: fx.GraphModule, _: Sequence[Any]) -> Any:
            inputs = {node: _position(node) for node in pure.graph.find_nodes(op="placeholder")}
            positions = [position for position in inputs.values() if position is not None]
            metadata: Any = TracingContext.get().fw_metadata
            for position, effects in zip(positions, metadata.input_info, strict=True):
                if effects.mutates_data:
                    written.add(position)
                if effects.mutates_metadata:
                    reshaped.add(position)
            read_only = weights - written - reshaped
            held = {node for node, position in inputs.items() if position in read_only}
            segment = partial(Segment, load=self._load, freeze=self.freeze)
            return make_boxed_func(split(pure, held, segment).forward)

        functionalize = aot_autograd(
            fw_compiler=compile_pure,
            bw_compiler=gradients.refuse,
            decompositions=operators.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        with operators.keeping_ours():
            run = functionalize(graph, list(map(_apart, examples)))
        if written:
            recompile = None if nested or reshaped else partial(self.compile, nested=True)
            run = Overlaps(graph, written, run, recompile)
        return gradients.without_backward(run, graph, written)

    def _load(self, module: fx.GraphModule, inputs: tuple[Any, ...], dynamic_shapes: Any) -> Model:
        data = export(module, inputs, dynamic_shapes=dynamic_shapes, **self.export_options)
        # Preparing would set host memory aside for inputs that are weights on the device.
        file = ModelFile(data or b"", [], False)
        loaded = LoadedFile(file, self.device, _shared_weights(), prepare=False)
        return Model(loaded, loaded.method(None))


@cache
def _shared_weights() -> SharedWeights:
    """Dynamo makes several graphs of one model."""
    from vkdelegate.runtime.weights import SharedWeights  # needs a Vulkan loader

    return SharedWeights()


def _apart(example: Any) -> Any:
    """A fake of an input that needs no gradient and shares memory with no other.

    AOTAutograd would build the examples' overlaps into the graph, and not check them all later.
    """
    if not isinstance(example, torch.Tensor):
        return example
    context: Any = TracingContext.get()
    symbols = context.tensor_to_context.get(example)
    source = getattr(symbols, "tensor_source", None)
    fake = context.fake_mode.from_tensor(example, source=source, symbolic_context=symbols)
    if getattr(fake, "item_memo", None) is not None:  # a float that varies, and its symbol
        return fake
    with context.fake_mode:
        if is_traceable_wrapper_subclass(fake) or fake.is_conj() or fake.is_neg():
            return fake.detach()
        return fake.new_empty_strided(fake.shape, fake.stride())


def _position(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's inputs this is, or is a part of, as a quantized weight's scales are."""
    origin: Any = placeholder.meta.get("desc")
    while hasattr(origin, "base"):
        origin = origin.base
    return origin.idx if type(origin).__name__ == "PlainAOTInput" else None
