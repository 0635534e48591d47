"""The `vkdelegate` command."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from pte_files import module, program, ramp
from safetensors.torch import save_file

from vkdelegate.cli import main

X, IDS = ramp(2, 3).numpy(), np.array([5, 6, 7], "int32")


@pytest.fixture(scope="module")
def model_bytes():
    def forward(self, x, times, *, ids):
        return {"file": x * times, "../\x1b[2J": ids + 1}

    rows = {"x": {0: torch.export.Dim("rows", min=1, max=4)}, "times": None, "ids": None}
    kwargs = {"ids": torch.tensor(IDS)}
    return program(module(forward), ramp(2, 3), 2, kwargs=kwargs, dynamic_shapes=rows)


@pytest.fixture
def command(model_bytes, tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a model and inputs; gives its status and its text."""
    monkeypatch.chdir(tmp_path)
    Path("m.pte").write_bytes(model_bytes)
    Path("cut.pte").write_bytes(model_bytes[:900])
    np.save("x.npy", X)
    np.save("ids.npy", IDS)
    np.save("untidy.npy", np.asfortranarray(X.astype(">f8")))
    torch.save(torch.from_numpy(X), "torch.pt")
    np.save("wide.npy", IDS.astype("int64"))
    np.save("huge.npy", np.array([1, 2, 2**40]))
    np.save("objects.npy", np.array([None]))
    np.savez("named.npz", ids=IDS, x=X)
    np.savez_compressed("ordered.npz", X, IDS)
    save_file({"x": torch.tensor(X).bfloat16(), "ids": torch.tensor(IDS)}, "all.safetensors")
    X.tofile("x.bin")
    IDS.tofile("ids.bin")
    Path("odd.bin").write_bytes(bytes(14))
    Path("x.txt").write_text("1 2 3")
    for name in ["x.npy", "named.npz", "all.safetensors"]:
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:-5])

    def run(line):
        status = main(line.split())
        captured = capsys.readouterr()
        assert "\x1b" not in captured.out + captured.err
        return status, captured.err if status else captured.out

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy ids.npy",
        "x.npy 2 ids.npy",
        "ids=ids.npy --method forward x.npy",
        "untidy.npy wide.npy input1=2",
        "named.npz",
        "ordered.npz",
        "x=named.npz [5,6,7]",
        "all.safetensors",
        "x.bin ids=ids.bin",
    ],
)
def test_inputs_in_every_form(command, inputs):
    status, text = command(f"run m.pte {inputs} -o out.npz")
    assert status == 0, text
    assert "2 4 6 8 10 12" in text
    with np.load("out.npz") as saved:
        assert list(saved) == ["file", "..___2J"]
        assert_array_equal(saved["file"], X * 2, strict=True)
        assert_array_equal(saved["..___2J"], IDS + 1, strict=True)


def test_random_inputs_follow_the_seed(command):
    reports = [json.loads(command(f"run m.pte --json --seed {seed}")[1]) for seed in (1, 1, 2)]
    assert reports[0]["outputs"] == reports[1]["outputs"] != reports[2]["outputs"]
    assert reports[0]["outputs"][0]["shape"] == [4, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pte", "Cannot read absent.pte"),
        ("cut.pte", "cut.pte is damaged"),
        ("x.npy", "not an ExecuTorch program"),
        ("m.pte absent.ptd", "Cannot read absent.ptd"),
        ("m.pte --method encode", "['forward']"),
        ("m.pte --device no-such-gpu", "no-such-gpu"),
        ("m.pte x.npy", "No value is given for ids. The model takes x: float32[1..4, 3]"),
        ("m.pte x.npy 2 ids.npy x.npy", "Got 4 inputs"),
        ("m.pte x.npy 3 ids.npy", "fixed to 2"),
        ("m.pte torch.pt ids.npy", "no NumPy arrays"),
        ("m.pte y=x.npy", "no input 'y'"),
        ("m.pte named.npz x=x.npy", "given twice"),
        ("m.pte ids.npy x.npy", "must be float32, but got int32"),
        ("m.pte x.npy [1,2]", "must be int32[3], but has the shape [2]"),
        ("m.pte x.npy huge.npy", str(2**40)),
        ("m.pte odd.bin ids.npy", "a multiple of 12 bytes, but odd.bin has 14"),
        ("m.pte absent.npy", "Cannot read absent.npy"),
        ("m.pte x.txt", "not a NumPy file"),
        ("m.pte objects.npy", "holds no plain arrays"),
        ("m.pte cut-x.npy", "is damaged"),
        ("m.pte cut-named.npz", "is damaged"),
        ("m.pte cut-all.safetensors", "is damaged"),
        ("m.pte -o out.npy", "Use .npz"),
        ("m.pte -o x.txt", "ends in .npz"),
        ("m.pte -o absent/out.npz", "does not exist"),
    ],
)
def test_mistakes_are_explained(command, arguments, message):
    status, text = command(f"run {arguments}")
    assert status == 1
    assert text.startswith("error: ")
    assert message in text


def test_a_failed_write_leaves_the_old_file(command, monkeypatch):
    def fill_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", fill_disk)
    assert command("run m.pte -o named.npz")[1].endswith("No space left on device.\n")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_devices_marks_the_default(command, monkeypatch):
    (default,) = (item for item in json.loads(command("devices --json")[1]) if item["default"])
    marked = [line for line in command("devices")[1].splitlines() if "*" in line[:4]]
    assert len(marked) == 1
    assert default["name"] in marked[0]
    monkeypatch.setenv("VKDELEGATE_DEVICE", "no-such-gpu")
    assert command("devices")[0] == 1


def test_a_machine_without_a_driver_is_told_what_to_install(tmp_path):
    absent = str(tmp_path / "absent.json")
    environment = {**os.environ, "VK_DRIVER_FILES": absent, "VK_ICD_FILENAMES": absent}
    command = [sys.executable, "-m", "vkdelegate", "devices"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1
    assert "mesa-vulkan-drivers" in result.stderr
    assert "Traceback" not in result.stderr
