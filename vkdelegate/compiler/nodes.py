"""The nodes of a compute graph."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from vkdelegate.compiler.linking import link_chains
from vkdelegate.format.dtypes import DType
from vkdelegate.format.executable import PipelineSpec
from vkdelegate.format.target import Quirk, Target
from vkdelegate.glsl.baking import bake
from vkdelegate.glsl.bypasses import with_bypasses
from vkdelegate.glsl.link import LinkedShader
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.push_constants import PushConstantDataInfo, pack
from vkdelegate.ir.step import COUNTERS, Step
from vkdelegate.ir.tensor import VECTOR_BYTES, Place, Storage, ceil_div

_LOCAL_SIZE_ID, _IS_SLICED_ID = 91, 98  # see glsl/lib/common.glsl


class Binding(NamedTuple):
    storage: Storage
    start: int
    end: int
    writes: bool


class DispatchNode:
    """One launch: a pipeline, the memory that it binds, its push constants and its grid."""

    def __init__(self, step: Step, target: Target) -> None:
        self.step = step
        # Each has its own, so that none waits for another, and the first to fail is known.
        self.fault_flag = Storage(DType.INT32, 1, Place.FLAG)
        module = load_module(step.shader)
        chains = link_chains(step, target.features)
        linked = chains.linked

        tensors = step.inputs | step.outputs
        windows = {name: (tensor.storage, *tensor.window) for name, tensor in tensors.items()}
        windows |= chains.windows
        windows["fault"] = self.fault_flag, 0, VECTOR_BYTES
        if step.scratch_bytes:
            windows["scratch"] = Storage(DType.UINT8, step.scratch_bytes), 0, step.scratch_bytes
            windows["counters"] = COUNTERS, 0, COUNTERS.byte_size
        try:
            self.bindings = [Binding(*windows[name], writes) for name, _, writes in linked.buffers]
        except KeyError as name:
            raise TypeError(f"{step.shader} uses the buffer {name}, which was not given") from None

        push = step.push + [
            PushConstantDataInfo(field, tensor, "window_offset")
            for name, tensor in tensors.items()
            if (field := f"{name}_offset") in module.fields
        ]
        if chains.words:
            push.append(PushConstantDataInfo("chain", chains.words))
        self.push_bytes, self.float_words = pack(module, push), chains.float_words

        source, sink = step.source, step.sink
        self.pipeline = _pipeline(
            linked,
            target,
            tuple(step.constants.items()),
            tuple([(name, storage.dtype) for name, (storage, _, _) in windows.items()]),
            (source.code.width if source else 1, sink.code.width if sink else 1),
        )

        rows = ceil_div(step.groups, target.features.max_groups)
        self.grid = (ceil_div(step.groups, rows), rows)

    @property
    def kernel(self) -> str:
        return f"{self.step.shader} {self.step.variant}".strip()


@lru_cache(maxsize=1024)
def _pipeline(
    linked: LinkedShader,
    target: Target,
    given: tuple[tuple[str, int], ...],
    types: tuple[tuple[str, DType], ...],
    widths: tuple[int, int],
) -> PipelineSpec:
    """Adds to a step's own specialization constants those that its shader takes for granted."""
    features = target.features
    implied = {f"{name}_type": int(dtype) for name, dtype in types}
    implied["SOURCE_WIDTH"], implied["SINK_WIDTH"] = widths
    implied["SUBGROUP_SIZE"] = features.subgroup_size
    implied |= {quirk.name: quirk in target.quirks for quirk in Quirk}
    if unit := features.fragment:
        implied |= {"FRAGMENT_M": unit.m, "FRAGMENT_N": unit.n, "FRAGMENT_K": unit.k}
    identifiers = linked.module.constants
    constants = {
        identifiers[name]: int(value) for name, value in implied.items() if name in identifiers
    }
    constants |= {identifiers[name]: int(value) & 0xFFFFFFFF for name, value in given}
    constants[_LOCAL_SIZE_ID] = int(dict(given)["GROUP_SIZE"])
    subgroup_size = features.subgroup_size if "SUBGROUP_SIZE" in identifiers else 0
    must_ask = features.float_controls and Quirk.KEEPS_INFINITIES not in target.quirks
    spirv = linked.preserving_spirv if must_ask else linked.spirv
    if Quirk.NEEDS_BAKED_CONSTANTS in target.quirks:
        spirv, constants = bake(spirv, constants), {}
    if Quirk.STALLS_ON_BRANCHES in target.quirks:
        spirv = with_bypasses(spirv)
    return PipelineSpec(spirv, linked.slots, tuple(constants.items()), subgroup_size)


def for_slices(pipeline: PipelineSpec) -> PipelineSpec:
    """The same, for dispatches that each cover a part of the grid."""
    return pipeline._replace(constants=(*pipeline.constants, (_IS_SLICED_ID, 1)), is_sliced=True)
