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
from vkdelegate.kernels.sampler import SETTING_WORDS, Cuts

Words = NDArray[np.int32]


class Sampler:
    """Both ways to draw take `Settings.words`, and give -1 if the highest logit is not finite.

    `slots` is how many conversations the file holds. With only one, no call names its slot.
    """

    def __init__(self, loaded: LoadedFile, vocabulary: int, slots: int = 1) -> None:
        self._device, self._vocabulary, self._has_slots = loaded.device, vocabulary, slots > 1
        self._alone = loaded.delegate(_sampler_alone(vocabulary, slots))
        self._has_step = _step_with_sampler(loaded, (True, True)) is not None
        self._steps: dict[Cuts, Any] = {}  # each leaves out the passes that its rows do not need

    @property
    def can_step(self) -> bool:
        """It cannot if the CPU runs some of the model."""
        return self._has_step

    def draw(self, logits: NDArray[Any], text: list[int], slot: int, settings: Words) -> int:
        """The token after `text`, which the model has read into this slot."""
        seen, tokens = np.zeros(self._vocabulary, np.bool_), np.array(text)
        seen[tokens[tokens < len(seen)]] = True  # some models read tokens that they never write
        slots = [np.array([slot], np.int64)] * self._has_slots
        return self._run(self._alone, [logits.astype(np.float32), seen, *slots, settings])[0]

    def step(
        self, loaded: LoadedFile, arguments: list[NDArray[Any]], settings: list[Words], cuts: Cuts
    ) -> list[int]:
        """`forward`, for the tokens that were drawn last, and the next draws, in one call."""
        if cuts not in self._steps and (graph := _step_with_sampler(loaded, cuts)):
            self._steps[cuts] = loaded.delegate(graph)
        words = np.stack(settings) if self._has_slots else settings[0]
        return self._run(self._steps[cuts], [*arguments, words])

    def _run(self, delegate: Any, inputs: list[Any]) -> list[int]:
        try:
            self._device.check()
            return list(delegate.run(inputs)[0].tolist())
        except Exception:
            with only_our_errors("sampling a token"):  # entered late, since that takes time
                raise


def _sampler_alone(vocabulary: int, slots: int = 1) -> Graph:
    """From logits, the tokens that were seen, any slot, and settings. Steps add to those tokens."""
    graph = Graph()
    logits = _add_input(graph, Value("logits", DType.FLOAT32, (vocabulary,)))
    seen = after = _add_input(graph, Value("seen", DType.BOOL, (vocabulary,)))
    before = _add_seen_state(graph, (slots, vocabulary) if slots > 1 else (vocabulary,))
    if slots > 1:
        slot = _add_input(graph, Value("slot", DType.INT64, (1,)))
        after = _add_call(graph, DType.BOOL, "aten.index_put", before, (slot,), seen, False)
    graph.updates.append((before.index, after.index))
    _add_sampler(graph, logits, seen, (), (True, True))
    return graph


def _step_with_sampler(loaded: LoadedFile, cuts: Cuts) -> Graph | None:
    """`forward`, with settings as its last input, and drawn tokens in place of the likeliest."""
    method = loaded.file.method("forward")
    match method.instructions, list(loaded.file.graphs(method).values()):
        case [pte.DelegateCall(args=arguments)], [graph]:
            inputs = dict(zip(arguments, graph.inputs))
        case _:
            return None
    updates = {graph.values[state].name: (state, new) for state, new in graph.updates}
    if inputs.keys() != set(method.inputs) or "logits" not in updates:
        return None
    state, new = updates["logits"]
    ordered = [inputs[index] for index in method.inputs]
    graph = Graph([*graph.values], [*graph.nodes], ordered, [], [*graph.updates], graph.symbols)
    logits, before = Ref(new), _add_seen_state(graph, graph.values[state].shape)
    tokens = _add_call(graph, DType.INT64, "aten.view_copy", Ref(ordered[0]), (-1,))
    places = *map(Ref, ordered[2:]), tokens
    true = _add_call(graph, DType.BOOL, "aten.scalar_tensor", True, DType.BOOL)
    seen = _add_call(graph, DType.BOOL, "aten.index_put", before, places, true, False)
    graph.updates.append((before.index, seen.index))
    rows: tuple[Any, ...] = ()
    for slots in ordered[2:]:
        rows = graph.values[slots].shape
        logits = _add_call(graph, DType.FLOAT32, "aten.index_select", logits, 0, Ref(slots))
        seen = _add_call(graph, DType.BOOL, "aten.index_select", seen, 0, Ref(slots))
    _add_sampler(graph, logits, seen, rows, cuts)
    return graph


def _add_sampler(graph: Graph, logits: Ref, seen: Ref, rows: tuple[Any, ...], cuts: Cuts) -> None:
    settings = _add_input(graph, Value("settings", DType.INT32, (*rows, SETTING_WORDS)))
    tokens = _add_call(graph, DType.INT64, "generation.sample", logits, seen, settings, cuts).index
    graph.values[tokens] = replace(graph.values[tokens], shape=rows or (1,))
    graph.outputs.append(tokens)


def _add_seen_state(graph: Graph, shape: tuple[Any, ...]) -> Ref:
    return Ref(graph.add_value(Value("the sampler's seen tokens", DType.BOOL, shape, Role.STATE)))


def _add_input(graph: Graph, value: Value) -> Ref:
    graph.inputs.append(graph.add_value(value))
    return Ref(graph.inputs[-1])


def _add_call(graph: Graph, gives: DType, op: str, *arguments: Argument) -> Ref:
    result = graph.add_value(Value(op, gives))
    graph.nodes.append(Node(op, arguments, (result,), layer="sampler"))
    return Ref(result)
