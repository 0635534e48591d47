"""Our delegate inside ExecuTorch's own runtime."""

import gc
import os
import subprocess
import sys
from unittest import TestCase

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from numpy.testing import assert_array_equal
from pte_files import instructions, lower, module, program, ramp

import vkdelegate
from vkdelegate import VulkanPartitioner
from vkdelegate.bridge import backend, build
from vkdelegate.format.blob import BACKEND_ID

ROWS = ({0: torch.export.Dim("rows", min=1, max=6)},)


def native(data):
    vkdelegate.register()
    return Runtime.get().load_program(data)


def without(*operators):
    return [VulkanPartitioner(block=operators)]


def subtract_between(self, x):
    return (x * self.weight - x) * self.weight


@pytest.fixture(scope="module")
def mixed():
    eager = module(subtract_between, weight=ramp(3))
    data = program(eager, ramp(4, 3), dynamic_shapes=ROWS, partitioners=without("aten.sub"))
    assert instructions(data) == [BACKEND_ID, "aten::sub.out", BACKEND_ID]
    return eager, data


def test_the_runtime_runs_a_whole_delegate_of_every_type():
    types = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8]
    inputs = [ramp(2, 3).to(dtype) for dtype in types] + [torch.tensor(2.0), torch.zeros(0, 3)]
    inputs.append(ramp(2, 3, 4, 5).to(memory_format=torch.channels_last))
    eager = module(lambda self, *xs: [x + x for x in xs] + [xs[0] > 3])
    data = program(eager, *inputs)
    assert instructions(data) == [BACKEND_ID]
    results = native(data).load_method("forward").execute(inputs)
    torch.testing.assert_close(results, eager(*inputs), rtol=0, atol=0)


def test_portable_kernels_between_delegates_at_any_size(mixed):
    eager, data = mixed
    method, model = native(data).load_method("forward"), vkdelegate.load(data)
    for rows in [6, 1, 4]:
        x = ramp(rows, 3)
        assert_array_equal(method.execute([x])[0], eager(x))
        assert_array_equal(model(x.numpy()), eager(x).numpy(), strict=True)
        assert_array_equal(model(model.to_device(x)).numpy(), eager(x))
    with pytest.raises(vkdelegate.InputError, match=r"1\.\.6"):
        model(ramp(7, 3))


def test_xnnpack_beside_the_delegate():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Sigmoid(), torch.nn.Linear(8, 2))
    x = torch.randn(3, 8)
    data = program(layers, x, partitioners=[*without("aten.sigmoid"), XnnpackPartitioner()])
    assert instructions(data) == [BACKEND_ID, "XnnpackBackend", BACKEND_ID]
    torch.testing.assert_close(vkdelegate.load(data)(x), layers(x))


def test_sizes_cross_as_scalars():
    eager = module(lambda self, x: (x - x * 2) * x.shape[0])
    data = program(eager, ramp(4, 3), dynamic_shapes=ROWS, partitioners=without("aten.sub"))
    model = vkdelegate.load(data)
    for rows in [2, 5]:
        assert_array_equal(model(ramp(rows, 3)), eager(ramp(rows, 3)))


def test_state_is_shared_by_methods_but_not_by_programs():
    def export(step):
        def forward(self, x):
            self.total.add_(x * step)
            return self.total + 0

        return torch.export.export(module(forward, total=torch.zeros(2)), (ramp(2),))

    data = lower({"up": export(10), "down": export(-1)}).buffer
    gc.collect()
    vkdelegate.register()
    before = len(backend._backend._programs)
    first, second = native(data), native(data)
    calls = [(first, "up"), (first, "down"), (second, "down"), (first, "up")]
    totals = [owner.load_method(name).execute([ramp(2)])[0][0] for owner, name in calls]
    assert totals == [10, 9, -1, 19]
    del first, second, calls
    assert len(backend._backend._programs) == before


