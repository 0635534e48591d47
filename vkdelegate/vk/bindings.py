"""Vulkan's C declarations, its constants and structs, and the library that implements it.

The declarations come from the `vulkan` package, which is never imported as a whole. That would
insist on one of three loaders, and make callbacks, which fail where executable memory is banned.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any
from weakref import WeakKeyDictionary

from vkdelegate.errors import DeviceError

INSTALL_HINT = (
    "Install your GPU's Vulkan driver, or a software one "
    "(on Debian or Ubuntu: apt-get install libvulkan1 mesa-vulkan-drivers)."
)

# macOS does not search the folders of Homebrew and MacPorts. MoltenVK also works without a loader.
_ON_MACOS = [
    folder + name
    for name in ("libvulkan.1.dylib", "libvulkan.dylib", "libMoltenVK.dylib")
    for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/", "/opt/local/lib/")
]
_LOADERS = {"win32": ["vulkan-1.dll"], "darwin": _ON_MACOS}
_ELSEWHERE = ["libvulkan.so.1", "libvulkan.so"]  # the second is Android's


def declarations() -> Any:
    """A cffi `FFI` that knows Vulkan's types."""
    if sys.maxsize < 1 << 32:  # they take every handle for a pointer
        raise DeviceError("Running a model needs a 64-bit Python, and this one has 32 bits.")
    package = find_spec("vulkan")
    spec = package and PathFinder.find_spec(
        "vulkan._vulkancache", package.submodule_search_locations
    )
    if not spec or not spec.loader:
        raise DeviceError("The `vulkan` package was not found. Install vkdelegate again.")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def open_loader(ffi: Any) -> Any:
    chosen, cause = os.environ.get("VKDELEGATE_LOADER"), ""
    for name in [chosen] if chosen else _LOADERS.get(sys.platform, _ELSEWHERE):
        try:
            library = ffi.dlopen(name)
            library.vkCreateInstance  # noqa: B018
        except (OSError, ffi.error) as error:
            cause = str(error).partition(".  Additionally")[0]
        else:
            return library
    if chosen:
        raise DeviceError(f"VKDELEGATE_LOADER does not name a Vulkan loader: {cause}.")
    raise DeviceError(
        f"The Vulkan loader was not found. {INSTALL_HINT} "
        "If it is in an unusual place, set VKDELEGATE_LOADER to its path."
    )


class Names:
    """Gives each `VK_CONSTANT`, and for each `VkStruct` a function that makes one."""

    def __init__(self, ffi: Any) -> None:
        self._ffi = ffi
        self._tags = {
            name.removeprefix("VK_STRUCTURE_TYPE_").replace("_", ""): tag
            for name, tag in ffi.typeof("VkStructureType").relements.items()
        }
        self._pointed_at: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("VK_", "Vk")):
            raise AttributeError(name)
        found = self._ffi.integer_const(name) if name.startswith("VK_") else self._maker(name)
        setattr(self, name, found)
        return found

    def _maker(self, name: str) -> Callable[..., Any]:
        """It sets `sType`. A pointer may be given as a struct, a string, or a list, which also
        sets the count that precedes it. What the struct points at lives as long as it does."""
        ffi, pointer = self._ffi, self._ffi.typeof(f"{name}*")
        types = {field: about.type for field, about in pointer.item.fields}
        counts, count = {}, ""
        for field in types:
            counts[field] = count = field if field.endswith("Count") else count
        tag = {"sType": self._tags[name[2:].upper()]} if "sType" in types else {}

        def make(*in_order: Any, **by_name: Any) -> Any:
            given = dict(zip(types, in_order)) | by_name
            fields: dict[str, Any] = dict(tag)
            held = list(given.values())
            for field, value in given.items():
                if isinstance(value, list):
                    fields.setdefault(counts[field], len(value))
                if value is not None:
                    fields[field] = self._converted(value, types[field], held)
            struct = ffi.new(pointer, fields)[0]
            self._pointed_at[struct] = held
            return struct

        return make

    def _converted(self, value: Any, kind: Any, held: list[Any]) -> Any:
        ffi = self._ffi
        if kind.kind != "pointer":
            return value
        if isinstance(value, str):
            held.append(ffi.new("char[]", value.encode()))
        elif isinstance(value, list):
            items = [self._converted(item, kind.item, held) for item in value]
            held.append(ffi.new(ffi.getctype(kind.item, "[]"), items) if items else ffi.NULL)
        else:
            return ffi.addressof(value) if ffi.typeof(value).kind == "struct" else value
        return held[-1]
