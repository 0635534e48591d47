"""Compiles compute pipelines, and keeps them in memory and on disk."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vkdelegate.errors import DeviceError
from vkdelegate.format.device_report import Subgroups
from vkdelegate.format.executable import PipelineSpec
from vkdelegate.glsl.module import PUSH_CONSTANT_BYTES
from vkdelegate.threads import side_by_side
from vkdelegate.vk import disk_cache
from vkdelegate.vk.api import NULL, Handle, call, ffi, lib, vk
from vkdelegate.vk.context import Context, Owned

_MOST_PIPELINES = 1024  # beyond these, only recordings keep theirs alive


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Handle
    layout: Handle
    set_layout: Handle
    slots: tuple[int, ...]
    owners: tuple[Owned, Owned]  # its own, and that of its layouts


class Pipelines:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._ready: OrderedDict[PipelineSpec, Pipeline] = OrderedDict()
        self._layouts: dict[tuple[int, ...], tuple[Handle, Handle, Owned]] = {}
        self._lock = threading.Lock()

    def get(self, keys: Iterable[PipelineSpec]) -> list[Pipeline]:
        """The pipelines for these keys. Missing ones are compiled side by side."""
        keys = list(keys)
        with self._lock:
            distinct = dict.fromkeys(keys)
            if missing := [key for key in distinct if key not in self._ready]:
                self._compile(missing)
            for key in distinct:
                self._ready.move_to_end(key)
            found = [self._ready[key] for key in keys]
            while len(self._ready) > _MOST_PIPELINES:
                self._ready.popitem(last=False)
            return found

    def _ensure_layout(self, slots: tuple[int, ...]) -> None:
        if slots in self._layouts:
            return
        compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [
            vk.VkDescriptorSetLayoutBinding(slot, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, compute)
            for slot in slots
        ]
        set_info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        owned = Owned(self._context)
        set_layout = owned.create("DescriptorSetLayout", set_info)
        pushed = [vk.VkPushConstantRange(compute, 0, PUSH_CONSTANT_BYTES)]
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[set_layout], pPushConstantRanges=pushed)
        self._layouts[slots] = owned.create("PipelineLayout", info), set_layout, owned

    def _compile(self, keys: list[PipelineSpec]) -> None:
        """Pipelines that are compiled together are stored together, and each has a file that names
        its batch. A cache for each would be large: NVIDIA's driver adds 1.5 MB to every one."""
        paths = {key: self._path(key.spirv + repr(key[1:]).encode()) for key in keys}
        batches = {key: disk_cache.read(path) for key, path in paths.items()}
        stored = {name: disk_cache.read(self._path(name)) for name in set(batches.values()) if name}
        new = [key for key in keys if not stored.get(batches[key])]
        new_batch = hashlib.sha256(" ".join(paths[key].name for key in new).encode()).digest()
        batches |= dict.fromkeys(new, new_batch)
        for key in keys:
            self._ensure_layout(key.slots)
        with Owned(self._context) as scratch:
            caches = {
                name: _open_cache(scratch, stored.get(name, b"")) for name in set(batches.values())
            }

            def create(key: PipelineSpec) -> None:
                if key not in self._ready:
                    self._ready[key] = self._create(key, caches[batches[key]], scratch)

            side_by_side(create, keys)
            if new:
                disk_cache.write(self._path(new_batch), self._contents(caches[new_batch]))
        for key in new:
            disk_cache.write(paths[key], new_batch)

    def _path(self, identity: bytes) -> Path:
        return disk_cache.path_for(self._context.physical.cache_id, identity)

    def _create(self, key: PipelineSpec, cache: Handle, scratch: Owned) -> Pipeline:
        code = key.spirv
        layout, set_layout, layout_owner = self._layouts[key.slots]
        entries = [(identifier, 4 * at, 4) for at, (identifier, _) in enumerate(key.constants)]
        entry_array = ffi.new("VkSpecializationMapEntry[]", entries)
        values = ffi.new("uint32_t[]", [value for _, value in key.constants])
        specialization = ffi.new(
            "VkSpecializationInfo*", (len(entries), entry_array, 4 * len(entries), values)
        )
        required = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=key.subgroup_size
        )
        module_info = vk.VkShaderModuleCreateInfo(codeSize=len(code))
        module_info.pCode = words = ffi.new("uint32_t[]", len(code) // 4)
        ffi.memmove(words, code, len(code))
        module = scratch.create("ShaderModule", module_info)
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main"
        )
        stage.pSpecializationInfo = specialization
        if key.subgroup_size:
            offered = self._subgroups_of(key.subgroup_size)
            if offered.can_require_size:
                stage.pNext = ffi.addressof(required)
            if offered.can_require_full:
                stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        flags = lib.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT if key.is_sliced else 0
        info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=layout)
        owned = Owned(self._context)
        handle = owned.create("Pipeline", cache, 1, info, function="vkCreateComputePipelines")
        return Pipeline(handle, layout, set_layout, key.slots, (owned, layout_owner))

    def _subgroups_of(self, size: int) -> Subgroups:
        """A shader that assumes another size than it gets would be wrong in silence."""
        physical = self._context.physical
        offered, own = physical.report.subgroups, physical.target.features.subgroup_size
        can_choose = own and offered.can_require_size
        if size != own and not (can_choose and offered.smallest <= size <= offered.largest):
            raise DeviceError(f"The target needs subgroups of {size}, which {physical.name} lacks.")
        return offered

    def _contents(self, cache: Handle) -> bytes:
        size = ffi.new("size_t*")
        call("vkGetPipelineCacheData", self._context.handle, cache, size, NULL)
        data = ffi.new("char[]", size[0])
        call("vkGetPipelineCacheData", self._context.handle, cache, size, data)
        return bytes(ffi.buffer(data, size[0]))


def _open_cache(owner: Owned, contents: bytes) -> Handle:
    info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(contents))
    info.pInitialData = ffi.from_buffer(contents)
    return owner.create("PipelineCache", info)
