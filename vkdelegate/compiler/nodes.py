"""The nodes of a compute graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vkdelegate.format.dtypes import DType
from vkdelegate.glsl.link import Program
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.features import Features
from vkdelegate.ir.push_constants import PushConstantDataInfo, pack
from vkdelegate.ir.routines import link_chains
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Place, Storage, ceil_div
from vkdelegate.vk.pipeline_key import PipelineKey

_LOCAL_SIZE_ID = 91  # see glsl/lib/common.glsl


class Binding(NamedTuple):
    storage: Storage
    start: int
    end: int
    writes: bool


class DispatchNode:
    """One launch: a pipeline, the memory that it binds, its push constants and its grid."""

    def __init__(self, step: Step, features: Features, fault_flag: Storage) -> None:
        self.step = step
        module = load_module(step.shader)
        chains = link_chains(step, features)
        program = chains.program

        tensors = step.inputs | step.outputs
        windows = {name: (tensor.storage, *tensor.window) for name, tensor in tensors.items()}
        windows |= chains.windows
        windows["fault"] = fault_flag, 0, fault_flag.byte_size
        try:
            self.bindings = [Binding(*windows[name], writes) for name, _, writes in program.buffers]
        except KeyError as name:
            raise TypeError(f"{step.shader} uses the buffer {name}, which was not given") from None

        push = step.push + [
            PushConstantDataInfo(field, tensor, "window_offset")
            for name, tensor in tensors.items()
            if (field := f"{name}_offset") in module.fields
        ]
        if chains.words:
            push.append(PushConstantDataInfo("chain", chains.words))
        self.push_bytes = pack(module, push)

        source, sink = step.source, step.sink
        self.pipeline_key = _pipeline_key(
            program,
            features,
            tuple(step.constants.items()),
            tuple([(name, storage.dtype) for name, (storage, _, _) in windows.items()]),
            (source.form.lanes if source else 1, sink.form.lanes if sink else 1),
        )

        rows = ceil_div(step.groups, features.max_groups)
        self.grid = (ceil_div(step.groups, rows), rows)

    @property
    def kernel(self) -> str:
        return f"{self.step.shader} {self.step.variant}".strip()


@lru_cache(maxsize=1024)
def _pipeline_key(
    program: Program,
    features: Features,
    given: tuple[tuple[str, int], ...],
    types: tuple[tuple[str, DType], ...],
    lanes: tuple[int, int],
) -> PipelineKey:
    """Adds to a step's own specialization constants those that its shader takes for granted."""
    implied = {f"{name}_type": int(dtype) for name, dtype in types}
    implied["SOURCE_LANES"], implied["SINK_LANES"] = lanes
    implied["SUBGROUP_SIZE"] = features.subgroup_size
    implied["LOCKSTEP_SUBGROUPS"] = features.lockstep_subgroups
    implied["PACKS_HALVES_EXACTLY"] = features.packs_halves_exactly
    implied |= zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), features.fragment or ())
    identifiers = program.module.constants
    constants = {identifiers[name]: value for name, value in implied.items() if name in identifiers}
    constants |= {identifiers[name]: int(value) & 0xFFFFFFFF for name, value in given}
    constants[_LOCAL_SIZE_ID] = int(dict(given)["GROUP_SIZE"])
    subgroup_size = features.subgroup_size if "SUBGROUP_SIZE" in identifiers else 0
    return PipelineKey(program, tuple(constants.items()), subgroup_size)


@dataclass(frozen=True)
class PrepackNode:
    """The steps that fill a derived weight. They run once, when it is first needed."""

    result: Storage
    steps: list[Step]

    def sources(self) -> set[Storage]:
        return {
            storage
            for step in self.steps
            for storage in step.reads()
            if storage.place is Place.WEIGHT
        }
