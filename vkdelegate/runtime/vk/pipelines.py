"""Compiles compute pipelines, and keeps them in memory and on disk."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from vkdelegate.glsl.link import Program
from vkdelegate.glsl.module import PUSH_CONSTANT_BYTES
from vkdelegate.runtime.vk import disk_cache
from vkdelegate.runtime.vk.api import NULL, Handle, call, create, ffi, lib, vk


class PipelineKey(NamedTuple):
    program: Program
    constants: tuple[tuple[int, int], ...]  # (specialization id, value)
    subgroup_size: int  # 0 leaves it to the driver


@dataclass(frozen=True)
class Pipeline:
    handle: Handle
    layout: Handle
    set_layout: Handle
    slots: tuple[int, ...]


class Pipelines:
    def __init__(self, device: Handle, cache_id: str) -> None:
        self._device, self._cache_id = device, cache_id
        self._ready: dict[PipelineKey, Pipeline] = {}
        self._layouts: dict[tuple[int, ...], tuple[Handle, Handle]] = {}
        self._lock = threading.Lock()

    def get(self, keys: Iterable[PipelineKey]) -> list[Pipeline]:
        """The pipelines for these keys. Missing ones are compiled side by side."""
        keys = list(keys)
        with self._lock:
            missing = [key for key in dict.fromkeys(keys) if key not in self._ready]
            for key in missing:
                self._ensure_layout(key.program.slots)
            if len(missing) > 1:
                with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
                    list(pool.map(self._compile, missing))
            elif missing:
                self._compile(missing[0])
            return [self._ready[key] for key in keys]

    def _ensure_layout(self, slots: tuple[int, ...]) -> None:
        if slots in self._layouts:
            return
        compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [
            vk.VkDescriptorSetLayoutBinding(slot, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, compute)
            for slot in slots
        ]
        set_info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        set_layout = create("DescriptorSetLayout", self._device, set_info)
        pushed = [vk.VkPushConstantRange(compute, 0, PUSH_CONSTANT_BYTES)]
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[set_layout], pPushConstantRanges=pushed)
        try:
            self._layouts[slots] = create("PipelineLayout", self._device, info), set_layout
        except BaseException:
            lib.vkDestroyDescriptorSetLayout(self._device, set_layout, NULL)
            raise

    def _compile(self, key: PipelineKey) -> None:
        code = key.program.spirv()
        # One file a pipeline: processes never overwrite each other's work, and load only their own.
        path = disk_cache.path_for(self._cache_id, code + repr(key[1:]).encode())
        stored = disk_cache.read(path)
        cache_info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored))
        cache_info.pInitialData = stored_bytes = ffi.from_buffer(stored)
        cache = create("PipelineCache", self._device, cache_info)
        try:
            self._ready[key] = self._create(key, code, cache)
            if not len(stored_bytes):
                disk_cache.write(path, self._contents(cache))
        finally:
            lib.vkDestroyPipelineCache(self._device, cache, NULL)

    def _create(self, key: PipelineKey, code: bytes, cache: Handle) -> Pipeline:
        layout, set_layout = self._layouts[key.program.slots]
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
        module = create("ShaderModule", self._device, module_info)
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main"
            )
            stage.pSpecializationInfo = specialization
            if key.subgroup_size:
                stage.pNext = ffi.addressof(required)
                stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout)
            handle = create(
                "Pipeline", self._device, cache, 1, info, function="vkCreateComputePipelines"
            )
        finally:
            lib.vkDestroyShaderModule(self._device, module, NULL)
        return Pipeline(handle, layout, set_layout, key.program.slots)

    def _contents(self, cache: Handle) -> bytes:
        size = ffi.new("size_t*")
        call("vkGetPipelineCacheData", self._device, cache, size, NULL)
        data = ffi.new("char[]", size[0])
        call("vkGetPipelineCacheData", self._device, cache, size, data)
        return bytes(ffi.buffer(data, size[0]))
