"""What `native=` stores, as FlatBuffers' own compiler reads it. Nothing here needs the C++."""

import json
import struct
import zlib
from pathlib import Path

import pytest
import torch
from exporting import Exported, Wrap, assert_matches, export, lower
from flatbuffer_tools import flatc
from torch.export import Dim

import vkdelegate
from vkdelegate.api.slots import part_lengths, parts
from vkdelegate.cli import main
from vkdelegate.compiler.compiler import Compiler, Input
from vkdelegate.format import native_layout
from vkdelegate.format.executable import BufferKind, Port
from vkdelegate.format.pte_reader import read_program
from vkdelegate.format.source import Source
from vkdelegate.format.target import Target

SCHEMA = Path(native_layout.__file__).with_name("native.fbs")
ONE_TARGET = {"native": ["baseline"]}


def stored_library(exported):
    (entry,) = (e for e in exported.weights.items() if e[0].startswith(native_layout.KEY_PREFIX))
    return entry[0], bytes(entry[1])


@pytest.fixture
def parse(tmp_path):
    def library_of(exported):
        (tmp_path / "library.bin").write_bytes(stored_library(exported)[1][16:])
        options = "--json", "--strict-json", "--defaults-json"
        flatc(*options, SCHEMA, "--", "library.bin", cwd=tmp_path)
        return json.loads((tmp_path / "library.json").read_text())

    return library_of


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = {"table": torch.nn.Embedding(50, 64), "mix": torch.nn.Conv1d(64, 64, 3, padding=1)}
    return Wrap(lambda self, tokens: self.mix(self.table(tokens).mT).softmax(1), **layers)


@pytest.fixture(scope="module")
def exported(model):
    shapes = (({1: Dim("length", min=1, max=9)},),)
    return export(model, torch.randint(50, (1, 5)), dynamic_shapes=shapes, native=True)


def tape_of(delegate, key):
    length = delegate["key_length"]
    keys = [delegate["keys"][at : at + length] for at in range(0, len(delegate["keys"]), length)]
    variant = delegate["variants"][keys.index(key)]
    template = delegate["templates"][variant["template_index"]]
    words, start = list(template["words"]), variant["row"] * template["columns"]
    for hole in template.get("holes", ()):
        words[hole["position"]] = template["cells"][start + hole["column"]]
    return words


def assert_spells(tape, executable, library, rung):
    """Reads a tape by the schema's grammar."""
    word = iter(tape).__next__

    def wide():
        return word() | word() << 32

    def each_of(items):
        assert word() == len(items)
        return items

    for buffer in each_of(executable.buffers):
        assert word() == buffer.kind
        found = rung["residents"][wide()] if buffer.name else {"size": wide(), "name": ""}
        assert (found["size"], found["name"], found.get("data_key", "")) == buffer[1:]
    for ports in (executable.inputs, executable.outputs):
        for port in each_of(ports):
            assert word() == 0
            assert Port(word(), tuple(wide() for _ in range(word())), word(), wide()) == port
    for messages in (executable.faults, executable.overflows):
        assert [library["messages"][word()] for _ in range(word())] == messages
    for stages in each_of(executable.submissions):
        for dispatch in (each for stage in each_of(stages) for each in each_of(stage)):
            pipeline, spec = library["pipelines"][word()], executable.pipelines[dispatch.pipeline]
            spirv = library["modules"][pipeline["module"]]["spirv"]
            assert struct.pack(f"<{len(spirv)}I", *spirv) == spec.spirv
            assert tuple(tuple(each.values()) for each in pipeline["constants"]) == spec.constants
            assert (word(), word(), word(), word()) == dispatch.grid + dispatch.base
            assert [(word(), wide(), wide()) for _ in range(word())] == dispatch.bindings
            assert b"".join(struct.pack("<I", word()) for _ in range(word())) == dispatch.push
    with pytest.raises(StopIteration):
        word()


def test_every_size_expands_to_what_the_compiler_makes(exported, parse):
    library = parse(exported)
    assert [rung["name"] for rung in library["rungs"]] == ["nvidia", "common", "baseline"]
    assert library["rungs"][0]["needs"]["fragment"] == {"m": 16, "n": 16, "k": 16}
    for rung in library["rungs"]:
        compiler = Compiler(Target.from_json(rung["target"]), exported.weights)
        graph, (delegate,) = compiler.prepare(exported.graph), rung["delegates"]
        assert len(delegate["templates"]) < len(delegate["variants"]) == 9
        for length in range(1, 10):
            executable = graph.compile([Input((1, length))])
            assert_spells(tape_of(delegate, [1, length]), executable, library, rung)
        packing = {each["name"]: each.get("prepack") for each in rung["residents"]}
        assert executable.bytes_of(BufferKind.PACKED)
        for prepack in executable.prepacks:
            tape = packing[prepack.buffers[prepack.outputs[0].buffer].name]
            assert_spells(tape, prepack, library, rung)


def test_weights_are_stored_once(exported, model):
    for weight in (model.table.weight, model.mix.weight):
        assert exported.data.count(weight.detach().numpy().tobytes()) == 1


def test_a_blob_ends_with_the_way_to_its_library(exported):
    (call,) = read_program(Source(exported.data)).methods["forward"].instructions
    start = b"VKDN" + bytes(4) + stored_library(exported)[0].encode()
    assert bytes(call.blob[-62:]) == start + struct.pack("<I", zlib.crc32(start))


