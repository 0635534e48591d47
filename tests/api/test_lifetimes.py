"""Models may be dropped in any order, shared by threads, and sent to other processes."""

import gc
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest

import vkdelegate
from scripts.stress import soak, stored
from scripts.stress.driver import intercepted
from vkdelegate.runtime import delegate
from vkdelegate.vk.device import open_device

SMALL, PATH = stored.read("v1/external_weights"), stored.FOLDER / "v1/external_weights.pte"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")


def run_script(script):
    prelude = f"import vkdelegate, numpy\nx = numpy.ones((3, 4), 'f')\npath = {str(PATH)!r}\n"
    command = [sys.executable, "-c", prelude + script]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=stored.FOLDER.parents[1], timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@on_linux
@pytest.mark.parametrize(("check", "count"), [(soak.calls, 300), (soak.loads, 10)])
def test_long_runs_leave_memory_and_handles_flat(check, count):
    check(count)


@on_linux
def test_new_shapes_push_old_plans_out(monkeypatch, baseline):
    monkeypatch.setattr(delegate, "_MOST_PLANS", 2)
    x = np.ones((64, 64), np.int64)
    with intercepted() as driver, stored.read("v1/dynamic_fp16").load() as model:
        batches = iter(range(64, 0, -1))
        soak.assert_flat(driver, lambda: model(x[: next(batches), :8]), warm_up=4, count=6)


@on_linux
def test_the_check_for_leaks_sees_one():
    with intercepted() as driver, SMALL.load() as model:
        kept = []
        with pytest.raises(AssertionError, match="device_bytes"):
            soak.assert_flat(driver, lambda: kept.append(model.to_device([1.0])), 1, 1)


def test_threads_match_one_thread_bit_for_bit(baseline):
    soak.threads(15)


def test_closing_from_another_thread_is_a_clear_error():
    def call_until_closed():
        with pytest.raises(vkdelegate.Error, match="closed"):
            while True:
                SMALL.assert_answers(model)

    model = SMALL.load()
    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call_until_closed) for _ in range(3)]
        SMALL.assert_answers(model)
        model.close()
    assert [caller.result() for caller in callers] == [None] * 3


@pytest.mark.parametrize("order", list(permutations(["model", "tensor", "device"])), ids="-".join)
def test_whatever_is_dropped_first_the_rest_works(order):
    open_device()
    with intercepted() as driver:
        held = {"model": SMALL.load()}
        held["tensor"] = held["model"].to_device([1.0, 2.0])
        held["model"].cycle = held["model"]  # so that the collector picks the order within
        for name in order:
            held.pop(name, None) if name != "device" else driver.close_devices()
            gc.collect()
            if "model" in held:
                SMALL.assert_answers(held["model"])
            if "tensor" in held:
                assert held["tensor"].numpy().tolist() == [1, 2]
        assert driver.objects == {}


def test_python_exits_cleanly_with_models_in_use():
    script = """
import atexit, threading
atexit.register(lambda: print(model(x)[1].shape, vkdelegate.load(path)(x)[1].shape))
model = vkdelegate.load(path)
tensor = model.to_device(x)
def work(model=vkdelegate.load(path)):
    while True:
        model(x)
        started.set()
started = threading.Event()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    assert run_script(script) == "(3, 4) (3, 4)\n"


def test_what_outlives_our_modules_goes_quietly():
    script = """
import builtins, sys
model = vkdelegate.load(path)
sys.kept = model, model(model.to_device(x))
numpy.kept = builtins.kept = model.to_device(x)
def session():
    with vkdelegate.load('tests/stored/v1/causal.pte') as language_model:
        yield from vkdelegate.generate(language_model, [1], 4)
half_run = session()
next(half_run)
"""
    assert run_script(script) == ""


@on_linux
def test_use_after_fork_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_VALIDATE", "0")  # the layer hangs when a forked child exits
    script = """
import os, sys, warnings
warnings.simplefilter("ignore", DeprecationWarning)
model = vkdelegate.load(path)
tensor = model.to_device(x)
if os.fork() == 0:
    uses = [lambda: model(x), lambda: model(tensor), lambda: model.to_device(x), tensor.numpy]
    for use in [*uses, model.reset_state, lambda: vkdelegate.load(path)]:
        try:
            use()
        except vkdelegate.DeviceError as error:
            print("spawn" in str(error))
    model.close()
    del model, tensor
    sys.exit()
assert os.wait()[1] == 0
print(model(tensor)[1].numpy().tolist()[0])
"""
    assert run_script(script) == "True\n" * 6 + "[0, 1, 2, 3]\n"


def test_a_model_works_in_a_spawned_worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(SMALL.assert_answers, vkdelegate.load(PATH)).result()
