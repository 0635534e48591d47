"""The process's Vulkan instance, and the choice among its devices."""

from __future__ import annotations

import os
import sys
import threading
from functools import cache
from typing import Any

from vkdelegate.errors import DeviceError
from vkdelegate.runtime.vk.api import (
    INSTALL_HINT,
    NULL,
    Handle,
    check,
    create,
    ffi,
    lib,
    listing,
    text,
    vk,
)
from vkdelegate.runtime.vk.physical import KINDS, PhysicalDevice, describe

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"

validation_messages: list[str] = []
"""What the validation layer has reported, when `VKDELEGATE_VALIDATE` is set."""

_lock = threading.Lock()


def is_validating() -> bool:
    return os.environ.get("VKDELEGATE_VALIDATE", "0") not in ("", "0")


def list_devices() -> list[PhysicalDevice]:
    """The devices that offer Vulkan 1.1 and a compute queue."""
    with _lock:
        return list(_devices())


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
    return min(matches, key=lambda device: list(KINDS.values()).index(device.kind))


@cache
def _devices() -> tuple[PhysicalDevice, ...]:
    instance = _create_instance()
    try:
        handles = listing("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, instance)
    except DeviceError:  # how the loader says that none of its drivers found hardware
        handles = []
    found = (describe(instance, handle, index) for index, handle in enumerate(handles))
    return tuple(device for device in found if device is not None)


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
    try:
        instance = create("Instance", info)
    except DeviceError as error:
        raise DeviceError(f"No working Vulkan driver was found. {error} {INSTALL_HINT}") from None
    if validation is not None:
        _listen(instance)
    return instance


def _validation_features() -> Any:
    if not is_validating():
        return None
    layers = listing("VkLayerProperties", lib.vkEnumerateInstanceLayerProperties)
    if all(text(layer.layerName) != _VALIDATION_LAYER for layer in layers):
        raise DeviceError(
            "VKDELEGATE_VALIDATE is set, but the Khronos validation layer is not installed. "
            "Install vulkan-validationlayers, or set VKDELEGATE_VALIDATE=0."
        )
    return vk.VkValidationFeaturesEXT(
        pEnabledValidationFeatures=[vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    )


@ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT")  # type: ignore[untyped-decorator]
def _on_message(_severity: int, _kind: int, data: Any, _user: Any) -> int:
    validation_messages.append(text(data.pMessage))
    print(validation_messages[-1], file=sys.stderr)
    return 0


def _listen(instance: Handle) -> None:
    info = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
    )
    info.pfnUserCallback = _on_message
    name = "vkCreateDebugUtilsMessengerEXT"
    function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    check(name, function(instance, ffi.addressof(info), NULL, ffi.new("VkDebugUtilsMessengerEXT*")))
