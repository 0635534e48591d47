"""Compiles sizes and strides into the pipelines, where few input shapes are possible.

A driver then drops divisions, bounds checks and short loops, which are much of a small dispatch.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable
from math import prod

from vkdelegate.compiler.bounds import Sizes
from vkdelegate.compiler.nodes import DispatchNode
from vkdelegate.format.executable import PipelineSpec
from vkdelegate.format.graph import Graph
from vkdelegate.glsl.folding import FIRST_ID, with_folded

_MOST_STEP_SHAPES = 16  # a model with state takes many steps at each, such as each batch size


def repays_pipelines(graph: Graph, sizes: Sizes) -> bool:
    """Whether these sizes are worth pipelines of their own. A size of 1, as in decoding, is."""
    varying = [graph.symbols[symbol] for symbol, size in sizes.items() if size != 1]
    shapes = prod(each.upper - each.lower + 1 for each in varying)
    return shapes <= (_MOST_STEP_SHAPES if graph.updates else 1)


def fold(nodes: Iterable[DispatchNode]) -> None:
    """Launches of one size go on sharing a pipeline, which takes the integers that they agree on.

    Floats stay unknown to the driver, which might otherwise take `x * 0` for 0.
    """
    launches: dict[tuple[PipelineSpec, Hashable], list[DispatchNode]] = defaultdict(list)
    for node in nodes:
        step = node.step
        launches[node.pipeline, (step.groups, step.flops, step.sink and step.sink.shape)].append(
            node
        )
    for (pipeline, _), group in launches.items():
        floats = set().union(*(node.float_words for node in group))
        blocks = {node.push_bytes for node in group}
        columns = zip(*(struct.unpack(f"={len(each) // 4}I", each) for each in blocks))
        agreed = {
            word: values[0]
            for word, values in enumerate(columns)
            if len(set(values)) == 1 and word not in floats
        }
        own = pipeline._replace(
            spirv=with_folded(pipeline.spirv, frozenset(agreed)),
            constants=(*pipeline.constants, *((FIRST_ID + at, n) for at, n in agreed.items())),
        )
        for node in group:
            node.pipeline = own
