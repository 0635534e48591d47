"""Applies the precision policy to a file that was exported with `force_fp16`.

The file asks for float16 everywhere. What would overflow or lose whole units still keeps float32.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from numpy.typing import NDArray

from vkdelegate.compiler.precision import Evidence, choose_halves, finite_range
from vkdelegate.errors import FormatError
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Graph, Ref, Role


def with_halves(graph: Graph, elements: Callable[[Ref], NDArray[Any]]) -> Graph:
    """Constants and state keep the types that the file gives them."""
    evidence = Evidence(graph)
    for index, value in enumerate(graph.values):
        if value.role not in (Role.CONSTANT, Role.STATE) and index not in graph.inputs:
            continue
        shape = tuple(size for size in value.shape if isinstance(size, int))
        if shape == value.shape:
            evidence.shapes[index] = shape
        stored = value.dtype if value.stored is None else value.stored
        tells = stored is DType.FLOAT32 or (prod(shape) == 1 and stored is not DType.BFLOAT16)
        if value.role is Role.CONSTANT and tells:
            with suppress(FormatError):  # a file can be inspected without its external weights
                evidence.ranges[index] = finite_range(elements(Ref(index)))
    ((halves, _),) = choose_halves([evidence])
    nodes = [replace(node, half=not halves.isdisjoint(node.outputs)) for node in graph.nodes]
    return replace(graph, nodes=nodes)
