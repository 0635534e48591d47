"""Large arrays are copied by several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import check, rand

from vkdelegate.runtime import threads


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(threads, "_PIECE_BYTES", 64)
    monkeypatch.setattr(threads, "_MOST_PIECES", 4)
    with ThreadPoolExecutor(3) as copiers:
        monkeypatch.setattr(threads, "_copiers", copiers)
        yield


@pytest.mark.parametrize("shape", [(1001,), (1, 3, 50, 7), (2, 3, 2, 3, 3, 2)])
def test_a_copy_is_whole_whatever_the_layout(shape):
    source = np.random.default_rng(0).random(shape[::-1]).T
    target = np.zeros(shape)
    threads.copy_into(target, source)
    np.testing.assert_array_equal(target, source)


def test_a_model_copies_its_inputs_and_results_in_pieces(monkeypatch):
    sizes, copy = [], np.copyto
    monkeypatch.setattr(np, "copyto", lambda *pair: (sizes.append(pair[0].size), copy(*pair)))
    check(torch.neg, rand(1, 8, 100))
    assert sizes == [200] * 8


def test_a_copy_returns_only_once_its_slowest_piece_has(monkeypatch):
    started, copy = threading.Event(), np.copyto

    def slow_in_other_threads(target, source):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(10)
        else:
            started.set()
            threading.Event().wait(0.05)
        copy(target, source)

    monkeypatch.setattr(np, "copyto", slow_in_other_threads)
    assert threads.copy_of(np.arange(1000.0)).tolist() == list(range(1000))


def test_work_is_done_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    for first in (0.0, 5.0):
        source = np.arange(first, 1000)
        np.testing.assert_array_equal(threads.copy_of(source), source)
    done = set()
    threads.side_by_side(done.add, [1, 2, 3])
    assert done == {1, 2, 3}
