"""Large weights, made cheaply: by holes in files, and by shrinking the limits."""

import io
import os
import sys
import tracemalloc

import pytest
import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from exporting import Wrap
from harness import assert_matches
from pte_files import lower
from torch import nn

import vkdelegate
from vkdelegate.compiler.compute_graph import ComputeGraph
from vkdelegate.format.dtypes import DType
from vkdelegate.format.target import Target
from vkdelegate.ir.builder import Builder
from vkdelegate.ir.tensor import Place, Storage, Tensor
from vkdelegate.ops.table import apply
from vkdelegate.runtime import progress
from vkdelegate.vk import staging
from vkdelegate.vk.device import open_device


class Hole(bytes):
    def __len__(self):
        return 5 << 30


class SparseFile(io.FileIO):
    def write(self, data):
        return self.seek(len(data), os.SEEK_CUR) if type(data) is Hole else super().write(data)


@pytest.mark.parametrize("external", [None, "model"])
def test_weights_lie_past_4_gib(external, tmp_path, monkeypatch):
    def store_with_hole():
        store = NamedDataStore()
        store.add_named_data("hole", Hole(), external_tag=external)
        return store

    monkeypatch.setattr("vkdelegate.backend.graph_builder.NamedDataStore", store_with_hole)
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    partitioner = vkdelegate.VulkanPartitioner(external_weights=external)
    program = lower(torch.export.export(model, (x,)), [partitioner])
    files = {"model.pte": program, "model.ptd": program._tensor_data.get("model")}
    for name, contents in files.items():
        if contents is not None:
            with SparseFile(tmp_path / name, "w") as file:
                contents.write_to_file(file)
    assert max(file.stat().st_size for file in tmp_path.iterdir()) > len(Hole())
    with vkdelegate.load(tmp_path / "model.pte", verify_weights=True) as loaded:
        assert_matches(loaded(x), model(x).detach())


def test_one_weight_of_6_gib_is_reached_through_windows():
    """Only planned. Its elements outnumber what a shader can count."""

    def tensor(dtype, place, rows, columns):
        return Tensor(Storage(dtype, rows * columns, place), dtype, (rows, columns))

    builder = Builder(Target().with_features(max_binding_bytes=1 << 31))
    table = tensor(DType.INT8, Place.WEIGHT, 3 << 20, 2048)
    ids = tensor(DType.INT64, Place.CALLER, 1, 5)
    (rows,) = apply(builder, "aten.embedding", (table, ids, -1, False, False))
    builder.write(tensor(DType.INT8, Place.CALLER, 5, 2048), rows.select(0, 0))
    nodes = ComputeGraph(builder.target, builder.work).nodes
    spans = sorted(each[1:3] for n in nodes for each in n.bindings if each[0] is table.storage)
    starts, ends = zip(*spans)
    assert (*starts, 6 << 30) == (0, *ends)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A table of 8 MiB in a .ptd, which serves as an embedding and as a linear layer."""
    path, ids = tmp_path_factory.mktemp("tied") / "model.pte", torch.tensor([0, 8191, 8192, 16383])
    model = Wrap(lambda self, ids: self.table[ids] @ self.table.T, table=torch.randn(16384, 128))
    vkdelegate.export(model, ids, path, external_weights=True)
    return path, ids, model(ids)


def test_a_weight_exceeds_a_binding_and_streams_through_staging(tied, restrict, monkeypatch):
    path, ids, expected = tied
    restrict(max_binding_bytes=3 << 20)
    monkeypatch.setattr(staging, "_STAGING_BYTES", 1 << 20)
    vkdelegate.load(path).close()  # reads the shaders, which is no cost of the weights
    memory, mapped = open_device().memory, []
    allocate = memory.allocate

    def watched(size, host=False):
        mapped.append(size * host)
        return allocate(size, host)

    monkeypatch.setattr(memory, "allocate", watched)
    tracemalloc.start()
    try:
        with vkdelegate.load(path) as loaded:
            assert_matches(loaded(ids), expected)
        _, heap = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(mapped) == 1 << 20
    assert heap < 4 << 20


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_slow_load_shows_progress_on_a_terminal(tied, on_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setattr(progress, "monotonic", iter(range(1000)).__next__)
    monkeypatch.setattr(staging, "_STAGING_BYTES", 2 << 20)
    vkdelegate.load(tied[0]).close()
    shown = capsys.readouterr().err
    if on_terminal:
        assert "] 2 of 8 MiB" in shown and "#] 8 of 8 MiB" in shown
        assert shown.split("\r")[-2].isspace()
    else:
        assert not shown
