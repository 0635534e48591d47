"""Finds the node at which a delegate's results part from PyTorch's.

It bisects over prefixes of the graph. A prefix returns only the values that later nodes need, so
everything before its end is fused just as in the whole model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from vkdelegate.api.comparison import difference
from vkdelegate.format.dtypes import HALF_MAX
from vkdelegate.format.graph import Graph, Node
from vkdelegate.pytorch.reference import Reference
from vkdelegate.runtime import conversion
from vkdelegate.runtime.delegate import Delegate
from vkdelegate.runtime.recording import Overflow
from vkdelegate.runtime.weights import Weights


@dataclass(frozen=True)
class Culprit:
    node: Node
    error: float
    peak: float | None = None  # the magnitude that float16 cannot hold, if that is the cause


def prefix_error(
    graph: Graph, weights: Weights, reference: Reference, inputs: Sequence[Any], count: int
) -> float:
    """The largest error in what is still needed after `count` nodes."""
    if not count:
        return 0.0
    expected = next(islice(reference.steps(), count - 1, None))
    values = [
        replace(value, shape=tuple(getattr(expected[i], "shape", ()))) if i in expected else value
        for i, value in enumerate(graph.values)
    ]
    prefix = Graph(values, graph.nodes[:count], graph.inputs, [*expected], [], graph.symbols)
    with closing(Delegate(prefix, weights)) as delegate:
        try:
            results = delegate.run(inputs)
        except Overflow:
            return math.inf
    errors = [
        difference(conversion.to_numpy(result, str(graph.values[index].dtype)), as_numpy(value))
        for result, (index, value) in zip(results, expected.items())
        if isinstance(value, torch.Tensor)
    ]
    return max(errors, default=0.0)


def find_culprit(
    graph: Graph, weights: Weights, reference: Reference, inputs: Sequence[Any], tolerance: float
) -> Culprit | None:
    error_after = partial(prefix_error, graph, weights, reference, inputs)
    good, bad = 0, len(graph.nodes)
    if (error := error_after(bad)) <= tolerance:
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        if (found := error_after(middle)) <= tolerance:
            good = middle
        else:
            bad, error = middle, found
    return _overflow(graph.nodes[:bad], reference, inputs, graph.inputs, error) or Culprit(
        graph.nodes[bad - 1], error
    )


def as_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return conversion.to_numpy(*conversion.unwrap(value, "A result"))


def _overflow(
    nodes: list[Node], reference: Reference, inputs: Sequence[Any], ids: list[int], error: float
) -> Culprit | None:
    """The first overflow that reaches the last node.

    A prefix's own results leave in float32, so an overflow only shows once something reads it.
    """
    feeding = set(nodes[-1].outputs)
    for node in reversed(nodes):
        if feeding.intersection(node.outputs):
            feeding.update(node.inputs())
    peaks = {index: _peak(torch.as_tensor(given)) for index, given in zip(ids, inputs)}
    for node, live in zip(nodes, reference.steps()):
        peaks |= {index: _peak(live[index]) for index in node.outputs if index in live}
        peak = max((peaks.get(index, 0) for index in feeding.intersection(node.outputs)), default=0)
        if node.half and peak > HALF_MAX:
            return Culprit(node, error, peak)
    # Products also round their operands. Masks are huge too, but give finite results.
    peak = max((peaks.get(index, 0) for index in nodes[-1].inputs()), default=0)
    overflows = nodes[-1].half and peak > HALF_MAX and error == math.inf
    return Culprit(nodes[-1], error, peak) if overflows else None


def _peak(value: Any) -> float:
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32 or not value.numel():
        return 0.0
    return float(value.nan_to_num(0.0, 0.0, 0.0).abs().max())
