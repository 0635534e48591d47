"""Asks the precision policy which calls and tensors may be float16."""

from __future__ import annotations

from collections.abc import Sequence

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from vkdelegate.backend import calls, constants
from vkdelegate.backend.options import MethodFacts
from vkdelegate.backend.outline import Outline
from vkdelegate.backend.partition import Partition
from vkdelegate.compiler.precision import Rules, choose_halves


def survey_method(program: ExportedProgram, facts: MethodFacts) -> None:
    """Adds what only the whole method shows: its calls on the CPU, and the inputs it changes."""
    outline, held = Outline(program, {}), constants.held_tensors(program)
    inputs = {n.name: n for n in program.graph.find_nodes(op="placeholder") if n not in held}
    outline.evidence.graph.inputs = outline.values(inputs.values())
    for node in held:
        # Of the constants, only scalars are known yet. The backend sees the others.
        if (scalar := getattr(node.meta["val"], "constant", None)) is not None:
            outline.set_contents(node, scalar)
    for spec, new in zip(program.graph_signature.output_specs, constants.returned(program.graph)):
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            outline.add_update(inputs[str(spec.target)], new)
    rules = Rules(outline.evidence)
    facts.wide = set(map(facts.label, outline.nodes(rules.wide)))
    facts.exact = set(map(facts.label, outline.nodes(rules.exact)))


def half_nodes(partitions: Sequence[Partition]) -> set[Node]:
    """The calls that may round, and the tensors that may be stored as half.

    Notes in each method's facts the layers that keep float32 because of its example inputs.
    """
    outlines = {each: _outline(each) for each in partitions if each.options.uses_halves}
    choices = choose_halves([outline.evidence for outline in outlines.values()])
    halves: set[Node] = set()
    for (partition, outline), choice in zip(outlines.items(), choices):
        halves |= outline.nodes(choice.halves)
        _note_overflows(partition, outline.nodes(choice.rescued))
    return halves


def _outline(partition: Partition) -> Outline:
    outline, facts = Outline(partition.program, partition.calls), partition.facts
    evidence, values, name = outline.evidence, outline.values, facts.name_in_method
    evidence.graph.inputs = values(partition.inputs)
    evidence.graph.outputs = values(partition.outputs)
    for node, tensor in partition.tensors.items():
        outline.set_contents(node, tensor)
    for node, state in partition.state.items():
        outline.set_state(node, state)
    for node, new in partition.updates.items():
        outline.add_update(node, new)
    live, every = partition.calls, partition.program.graph.nodes
    evidence.folded = set(values(every)) - set(values(live))
    evidence.wide = set(values(n for n in partition.inputs if name(n) in facts.wide))
    evidence.exact.update(values(n for n in live if name(n) in facts.exact))
    evidence.exact.update(values(n for n in partition.outputs if n in partition.tensors))
    evidence.kept = set(
        values(n for n in live if partition.options.keeps_fp32(n) or name(n) in facts.kept)
    )
    evidence.large = set(values(n for n in (*partition.inputs, *live) if name(n) in facts.peaks))
    return outline


def _note_overflows(partition: Partition, rescued: set[Node]) -> None:
    facts = partition.facts
    for node in filter(rescued.__contains__, partition.calls):
        names = map(facts.name_in_method, (node, *node.all_input_nodes))
        if peak := max(facts.peaks.get(name, 0.0) for name in names):
            layer = calls.layer_of(node) or calls.source_of(node) or node.name
            facts.overflows[layer] = max(peak, facts.overflows.get(layer, 0.0))
