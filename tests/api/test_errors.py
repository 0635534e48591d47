"""Every failure of a public call is one of our errors, and blames whoever is at fault."""

import copy
import os
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
import torch

import vkdelegate
from scripts.stress import stored
from scripts.stress.driver import intercepted
from vkdelegate.api.loaded_file import LoadedFile
from vkdelegate.api.signature import ScalarInput
from vkdelegate.runtime.delegate import Delegate
from vkdelegate.vk import disk_cache, staging
from vkdelegate.vk.api import ffi, vk
from vkdelegate.vk.device import open_device

SMALL, X = stored.read("v1/external_weights"), np.ones((3, 4), np.float32)


@pytest.fixture
def model():
    with SMALL.load() as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (LoadedFile, "method", lambda model: SMALL.load()),
        (LoadedFile, "method", lambda model: model.method("forward")),
        (Delegate, "run", lambda model: model(X)),
        (Delegate, "run", lambda model: model(X.tolist())),
        (staging, "upload", lambda model: model.reset_state()),
        (staging, "upload", lambda model: model.to_device(X)),
        (staging, "download", lambda model: model.to_device(X).numpy()),
    ],
)
def test_a_bug_asks_for_a_report(model, monkeypatch, owner, name, call):
    def fail(*arguments):
        raise cause

    monkeypatch.setattr(owner, name, fail)
    cause = KeyError("slot")
    with pytest.raises(vkdelegate.InternalError, match=r"KeyError: 'slot'.*report") as caught:
        call(model)
    assert caught.value.__cause__ is cause
    cause = MemoryError()
    with pytest.raises(vkdelegate.OutOfMemoryError):
        call(model)


def test_a_bad_argument_is_no_bug(model):
    class Unreadable:
        def __array__(self, *arguments, **options):
            raise OSError("the dataset is closed")

    released = memoryview(SMALL.program)
    released.release()
    with pytest.raises(vkdelegate.FormatError, match="released"):
        vkdelegate.load(released)
    with pytest.raises(vkdelegate.InputError, match="the dataset is closed"):
        model(Unreadable())
    with pytest.raises(vkdelegate.OutOfMemoryError):
        model.to_device(np.broadcast_to(1.0, (1 << 25, 1 << 25)))


def test_odd_numbers_and_tensors_are_refused():
    count = ScalarInput("count", 1, fixed=False)
    assert count.convert(torch.tensor(3)) == count.convert(np.int8(3)) == 3
    for value in (2**63, torch.tensor(3, device="meta")):
        with pytest.raises(vkdelegate.InputError, match="count"):
            count.convert(value)
    with pytest.raises(vkdelegate.InputError, match="rows of floats"):
        vkdelegate.quantize_mxfp4(torch.ones(2, 32).to_sparse())


def test_a_device_tensor_is_copied_but_not_pickled(model):
    tensor = model.to_device(X)
    assert copy.copy(tensor) is copy.deepcopy([tensor])[0] is tensor
    with pytest.raises(vkdelegate.InputError, match=r"numpy\(\)"):
        pickle.dumps(tensor)


def test_pickles_of_the_first_release_load_and_new_ones_name_only_what_is_public():
    old = (stored.FOLDER / "v1/external_weights.pickle").read_bytes()
    assert b"vkdelegate.runtime.model" in old
    with pickle.loads(old) as model:
        SMALL.assert_answers(model)
        new = pickle.dumps(model)
    names = [word for _, word, _ in pickletools.genops(new) if isinstance(word, str)]
    assert [name for name in names if "vkdelegate" in name] == ["vkdelegate"]
    with pickle.loads(new) as model:
        SMALL.assert_answers(model)


@pytest.mark.parametrize(
    ("address", "result"), [(-1, 0), (0, 0), (0, vk.VK_ERROR_MEMORY_MAP_FAILED)]
)
def test_a_failed_mapping_is_a_lack_of_memory(address, result):
    def map_badly(*arguments):
        arguments[-1][0] = ffi.cast("void*", address)
        return result

    with intercepted() as driver:
        driver.stand_ins["vkMapMemory"] = map_badly
        with pytest.raises(vkdelegate.OutOfMemoryError):
            SMALL.load()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_limit_on_address_space_is_a_lack_of_memory(tmp_path):
    if open_device().physical.kind != "software":
        pytest.skip("a GPU's memory takes no address space")
    script = """if True:
        import os, resource, sys, numpy, vkdelegate
        model, big = vkdelegate.load(sys.argv[1]), numpy.zeros(1 << 30, "uint8")
        with open(sys.argv[2], "wb") as file:
            file.truncate(1 << 30)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
        for call in (lambda: model.to_device(big), lambda: vkdelegate.load(sys.argv[2])):
            try:
                call()
            except vkdelegate.OutOfMemoryError:
                print(model(numpy.ones((3, 4)))[1].shape)
    """
    paths = stored.FOLDER / "v1/external_weights.pte", tmp_path / "big.pte"
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "(3, 4)\n" * 2), done.stderr


@pytest.mark.parametrize("variable", [None, "VKDELEGATE_CACHE", "XDG_CACHE_HOME"])
def test_the_cache_is_never_a_folder_named_tilde(variable, tmp_path, monkeypatch):
    pwd = pytest.importorskip("pwd")
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "VKDELEGATE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "~/caches")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with intercepted(), SMALL.load() as model:
        SMALL.assert_answers(model)
    assert os.listdir() == []
    monkeypatch.setenv("HOME", str(tmp_path))
    assert disk_cache.folder().is_relative_to(tmp_path)
