"""A step: one kernel launch, before fusion."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter

from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Features
from vkdelegate.ir.chain import Chain
from vkdelegate.ir.chain_code import View
from vkdelegate.ir.push_constants import PushConstantDataInfo
from vkdelegate.ir.tensor import Place, Storage, Tensor

POINTWISE = "pointwise"
MAX_OPERANDS = 8  # as many as glsl/chain/operands.glsl declares
MAX_BINDINGS = MAX_OPERANDS + 7  # with a kernel's own five, the result and the fault flag

# Workgroups count themselves here, and leave zeros behind. See glsl/gemm/split.glsl.
COUNTERS = Storage(DType.INT32, 1024, Place.STATE, name="counters")


@dataclass(frozen=True, eq=False)
class Scope:
    """The steps of one branch, or of one turn of a loop. They fuse only with each other."""

    guard: Tensor | None = None  # an int32 in a storage of its own. They do nothing if it is 0.


OUTERMOST = Scope()


@dataclass(eq=False, slots=True)
class Step:
    """`inputs` and `outputs` are bound by their names in the shader, which finds where each one
    starts in the push constant `NAME_offset`. It may read its `outputs` too. `constants` are its
    specialization constants.
    """

    shader: str
    groups: int = 0
    constants: dict[str, int] = field(default_factory=dict)
    push: list[PushConstantDataInfo] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    source: Chain | None = None
    sink: Chain | None = None
    source_reads: int = 1  # how often the kernel fetches each element of its source
    variant: str = ""  # what sets this launch apart from others of its shader
    flops: int = 0
    layer: str = ""
    scope: Scope = OUTERMOST
    scratch_bytes: int = 0  # bound as `scratch`, the launch's own, with the `COUNTERS`
    rounds_operands: bool = False  # the kernel makes halves of its source, or of what it decodes
    # Makes the slower launch that reads an input through a source, for fusion to fill.
    with_source: Callable[[Step], Step | None] | None = None

    @property
    def chains(self) -> list[Chain]:
        return [chain for chain in (self.source, self.sink) if chain]

    def reads(self) -> set[Storage]:
        storages = {tensor.storage for tensor in (self.inputs | self.outputs).values()}
        for chain in (self.source, self.sink):
            if chain:
                storages.update(chain.loaded())
        if self.scope.guard is not None:
            storages.add(self.scope.guard.storage)
        return storages

    def writes(self) -> list[Storage]:
        stored = self.sink.stored if self.sink else None
        return [tensor.storage for tensor in self.outputs.values()] + ([stored] if stored else [])

    def reads_from(self, writer: Step, storage: Storage) -> bool:
        """Whether it may read elements of this storage that `writer` writes."""
        outputs = *self.outputs.values(), *writer.outputs.values()
        if writer.sink is None or any(tensor.storage is storage for tensor in outputs):
            return True
        spans = [
            (tensor.offset, tensor.offset + tensor.reach)
            for tensor in self.inputs.values()
            if tensor.storage is storage
        ]
        for chain in self.chains:
            spans += [(view.offset, view.last(chain.shape)) for view in chain.loads_from(storage)]
        target = writer.sink.code.target
        last = target.last(writer.sink.shape)
        return any(start <= last and target.offset <= end for start, end in spans)

    def narrows(self, sink: Chain | None) -> bool:
        """Whether, with this sink, it stores halves that must not overflow."""
        if self.rounds_operands or (sink and sink.stored.is_narrowed):
            return True
        return any(tensor.storage.is_narrowed for tensor in self.outputs.values())

    def copy(self) -> Step:
        return Step(*_fields_of(self))

    def moved(self, twins: Mapping[Storage, Storage]) -> Step:
        """The same launch over other storages."""
        step = self.copy()
        step.push = [
            PushConstantDataInfo(info.name, info.source.moved(twins), info.attribute)
            if isinstance(info.source, Tensor)
            else info
            for info in self.push
        ]
        step.inputs = {name: tensor.moved(twins) for name, tensor in self.inputs.items()}
        step.outputs = {name: tensor.moved(twins) for name, tensor in self.outputs.items()}
        step.source = self.source and self.source.moved(twins)
        step.sink = self.sink and self.sink.moved(twins)
        return step


_fields_of = attrgetter(*[each.name for each in fields(Step)])  # `replace` takes five times as long


def operand_key(storage: Hashable, view: View, binds_whole: bool) -> Hashable:
    """Loads with the same key share a binding: all from one storage, if one can cover it."""
    return storage if binds_whole else (storage, view[1:])


def binds_within_limits(
    step: Step, source: Chain | None, sink: Chain | None, features: Features
) -> bool:
    """Whether the step could bind all that it needs, had it these chains."""
    limit, checks = features.max_binding_bytes, step.narrows(sink)
    operands: set[Hashable] = set()
    for chain in filter(None, (source, sink)):
        if chain.oversized_view(limit):
            return False
        checks |= chain.code.checks
        for view, storage in zip(chain.code.loads, chain.loaded()):
            operands.add(operand_key(storage, view, storage.byte_size <= limit))
    others = len(step.inputs) + len(step.outputs) + (sink is not None) + checks
    others += 2 * bool(step.scratch_bytes)  # it comes with the counters
    return len(operands) <= min(MAX_OPERANDS, features.max_buffers - others)
