"""Devices unlike the one at hand, played by changing what its driver reports."""

from dataclasses import replace

import pytest
import torch
from harness import check
from incoherent import map_copies

import vkdelegate
from scripts.stress import stored
from scripts.stress.driver import intercepted
from vkdelegate.cli import main
from vkdelegate.format.device_report import Vendor
from vkdelegate.format.target import Fragment
from vkdelegate.vk import instance, memory, physical
from vkdelegate.vk.api import lib, text, vk
from vkdelegate.vk.device import open_device
from vkdelegate.vk.physical import MemoryType

STATE = stored.read("v1/state")
COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
LOCAL, VISIBLE = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT, CACHED = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


@pytest.fixture
def driver():
    open_device()
    with intercepted() as driver:
        yield driver


@pytest.fixture
def pretend(monkeypatch):
    real = instance.choose_device()
    return lambda **changes: monkeypatch.setattr(instance, "_devices", [replace(real, **changes)])


def test_memory_that_is_not_coherent(driver, pretend):
    map_copies(driver)
    types = instance.choose_device().memory_types
    pretend(memory_types=tuple(each._replace(flags=each.flags & ~COHERENT) for each in types))
    with STATE.load() as model:
        row, position = STATE.calls[0].inputs
        with pytest.raises(vkdelegate.InputError, match="out of range"):
            model(row, position + 9)
        model.reset_state()
        STATE.assert_answers(model)
        assert model.to_device(row).numpy().tolist() == row.tolist()


@pytest.mark.parametrize(
    ("kind", "on_device", "on_host"), [("discrete", [1], [3, 4]), ("integrated", [1, 0], [3, 4])]
)
def test_the_choice_among_separate_heaps(kind, on_device, on_host):
    large, small, protected = 8 << 30, 256 << 20, lib.VK_MEMORY_PROPERTY_PROTECTED_BIT
    types = (
        MemoryType(0, 1, large),
        MemoryType(LOCAL, 0, large),
        MemoryType(VISIBLE | COHERENT, 1, large),
        MemoryType(VISIBLE | COHERENT | CACHED, 1, large),
        MemoryType(LOCAL | VISIBLE | COHERENT, 2, small),
        MemoryType(LOCAL | protected, 3, large),
    )
    device = replace(instance.choose_device(), kind=kind, memory_types=types)
    assert memory._memory_types(device, 0xFF, 1 << 30, host=False) == on_device
    assert memory._memory_types(device, 0xFF, 1 << 20, host=True) == on_host
    assert memory._memory_types(device, 0b100, 1 << 20, host=True) == [2]


def test_a_limit_on_the_number_of_allocations(driver, pretend):
    pretend(most_allocations=2)
    with STATE.load() as model:
        STATE.assert_answers(model)
        with pytest.raises(vkdelegate.OutOfMemoryError):
            open_device().memory.allocate(100 << 20)


def test_a_vulkan_1_1_device_is_asked_for_nothing_newer(driver, monkeypatch):
    def older(handle, properties):
        lib.vkGetPhysicalDeviceProperties(handle, properties)
        properties.apiVersion = 1 << 22 | 1 << 12

    def create(handle, info, *rest):
        assert not info.pNext
        return lib.vkCreateDevice(handle, info, *rest)

    asked, ask = set(), physical._properties
    monkeypatch.setattr(physical, "_properties", lambda h, kind: asked.add(kind) or ask(h, kind))
    driver.stand_ins |= {"vkGetPhysicalDeviceProperties": older, "vkCreateDevice": create}
    driver.stand_ins["vkEnumerateDeviceExtensionProperties"] = lambda *_: vk.VK_SUCCESS
    found = physical.describe(None, instance.choose_device().handle, 0)
    monkeypatch.setattr(instance, "_devices", [found])
    STATE.assert_answers(STATE.load())
    assert asked == {f"VkPhysicalDevice{kind}Properties" for kind in ("Maintenance3", "Subgroup")}


def test_portability_drivers_are_listed_and_their_subset_is_enabled(driver, pretend):
    seen = {}

    def note(info):
        names = info.ppEnabledExtensionNames[0 : info.enabledExtensionCount]
        seen.update(dict.fromkeys(map(text, names), info.flags))
        return vk.VK_ERROR_INITIALIZATION_FAILED

    driver.stand_ins["vkCreateDevice"] = lambda _, info, *rest: note(info)
    driver.stand_ins["vkCreateInstance"] = lambda info, *rest: note(info)
    pretend(extensions=frozenset({"VK_KHR_portability_subset"}))
    for create in (open_device, instance._create_instance):
        with pytest.raises(vkdelegate.DeviceError, match="INITIALIZATION_FAILED"):
            create()
    assert "VK_KHR_portability_subset" in seen
    flag = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
    assert seen["VK_KHR_portability_enumeration"] == flag


