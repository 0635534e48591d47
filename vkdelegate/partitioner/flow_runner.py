"""Runs a graph whose branches and loops are inlined, as PyTorch would have run them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from vkdelegate.backend import calls
from vkdelegate.backend.flow import Body, bodies_of
from vkdelegate.format.flow import COND, SCAN

UNKNOWN = object()  # in place of a value that could not be computed


class FlowRunner(Interpreter):
    """The nodes of a body wait for the call that ends it. Override `evaluate` to see each run."""

    def __init__(self, module: GraphModule) -> None:
        self._bodies = {end: own for end in module.graph.nodes if (own := bodies_of(end))}
        super().__init__(module, garbage_collect_values=not self._bodies)
        self._starts: dict[Node, Node] = {}  # of the innermost body around each node
        for bodies in self._bodies.values():
            for body in bodies:
                self._starts = dict.fromkeys(body.nodes, body.start) | self._starts

    def run_node(self, n: Node) -> Any:
        return UNKNOWN if n in self._starts else self.evaluate(n)

    def evaluate(self, n: Node) -> Any:
        if n not in self._bodies:
            is_known = all(self.env[each] is not UNKNOWN for each in n.all_input_nodes)
            return super().run_node(n) if is_known else UNKNOWN
        body, *others = self._bodies[n]
        whole, tables = self.fetch_args_kwargs_from_env(body.start)[0]
        if any(each is UNKNOWN for each in (*whole, *tables)):
            return UNKNOWN
        name, args = calls.name_of(n), list[Any](n.args)
        if name == COND:
            body = body if self.env[args[0]] else others[0]
            return self._turn(body, *self.fetch_args_kwargs_from_env(body.start)[0])
        count = args[2] if name == SCAN else len(body.results) - 1
        carries, operands = list(whole[:count]), whole[count:]
        if name == SCAN:
            ends = []
            for rows in zip(*tables):
                results = self._turn(body, carries, operands, rows)
                carries = results[:count]
                ends.append(results[count:])
            return [*carries, *map(torch.stack, zip(*ends))]
        holds = self.env[args[0]]
        for _ in range(args[3]):
            if holds is UNKNOWN or not holds:
                break
            *carries, holds = self._turn(body, carries, operands)
        return carries

    def _turn(self, body: Body, *operands: Any) -> list[Any]:
        self.env[body.start] = [None, *(each for group in operands for each in group)]
        for node in body.nodes[1:]:
            if self._starts[node] is body.start:
                self.env[node] = self.evaluate(node)
        return [self.env[each] for each in body.results]