def test_load_keeps_and_resets_state_on_both_sides():
    def forward(self, x, scale, *, mode):
        self.on_gpu.add_(x)
        self.on_cpu.sub_(x)
        x.mul_(scale)
        return {"product": self.on_gpu * self.on_cpu}

    def fresh():
        return module(forward, on_gpu=ramp(3), on_cpu=torch.zeros(3))

    kwargs = {"mode": None}
    data = program(fresh(), ramp(3), 1.5, kwargs=kwargs, partitioners=without("aten.sub"))
    model = vkdelegate.load(data)
    for _ in range(2):
        eager, ours, theirs = fresh(), ramp(3), ramp(3)
        for _ in range(3):
            assert_array_equal(model(ours, 1.5)["product"], eager(theirs, 1.5, **kwargs)["product"])
            assert_array_equal(ours, theirs)
        model.reset_state()


def test_float64_keeps_its_digits():
    eager = module(lambda self, x, y: (x * 2, y + 1e-12))
    x, y = ramp(3), ramp(3).double()
    results = vkdelegate.load(program(eager, x, y))(x.numpy(), y.numpy())
    assert_array_equal(results[1], (y + 1e-12).numpy(), strict=True)


def test_failures_on_either_side_are_ours_and_leave_the_state():
    def forward(self, index, x):
        picked = self.table[index]
        self.total.sub_(picked)
        return self.total + x * x

    eager = module(forward, table=ramp(3), total=torch.zeros(1))
    index, one = torch.tensor([1]), ramp(1)
    model = vkdelegate.load(
        program(eager, index, one, partitioners=without("aten.sub", "aten.index"))
    )
    assert model(index, one) == -1
    with pytest.raises(vkdelegate.InputError, match="ExecuTorch's runtime failed"):
        model(np.array([9]), one)
    assert model(index, one) == -3


def test_a_runtime_for_another_torch_does_not_blame_the_inputs(mixed, monkeypatch):
    def misread(*args):
        raise RuntimeError("tensor does not have a device")  # executorch 1.5.1, with torch 2.11

    monkeypatch.setattr("executorch.runtime.Method.execute", misread)
    with pytest.raises(vkdelegate.UnsupportedError, match="another release of torch"):
        vkdelegate.load(mixed[1])([[1, 2, 3]])


def test_an_error_in_the_delegate_comes_through(mixed, monkeypatch):
    def fail(*args):
        raise vkdelegate.DeviceLostError("The device is gone.")

    eager, data = mixed
    method, model = native(data).load_method("forward"), vkdelegate.load(data)
    with monkeypatch.context() as patch:
        patch.setattr("vkdelegate.runtime.delegate.Delegate.run", fail)
        with pytest.raises(vkdelegate.DeviceLostError, match="is gone"):
            model(ramp(2, 3))
        with TestCase().assertLogs("vkdelegate") as logs, pytest.raises(RuntimeError):
            method.execute([ramp(2, 3)])
    assert "The device is gone." in logs.output[0]
    assert_array_equal(model(ramp(2, 3)), eager(ramp(2, 3)))


def test_a_missing_compiler_is_named_with_the_operators(mixed, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "_backend", None)
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(vkdelegate.UnsupportedError, match=r"aten::sub\.out.*Install g\+\+"):
        vkdelegate.load(mixed[1])


def test_a_missing_executorch_is_named_with_the_operators(mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch.runtime", None)
    with pytest.raises(vkdelegate.UnsupportedError, match=r"aten::sub\.out.*`export` extra"):
        vkdelegate.load(mixed[1])


def test_a_new_process_reuses_the_bridge_and_exits_with_models_alive(mixed, tmp_path):
    build.bridge_library()
    (tmp_path / "mixed.pte").write_bytes(mixed[1])
    script = """
import atexit, sys, threading, vkdelegate
atexit.register(lambda: print(model([[1, 2, 3]]).tolist()))
model = vkdelegate.load(sys.argv[1])
from executorch.runtime import Runtime
method = Runtime.get().load_program(sys.argv[1]).load_method("forward")
def work():
    while True:
        model([[1, 2, 3]])
threading.Thread(target=work, daemon=True).start()
"""
    command = [sys.executable, "-c", script, tmp_path / "mixed.pte"]
    environment = {**os.environ, "CXX": "false"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (0, "[[0.0, 4.0, 18.0]]\n"), result.stderr
    assert "Traceback" not in result.stderr
