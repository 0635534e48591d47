"""Large results are not copied, and still belong to the caller."""

import gc
import os

import numpy as np
import pytest
from harness import rand, record

from vkdelegate.errors import DeviceError
from vkdelegate.runtime import lender
from vkdelegate.vk.device import open_device

X = rand(300, 512)


@pytest.fixture
def doubled():
    if not open_device().imports_pages:
        pytest.skip("the device cannot write to the process's own memory")
    delegate = record(lambda x: x * 2, [X])
    yield lambda factor: delegate.run([X.numpy() * factor])[0]
    delegate.close()


def assert_doubled(results):
    for factor, result in results.items():
        np.testing.assert_array_equal(result, X.numpy() * factor * 2)


def test_a_loop_reuses_the_memory_that_it_gave_back(doubled):
    addresses = set()
    for factor in range(6):
        result = doubled(factor)
        assert_doubled({factor: result})
        assert result.flags.writeable and not result.flags.owndata
        addresses.add(result.ctypes.data)
    assert len(addresses) == 2


def test_results_that_are_kept_never_change(doubled):
    views = {factor: doubled(factor)[::-1].T for factor in range(1, 7)}
    assert [view.base.flags.owndata for view in views.values()] == [False] * 3 + [True] * 3
    assert_doubled({factor: view.T[::-1] for factor, view in views.items()})


def test_results_outlive_their_model(level):
    delegate = record(lambda x: (x * 2, x[:1], x * 6), [X])
    twice, _, six_times = delegate.run([X.numpy()])
    delegate.close()
    del delegate
    gc.collect()
    record(lambda x: (-x, x + 1), [X]).run([X.numpy()])
    assert_doubled({1: twice, 3: six_times})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_child_keeps_what_it_inherited(doubled):
    result, (read, write) = doubled(1), os.pipe()
    if not (child := os.fork()):
        os.read(read, 1)
        os._exit(not np.array_equal(result, X.numpy() * 2))
    del result
    assert_doubled({5: doubled(5)})
    os.write(write, b".")
    assert os.waitpid(child, 0)[1] == 0


def test_a_driver_that_refuses_the_pages_gets_copies(doubled, monkeypatch):
    def refuse(*_):
        raise DeviceError("no")

    monkeypatch.setattr(lender, "HostPages", refuse)
    results = {factor: doubled(factor) for factor in (1, 2)}
    assert results[1].flags.owndata
    assert_doubled(results)