def test_python_never_runs_stored_code(exported, model, tmp_path, capsys):
    library = stored_library(exported)[1]
    spoiled = Exported(exported.data.replace(library, library[:16] + bytes(len(library) - 16)))
    assert_matches(spoiled, model, (torch.randint(50, (1, 7)),))
    (tmp_path / "spoiled.pte").write_bytes(spoiled.data)
    assert main(["inspect", str(tmp_path / "spoiled.pte")]) != 0
    assert "native code is damaged" in capsys.readouterr().err


def test_inspect_shows_targets_sizes_and_bytes(exported, tmp_path, capsys):
    (path := tmp_path / "model.pte").write_bytes(exported.data)
    main(["inspect", str(path), "--json"])
    report, size = json.loads(capsys.readouterr().out), len(stored_library(exported)[1])
    assert report["native"] == [{"targets": ["nvidia", "common", "baseline"], "bytes": size}]
    assert report["methods"][0]["native"] == {"sizes": "length = 1 to 9", "obstacle": ""}
    main(["inspect", str(path)])
    text = capsys.readouterr().out
    assert "for nvidia, common, baseline" in text
    assert "native code is for length = 1 to 9." in text


def test_sizes_that_break_a_guard_are_left_out(parse):
    model = Wrap(lambda _, x, y: x + 1 if (x.shape[0] + y.shape[0]) % 5 == 2 else x - 1)
    options = {
        "dynamic_shapes": (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),),
        "native_sizes": {"inputs_0.shape[0]": range(2, 11), "inputs_1.shape[0]": [2, 3]},
    }
    library = parse(export(model, torch.ones(5), torch.ones(2), **options, **ONE_TARGET))
    (delegate,) = library["rungs"][0]["delegates"]
    assert delegate["keys"] == [4, 5, 9, 10]
    assert "names 'inputs_1', which it never reads" in library["methods"][0]["obstacle"]


def test_an_empty_size_is_left_out_where_it_has_no_meaning(parse):
    model, shapes = Wrap(lambda _, x: x.amax(0)), (({0: Dim("n", max=3)},),)
    library = parse(export(model, torch.ones(2), dynamic_shapes=shapes, **ONE_TARGET))
    assert library["rungs"][0]["delegates"][0]["sizes"] == "n = 1, 2, 3"


def test_delegates_between_cpu_operators_get_their_own_shapes(parse):
    model = Wrap(lambda _, x: (torch.cat([x, x[1:]]) * 2).tanh().exp())
    partitioner = vkdelegate.VulkanPartitioner(block=["tanh"], native_sizes=[4, 9], **ONE_TARGET)
    shapes = (({0: 2 * Dim("half", min=2, max=5000)},),)
    library = parse(lower(model, torch.ones(6), partitioner=partitioner, dynamic_shapes=shapes))
    assert [each["keys"] for each in library["rungs"][0]["delegates"]] == [[8, 18], [15, 35]]
    assert "on the CPU" in library["methods"][0]["obstacle"]


@pytest.mark.parametrize(
    ("dimensions", "sizes", "message"),
    [
        ({0: Dim("n", max=1025)}, None, r"n may exceed 1,024.*native_sizes=\{'n': "),
        ({0: Dim("n", max=4), 1: Dim("m", max=4)}, [2], r"one of several.*'n': .*'m': "),
        ({0: Dim("n", max=4)}, [2, 5], "has n = 5, but 'forward' takes 0 to 4"),
        ({0: Dim("n", max=4)}, {"batch": [2]}, r"names 'batch'.*\['n'\]"),
        ({0: Dim("n")}, range(1, 10**12), "List at most 16,384"),
        (None, [2], "no size is dynamic"),
    ],
)
def test_sizes_that_cannot_be_compiled(dimensions, sizes, message):
    options = {"dynamic_shapes": (dimensions,), "native_sizes": sizes, **ONE_TARGET}
    with pytest.raises(vkdelegate.ExportError, match=message):
        export(torch.nn.ReLU(), torch.ones(3, 2), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"native": each}, "True, or a list") for each in ([], 1, {"nvidia"}, b"nvidia")),
        *(({"native": [each]}, "neither a file.*baseline, ") for each in ("voodoo", ".", 3, None)),
        ({"native": __file__}, "as a target or a device"),
        ({"native": '{"features": {"max_buffer": 8}}'}, "no field 'max_buffer'"),
        ({"native": '{"features": {"max_buffers": 1}}'}, "max_buffers of 1"),
        ({"native": '{"vendor": "NVIDIA"}'}, "device.vendor cannot be"),
        ({"native_sizes": [1]}, "Pass native=True too"),
        *(
            ({"native": True, "native_sizes": each}, "a list of integers")
            for each in (8, [], [1.5], "12", {}, {"n": 3}, {1: [3]})
        ),
    ],
)
def test_bad_options_fail_before_anything_is_traced(options, message):
    with pytest.raises(vkdelegate.ExportError, match=message):
        vkdelegate.export(torch.nn.ReLU(), **options)


@pytest.mark.parametrize(("context", "switch"), [(2, None), (100, 36), (37, 36), (1100, None)])
def test_a_language_model_gets_the_lengths_that_generation_uses(context, switch):
    spans = [(known, length) for length in range(1, context + 1) for known in (0, length - 1)]
    used = {end - start for span in spans for start, end in parts(*span, switch)}
    assert sorted(used) == part_lengths(context, switch)
