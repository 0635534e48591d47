"""The process's Vulkan instance, and the choice among its devices."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack
from functools import cache
from typing import Any

from vkdelegate.errors import DeviceError, OutOfMemoryError
from vkdelegate.vk.api import (
    NULL,
    Handle,
    check,
    ffi,
    lib,
    listing,
    text,
    vk,
)
from vkdelegate.vk.bindings import INSTALL_HINT
from vkdelegate.vk.physical import KINDS, PhysicalDevice, describe

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"

validation_messages: list[str] = []
"""What the validation layer has reported, when `VKDELEGATE_VALIDATE` is set."""

# GPU-assisted validation announces which features it turns on, and that it is slow.
_NOTICES = ("WARNING-Setting-Limit-Adjusted", "VALIDATION-SETTINGS")

_lock = threading.Lock()
_devices: list[PhysicalDevice] = []
_process: int | None = None  # the one that started the driver


def is_validating() -> bool:
    return os.environ.get("VKDELEGATE_VALIDATE", "0") not in ("", "0")


def check_process() -> None:
    """A child of `fork` has its parent's handles, but none of the driver's threads."""
    if _process not in (None, os.getpid()):
        raise DeviceError(
            "This process was forked from one that had already used Vulkan, and drivers do not "
            "survive that. Start workers with the 'spawn' method, or fork before the first load."
        )


def list_devices() -> list[PhysicalDevice]:
    """The devices that offer Vulkan 1.1 and a compute queue."""
    global _process
    check_process()
    with _lock:
        if not _devices:
            _process = os.getpid()
            _devices.extend(_find_devices())
        return list(_devices)


def choose_device(selector: int | str | None = None) -> PhysicalDevice:
    """The device with this index or with this in its name; by default the most capable kind."""
    devices = list_devices()
    if not devices:
        raise DeviceError(f"No Vulkan 1.1 device was found. {INSTALL_HINT}")
    wanted = str(os.environ.get("VKDELEGATE_DEVICE", "") if selector is None else selector).strip()
    matches = [device for device in devices if wanted == str(device.index)]
    if not matches and not (wanted.isdigit() and len(wanted) < 3):  # "4090" is part of a name
        matches = [device for device in devices if wanted.lower() in device.name.lower()]
    if not matches:
        known = "; ".join(f"{device.index}: {device.name}" for device in devices)
        raise DeviceError(
            f"No Vulkan device matches {wanted!r}. Give an index or part of a name ({known})."
        )
    ranks = list(KINDS.values())
    return min(matches, key=lambda device: ranks.index(device.kind))


def _find_devices() -> list[PhysicalDevice]:
    """If there are any, their instance lasts as long as the process."""
    with ExitStack() as undo:
        instance = _create_instance()
        undo.callback(lib.vkDestroyInstance, instance, NULL)
        if is_validating():
            _listen(instance, undo)
        try:
            handles = listing("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, instance)
        except OutOfMemoryError:
            raise
        except DeviceError:  # how the loader says that none of its drivers found hardware
            handles = []
        found = (describe(instance, handle, index) for index, handle in enumerate(handles))
        if devices := [device for device in found if device is not None]:
            undo.pop_all()
        return devices


def _create_instance() -> Handle:
    offered = listing("VkExtensionProperties", lib.vkEnumerateInstanceExtensionProperties, NULL)
    portability = any(text(extension.extensionName) == _PORTABILITY for extension in offered)
    extensions = [_PORTABILITY] if portability else []
    validation = _validation_features()
    if validation is not None:
        extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
    application = vk.VkApplicationInfo(pEngineName="vkdelegate", apiVersion=1 << 22 | 3 << 12)
    info = vk.VkInstanceCreateInfo(
        pNext=validation,
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=application,
        ppEnabledLayerNames=[] if validation is None else [_VALIDATION_LAYER],
        ppEnabledExtensionNames=extensions,
    )
    handle = ffi.new("VkInstance*")
    result = lib.vkCreateInstance(ffi.addressof(info), NULL, handle)
    if result == vk.VK_ERROR_LAYER_NOT_PRESENT or (
        result == vk.VK_ERROR_OUT_OF_HOST_MEMORY and validation is not None  # from some loaders
    ):
        raise DeviceError(
            "A Vulkan layer that was asked for is installed, but failed to load. "
            "VK_LOADER_DEBUG=error shows why; VKDELEGATE_VALIDATE=0 runs without validation."
        )
    try:
        check("vkCreateInstance", result)
    except OutOfMemoryError:
        raise
    except DeviceError as error:
        raise DeviceError(f"No working Vulkan driver was found. {error} {INSTALL_HINT}") from None
    return handle[0]


def _validation_features() -> Any:
    if not is_validating():
        return None
    layers = listing("VkLayerProperties", lib.vkEnumerateInstanceLayerProperties)
    if all(text(layer.layerName) != _VALIDATION_LAYER for layer in layers):
        raise DeviceError(
            "VKDELEGATE_VALIDATE is set, but the Khronos validation layer is not installed. "
            "Install vulkan-validationlayers, or set VKDELEGATE_VALIDATE=0."
        )
    feature = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
    if os.environ["VKDELEGATE_VALIDATE"] == "gpu":
        feature = vk.VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT
    return vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=[feature])


def _on_message(_severity: int, _kind: int, data: Any, _user: Any) -> int:
    if not data.pMessageIdName or text(data.pMessageIdName) not in _NOTICES:
        validation_messages.append(text(data.pMessage))
        print(validation_messages[-1], file=sys.stderr)
    return 0


@cache
def _callback() -> Any:
    """Made only for validation, since it needs executable memory, which a system may ban."""
    try:
        return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", _on_message)
    except MemoryError:
        raise DeviceError(
            "Validation needs executable memory, which this system bans. Set VKDELEGATE_VALIDATE=0."
        ) from None


def _listen(instance: Handle, undo: ExitStack) -> None:
    info = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
    )
    info.pfnUserCallback = _callback()
    start, stop = (
        ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
        for name in ("vkCreateDebugUtilsMessengerEXT", "vkDestroyDebugUtilsMessengerEXT")
    )
    messenger = ffi.new("VkDebugUtilsMessengerEXT*")
    check("to start validation", start(instance, ffi.addressof(info), NULL, messenger))
    undo.callback(stop, instance, messenger[0], NULL)
