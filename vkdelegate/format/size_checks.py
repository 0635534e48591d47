"""Plain graphs that only check the sizes of a method's inputs. They lie among the named data.

A method has one if no single delegate takes all of its dynamic inputs.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict

from vkdelegate.format import pte
from vkdelegate.format.blob import read_graph
from vkdelegate.format.blob_checks import damaged
from vkdelegate.format.graph import Graph

_PREFIX = "vkdelegate.sizes/"


def key(method: str, blob: bytes) -> str:
    return f"{_PREFIX}{method}/{hashlib.sha256(blob).hexdigest()[:8]}"


def read(program: pte.Program) -> dict[str, list[Graph]]:
    """By method."""
    found = defaultdict(list)
    for name, blob in program.named_data.items():
        if name.startswith(_PREFIX):
            method, graph = name.removeprefix(_PREFIX).rpartition("/")[0], read_graph(blob)
            plan = program.methods.get(method)
            if plan is None or len(plan.inputs) != len(graph.inputs):
                raise damaged(f"its checks of sizes fit no method {method!r}")
            found[method].append(graph)
    return found
