"""Where each method keeps the buffers that some method changes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkdelegate.backend import calls, constants
from vkdelegate.backend.constants import TOKEN_BUFFER
from vkdelegate.errors import ExportError
from vkdelegate.partitioner.grouping import Grouping


@dataclass(frozen=True)
class _Use:
    changes: bool
    on_gpu: bool
    has_delegate: bool  # anywhere in the method


class StateSurvey:
    """The backend compares the methods that reach it. One without a delegate never does."""

    def __init__(self) -> None:
        self.changed: set[str] = set()
        self.apart_on_cpu: set[str] = set()  # ExecuTorch gives each method its own copy of these
        # ExecuTorch holds these programs just until it has lowered all of a file's methods.
        self._methods: WeakKeyDictionary[ExportedProgram, dict[Hashable, _Use]]
        self._methods = WeakKeyDictionary()

    def add(self, program: ExportedProgram, grouping: Grouping) -> None:
        _refuse_changed_parameters(program)
        self.changed.update(grouping.updates)
        uses = self._methods[program] = {}
        for node, spec in grouping.held.items():
            name, changes = str(spec.target), spec.target in grouping.updates
            if spec.kind is InputKind.BUFFER and name != TOKEN_BUFFER and (node.users or changes):
                key = name, node.meta["val"].shape, node.meta["val"].dtype
                uses[key] = _Use(changes, node in grouping.groups, bool(grouping.groups))
                self._compare(name, [each[key] for each in self._methods.values() if key in each])

    def _compare(self, name: str, uses: list[_Use]) -> None:
        if len(uses) < 2 or not any(use.changes for use in uses):
            return
        if not any(use.on_gpu for use in uses):
            self.apart_on_cpu.add(name)
        elif not all(use.has_delegate for use in uses):
            raise ExportError(
                f"The buffer {name!r} would be on the GPU in one method, while another runs wholly "
                "on the CPU, so they could not share it. Let that method read and write it with "
                "operators that the GPU runs."
            )


def _refuse_changed_parameters(program: ExportedProgram) -> None:
    for spec, node in zip(program.graph_signature.output_specs, constants.returned(program.graph)):
        if spec.kind.name == "PARAMETER_MUTATION":
            is_renorm = any("renorm" in calls.name_of(n) for n in (node, *node.all_input_nodes))
            remedy = (
                "Set the embedding's max_norm to None, after renormalizing its weight once."
                if is_renorm
                else "Register it as a buffer."
            )
            raise ExportError(
                f"The model changes its parameter {spec.target!r} in place, and only a buffer can "
                f"keep a change. {remedy}"
            )
