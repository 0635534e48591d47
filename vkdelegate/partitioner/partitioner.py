"""The partitioner that users hand to ExecuTorch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from vkdelegate.backend import calls, guards
from vkdelegate.backend.acceptance import rounds_float64
from vkdelegate.backend.details import VkDelegateBackend
from vkdelegate.backend.halves import survey_method
from vkdelegate.backend.input_sizes import InputSizes
from vkdelegate.backend.native.choices import Native, NativeSizes, read_sizes, read_targets
from vkdelegate.backend.native.interface import Interface
from vkdelegate.backend.options import MethodFacts, Options
from vkdelegate.backend.squeezing import squeeze_guards
from vkdelegate.errors import ExportError
from vkdelegate.format.flow import MARKERS
from vkdelegate.partitioner import preparation
from vkdelegate.partitioner.doubles import DoublePolicy, computes_doubles
from vkdelegate.partitioner.exact_numbers import lift_exact_numbers
from vkdelegate.partitioner.grouping import Grouping
from vkdelegate.partitioner.inlining import has_control_flow, inline_bodies, left_out_because
from vkdelegate.partitioner.kept_modules import mark_kept_modules, module_classes
from vkdelegate.partitioner.marks import KEPT, mark_of
from vkdelegate.partitioner.number_arithmetic import widen_number_arithmetic
from vkdelegate.partitioner.report import PartitionReport, Refusal
from vkdelegate.partitioner.selection import BLOCKED, NOT_ALLOWED, OperatorList
from vkdelegate.partitioner.state import StateSurvey
from vkdelegate.partitioner.trial import mark_large_values, peak_of

UNCHECKED_SIZES = "No call of this method goes to the GPU, so nothing checks"
MAX_TURNS = 10_000

_DELEGATE_CALL = "executorch_call_delegate"


class VulkanPartitioner(Partitioner):  # type: ignore[misc]
    """Sends every operator that it can to a Vulkan GPU.

    Args:
        precision: "fp32" computes in the model's own types. "fp16" stores weights and ordinary
            activations as float16, and still takes and returns float32. "fast" also allows
            coarser and faster products on GPUs without matrix units.
        quantize: "int8", "int5", "int4" or "mxfp4" stores the weights of linear layers and
            embeddings so. "int5" and "int4" give sensitive ones more bits; "int4-only" does not.
        keep_fp32: Modules that `precision` and `quantize` leave alone, by path or by class.
        float64: The GPU computes most calls on float64 in full, and the others in float32. "auto"
            leaves those others on the CPU if they lead to a result in float64, and "gpu" does not.
            "cpu" leaves all float64 there.
        allow: If given, only these operators go to the GPU: names such as "mm" or
            "aten.add.Tensor", or objects from `torch.ops`.
        block: Operators that stay on the CPU.
        external_weights: Puts the weights in a .ptd file of this name, without the suffix.
        native: Also stores compiled code, so that the file runs without Python. True suits any
            device. A list has targets, best first: names, or the JSON files of devices.
        native_sizes: What `native` compiles a dynamic size for, or such lists by the sizes' names.
            One size of at most 1,024 needs no list.
        max_turns: A call fails if a `while_loop` would take more turns than this.

    Attributes:
        report: What went to the GPU, what did not, and why.
    """

    def __init__(
        self,
        *,
        precision: str = "fp32",
        quantize: str | None = None,
        keep_fp32: Iterable[str | type[torch.nn.Module]] = (),
        float64: str = "auto",
        allow: Iterable[Any] | None = None,
        block: Iterable[Any] = (),
        external_weights: str | None = None,
        native: Native = False,
        native_sizes: NativeSizes = None,
        max_turns: int = MAX_TURNS,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if unknown:
            raise ExportError(
                f"Unknown option {next(iter(unknown))!r}. The options are precision, quantize, "
                "keep_fp32, float64, allow, block, external_weights, native, native_sizes and "
                "max_turns."
            )
        modules = tuple(map(_module_name, _as_list(keep_fp32)))
        targets = read_targets(native)
        sizes = read_sizes(native_sizes, targets)
        self._options = Options(precision, modules, external_weights, quantize, targets, sizes)
        self._allow = None if allow is None else OperatorList(_as_list(allow))
        self._block = OperatorList(_as_list(block))
        if not (type(max_turns) is int and 0 <= max_turns < 2**63):
            raise ExportError(f"max_turns must be a whole number from 0, not {max_turns!r}.")
        self._max_turns = max_turns
        self._doubles = DoublePolicy(float64)
        self._state = StateSurvey()
        self.report = PartitionReport()

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        guards.remember(exported_program)
        if has_control_flow(exported_program.graph_module):
            program = self._with_bodies_inlined(exported_program)
        else:
            program = self._decomposed(exported_program)
        widen_number_arithmetic(program)
        if self._options.uses_halves:  # later steps see neither weights nor examples
            failure = mark_large_values(program, exported_program.example_inputs)
            self.report.untried += [failure] if failure else []
        preparation.separate_outputs(program)
        preparation.add_token(program)
        preparation.lift_scalars(program)
        preparation.drop_tuple_names(program)
        return program

    def _decomposed(self, program: ExportedProgram) -> ExportedProgram:
        program = preparation.decompose(program, self._wants)
        lift_exact_numbers(program)
        return program

    def _with_bodies_inlined(self, original: ExportedProgram) -> ExportedProgram:
        """A branch or a loop that the GPU cannot run whole is left to ExecuTorch as it was."""
        left_out: dict[int, str] = {}
        while True:
            unrolled = bool(self._options.native)
            program = self._decomposed(inline_bodies(original, self._max_turns, unrolled, left_out))
            if not (broken := self._group(program).broken_flow()):
                return program
            left_out |= broken

    def _group(self, program: ExportedProgram) -> Grouping:
        every = [n for n in program.graph.nodes if n.op == "call_function"]
        blocked = {n: BLOCKED for n in every if not calls.is_getitem(n) and n in self._block}
        blocked |= {n: why for n in every if (why := left_out_because(n))}
        return Grouping(program, blocked, self._objection)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        return preparation.whole_operators(ep), None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        preparation.drop_tuple_names(exported_program)  # `to_edge` skips the hook above
        nodes = exported_program.graph.nodes
        grouping = self._group(exported_program)
        for reason in grouping.broken_flow().values():
            raise ExportError(f"A branch or a loop cannot run on the GPU: {reason}.")
        self._state.add(exported_program, grouping)
        facts = self._describe(exported_program, grouping)
        numbers = {group: n for n, group in enumerate(sorted(set(grouping.groups.values())))}
        for node in nodes:
            facts.attach(node)
            if node in grouping.groups:
                node.meta["delegation_tag"] = f"vkdelegate{numbers[grouping.groups[node]]}"
            elif node in grouping.held and grouping.held[node].target in grouping.updates:
                node.meta["et_init_buffer"] = True  # or ExecuTorch drops its initial contents
            self._record(node, grouping)
        if facts.sizes.conditions and not numbers:
            warnings.warn(
                f"{UNCHECKED_SIZES} that {facts.sizes.conditions[0]}, which its trace assumed. "
                "vkdelegate.export would keep that in the file.",
                stacklevel=2,
            )
        self.report.delegates += len(numbers)
        spec = DelegationSpec(VkDelegateBackend.__name__, self._options.to_specs())
        return PartitionResult(exported_program, {f"vkdelegate{n}": spec for n in numbers.values()})

    def _selects(self, node: Node) -> bool:
        return self._allows(node) and node not in self._block

    def _wants(self, node: Node) -> bool:
        return not self._objection(node) and node not in self._block

    def _objection(self, node: Node) -> str | None:
        return self._doubles.objection(node) if self._allows(node) else NOT_ALLOWED

    def _allows(self, node: Node) -> bool:
        return self._allow is None or node in self._allow or calls.name_of(node) in MARKERS

    def _describe(self, program: ExportedProgram, grouping: Grouping) -> MethodFacts:
        squeezes = squeeze_guards(program.graph, grouping.passes_any_rank)
        facts = MethodFacts.describe(program, InputSizes.of(program, squeezes))
        facts.uses_cpu = grouping.uses_cpu
        facts.interface = Interface.of(program, facts.label) if self._options.native else None
        facts.changed_buffers = set(grouping.updates)
        facts.cpu_buffers = {
            str(spec.target)
            for node, spec in grouping.held.items()
            if spec.kind is InputKind.BUFFER
            and node not in grouping.groups
            and (node.users or spec.target in grouping.updates)
        }
        if self._options.uses_halves:
            self._read_marks(program, facts)
            if grouping.on_cpu or program.graph_signature.user_inputs_to_mutate:
                survey_method(program, facts)
        return facts

    def _read_marks(self, program: ExportedProgram, facts: MethodFacts) -> None:
        mark_kept_modules(program, module_classes(program))
        facts.overflows = self.report.overflows
        for node in program.graph.nodes:
            if peak := peak_of(node):
                facts.peaks[facts.label(node)] = peak
            if entry := mark_of(node, KEPT):
                facts.kept.add(facts.label(node))
                self.report.kept_modules.add(entry)

    def _record(self, node: Node, grouping: Grouping) -> None:
        op = calls.name_of(node)
        if grouping.is_bookkeeping(node) or op == _DELEGATE_CALL:
            return
        if node in grouping.groups:
            self.report.delegated[op] += 1
            if node in grouping.placement.run and computes_doubles(node):
                self.report.add_float64(op, calls.source_of(node), rounds_float64(node))
        else:
            place = calls.layer_of(node), calls.source_of(node)
            self.report.refused.append(Refusal(node.name, op, grouping.on_cpu[node], *place))


def _as_list(items: Any) -> list[Any]:
    is_single = isinstance(items, str | type) or callable(items) or not isinstance(items, Iterable)
    return [items] if is_single else list(items)


def _module_name(module: Any) -> str:
    if isinstance(module, type):
        return f"{module.__module__}.{module.__qualname__}"
    if not isinstance(module, str):
        raise ExportError(
            f"keep_fp32 takes paths and classes of modules, not a {type(module).__name__}."
        )
    return module
