"""Groups the calls that the GPU can run into as few delegates as their dependencies allow.

A call joins the earliest delegate that comes after all the CPU work that it needs. That takes one
pass and cannot form a cycle. Some values cannot leave a delegate, so the calls that make them move
to the CPU and the pass is repeated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from vkdelegate.backend import calls, constants
from vkdelegate.backend.acceptance import fits_gpu, is_dynamic_scale
from vkdelegate.backend.flow import bodies_of
from vkdelegate.backend.placement import is_assertion, place_calls
from vkdelegate.backend.symbols import depends_on_data
from vkdelegate.partitioner.marks import FLOW, mark_of
from vkdelegate.partitioner.preparation import is_whole

_FOR_CPU = "an operator on the CPU needs its result"
_NO_WORK = "its delegate would compute no tensor"
_NOT_PASSABLE = "a value that it makes or takes cannot cross the edge of a delegate"
_NOT_WHOLE = "a value leaves one of its bodies other than as a result"


class Grouping:
    """`groups` gives the delegate of each node that has one, and `on_cpu` the others' reasons."""

    def __init__(
        self,
        program: ExportedProgram,
        blocked: dict[Node, str],
        objection: Callable[[Node], str | None],
    ) -> None:
        self.on_cpu = dict(blocked)
        self.groups: dict[Node, int] = {}
        self.held = constants.held_tensors(program)
        self.updates = constants.buffer_updates(program)
        self._graph = program.graph
        self._calls = [node for node in program.graph.nodes if node.op == "call_function"]
        self._objection = objection
        self._constants = {n: s for n, s in self.held.items() if s.target not in self.updates}
        self._unfolded: set[Node] = set()
        while not self._settle():
            pass
        self._place_state()
        self.uses_cpu = not all(map(self.is_bookkeeping, self.on_cpu))

    def _settle(self) -> bool:
        """Groups everything once. False if that showed that something must move."""
        before = len(self.on_cpu), len(self._constants), len(self._unfolded)
        self.placement = place_calls(self._graph, self._constants, self.on_cpu, self._unfolded)
        self.on_cpu.update(self.placement.refused)
        for node in self.placement.run:
            if (
                node not in self.placement.origins
                and (_makes_tensors(node) or calls.has_doubles(node))
                and (reason := self._objection(node))
            ):
                self.on_cpu[node] = reason
        if len(self.on_cpu) == before[0]:
            self._group_calls()
            self._group_constants()
            self._check_edges()
        return before == (len(self.on_cpu), len(self._constants), len(self._unfolded))

    def _group_calls(self) -> None:
        self.groups = {}
        earliest: dict[Node, int] = {}  # the first delegate that could use a node's result
        started: dict[int, int] = {}  # that of each branch or loop, whose bodies must stay whole
        for node in self._calls:
            operands = node.all_input_nodes
            earliest[node] = max((earliest.get(operand, 0) for operand in operands), default=0)
            if node in self.placement.origins:
                continue
            if (flow := mark_of(node, FLOW)) and _makes_tensors(node):
                earliest[node] = started[flow] = max(earliest[node], started.get(flow, 0))
            if calls.producer(node) in self.on_cpu:
                after = [self.groups[each] + 1 for each in operands if each in self.groups]
                earliest[node] = max([earliest[node], *after])
            else:
                self.groups[node] = earliest[node]

    def _group_constants(self) -> None:
        """Puts constant calls with their first user, so that they fold and weights stay put."""
        first = min(self.groups.values(), default=0)
        derived = {node for node in self._calls if node in self.placement.origins}
        for start in self._calls:
            if start not in derived:
                continue
            component = [start]
            derived.remove(start)
            for node in component:
                neighbours = derived.intersection([*node.all_input_nodes, *node.users])
                derived -= neighbours
                component.extend(neighbours)
            users = {user for node in component for user in node.users}.difference(component)
            homes = [self.groups[user] for user in users if user in self.groups]
            self.groups.update(dict.fromkeys(component, min(homes, default=first)))
            # The CPU's work was scheduled as if every constant were there from the start.
            for node in sorted(component, reverse=True):
                if calls.is_getitem(node) or self.on_cpu.keys().isdisjoint(calls.consumers(node)):
                    continue
                if is_whole(calls.name_of(node)):  # the CPU may have no kernel for it
                    self._unfolded.add(node)
                else:
                    self.on_cpu[node] = _FOR_CPU
        for node in list(self._constants):
            homes = [self.groups[user] for user in node.users if user in self.groups]
            shared = len({self.groups.get(user) for user in node.users}) > 1
            if homes and shared and not _can_be_duplicated(node):
                del self._constants[node]  # ExecuTorch keeps it, and passes it in
            elif homes:
                self.groups[node] = min(homes)

    def _check_edges(self) -> None:
        working = {group for node, group in self.groups.items() if self._is_result(node)}
        for node in reversed(self._calls):
            if node in self.groups and not (self.groups[node] in working and self._fits(node)):
                reason = _NOT_PASSABLE if self.groups[node] in working else _NO_WORK
                self.on_cpu[calls.producer(node)] = reason
                del self.groups[node]

    def _fits(self, node: Node) -> bool:
        group = self.groups[node]
        for operand in node.all_input_nodes:
            is_inside = self.groups.get(operand) == group or operand in self._constants
            value = operand.meta.get("val")
            if not is_inside and (depends_on_data(value) or not fits_gpu(value)):
                return False
        leaves_for = [user for user in node.users if self.groups.get(user) != group]
        if not leaves_for:
            return True
        # ExecuTorch can return a number from a delegate, but not compute sizes from it.
        is_passable = _makes_tensors(node) or all(user.op == "output" for user in leaves_for)
        return is_passable and fits_gpu(node.meta.get("val")) and not is_dynamic_scale(node)

    def _place_state(self) -> None:
        """A buffer lives in a delegate only if all that reads and writes it is in there."""
        returned = Counter(constants.returned(self._graph))
        state = {}
        for node, spec in self.held.items():
            update = self.updates.get(str(spec.target))
            if update is None or update not in self.groups or update.op != "call_function":
                continue
            others = [*node.users, *(user for user in update.users if user.op != "output")]
            together = all(self.groups.get(user) == self.groups[update] for user in others)
            if together and returned[update] == 1 and spec.target != constants.TOKEN_BUFFER:
                state[update] = node
        # ExecuTorch would remove a delegate that returns nothing, and its updates with it.
        alive = {self.groups[node] for node in self.groups.keys() - state if self._is_result(node)}
        for update, node in state.items():
            if self.groups[update] in alive:
                self.groups[node] = self.groups[update]

    def _is_result(self, node: Node) -> bool:
        """Whether this is a tensor that its delegate must return."""
        users = [user for user in node.users if user not in self.placement.unchecked]
        leaves = any(self.groups.get(user) != self.groups[node] for user in users)
        return leaves and node.op == "call_function" and _makes_tensors(node)

    def broken_flow(self) -> dict[int, str]:
        """Why each of these inlined branches and loops would not lie in one delegate."""
        reasons: dict[int, str] = {}
        for node, reason in self.on_cpu.items():
            if (flow := mark_of(node, FLOW)) and _makes_tensors(node) and not calls.is_view(node):
                place = f" at {source}" if (source := calls.source_of(node)) else ""
                reasons.setdefault(flow, f"it holds {calls.name_of(node)}{place}, and {reason}")
        for end in self._calls:
            for node in (each for body in bodies_of(end) for each in (*body.nodes, end)):
                is_apart = node not in self.groups or self.groups[node] != self.groups.get(end)
                if node.op == "output" or (is_apart and not self.is_bookkeeping(node)):
                    reasons.setdefault(mark_of(end, FLOW), _NOT_WHOLE)
        return reasons

    def passes_any_rank(self, node: Node, user: Node) -> bool:
        """ExecuTorch's runtime holds each tensor to the rank that it was traced with."""
        if user.op == "output":
            return not self.uses_cpu and node not in self.updates.values()
        return node in self.groups and self.groups.get(user) == self.groups[node]

    def is_bookkeeping(self, node: Node) -> bool:
        """Whether ExecuTorch makes no operator call of this node, wherever it lands."""
        return (
            node.op != "call_function"
            or calls.is_getitem(node)
            or is_assertion(node)
            or node in self.placement.unchecked
        )


def _makes_tensors(node: Node) -> bool:
    return any(isinstance(result, torch.Tensor) for result in calls.results(node))


def _can_be_duplicated(node: Node) -> bool:
    """ExecuTorch copies a constant for each user, but overlooks it in lists and among outputs."""
    return not any(
        isinstance(argument, list | tuple) and node in argument
        for user in node.users
        for argument in (*user.args, *user.kwargs.values())
    )
