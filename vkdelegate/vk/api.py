"""The Vulkan loader, and the one place where its results are checked."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

from vkdelegate.errors import DeviceError, DeviceLostError, OutOfMemoryError
from vkdelegate.vk.bindings import Names, declarations, open_loader

Handle: TypeAlias = Any
ffi: Any = declarations()
lib: Any = open_loader(ffi)
vk: Any = Names(ffi)
NULL: Handle = ffi.NULL

_ERRORS: dict[int, type[DeviceError]] = {
    vk.VK_ERROR_OUT_OF_HOST_MEMORY: OutOfMemoryError,
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: OutOfMemoryError,
    vk.VK_ERROR_MEMORY_MAP_FAILED: OutOfMemoryError,
    vk.VK_ERROR_DEVICE_LOST: DeviceLostError,
}


def check(function: str, result: int) -> int:
    if result < 0:
        name = ffi.string(ffi.cast("VkResult", result))
        raise _ERRORS.get(result, DeviceError)(f"The Vulkan driver failed {function}: {name}.")
    return result


def call(function: str, *arguments: Any) -> int:
    return check(function, getattr(lib, function)(*arguments))


def create(kind: str, *arguments: Any, function: str = "") -> Handle:
    """Calls `vkCreate<kind>`, or `function`, with its info struct last; returns the handle."""
    *owners, info = arguments
    handle = ffi.new(f"Vk{kind}*")
    call(function or f"vkCreate{kind}", *owners, ffi.addressof(info), NULL, handle)
    return handle[0]


def listing(kind: str, query: Callable[..., Any], *arguments: Any, tag: int = 0) -> list[Any]:
    """Runs a count-then-fill query. `tag` is the structure type that its items must carry."""
    count = ffi.new("uint32_t*")
    check(f"to list {kind}", query(*arguments, count, NULL) or 0)
    items = ffi.new(f"{kind}[]", [{"sType": tag}] * count[0] if tag else count[0])
    check(f"to list {kind}", query(*arguments, count, items) or 0)
    if ffi.typeof(kind).kind != "struct":
        return list(items[0 : count[0]])
    return [ffi.new(f"{kind}*", items[index]) for index in range(count[0])]


def chained(*structs: Any) -> Any:
    """Links structs through `pNext` and returns a pointer to the first. Keep them all alive."""
    for struct, following in pairwise(structs):
        struct.pNext = ffi.addressof(following)
    return ffi.addressof(structs[0]) if structs else NULL


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))
