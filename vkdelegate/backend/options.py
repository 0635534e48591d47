"""What the partitioner tells the backend."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from vkdelegate.backend import calls
from vkdelegate.backend.input_sizes import InputSizes
from vkdelegate.backend.native.interface import Interface
from vkdelegate.backend.quantization import SCHEMES
from vkdelegate.errors import ExportError

HALF_PRECISIONS = ("fp16", "fast")
_META_KEY = "vkdelegate"


@dataclass(frozen=True)
class Options:
    """The user's choices. They travel as compile specs, and so are recorded in the .pte."""

    precision: str = "fp32"
    keep_fp32: Sequence[str] = ()
    external_weights: str | None = None
    quantize: str | None = None
    native: Sequence[str] = ()  # as backend/native/choices.py reads them
    native_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.precision not in ("fp32", *HALF_PRECISIONS):
            raise ExportError(
                f"precision must be 'fast', 'fp32' or 'fp16', not {self.precision!r}."
            )
        if self.quantize is not None and self.quantize not in SCHEMES:
            raise ExportError(f"quantize must be one of {SCHEMES}, not {self.quantize!r}.")
        name = self.external_weights
        if name is not None and not (isinstance(name, str) and re.fullmatch(r"[^/\\]+", name)):
            raise ExportError(
                f"external_weights must name a .ptd file without its folder or suffix, such as "
                f"'weights', not {name!r}."
            )

    @property
    def uses_halves(self) -> bool:
        return self.precision in HALF_PRECISIONS

    def to_specs(self) -> list[CompileSpec]:
        return [CompileSpec(key, json.dumps(value).encode()) for key, value in asdict(self).items()]

    @classmethod
    def from_specs(cls, specs: Sequence[CompileSpec]) -> Options:
        try:
            return cls(**{spec.key: json.loads(spec.value) for spec in specs})
        except (TypeError, ValueError) as error:
            raise ExportError(
                f"The compile specs are not valid ({error}). Let VulkanPartitioner make them."
            ) from error

    def keeps_fp32(self, node: Node) -> bool:
        return bool(self.keep_fp32) and not module_names(node).isdisjoint(self.keep_fp32)


def module_names(node: Node) -> set[str]:
    """Every name by which `keep_fp32` can mean a module around this call."""
    names: set[str] = set()
    for path, kind in calls.modules_of(node):
        # A ModuleList is never called, so only its children's paths show it.
        parts = path.split(".")
        names.update(".".join(parts[: length + 1]) for length in range(len(parts)))
        names.update((kind, kind.rpartition(".")[2]))
    return names


@dataclass
class MethodFacts:
    """Facts about a whole method that no single partition shows. They travel on its nodes."""

    sizes: InputSizes
    modules: set[str]
    uses_cpu: bool = False
    interface: Interface | None = None  # only `native` needs it
    wide: set[str] = field(default_factory=set)  # the nodes whose results half cannot hold
    exact: set[str] = field(default_factory=set)  # and those whose results it must not round
    kept: set[str] = field(default_factory=set)  # the calls that the model wants in float32
    peaks: dict[str, float] = field(default_factory=dict)  # the nodes that were seen to be large
    overflows: dict[str, float] = field(default_factory=dict)  # the backend's answer, by layer
    cpu_buffers: set[str] = field(default_factory=set)  # the buffers that ExecuTorch holds
    changed_buffers: set[str] = field(default_factory=set)

    def attach(self, node: Node) -> None:
        # ExecuTorch renames nodes as it moves them, so each carries the name that it has here.
        node.meta[_META_KEY] = (self, self.label(node))

    @staticmethod
    def label(node: Node) -> str:
        # An argument called `input` is a node called `input_1`, but keeps its name as its target.
        return str(node.target) if node.op == "placeholder" else node.name

    @staticmethod
    def name_in_method(node: Node) -> str:
        return str(node.meta[_META_KEY][1]) if _META_KEY in node.meta else MethodFacts.label(node)

    @classmethod
    def of(cls, program: ExportedProgram) -> MethodFacts:
        for node in program.graph.nodes:
            if node.op == "call_function" and _META_KEY in node.meta:
                facts: MethodFacts = node.meta[_META_KEY][0]
                return facts
        return cls.describe(program, InputSizes.of(program))  # lowered whole, without a partitioner

    @classmethod
    def describe(cls, program: ExportedProgram, sizes: InputSizes) -> MethodFacts:
        modules = {name for node in program.graph.nodes for name in module_names(node)}
        return cls(sizes, modules)
