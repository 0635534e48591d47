"""Large arrays are copied by several threads."""

import signal
import threading
import time

import numpy as np
import pytest
import torch
from harness import check, rand

from vkdelegate import threads


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(threads, "_PIECE_BYTES", 64)
    monkeypatch.setattr(threads, "_MOST_PIECES", 4)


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


def in_one_copier(monkeypatch, action):
    """Another thread does `action` before its piece, while the caller has yet to finish."""
    started, turn, copy = threading.Event(), threading.Lock(), np.copyto

    def held_up(target, source):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(10)
        elif turn.acquire(blocking=False):
            started.set()
            action()
        copy(target, source)

    monkeypatch.setattr(np, "copyto", held_up)


@pytest.mark.parametrize("action", [lambda: time.sleep(0.05), lambda: 1 / 0], ids=["slow", "fails"])
def test_a_copy_is_whole_whatever_befalls_a_copier(monkeypatch, action):
    in_one_copier(monkeypatch, action)
    assert threads.copy_of(np.arange(1000.0)).tolist() == list(range(1000))


@pytest.mark.parametrize("presses", [1, 2])
def test_nothing_is_written_after_ctrl_c(monkeypatch, presses):
    def interrupt():
        for _ in range(presses):
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)

    in_one_copier(monkeypatch, interrupt)
    target = np.zeros(1000)
    with pytest.raises(KeyboardInterrupt):
        threads.copy_into(target, np.ones(1000))
    target[...] = 0
    time.sleep(0.1)
    assert not target.any()


def test_work_is_done_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    threads._start_copier.cache_clear()
    for first in (0.0, 5.0):
        source = np.arange(first, 1000)
        np.testing.assert_array_equal(threads.copy_of(source), source)
    done = set()
    threads.side_by_side(done.add, [1, 2, 3])
    assert done == {1, 2, 3}
