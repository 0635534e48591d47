import json
import math
import random
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from flatbuffer_tools import flatc

from vkdelegate.errors import FormatError
from vkdelegate.format import blob_layout as layout
from vkdelegate.format.blob import read_graph, write_graph
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Extent, Graph, Node, Ref, Role, Symbol, Value

SCHEMA = Path(layout.__file__).with_name("schema.fbs")
EVERY_KIND = (Ref(0), (Ref(1), None, (3,)), True, -(2**63), -math.inf, "tanh", "", DType.INT8, ())


def sample():
    """A graph that uses every field, with none at its default everywhere."""
    return Graph(
        values=[
            Value("x", DType.FLOAT32, (Extent(0, 2, -1), 4)),
            Value("weight", DType.FLOAT32, (4, 4), Role.CONSTANT, "key", DType.FLOAT16),
            Value("total", DType.INT64, (0,), Role.STATE),
            Value("größe", DType.INT64, (), Role.SCALAR),
            Value("y", DType.INT64),
        ],
        nodes=[
            Node("aten.sym_size.int", (Ref(0), 0), (3,)),
            Node("aten.example", EVERY_KIND, (4,), "block.0", "model.py:7", half=True, fast=True),
        ],
        inputs=[0],
        outputs=[4, 3],
        updates=[(2, 4)],
        symbols=[Symbol("batch", 1, 64)],
    )


def sealed(body):
    return layout.HEADER.pack(layout.MAGIC, 1, len(body), zlib.crc32(body)) + bytes(body)


def test_a_graph_survives_the_round_trip():
    # repr tells True from 1, and a DType from its number.
    assert repr(read_graph(memoryview(write_graph(sample())))) == repr(sample())
    assert read_graph(write_graph(Graph())) == Graph()


def test_the_writer_and_the_reader_agree_with_the_schema(tmp_path):
    graph = sample()
    graph.values += [Value("", DType.FLOAT32, (), Role.STATE, stored=DType.FLOAT32)]
    graph.nodes += [Node("types", tuple(DType), ())]
    (tmp_path / "ours.bin").write_bytes(write_graph(graph)[layout.HEADER.size :])
    flatc("--json", "--strict-json", SCHEMA, "--", "ours.bin", cwd=tmp_path)
    parsed = json.loads((tmp_path / "ours.json").read_text())

    assert parsed["symbols"] == [{"name": "batch", "lower": 1, "upper": 64}]
    assert (parsed["inputs"], parsed["outputs"]) == ([0], [4, 3])
    assert parsed["updates"] == [{"state": 2, "value": 4}]
    assert parsed["values"][0]["shape"][0] == {"symbol": 0, "scale": 2, "offset": -1}
    assert parsed["values"][1] == {
        "name": "weight",
        "shape": [{"symbol": -1, "scale": 0, "offset": 4}] * 2,
        "role": "CONSTANT",
        "data_key": "key",
        "stored": "FLOAT16",
    }
    assert [(v["dtype"], v["role"]) for v in parsed["values"][2:4]] == [
        ("INT64", "STATE"),
        ("INT64", "SCALAR"),
    ]
    node = parsed["nodes"][1]
    kinds = " ".join(argument["kind"] for argument in node.pop("args"))
    assert kinds == "REF LIST REF NONE LIST INT BOOL INT FLOAT TEXT TEXT DTYPE LIST"
    assert node == {
        "op": "aten.example",
        "texts": ["tanh", ""],
        "outputs": [4],
        "layer": "block.0",
        "source": "model.py:7",
        "half": True,
        "fast": True,
    }
    assert ", ".join(dtype.name for dtype in DType) in SCHEMA.read_text()

    flatc("--binary", "-o", "theirs", SCHEMA, "ours.json", cwd=tmp_path)
    assert repr(read_graph(sealed((tmp_path / "theirs/ours.bin").read_bytes()))) == repr(graph)


def test_a_newer_version_says_to_upgrade():
    data = bytearray(write_graph(sample()))
    struct.pack_into("<I", data, 4, layout.VERSION + 1)
    with pytest.raises(FormatError, match=r"version 2.*Upgrade"):
        read_graph(bytes(data))


def test_every_truncation_and_every_changed_byte_is_refused():
    data = write_graph(sample())
    for position in range(len(data)):
        with pytest.raises(FormatError):
            read_graph(data[:position])
        with pytest.raises(FormatError):
            read_graph(data[:position] + bytes([data[position] ^ 0x41]) + data[position + 1 :])


def test_damage_behind_a_valid_checksum_raises_only_format_errors():
    original = write_graph(sample())[layout.HEADER.size :]
    generator = random.Random(0)
    refused = 0
    for _ in range(3000):
        body = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            body[generator.randrange(len(body))] = generator.choice([0, 1, 7, 127, 128, 255])
        try:
            read_graph(sealed(body))
        except FormatError:
            refused += 1
    assert refused > 1000


def with_value(index, **changes):
    graph = sample()
    graph.values[index] = replace(graph.values[index], **changes)
    return graph


def with_node(**changes):
    graph = sample()
    graph.nodes[0] = replace(graph.nodes[0], **changes)
    return graph


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (with_node(args=(Ref(4),)), "before defining"),
        (with_node(args=(Ref(-1),)), "before defining"),
        (with_node(args=((((((1,),),),),),)), "nest"),
        (with_node(outputs=(1,)), "twice"),
        (with_node(outputs=(99,)), "defines value 99"),
        (with_value(0, shape=(1,) * 9), "rank 9"),
        (with_value(0, shape=(-1,)), "size -1"),
        (with_value(0, shape=(Extent(1),)), "size"),
        (with_value(0, shape=(Extent(0, 0),)), "size"),
        (with_value(0, dtype=DType.INT4), "storage type"),
        (with_value(0, data_key="key"), "neither"),
        (with_value(1, shape=(Extent(0),)), "size"),
        (with_value(1, shape=(2**30, 2**30)), "elements"),
        (with_value(1, data_key=""), "no data"),
        (with_value(1, stored=DType.INT64), "stored as"),
        (with_value(2, dtype=DType.BOOL), "another type"),
        (with_value(1, name="total", role=Role.STATE), "same name"),
        (replace(sample(), outputs=[5]), "before defining"),
        (replace(sample(), inputs=[0, 0]), "twice"),
        (replace(sample(), updates=[(1, 4)]), "not state"),
        (replace(sample(), updates=[(2, 4)] * 2), "same state twice"),
        (replace(sample(), symbols=[Symbol("n", 3, 2)]), "bounds"),
        (replace(sample(), symbols=[Symbol("n", 1, 2)] * 65_537), "limit is 65,536"),
    ],
)
def test_an_ill_formed_graph_is_refused(graph, cause):
    with pytest.raises(FormatError, match=cause):
        read_graph(write_graph(graph))
