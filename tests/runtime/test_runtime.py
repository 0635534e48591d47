import numpy as np
import pytest
import torch
from harness import check, rand, record, to_array
from torch import nn

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.compiler import compute_graph
from vkdelegate.format.dtypes import DType
from vkdelegate.glsl import build
from vkdelegate.glsl.module import load_module
from vkdelegate.ir.push_constants import PushConstantDataInfo, pack, pushed
from vkdelegate.ir.tensor import Storage, Tensor
from vkdelegate.runtime.device_tensor import upload
from vkdelegate.vk import disk_cache, instance
from vkdelegate.vk.device import Device, open_device

VALID = {"rows": 1, "columns": 2, "epsilon": 0.5, "chain": [0] * 29}


def test_compiled_shaders_are_current():
    assert not build.stale(), "run `make shaders`"


@pytest.mark.parametrize(
    "fields",
    [
        {name: value for name, value in VALID.items() if name != "rows"},
        VALID | {"extra": 1},
        VALID | {"rows": 1.0},
        VALID | {"epsilon": 1},
        VALID | {"rows": [1]},
        VALID | {"chain": [0] * 30},
    ],
    ids=["missing", "extra", "float for uint", "int for float", "array for scalar", "too long"],
)
def test_push_constants_are_checked_by_name(fields):
    with pytest.raises(TypeError, match="normalize declares"):
        pack(load_module("normalize"), pushed(**fields))


def test_push_constants_follow_their_tensor():
    tensor = Tensor(Storage(DType.FLOAT32, 4096), DType.FLOAT32, (4,), offset=100)
    infos = [PushConstantDataInfo("quads", tensor, "window_offset")]
    assert pack(load_module("copy_words"), infos)[0] == 100 - 64
    tensor.storage.dtype = DType.FLOAT16
    assert pack(load_module("copy_words"), infos)[0] == 100


def test_activations_share_memory():
    blocks = [nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in range(6)]

    def residual(x):
        for block in blocks:
            x = x + block(x)
        return x

    x = rand(64, 32)
    memory = record(residual, [x]).compute_graph([to_array(x)]).memory
    assert sum(memory.arenas) <= 1.25 * memory.peak_live_bytes
    assert sum(memory.arenas) < sum(storage.byte_size for storage in memory.places) / 3


def test_device_tensors_are_not_changed_by_later_calls():
    x = rand(5, 3)
    delegate = record(lambda x: x * 2, [x])
    results = [upload(open_device(), to_array(x), DType.FLOAT32)]
    for _ in range(12):
        results += delegate.run(results[-1:], on_device=True)
    for power, result in enumerate(results):
        np.testing.assert_array_equal(result.numpy(), to_array(x * 2**power))


def test_profile_names_each_dispatch():
    x = rand(8, 16)
    timings = record(nn.Linear(16, 16), [x]).profile([to_array(x)], repeats=2)
    assert timings[-1].dispatch.layer == "aten.linear"
    assert all(timing.seconds > 0 for timing in timings)


def test_freed_memory_is_reused_and_merged():
    memory = Device(open_device().physical, "baseline").memory
    pieces = [memory.allocate(1000) for _ in range(3)]
    assert [piece.offset for piece in pieces] == [0, 1024, 2048]
    pieces[1].free()
    pieces[0].free()
    assert memory.allocate(2048).offset == 0
    del pieces
    assert memory.used_bytes == 0


def test_too_much_memory_is_a_typed_error():
    with pytest.raises(vkdelegate.OutOfMemoryError, match="cannot allocate 1048576 MiB"):
        open_device().memory.allocate(1 << 40)


def test_pipelines_are_cached_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    open_device().pipelines._ready.clear()
    check(torch.neg, rand(4))
    batch_and_its_name = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert len(batch_and_its_name) == 2
    for path in batch_and_its_name:
        assert disk_cache.read(path)
        path.write_bytes(path.read_bytes()[:-1])
        assert not disk_cache.read(path)
        open_device().pipelines._ready.clear()
        check(torch.neg, rand(4))
        assert disk_cache.read(path)
    monkeypatch.setattr(disk_cache, "write", lambda *_: pytest.fail("it was compiled again"))
    open_device().pipelines._ready.clear()
    check(torch.neg, rand(4))


@pytest.mark.parametrize("selector", [99, "no such device"])
def test_an_unknown_device_lists_the_known(selector):
    with pytest.raises(vkdelegate.DeviceError, match=r"\(0: "):
        open_device(selector)


def test_validation_sees_a_missing_barrier(monkeypatch):
    """Proves that the check behind every other test can fail."""
    monkeypatch.setattr(compute_graph, "schedule", lambda nodes, tuning: [nodes])
    x = rand(8, 16)
    record(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), [x]).run([to_array(x)])
    messages = instance.validation_messages.copy()
    instance.validation_messages.clear()
    assert bool(messages) == instance.is_validating()


def test_a_small_model_grows_once_so_that_its_recordings_last():
    class Rows(nn.Module):
        def forward(self, x):
            return x.softmax(0).softmax(1)

    sizes = [{0: torch.export.Dim("rows", max=4096)}]
    model = vkdelegate.load(vkdelegate.export(Rows(), rand(4, 8), dynamic_shapes=sizes))
    with Inspector(model).watching() as calls:
        for rows in (4, 64, 512, 4096):
            model(rand(rows, 8))
    plans = calls[0].delegate._plans.values()
    assert [len(plan.recordings) for plan in plans] == [0, 1, 1, 1]


def test_chains_that_differ_only_in_how_far_they_gather_do_not_share_a_shader():
    for length in (10, 1000):
        check(lambda x: x.topk(3), torch.arange(float(length)))


def test_two_views_of_one_weight_are_packed_apart():
    weight = rand(6, 6)
    check(lambda x: [x @ weight[row : row + 1].expand(6, 6) for row in (0, 1)], rand(5, 6))
