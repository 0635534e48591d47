"""The compiler needs no device, and what it makes is plain data."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flatbuffer_tools import flatc

import vkdelegate
from scripts.stress import stored
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import open_model
from vkdelegate.api.model_file import ModelFile
from vkdelegate.format import executable_bytes
from vkdelegate.format.executable import BufferKind
from vkdelegate.format.executable_bytes import read_executable, write_executable
from vkdelegate.runtime.player import Plan, Player
from vkdelegate.runtime.weights import SharedWeights, Weights
from vkdelegate.vk.device import open_device

COMPILE_ELSEWHERE = """
import sys
sys.modules["vulkan"] = sys.modules["torch"] = None
from vkdelegate.api.model_file import ModelFile
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.format.executable_bytes import write_executable
from vkdelegate.format.target import Target

file = ModelFile(sys.stdin.buffer.read())
(graph,) = file.graphs(file.method(None)).values()
inputs = [Input(graph.values[index].shape) for index in graph.inputs]
compiler = Compiler(Target.from_json(sys.argv[1]), file.named_data)
sys.stdout.buffer.write(write_executable(compiler.prepare(graph).compile(inputs)))
"""


def first_call(name):
    """A stored file's first delegate call: its executable, inputs and results, and the weights."""
    file = stored.read(name)
    model = file.load().method(file.calls[0].method)
    with Inspector(model).watching() as calls:
        model(*file.calls[0].inputs)
    model.reset_state()
    call = calls[0]
    return call.executable, call.inputs, call.delegate.run(call.inputs), Inspector(model).weights


def assert_replays(executable, inputs, expected, weights):
    player = Player(Weights(open_device(), weights.named_data))
    for found, wanted in zip(player.run(Plan(executable), inputs), expected, strict=True):
        assert np.asarray(found).tobytes() == np.asarray(wanted).tobytes()


@pytest.mark.parametrize("name", stored.names())
def test_an_executable_from_bytes_gives_the_same_bits(name, baseline):
    executable, *rest = first_call(name)
    copy = read_executable(write_executable(executable))
    assert copy == executable
    assert_replays(copy, *rest)


def test_one_is_compiled_without_vulkan_or_torch(baseline):
    executable, *rest = first_call("v1/convolutions")
    command = [sys.executable, "-c", COMPILE_ELSEWHERE, open_device().target.to_json()]
    program, root = stored.read("v1/convolutions").program, Path(vkdelegate.__file__).parents[1]
    done = subprocess.run(command, input=program, stdout=subprocess.PIPE, check=True, cwd=root)
    assert executable.prepacks
    assert read_executable(done.stdout) == executable
    assert_replays(read_executable(done.stdout), *rest)


def test_the_bytes_follow_the_schema(tmp_path, baseline):
    numbers = [True, 0, -0.5]
    executable = replace(first_call("v1/convolutions")[0], inputs=numbers, faults=["bad"])
    schema = Path(executable_bytes.__file__).with_name("executable.fbs")
    (tmp_path / "ours.bin").write_bytes(write_executable(executable))
    flatc("--json", "--strict-json", schema, "--", "ours.bin", cwd=tmp_path)
    dispatch = json.loads((tmp_path / "ours.json").read_text())["submissions"][0]["stages"][0]
    assert dispatch["dispatches"][0]["kernel"] == executable.dispatches[0].kernel
    flatc("--binary", "-o", "theirs", schema, "ours.json", cwd=tmp_path)
    copy = read_executable((tmp_path / "theirs/ours.bin").read_bytes())
    assert (copy, repr(copy.inputs)) == (executable, repr(numbers))


@pytest.mark.parametrize(
    "damage",
    [
        lambda each: replace(each, pipelines=each.pipelines[:-1]),
        lambda each: replace(each, buffers=each.buffers[:-1]),
        lambda each: replace(each, buffers=[buffer._replace(size=16) for buffer in each.buffers]),
        lambda each: replace(each, prepacks=[]),
        lambda each: replace(each, prepacks=[replace(each.prepacks[0], outputs=[])]),
    ],
)
def test_numbers_that_lead_nowhere_are_refused(damage, baseline):
    with pytest.raises(vkdelegate.FormatError, match="damaged"):
        read_executable(write_executable(damage(first_call("v1/convolutions")[0])))


def test_files_may_share_their_weights_but_not_their_state(baseline):
    shared, held = SharedWeights(), {}
    for name in ("v1/convolutions", "v1/state"):
        file = stored.read(name)
        first, second = (
            open_model(ModelFile(file.program), None, file.calls[0].method, shared) for _ in "12"
        )
        with Inspector(first).watching() as calls:
            file.assert_answers(first)
        second.method(file.calls[0].method)(*file.calls[0].inputs)
        one, other = (Inspector(each).weights.resident for each in (first, second))
        for buffer in filter(lambda each: each.name, calls[0].executable.buffers):
            held[buffer.kind] = one[buffer.name] is other[buffer.name]
        del one, other
        first.close()
        second.reset_state()
        file.assert_answers(second)
        second.close()
    assert held == {BufferKind.WEIGHT: True, BufferKind.PACKED: True, BufferKind.STATE: False}
    assert not shared
