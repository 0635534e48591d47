"""The readers of ExecuTorch's containers, against ExecuTorch's own writer and against damage."""

import contextlib
import json
import random
import struct

import flatbuffers
import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from pte_files import lower, module, ramp

import vkdelegate
from vkdelegate.api.model_file import ModelFile
from vkdelegate.api.signature import Signature
from vkdelegate.format import flatbuffer, pte, pte_reader, tree
from vkdelegate.format.source import Source


def accumulate(self, x, *, scale):
    self.total.add_(x)
    return {"sum": self.total * self.weight * scale}


def exported():
    model = module(accumulate, total=ramp(2, 3), weight=ramp(2, 3) * 2)
    return torch.export.export(model, (ramp(2, 3),), {"scale": 3})


@pytest.fixture(scope="module")
def portable():
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    return lower(exported(), [], config, constant_methods={"facts": [1, 2.5, True, "text"]})


@pytest.fixture(scope="module")
def external(tmp_path_factory):
    folder = tmp_path_factory.mktemp("external")
    manager = lower(exported(), [], ExecutorchBackendConfig(external_constants=True))
    manager.write_tensor_data_to_file(str(folder))
    (data,) = folder.glob("*.ptd")
    return manager.buffer, data.read_bytes()


def test_the_reader_sees_what_executorch_wrote(portable):
    program = pte_reader.read_program(Source(portable.buffer))
    assert program.methods["facts"].values == [1, 2.5, True, "text"]
    method, plan = program.methods["forward"], portable.executorch_program.execution_plan[0]
    assert (list(method.inputs), list(method.outputs)) == (plan.inputs, plan.outputs)
    written = [instruction.instr_args for instruction in plan.chains[0].instructions]
    assert [list(call.args) for call in method.instructions] == [call.args for call in written]
    assert {"aten::add.out", "aten::mul.out"} <= {call.operator for call in method.instructions}
    contents = {
        (value.arena is not None, bytes(value.data))
        for value in method.values
        if isinstance(value, pte.Tensor) and value.data
    }
    assert (True, ramp(2, 3).numpy().tobytes()) in contents
    assert (False, (ramp(2, 3) * 2).numpy().tobytes()) in contents


def test_a_data_file_holds_the_external_constants(external):
    model, data = external
    values = pte_reader.read_program(Source(model)).methods["forward"].values
    assert "weight" in {v.name for v in values if isinstance(v, pte.Tensor) and v.external}
    assert pte_reader.read_data(Source(data))["weight"] == (ramp(2, 3) * 2).numpy().tobytes()


def test_every_truncation_is_refused(portable, external):
    for read, data in [
        (pte_reader.read_program, portable.buffer),
        (pte_reader.read_data, external[1]),
    ]:
        for size in range(0, len(data), 3):
            with pytest.raises(vkdelegate.FormatError):
                read(Source(data[:size]))


def test_mutations_raise_only_our_errors(portable, external):
    def read_all(data):
        file = ModelFile(data)
        for method in file.methods.values():
            Signature(method, file.graphs(method)).describe()

    generator = random.Random(0)
    samples = [(read_all, portable.buffer), (read_all, lower(exported()).buffer)]
    samples.append((lambda data: pte_reader.read_data(Source(data)), external[1]))
    for read, original in samples:
        accepted = 0
        for _ in range(500):
            data = bytearray(original)
            for _ in range(generator.randint(1, 4)):
                data[generator.randrange(len(data))] = generator.choice([0, 1, 4, 127, 128, 255])
            with contextlib.suppress(vkdelegate.Error):
                read(data)
                accepted += 1
        assert 0 < accepted < 500


def test_shared_offsets_cannot_multiply_the_work():
    builder = flatbuffers.Builder()
    text = builder.CreateString("x" * 10_000)
    builder.StartVector(4, 10_000, 4)
    for _ in range(10_000):
        builder.PrependUOffsetTRelative(text)
    vector = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, vector, 0)
    builder.Finish(builder.EndObject(), b"TEST")
    with pytest.raises(vkdelegate.FormatError, match="far more data"):
        flatbuffer.root(bytes(builder.Output()), b"TEST", "The file").strings(0)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"PK\x03\x04" + bytes(40), r"\.pt2"),
        (b"version of a pointer", "Git LFS"),
        (struct.pack("<I", 8) + b"ET13" + bytes(40), "Upgrade vkdelegate"),
        (np.arange(64).tobytes(), "not an ExecuTorch program"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, contents, message):
    path = tmp_path / "wrong.pte"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(vkdelegate.FormatError, match=message) as raised:
        vkdelegate.load(path)
    assert "wrong.pte" in str(raised.value)


@pytest.mark.parametrize("source", [None, 3, "nul\0byte", "."])
def test_what_is_no_file_is_refused(source):
    with pytest.raises(vkdelegate.FormatError):
        vkdelegate.load(source)


def test_a_file_overwritten_after_loading_is_noticed(portable, tmp_path):
    path = tmp_path / "model.pte"
    path.write_bytes(portable.buffer)
    file = ModelFile(path)
    path.write_bytes(b"shorter")
    with pytest.raises(vkdelegate.FormatError, match="overwritten"):
        file.graphs(file.methods["forward"])


def test_deep_nesting_is_refused():
    spec = {"type": None}
    for _ in range(100):
        spec = {"type": "builtins.list", "context": "null", "children_spec": [spec]}
    for text in [json.dumps([1, spec]), "[" * 100_000]:
        with pytest.raises(vkdelegate.FormatError):
            tree.parse(text)
