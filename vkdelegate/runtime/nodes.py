"""The nodes of a compute graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from vkdelegate.glsl.link import link
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.features import Features
from vkdelegate.ir.push_constants import PushConstantDataInfo, pack
from vkdelegate.ir.routines import Window, link_chains
from vkdelegate.ir.step import Step
from vkdelegate.ir.tensor import Place, Storage, ceil_div
from vkdelegate.runtime.vk.pipeline_key import PipelineKey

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
        room = module.fields["chain"].length or 0 if "chain" in module.fields else 0
        chains = link_chains(step, features, room)
        program = link(
            step.shader, tuple(each for each in chains.routines if each.stub in module.functions)
        )

        tensors = step.inputs | step.outputs
        windows = {name: Window(tensor.storage, *tensor.window) for name, tensor in tensors.items()}
        windows |= chains.windows | {"fault": Window(fault_flag, 0, fault_flag.byte_size)}
        if missing := {buffer.name for buffer in program.buffers} - windows.keys():
            raise TypeError(
                f"{step.shader} uses the buffers {sorted(missing)}, which were not given"
            )
        self.bindings = [
            Binding(*windows[buffer.name], buffer.writable) for buffer in program.buffers
        ]

        self.push_constants = step.push + [
            PushConstantDataInfo(f"{name}_offset", tensor, "window_offset")
            for name, tensor in tensors.items()
            if f"{name}_offset" in module.fields
        ]
        if room:
            self.push_constants.append(
                PushConstantDataInfo("chain", chains.words + (0,) * (room - len(chains.words)))
            )
        self.push_bytes = pack(module, self.push_constants)

        implied = {f"{name}_type": int(window.storage.dtype) for name, window in windows.items()}
        implied["SOURCE_LANES"] = step.source.form.lanes if step.source else 1
        implied["SINK_LANES"] = step.sink.form.lanes if step.sink else 1
        implied["SUBGROUP_SIZE"] = features.subgroup_size
        implied["LOCKSTEP_SUBGROUPS"] = features.lockstep_subgroups
        implied |= zip(
            ("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), features.fragment or (), strict=False
        )
        constants = {
            module.constants[name]: value
            for name, value in implied.items()
            if name in module.constants
        }
        constants |= {
            module.constants[name]: int(value) & 0xFFFFFFFF
            for name, value in step.constants.items()
        }
        constants[_LOCAL_SIZE_ID] = step.constants["GROUP_SIZE"]
        subgroup_size = features.subgroup_size if "SUBGROUP_SIZE" in module.constants else 0
        self.pipeline_key = PipelineKey(program, tuple(constants.items()), subgroup_size)

        rows = ceil_div(step.groups, features.max_groups)
        self.grid = (ceil_div(step.groups, rows), rows)

    @property
    def kernel(self) -> str:
        return f"{self.step.shader} {self.step.variant}".strip()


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
