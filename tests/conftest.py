import gc
import os
import signal
from array import array
from collections import deque
from dataclasses import replace
from functools import cache

import pytest
import torch

# Set before the Vulkan instance exists. A machine without the layer can opt out with 0.
os.environ.setdefault("VKDELEGATE_VALIDATE", "1")
# Without this, synchronization validation ignores what shaders read and write.
os.environ.setdefault("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
# The layer would go silent about a rule after its tenth breach.
os.environ.setdefault("VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT", "0")
# Most shaders run once here, so lavapipe would spend longer on optimizing them than that saves.
os.environ.setdefault("GALLIVM_PERF", "nopt")

from vkdelegate.format.target import LEVELS
from vkdelegate.vk import saved_target, unified
from vkdelegate.vk.commands import Commands
from vkdelegate.vk.device import Device, open_device
from vkdelegate.vk.instance import validation_messages
from vkdelegate.vk.pipelines import Pipelines

IS_UNIFIED = unified.is_unified
LOOP_MERGE, UNROLL, DONT_UNROLL = 246, 1, 2  # in SPIR-V


def pytest_addoption(parser):
    parser.addoption("--nan-memory", action="store_true", help="start all memory filled with NaN")
    parser.addoption("--downloads", action="store_true", help="run the docs' code that downloads")
    parser.addoption("--every-call", action="store_true", help="inject faults at all Vulkan calls")
    parser.addoption("--unified", action="store_true", help="use unified memory in place")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the tests that send one would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.getoption("--unified"):  # lavapipe stands in for a card
        unified.is_unified = lambda *_, **__: False
    # A target that the developer has tuned must not decide what is tested.
    saved_target.path = lambda *_: config.rootpath / "tests" / "no saved target"
    if os.environ["VKDELEGATE_VALIDATE"] == "gpu":
        # That mode may look at a finished command buffer again, and crashes if it is gone.
        run, recent = Commands.run, deque(maxlen=64)

        def run_and_keep(commands):
            commands.close = lambda: None
            recent.append(commands)
            run(commands)

        Commands.run = run_and_keep
    if config.getoption("--nan-memory"):
        create = Device.__init__

        def create_with_nan(device, *arguments):
            create(device, *arguments)
            device.memory.allocate = with_nan(device)

        Device.__init__ = create_with_nan


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, which takes half a second


def with_nan(device):
    """An allocator whose memory has every bit set: NaN in each float type, and -1 as an index."""
    allocate = device.memory.allocate

    def allocate_filled(size, host=False):
        allocation, commands = allocate(size, host), Commands(device)
        commands.fill(allocation, 0xFFFFFFFF)
        commands.finish().run()
        return allocation

    return allocate_filled


def without_unrolling(pipeline):
    words, at = array("I", pipeline.spirv), 5
    while at < len(words):
        if words[at] & 0xFFFF == LOOP_MERGE and words[at + 3] == UNROLL:
            words[at + 3] = DONT_UNROLL
        at += words[at] >> 16
    return pipeline._replace(spirv=words.tobytes())


@pytest.fixture(scope="session", autouse=True)
def rolled_loops():
    """Halves the time that lavapipe takes to compile. Unrolling is only a hint."""
    device, get, rolled = open_device().physical, Pipelines.get, cache(without_unrolling)
    # A lavapipe too old for cooperative matrices ends a shader's loops after 65,535 turns in all.
    if device.kind == "software" and device.target.features.fragment:
        Pipelines.get = lambda pipelines, specs: get(pipelines, map(rolled, specs))
    return get


@pytest.fixture
def shipped_spirv(rolled_loops, monkeypatch):
    """Runs the shaders as users get them, with their hints to unroll."""
    monkeypatch.setattr(Pipelines, "get", rolled_loops)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_validation_messages():
    yield
    messages = validation_messages.copy()
    validation_messages.clear()
    assert not messages, messages[0]


@pytest.fixture(params=LEVELS)
def level(request, monkeypatch):
    """Runs a test with cooperative matrices, without them, and on the guaranteed minimum."""
    monkeypatch.setenv("VKDELEGATE_FEATURES", request.param)
    return request.param


@pytest.fixture
def is_unified(monkeypatch):
    """Lets memory count as unified where it is, and gives the function that decides."""
    open_device()  # the one that other tests share stays as it is
    monkeypatch.setattr(unified, "is_unified", IS_UNIFIED)
    return IS_UNIFIED


@pytest.fixture
def baseline(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", "baseline")


@pytest.fixture
def many_bindings(monkeypatch):
    """For a test that counts on more fusion than `baseline`'s four bindings allow."""
    if os.environ.get("VKDELEGATE_FEATURES") == "baseline":
        monkeypatch.setenv("VKDELEGATE_FEATURES", "portable")


@pytest.fixture
def kernel_for():
    """The name of the kernel of a family that this device should pick."""

    def name(family, half):
        cooperative = half and open_device().target.features.fragment
        return f"{family}_{'cooperative' if cooperative else 'portable'}"

    return name


@pytest.fixture
def restrict(monkeypatch):
    """Gives the device other features for one test."""

    def apply(**changes):
        device = open_device()
        monkeypatch.setattr(device, "target", device.target.with_features(**changes))

    return apply


@pytest.fixture
def retune(monkeypatch):
    """Gives the device another tuning for one test."""

    def apply(**changes):
        device = open_device()
        monkeypatch.setattr(device, "target", device.target.with_tuning(**changes))

    return apply


@pytest.fixture
def quirks(monkeypatch):
    """Gives the device more quirks, or fewer, for one test."""

    def apply(*more, without=()):
        device = open_device()
        chosen = device.target.quirks.union(more).difference(without)
        monkeypatch.setattr(device, "target", replace(device.target, quirks=chosen))

    return apply


@pytest.fixture
def matrix_units():
    """The fragment of cooperative matrices. The test skips where there are none."""
    return open_device().target.features.fragment or pytest.skip("the device has no matrix units")
