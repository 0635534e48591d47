"""Ordinary memory of the process that a device writes to, through VK_EXT_external_memory_host."""

from __future__ import annotations

import numpy as np

from vkdelegate.errors import DeviceError
from vkdelegate.ir.tensor import round_up
from vkdelegate.vk.api import call, chained, check, ffi, lib, vk
from vkdelegate.vk.context import Context, Owned

EXTENSION = "VK_EXT_external_memory_host"

_ALIGNMENT = 1 << 16  # the most that a device may ask
_HANDLE_TYPE = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT


class HostPages:
    """`bytes` outlive the device. Raises `DeviceError` if it refuses them."""

    offset = 0

    def __init__(self, context: Context, size: int) -> None:
        size = round_up(size, _ALIGNMENT)
        whole = np.empty(size + _ALIGNMENT, np.uint8)
        self.bytes = whole[-whole.ctypes.data % _ALIGNMENT :][:size]
        self._owned = Owned(context)
        self._owned.keep(whole)
        self.close = self._owned.close
        try:
            external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=_HANDLE_TYPE)
            info = vk.VkBufferCreateInfo(size=size, usage=vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
            chained(info, external)
            self.buffer = self._owned.create("Buffer", info)
            self._import(context)
        except BaseException:
            self.close()
            raise

    def _import(self, context: Context) -> None:
        device, pointer = context.handle, ffi.from_buffer(self.bytes)
        name = "vkGetMemoryHostPointerPropertiesEXT"
        query = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(device, name.encode()))
        offered, needs = vk.VkMemoryHostPointerPropertiesEXT(), ffi.new("VkMemoryRequirements*")
        check(name, query(device, _HANDLE_TYPE, pointer, ffi.addressof(offered)))
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        types = [
            index
            for index, each in enumerate(context.physical.memory_types)
            if (offered.memoryTypeBits & needs.memoryTypeBits) >> index & 1
            and each.flags & vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        ]
        if not types or needs.size > len(self.bytes):
            raise DeviceError(f"{context.physical.name} cannot write to the process's own memory.")
        imported = vk.VkImportMemoryHostPointerInfoEXT(handleType=_HANDLE_TYPE)
        imported.pHostPointer = pointer
        info = vk.VkMemoryAllocateInfo(allocationSize=len(self.bytes), memoryTypeIndex=types[0])
        chained(info, imported)
        memory = self._owned.create("DeviceMemory", info, function="vkAllocateMemory")
        call("vkBindBufferMemory", device, self.buffer, memory, 0)
