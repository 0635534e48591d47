"""Samples a language model's tokens on the GPU.

The file holds no sampler. It is added to the model's plain graph here, so that every file has one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.api.loaded_file import LoadedFile
from vkdelegate.errors import only_our_errors
from vkdelegate.format import pte
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Argument, Graph, Node, Ref, Role, Value
from vkdelegate.kernels.sampler import SETTING_WORDS


class Sampler:
    """Both ways to draw take `Settings.words`, and give -1 if the highest logit is not finite."""

    def __init__(self, loaded: LoadedFile, vocabulary: int) -> None:
        self._device, self._vocabulary = loaded.device, vocabulary
        self._alone = loaded.delegate(_sampler_alone(vocabulary))
        step = _step_with_sampler(loaded)
        self._step = step and loaded.delegate(step)

    @property
    def can_step(self) -> bool:
        """It cannot if the CPU runs some of the model."""
        return self._step is not None

    def draw(self, logits: NDArray[Any], text: list[int], settings: NDArray[np.int32]) -> int:
        """The token after `text`, which the model has read."""
        seen, tokens = np.zeros(self._vocabulary, np.bool_), np.array(text)
        seen[tokens[tokens < len(seen)]] = True  # some models read tokens that they never write
        return self._run(self._alone, [logits.astype(np.float32), seen, settings])

    def step(self, token: int, position: int, settings: NDArray[np.int32]) -> int:
        """Has the model read the token that was drawn last, and draws the next, in one call."""
        inputs = [np.array([[token]], np.int64), np.array([position], np.int64), settings]
        return self._run(self._step, inputs)

    def _run(self, delegate: Any, inputs: list[Any]) -> int:
        try:
            self._device.check()
            return int(delegate.run(inputs)[0][0])
        except Exception:
            with only_our_errors("sampling a token"):  # entered late, since that takes time
                raise


def _sampler_alone(vocabulary: int) -> Graph:
    """From logits, the tokens that were seen, and settings. Later steps add to those tokens."""
    graph = Graph()
    logits = _add_input(graph, Value("logits", DType.FLOAT32, (vocabulary,)))
    seen = _add_input(graph, Value("seen", DType.BOOL, (vocabulary,)))
    _add_sampler(graph, logits, seen, _add_seen_state(graph, (vocabulary,)))
    return graph


def _step_with_sampler(loaded: LoadedFile) -> Graph | None:
    """`forward`, with settings as a third input, and the drawn token in place of the likeliest."""
    method = loaded.file.method("forward")
    match method.instructions, list(loaded.file.graphs(method).values()):
        case [pte.DelegateCall(args=arguments)], [graph]:
            inputs = dict(zip(arguments, graph.inputs))
        case _:
            return None
    updates = {graph.values[state].name: (state, new) for state, new in graph.updates}
    if inputs.keys() != set(method.inputs) or "logits" not in updates:
        return None
    state, logits = updates["logits"]
    ordered = [inputs[index] for index in method.inputs]
    graph = Graph([*graph.values], [*graph.nodes], ordered, [], [*graph.updates], graph.symbols)
    before = _add_seen_state(graph, graph.values[state].shape)
    tokens = _add_call(graph, DType.INT64, "aten.view_copy", Ref(ordered[0]), (-1,))
    seen = _add_call(graph, DType.BOOL, "aten.index_fill.int_Scalar", before, 0, tokens, True)
    _add_sampler(graph, Ref(logits), seen, before)
    return graph


def _add_sampler(graph: Graph, logits: Ref, seen: Ref, seen_state: Ref) -> None:
    settings = _add_input(graph, Value("settings", DType.INT32, (SETTING_WORDS,)))
    token = _add_call(graph, DType.INT64, "generation.sample", logits, seen, settings).index
    graph.values[token] = replace(graph.values[token], shape=(1,))
    graph.outputs.append(token)
    graph.updates.append((seen_state.index, seen.index))


def _add_seen_state(graph: Graph, shape: tuple[Any, ...]) -> Ref:
    return Ref(graph.add_value(Value("the sampler's seen tokens", DType.BOOL, shape, Role.STATE)))


def _add_input(graph: Graph, value: Value) -> Ref:
    graph.inputs.append(graph.add_value(value))
    return Ref(graph.inputs[-1])


def _add_call(graph: Graph, gives: DType, op: str, *arguments: Argument) -> Ref:
    result = graph.add_value(Value(op, gives))
    graph.nodes.append(Node(op, arguments, (result,), layer="sampler"))
    return Ref(result)
