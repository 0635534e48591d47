"""Memory that is not coherent, on a driver whose memory is."""

from vkdelegate.vk.api import ffi, lib, vk


def map_copies(driver):
    """The host gets a copy of its own, which only flushing and invalidating keep in step."""
    mappings = {}

    def map_a_copy(device, memory, offset, size, flags, pointer):
        result = lib.vkMapMemory(device, memory, offset, size, flags, pointer)
        mappings[memory] = ffi.cast("char*", pointer[0]), ffi.new("char[]", size)
        pointer[0] = mappings[memory][1]
        return result

    def synchronize(direction):
        def copy(device, count, span):
            assert span.offset % 256 == span.size % 256 == 0
            target, source = mappings[span.memory][::direction]
            ffi.memmove(target + span.offset, source + span.offset, span.size)
            return vk.VK_SUCCESS

        return copy

    driver.stand_ins["vkMapMemory"] = map_a_copy
    driver.stand_ins["vkFlushMappedMemoryRanges"] = synchronize(1)
    driver.stand_ins["vkInvalidateMappedMemoryRanges"] = synchronize(-1)
