"""Whatever the driver answers, the user gets a typed error, loses nothing, and can go on."""

import signal
import threading
import time

import numpy as np
import pytest
import torch
from harness import check, rand, record, to_array

import vkdelegate
from scripts.stress import stored
from scripts.stress.driver import intercepted
from vkdelegate.vk import disk_cache, instance
from vkdelegate.vk.api import lib, vk
from vkdelegate.vk.device import open_device

STATE, SMALL = stored.read("v1/state"), stored.read("v1/external_weights")
# What the specification lets each function return, besides running out of memory.
CAN_LOSE_THE_DEVICE = {"vkCreateDevice", "vkQueueSubmit", "vkGetFenceStatus", "vkWaitForFences"}


@pytest.fixture
def driver():
    open_device()  # the instance is not this driver's
    with intercepted() as driver:
        # Otherwise the calls would depend on how soon the work ends.
        driver.stand_ins["vkGetFenceStatus"] = lambda *_: vk.VK_NOT_READY
        driver.stand_ins["vkWaitForFences"] = lambda *given: lib.vkWaitForFences(*given[:4], 10**11)
        yield driver
        driver.close_devices()
        assert driver.objects == {}


@pytest.fixture
def no_cache(monkeypatch, tmp_path):
    """A cache that can be neither read nor written."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path / "file"))


def packed_weight():
    """Packs a weight, runs, and downloads the result."""
    weight, x = torch.full((2, 1, 1), 2.0), np.ones((1, 2, 1), np.float32)
    delegate = record(lambda x: torch.conv1d(x, weight, groups=2), [torch.from_numpy(x)])
    (result,) = delegate.run([x], on_device=True)
    np.testing.assert_array_equal(result.numpy(), 2 * x)
    assert delegate.plan([x], on_device=True).executable.prepacks


def stateful_model():
    with STATE.load() as model:
        STATE.assert_answers(model)
        model.reset_state()


@pytest.mark.parametrize("scenario", [stateful_model, packed_weight])
def test_an_error_at_each_call_in_turn(driver, no_cache, monkeypatch, pytestconfig, scenario):
    monkeypatch.setattr("os.cpu_count", lambda: 1)  # pipelines then compile in a fixed order
    monkeypatch.setattr("vkdelegate.vk.context.short_seconds", lambda _: 0)
    driver.calls = names = []
    scenario()
    driver.close_devices()
    assert len(set(names)) >= 20
    chosen = list(enumerate(names))
    if not pytestconfig.getoption("--every-call"):
        chosen = {name: (position, name) for position, name in chosen}.values()  # the last of each
    for position, name in chosen:
        failures = {vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: vkdelegate.OutOfMemoryError}
        if name in CAN_LOSE_THE_DEVICE:
            failures[vk.VK_ERROR_DEVICE_LOST] = vkdelegate.DeviceLostError
        if name == "vkMapMemory":
            failures[vk.VK_ERROR_MEMORY_MAP_FAILED] = vkdelegate.OutOfMemoryError
        for code, expected in failures.items():
            driver.calls, driver.failure = [], (position, code)
            try:
                scenario()
                # A smaller block is tried, and the answers were right.
                assert expected is vkdelegate.OutOfMemoryError
                assert "Memory" in name or name == "vkCreateBuffer"
            except vkdelegate.Error as error:
                assert type(error) is expected
            assert driver.calls[position] == name
            driver.close_devices()
            assert driver.objects == {}, f"after {name} failed at call {position}"


def test_an_error_at_each_call_that_finds_the_devices(driver, monkeypatch):
    monkeypatch.setattr(instance, "_devices", [])
    monkeypatch.setenv("VKDELEGATE_VALIDATE", "0")  # loading the layer is slow
    for position in range(100):
        driver.calls, driver.failure = [], (position, vk.VK_ERROR_OUT_OF_HOST_MEMORY)
        try:
            instance.list_devices()
            break
        except vkdelegate.OutOfMemoryError:
            assert driver.objects == {}
    assert len(driver.calls) == position >= 7
    driver._objects.clear()  # an instance that works lasts as long as the process


def test_a_new_load_works_after_the_device_is_lost(driver):
    model = SMALL.load()
    tensor = model.to_device(SMALL.calls[0].inputs[0])
    driver.calls, driver.failure = [], (0, vk.VK_ERROR_DEVICE_LOST)
    for use in (lambda: SMALL.assert_answers(model), lambda: model(tensor), tensor.numpy):
        with pytest.raises(vkdelegate.DeviceLostError, match="load it again"):
            use()
    with SMALL.load() as again:
        SMALL.assert_answers(again)
        with pytest.raises(vkdelegate.InputError, match="before that was lost"):
            again(tensor)


def test_work_past_its_time_limit_keeps_its_memory_until_it_ends(driver, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_TIMEOUT", "0.2")
    with SMALL.load() as model:
        driver.stand_ins["vkWaitForFences"] = lambda *_: vk.VK_TIMEOUT
        before = driver.objects
        with pytest.raises(vkdelegate.DeviceLostError, match=r"within 0\.2 s.*VKDELEGATE_TIMEOUT"):
            SMALL.assert_answers(model)
    assert driver.objects == before
    driver.stand_ins.clear()
    lib.vkDeviceWaitIdle(model._loaded.device.context.handle)
    monkeypatch.delenv("VKDELEGATE_TIMEOUT")
    SMALL.assert_answers(SMALL.load())


def test_ctrl_c_interrupts_a_wait(driver):
    def never_done(*given):
        time.sleep(given[-1] * 1e-9)
        return vk.VK_TIMEOUT

    with SMALL.load() as model:
        driver.stand_ins["vkWaitForFences"] = never_done
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            model(np.zeros((3, 4), np.float32))
        driver.stand_ins.clear()
        SMALL.assert_answers(model)


def test_out_of_memory_says_how_much_and_frees_what_it_took(driver):
    def allocate_two(*given):
        full = driver.objects.get("Memory") == 2
        return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY if full else lib.vkAllocateMemory(*given)

    memory = open_device().memory
    driver.stand_ins["vkAllocateMemory"] = allocate_two
    with pytest.raises(vkdelegate.OutOfMemoryError, match=r"weights need 120 MiB.*allocate 40 MiB"):
        memory.allocate_all([40 << 20] * 3, "The weights")
    assert (memory.used_bytes, driver.objects) == (0, {"Device": 1})
    SMALL.assert_answers(SMALL.load())


def test_long_work_is_split_and_queued_ahead(driver, retune):
    retune(cores=4, work_per_core_and_submission=2e4)
    function, inputs = lambda a, b: (a @ b).softmax(1), [rand(130, 16), rand(16, 70)]
    check(function, *inputs)
    delegate, arrays = record(function, inputs), [to_array(each) for each in inputs]
    delegate.run(arrays)
    driver.calls = []
    delegate.run(arrays)
    assert driver.calls.count("vkQueueSubmit") > 2 * len(delegate.compute_graph(arrays).nodes)
    assert driver.calls[:3] == ["vkQueueSubmit"] * 3


def test_a_foreign_cache_file_is_a_miss(tmp_path):
    ours, theirs = tmp_path / "our device" / "pipeline", tmp_path / "their device" / "pipeline"
    disk_cache.write(ours, b"ours")
    disk_cache.write(theirs, b"theirs")
    assert disk_cache.read(ours) == b"ours"
    theirs.replace(ours)
    assert disk_cache.read(ours) == b""


def test_writers_of_one_cache_file_never_leave_a_mixture(tmp_path):
    path, versions = tmp_path / "pipeline", [bytes([at]) * 200_000 for at in range(1, 4)]
    disk_cache.write(path, versions[0])
    writers = [
        threading.Thread(target=lambda data=data: [disk_cache.write(path, data) for _ in range(20)])
        for data in versions
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert disk_cache.read(path) in versions
    assert list(tmp_path.iterdir()) == [path]


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 250_000)
    paths = [disk_cache.path_for("device", bytes([at])) for at in range(3)]
    for path in paths:
        disk_cache.write(path, bytes(100_000))
        time.sleep(0.02)
        disk_cache.read(paths[0])
        time.sleep(0.02)
    disk_cache.prune()
    assert [path.exists() for path in paths] == [True, False, True]
