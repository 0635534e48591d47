"""Sizes that are compiled in other processes."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from exporting import Wrap, export
from torch import nn
from torch.export import Dim

import vkdelegate
from vkdelegate.compiler import ladder, workers
from vkdelegate.compiler.compiler import Input
from vkdelegate.compiler.library import Job, compile_library
from vkdelegate.format.native_writer import write_library


@pytest.fixture(scope="module")
def library_bytes():
    """Of a model with a packed weight, for lengths of which it refuses the first and the last."""
    model = Wrap(lambda self, x: self.layer(x).softmax(0), layer=nn.Linear(6, 5))
    exported = export(model, torch.randn(3, 6), dynamic_shapes=(({0: Dim("n", min=2, max=8)},),))
    job = Job("forward", exported.graph, {(("n", n),): [Input((n, 6))] for n in range(1, 10)})

    def make():
        library = compile_library([ladder.rung("baseline")], [job], exported.weights)
        assert library.rungs[0].delegates[0].sizes == "n = 2 to 8"
        return write_library(library)

    return make


@pytest.fixture
def started(monkeypatch):
    monkeypatch.setattr(workers.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", Mock(wraps=subprocess.Popen))
    return subprocess.Popen


def test_workers_make_the_same_bytes(library_bytes, started, monkeypatch, tmp_path):
    alone = library_bytes()
    assert started.call_count == 0
    monkeypatch.setattr(workers, "_LEAST_CALLS_EACH", 4)
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # not a string, as scripts leave it
    assert library_bytes() == alone
    assert started.call_count == 2


def test_a_worker_that_dies_fails_the_export(library_bytes, started, monkeypatch):
    monkeypatch.setattr(workers, "_LEAST_CALLS_EACH", 4)
    popen = started._mock_wraps
    started.side_effect = lambda *_, **__: popen([sys.executable, "-c", "raise SystemExit(9)"])
    with pytest.raises(vkdelegate.ExportError, match="ended with 9"):
        library_bytes()