@pytest.fixture
def play(driver, monkeypatch):
    """Describes the device again, after changing fields of the structs that its driver fills."""
    handle = instance.choose_device().handle

    def change(struct, fields):
        for name, value in fields.items():
            setattr(struct, name, value)
        return struct

    def described(extensions=(), **structs):
        def general(handle, properties):
            lib.vkGetPhysicalDeviceProperties(handle, properties)
            change(properties, structs.get("General", {}))

        def special(handle, kind):
            return change(ask(handle, kind), structs.get(kind[16:].removesuffix("Properties"), {}))

        def offered(handle, layer, count, items):
            count[0] = len(extensions)
            for at, name in enumerate(extensions if items else ()):
                items[at].extensionName = name.encode()

        ask = physical._properties
        monkeypatch.setattr(physical, "_properties", special)
        driver.stand_ins["vkGetPhysicalDeviceProperties"] = general
        driver.stand_ins["vkEnumerateDeviceExtensionProperties"] = offered
        monkeypatch.setattr(instance, "_devices", [physical.describe(None, handle, 0)])
        return instance.choose_device()

    return described


def a_gpu(vendor, minor, **more):
    kind = vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
    return {"vendorID": vendor, "deviceType": kind, "apiVersion": 1 << 22 | minor << 12, **more}


@pytest.mark.parametrize(
    ("vendor", "extensions", "stages", "asks"),
    [
        (Vendor.ARM, [], 0, (False, False)),
        (Vendor.AMD, [physical.SUBGROUP_EXTENSION], 0, (True, False)),
        (Vendor.INTEL, [physical.SUBGROUP_EXTENSION], COMPUTE, (True, True)),
    ],
)
def test_subgroups_on_vulkan_1_1(driver, play, monkeypatch, vendor, extensions, stages, asks):
    """A pipeline asks for full subgroups, and for their size, only where it may."""
    monkeypatch.setenv("VKDELEGATE_FEATURES", "all")
    offered = instance.choose_device().report.subgroups
    if offered.smallest != offered.largest:
        pytest.skip("the device's subgroups vary in size")
    seen = set()

    def create(device, cache, count, info, *rest):
        seen.add((bool(info.stage.flags), bool(info.stage.pNext)))
        return lib.vkCreateComputePipelines(device, cache, count, info, *rest)

    driver.stand_ins["vkCreateComputePipelines"] = create
    control = {"requiredSubgroupSizeStages": stages}
    found = play(extensions, General=a_gpu(vendor, 1), SubgroupSizeControl=control)
    assert found.target.features.subgroup_size == offered.size
    assert "normalize.subgroups layer_norm" in check(torch.nn.LayerNorm(96), torch.randn(5, 96))
    assert seen - {(False, False)} == {asks} - {(False, False)}


def test_a_target_with_subgroups_that_the_device_lacks(restrict):
    restrict(subgroup_size=2)
    with pytest.raises(vkdelegate.DeviceError, match="needs subgroups of 2"):
        check(torch.nn.LayerNorm(96), torch.randn(5, 96))


def test_old_moltenvk_runs_with_baked_constants_and_is_listed_with_the_reason(play, capsys):
    old = a_gpu(Vendor.APPLE, 2, driverVersion=10211)
    play(General=old, Driver={"driverID": vk.VK_DRIVER_ID_MOLTENVK})
    with STATE.load() as model:
        STATE.assert_answers(model)
    assert main(["devices"]) == 0
    assert "0: Specialization constants are baked" in capsys.readouterr().out


def test_matrices_need_float16_sums_too(matrix_units, monkeypatch):
    def product(sums):
        types = {"AType": half, "BType": half, "CType": sums, "ResultType": sums}
        scope = vk.VK_SCOPE_SUBGROUP_KHR
        return vk.VkCooperativeMatrixPropertiesKHR(MSize=8, NSize=8, KSize=16, scope=scope, **types)

    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    listed, handle = [product(single)], instance.choose_device().handle
    monkeypatch.setattr(physical, "_matrix_products", lambda *_: listed)
    assert physical.describe(None, handle, 0).target.features.fragment is None
    listed.append(product(half))
    assert physical.describe(None, handle, 0).target.features.fragment == Fragment(8, 8, 16)
