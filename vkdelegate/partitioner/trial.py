"""Runs a program on its example inputs, to find the values that are too large for half."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx._pytree import tree_flatten_spec

from vkdelegate.backend import calls, constants
from vkdelegate.backend.placement import is_assertion
from vkdelegate.format.dtypes import HALF_MAX
from vkdelegate.partitioner.flow_runner import UNKNOWN, FlowRunner
from vkdelegate.partitioner.marks import PEAK, mark, mark_of

# Other inputs may give larger values than the example does. More room would take in language models
# that do well in half: SmolLM2's first token reaches 26,000.
_LIMIT = HALF_MAX / 2


def mark_large_values(program: ExportedProgram, example_inputs: Any) -> str | None:
    """Gives the reason if some calls could not be tried. The others are still marked.

    `program` must be functional, so that running it changes neither buffers nor inputs.
    """
    if example_inputs is None:
        return "the program has no example inputs"
    trial = _Trial(program, example_inputs)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # so that the same model gives the same file
        trial.run(enable_io_processing=False)
    return trial.failure


def peak_of(node: Node) -> float | None:
    """The magnitude of a value that was marked as large."""
    while calls.name_of(node) == "aten._to_copy":  # those that ExecuTorch adds copy others' marks
        node = node.all_input_nodes[0]
    peak: float | None = mark_of(calls.producer(node), PEAK)
    return peak


class _Trial(FlowRunner):
    def __init__(self, program: ExportedProgram, example_inputs: Any) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self.failure: str | None = None
        self._program = program
        self._held = constants.held_tensors(program)
        self._inputs: dict[str, Any] = {}
        self._example_inputs = example_inputs

    def evaluate(self, n: Node) -> Any:
        if n in self._held:
            return constants.contents(self._program, self._held[n])
        if is_assertion(n):
            return UNKNOWN
        try:
            value = self._input(n) if n.op == "placeholder" else super().evaluate(n)
            if value is not UNKNOWN and "empty" in calls.name_of(n):
                value.zero_()  # whatever was in that memory says nothing
            views_small = calls.is_view(n) and not peak_of(n.all_input_nodes[0])
            peak = 0.0 if views_small else _peak(value)
        except Exception as error:  # the model's own code, which need not run on a CPU at all
            what = calls.name_of(n) or n.name
            cause = str(error).partition("\n")[0]
            self.failure = self.failure or f"{what} failed with {type(error).__name__}: {cause}"
            return UNKNOWN
        if peak > _LIMIT:
            mark(calls.producer(n), PEAK, peak)
        return value

    def _input(self, node: Node) -> Any:
        if not self._inputs:
            flat = tree_flatten_spec(self._example_inputs, self._program.call_spec.in_spec)
            placeholders = self.graph.find_nodes(op="placeholder")
            self._inputs = dict(zip([n.name for n in placeholders[-len(flat) :]], flat))
        given = self._inputs[node.name]
        return given.detach().cpu() if isinstance(given, torch.Tensor) else given


def _peak(value: Any) -> float:
    """The largest finite magnitude. Half holds infinities and NaN as they are."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return 0.0
    lowest, highest = torch.aminmax(value)
    if not (lowest.isfinite() and highest.isfinite()):
        lowest, highest = torch.aminmax(value.nan_to_num(0.0, 0.0, 0.0))
    return max(-float(lowest), float(highest))
