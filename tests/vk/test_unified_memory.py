"""Memory that the host and the device share is used in place. All other tests play a card."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import check, rand
from incoherent import map_copies

import vkdelegate
from scripts.stress import stored
from scripts.stress.driver import intercepted
from vkdelegate.vk import instance, memory
from vkdelegate.vk.api import lib, vk
from vkdelegate.vk.device import open_device
from vkdelegate.vk.physical import MemoryType

STATE = stored.read("v1/state")
LOCAL, VISIBLE = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT, CACHED = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
MAPPED = LOCAL | VISIBLE | COHERENT


@pytest.fixture
def unified(monkeypatch, is_unified):
    """Makes the device unified, less some flags of its memory. Gives its driver and GPU copies."""
    real = open_device().physical
    if not is_unified(real.kind, real.memory_types, cached=True):
        pytest.skip("the device's memory is not unified")
    with intercepted() as driver:
        copies = []

        def apply(without=0):
            types = tuple(each._replace(flags=each.flags & ~without) for each in real.memory_types)
            target = real.target.with_features(unified_memory=not without & CACHED)
            changed = replace(real, target=target, memory_types=types)
            monkeypatch.setattr(instance, "_devices", [changed])
            return driver, copies

        for name in ("vkCmdCopyBuffer", "vkCmdFillBuffer"):
            driver.stand_ins[name] = lambda *a, f=name: copies.append(f) or getattr(lib, f)(*a)
        yield apply


@pytest.mark.parametrize("name", ["state", "indices", "external_weights"])
def test_stored_files_answer_without_a_staging_copy(unified, name):
    _, copies = unified()
    file = stored.read(f"v1/{name}")
    with file.load() as model:
        for _ in range(2):
            file.assert_answers(model)
            model.reset_state()
    assert not copies


@pytest.mark.parametrize(("without", "expected"), [(0, []), (CACHED, ["vkCmdCopyBuffer"])])
def test_a_device_tensor_is_read_in_place_only_from_cached_memory(unified, without, expected):
    _, copies = unified(without)
    array = np.arange(3 << 20, dtype=np.float32)[: 5 if without else None]
    with STATE.load() as model:
        tensor = model.to_device(array)
        assert not copies
        tensor.numpy()[:] = -1  # the caller's own
        copies.clear()
        assert np.array_equal(tensor.numpy(), array)
    assert copies == expected


def test_kernels_read_inputs_and_write_narrow_results_in_place(unified):
    weight, x = rand(8, 16), rand(24, 16)

    def model(x):
        return x @ weight.t() > 0

    unified()
    assert [kernel.split()[0] for kernel in check(model, x)] == ["gemm_portable"]


def test_an_input_in_place_is_not_overwritten_or_handed_back(unified):
    unified()
    rows = torch.tensor([2, 0, 2])
    check(lambda x: (x.index_add(0, rows, x[:3]), x.cumsum(1), x, x.t()), rand(5, 7))


def test_unified_memory_that_is_not_coherent(unified):
    driver, _ = unified(without=COHERENT)
    map_copies(driver)
    with STATE.load() as model:
        first = STATE.calls[0].inputs
        STATE.assert_answers(model)
        model.reset_state()
        expected = torch.utils._pytree.tree_leaves(model(*first))
        model.reset_state()
        found = torch.utils._pytree.tree_leaves(model(*map(model.to_device, first)))
        assert all(np.array_equal(a.numpy(), b) for a, b in zip(found, expected, strict=True))


def test_a_lost_device_is_not_read_in_place(unified):
    driver, _ = unified()
    with STATE.load() as model:
        tensor = model.to_device(np.ones(3, np.float32))
        driver.calls, driver.failure = [], (0, vk.VK_ERROR_DEVICE_LOST)
        for use in (lambda: STATE.assert_answers(model), tensor.numpy, model.reset_state):
            with pytest.raises(vkdelegate.DeviceLostError):
                use()


@pytest.mark.parametrize(
    ("kind", "types", "expected", "first_choice"),
    [
        ("integrated", [(LOCAL, 0, 8), (MAPPED | CACHED, 0, 8)], (True, True), 1),
        ("integrated", [(LOCAL, 0, 8), (VISIBLE | CACHED, 1, 4), (MAPPED, 0, 8)], (True, False), 2),
        ("integrated", [(LOCAL, 0, 8), (MAPPED, 1, 1)], (False, False), 0),
        ("discrete", [(LOCAL, 0, 8), (MAPPED | CACHED, 0, 8)], (False, False), 0),
        ("virtual", [(LOCAL, 0, 8), (MAPPED | CACHED, 0, 8)], (False, False), 0),
    ],
    ids=["one heap", "a carve-out", "a small window", "a card that is all mapped", "unknown"],
)
def test_which_memory_is_unified(is_unified, kind, types, expected, first_choice):
    types = tuple(MemoryType(flags, heap, size << 30) for flags, heap, size in types)
    assert (is_unified(kind, types), is_unified(kind, types, cached=True)) == expected
    device = replace(open_device().physical, kind=kind, memory_types=types)
    assert memory._memory_types(device, 0xFF, 1 << 20, host=False)[0] == first_choice
