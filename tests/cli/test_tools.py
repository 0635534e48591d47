"""`inspect`, `bench`, `profile` and bundled programs."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from executorch.devtools import BundledProgram
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.serialize import (
    serialize_from_bundled_program_to_flatbuffer,
)
from pte_files import lower, module, program
from torch import nn

import vkdelegate
from vkdelegate.cli import main

WEIGHT_BYTES = (64 * 32 + 32 + 32 * 8 + 8) * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of up to 16 rows, and two bundles of it. The second one expects a wrong result."""
    folder = tmp_path_factory.mktemp("tools")
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)).requires_grad_(False)
    rows = ({0: torch.export.Dim("rows", min=1, max=16)},)
    lowered = lower(torch.export.export(model, (torch.randn(4, 64),), dynamic_shapes=rows))
    (folder / "m.pte").write_bytes(lowered.buffer)
    for name, slip in (("good", 0), ("bad", 0.01)):
        cases = [
            MethodTestCase([x], [model(x) + offset])
            for x, offset in ((torch.randn(16, 64), 0), (torch.randn(3, 64), slip))
        ]
        bundle = BundledProgram(lowered, [MethodTestSuite("forward", cases)])
        (folder / f"{name}.bpte").write_bytes(serialize_from_bundled_program_to_flatbuffer(bundle))
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return run


def test_inspect_needs_no_loader(folder):
    script = "import sys; sys.modules['vulkan'] = sys.modules['torch'] = None\n"
    script += "from vkdelegate.cli import main; main(['inspect', sys.argv[1], '--json'])"
    root = Path(vkdelegate.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script, folder / "m.pte"], cwd=root)
    (method,) = json.loads(output)["methods"]
    assert method["inputs"][0]["bounds"] == [[1, 16], [64, 64]]
    assert method["outputs"][0]["shape"] == [16, 8]
    assert method["operators"] == {"aten.linear": 2, "aten.relu": 1}
    assert method["weight_bytes"] == {"float32": WEIGHT_BYTES}
    assert method["memory_bytes"]["inputs and outputs"] == 16 * (64 + 8) * 4
    assert method["memory_bytes"]["weights"] >= WEIGHT_BYTES
    assert method["memory_bytes"]["activations"] >= 16 * 32 * 4


def test_what_lies_outside_is_shown_and_the_rest_is_profiled(command):
    model = module(lambda self, x: (x + 1).sin() * 2)
    partitioners = [vkdelegate.VulkanPartitioner(block=["sin"])]
    Path("mixed.pte").write_bytes(program(model, torch.ones(4), partitioners=partitioners))
    text = command("inspect mixed.pte")
    assert "delegates: 2" in text
    assert "aten::sin.out" in text.partition("outside the delegates")[2]
    assert len(command("profile mixed.pte --json")["dispatches"]) >= 2


def test_an_output_has_no_maximum_if_an_input_has_none(command):
    shapes = ({2: torch.export.Dim.AUTO},)
    vkdelegate.export(nn.Conv1d(1, 2, 3, 2), torch.ones(1, 1, 10), "any.pte", dynamic_shapes=shapes)
    assert "float32[1, 2, ?]\n" in command("inspect any.pte")
    assert "float32[16, 8] at most" in command("inspect m.pte")


def test_bench(command):
    report = command("bench m.pte --seconds 0.05 --json")
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p99_ms"] <= report["max_ms"]
    assert report["load_ms"] > 0 and report["first_call_ms"] > report["min_ms"]
    assert report["memory_bytes"] > WEIGHT_BYTES
    assert "GPU memory" in command("bench m.pte --seconds 0.01")


def test_profile(command):
    report = command("profile m.pte --json --trace trace.json")
    flops = {each["layer"]: each["flops"] for each in report["dispatches"] if each["flops"]}
    assert flops == {"0": 2 * 16 * 64 * 32, "2": 2 * 16 * 32 * 8}
    (first,) = [row for row in report["layers"] if row["layer"] == "0"]
    assert first["tflop_per_s"] == pytest.approx(flops["0"] / first["microseconds"] / 1e6)
    slices = [e for e in json.loads(Path("trace.json").read_text())["traceEvents"] if "dur" in e]
    assert len(slices) == len(report["dispatches"])
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    assert "more; see --top" in command("profile m.pte --top 1")


def test_a_bundle_checks_its_cases(command):
    def verdicts(line, status):
        return [case["passed"] for case in command(f"run {line} --json", status)["cases"]]

    assert verdicts("good.bpte", 0) == [True, True]
    assert verdicts("bad.bpte", 1) == [True, False]
    assert verdicts("bad.bpte --tolerance 0.5", 0) == [True, True]
    assert "1 of 2 test cases failed" in command("run bad.bpte", 1)
    assert "no test cases for 'other'" in command("run good.bpte --method other", 1)
    assert vkdelegate.load("good.bpte")(torch.ones(2, 64)).shape == (2, 8)


def test_a_cut_bundle_is_refused(command):
    data = Path("good.bpte").read_bytes()
    for size in range(8, len(data) - 64, len(data) // 20):
        Path("cut.bpte").write_bytes(data[:size])
        assert "damaged" in command("run cut.bpte", 1)
