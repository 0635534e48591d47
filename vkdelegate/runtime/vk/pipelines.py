"""Compiles compute pipelines, and keeps them in memory and on disk."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from vkdelegate.glsl.module import PUSH_CONSTANT_BYTES
from vkdelegate.runtime.vk import disk_cache
from vkdelegate.runtime.vk.api import NULL, Handle, call, ffi, lib, vk
from vkdelegate.runtime.vk.context import Context, Owned
from vkdelegate.runtime.vk.pipeline_key import PipelineKey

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
        self._ready: OrderedDict[PipelineKey, Pipeline] = OrderedDict()
        self._layouts: dict[tuple[int, ...], tuple[Handle, Handle, Owned]] = {}
        self._lock = threading.Lock()

    def get(self, keys: Iterable[PipelineKey]) -> list[Pipeline]:
        """The pipelines for these keys. Missing ones are compiled side by side."""
        keys = list(keys)
        with self._lock:
            distinct = dict.fromkeys(keys)
            missing = [key for key in distinct if key not in self._ready]
            for key in missing:
                self._ensure_layout(key.program.slots)
            if len(missing) > 1:
                # No thread can start once Python is exiting, or where the system has none left.
                workers = min(len(missing), os.cpu_count() or 1)
                with suppress(RuntimeError), ThreadPoolExecutor(workers) as pool:
                    list(pool.map(self._compile, missing))
            for key in distinct:
                if key not in self._ready:
                    self._compile(key)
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

    def _compile(self, key: PipelineKey) -> None:
        code = key.program.spirv()
        # One file a pipeline: processes never overwrite each other's work, and load only their own.
        identity = code + repr(key[1:]).encode()
        path = disk_cache.path_for(self._context.physical.cache_id, identity)
        stored = disk_cache.read(path)
        cache_info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored))
        cache_info.pInitialData = stored_bytes = ffi.from_buffer(stored)
        with Owned(self._context) as scratch:
            cache = scratch.create("PipelineCache", cache_info)
            self._ready[key] = self._create(key, code, cache, scratch)
            if not len(stored_bytes):
                disk_cache.write(path, self._contents(cache))

    def _create(self, key: PipelineKey, code: bytes, cache: Handle, scratch: Owned) -> Pipeline:
        layout, set_layout, layout_owner = self._layouts[key.program.slots]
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
            stage.pNext = ffi.addressof(required)
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        flags = lib.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT if key.sliced else 0
        info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=layout)
        owned = Owned(self._context)
        handle = owned.create("Pipeline", cache, 1, info, function="vkCreateComputePipelines")
        return Pipeline(handle, layout, set_layout, key.program.slots, (owned, layout_owner))

    def _contents(self, cache: Handle) -> bytes:
        size = ffi.new("size_t*")
        call("vkGetPipelineCacheData", self._context.handle, cache, size, NULL)
        data = ffi.new("char[]", size[0])
        call("vkGetPipelineCacheData", self._context.handle, cache, size, data)
        return bytes(ffi.buffer(data, size[0]))
