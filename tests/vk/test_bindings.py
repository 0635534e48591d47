import gc
import subprocess
import sys
from ctypes.util import find_library
from types import SimpleNamespace

import pytest

import vkdelegate
from vkdelegate.vk import bindings, instance
from vkdelegate.vk.api import NULL, ffi, lib, text, vk


def system_with(loader):
    """Stands in for cffi where only this one library can be opened."""

    def dlopen(name):
        if name != loader:
            raise OSError(f"cannot load library {name!r}")
        return lib

    return SimpleNamespace(dlopen=dlopen, error=ffi.error)


@pytest.mark.parametrize(
    ("platform", "loader"),
    [
        ("darwin", "/opt/homebrew/lib/libvulkan.1.dylib"),
        ("darwin", "libMoltenVK.dylib"),
        ("android", "libvulkan.so"),
        ("linux", "libvulkan.so"),
        ("win32", "vulkan-1.dll"),
    ],
)
def test_the_loader_is_found_where_each_system_keeps_it(platform, loader, monkeypatch):
    monkeypatch.delenv("VKDELEGATE_LOADER", raising=False)
    monkeypatch.setattr(bindings, "sys", SimpleNamespace(platform=platform))
    assert bindings.open_loader(system_with(loader)) is lib
    with pytest.raises(vkdelegate.DeviceError, match=r"not found.*VKDELEGATE_LOADER"):
        bindings.open_loader(system_with("/elsewhere/loader"))


def test_a_variable_names_the_loader(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_LOADER", "/elsewhere/loader")
    assert bindings.open_loader(system_with("/elsewhere/loader")) is lib
    for wrong, cause in (("/elsewhere/loader", "cannot load"), (find_library("m"), "vkCreate")):
        monkeypatch.setenv("VKDELEGATE_LOADER", wrong)
        with pytest.raises(vkdelegate.DeviceError, match=f"does not name a Vulkan.*{cause}"):
            bindings.open_loader(ffi)


def test_a_32_bit_python_is_refused(monkeypatch):
    monkeypatch.setattr(bindings, "sys", SimpleNamespace(maxsize=2**31 - 1))
    with pytest.raises(vkdelegate.DeviceError, match="64-bit Python"):
        bindings.declarations()


def test_running_makes_no_callback():
    script = """
import _cffi_backend
class Banning(_cffi_backend.FFI):
    def callback(self, *arguments):
        raise MemoryError
_cffi_backend.FFI = Banning
import os; os.environ["VKDELEGATE_VALIDATE"] = "0"
from scripts.stress import stored
file = stored.read("v1/state")
file.assert_answers(file.load())
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=vkdelegate.__path__[0] + "/..")


def test_validation_says_when_it_cannot_have_its_callback(monkeypatch):
    def callback(*arguments):
        raise MemoryError

    monkeypatch.setattr(instance, "ffi", SimpleNamespace(callback=callback))
    with pytest.raises(vkdelegate.DeviceError, match="executable memory"):
        instance._callback.__wrapped__()


def test_a_struct_gets_its_tag_and_counts_and_keeps_what_it_points_at():
    info = vk.VkDeviceCreateInfo(
        pQueueCreateInfos=[vk.VkDeviceQueueCreateInfo(pQueuePriorities=[0.25, 0.5])],
        ppEnabledLayerNames=[],
        ppEnabledExtensionNames=["one", "two", "three"],
    )
    gc.collect()
    _litter = [ffi.new("char[]", b"x" * size) for size in range(64)]  # takes any freed memory
    assert info.sType == vk.VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO == 3
    assert (info.enabledLayerCount, info.ppEnabledLayerNames) == (0, NULL)
    names = info.ppEnabledExtensionNames[0 : info.enabledExtensionCount]
    assert list(map(text, names)) == ["one", "two", "three"]
    (queues,) = info.pQueueCreateInfos[0 : info.queueCreateInfoCount]
    assert list(queues.pQueuePriorities[0 : queues.queueCount]) == [0.25, 0.5]
