"""The command amid odd streams and paths. It never shows a traceback."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vkdelegate
from scripts.stress import stored
from vkdelegate.cli import main, run

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's special files")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for suffix in ("pte", "ptd"):
        shutil.copy(stored.FOLDER / f"v1/external_weights.{suffix}", f"m.{suffix}")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vkdelegate {vkdelegate.__version__}\n"


def test_a_bug_asks_for_a_report(monkeypatch, capsys):
    monkeypatch.setattr(run, "_preview", lambda array: 1 / 0)
    assert main(["run", "m.pte"]) == 1
    said = capsys.readouterr().err
    assert said.startswith("error: vkdelegate failed while running the command (ZeroDivisionError")
    assert "report" in said


def test_what_the_encoding_lacks_is_spelled_out(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["run", "m.pte", "-o", "é结.npz"]) == 0
    assert "Wrote é\\u7ed3.npz" in stream.buffer.getvalue().decode("cp1252")


def test_closed_streams_are_left_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["run", "m.pte", "-o", "out.npz"]) == 0
    assert Path("out.npz").exists()
    assert main(["run", "absent.pte"]) == 1


@on_linux
@pytest.mark.parametrize("words", [["inspect", "m.pte"], ["--help"]])
def test_output_that_cannot_be_written(words):
    def status_and_errors(output):
        command = [sys.executable, "-m", "vkdelegate", *words]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
        os.close(output)
        return done.returncode, done.stderr

    message = "error: Cannot write to standard output: No space left on device.\n"
    assert status_and_errors(os.open("/dev/full", os.O_WRONLY)) == (1, message)
    reader, writer = os.pipe()
    os.close(reader)
    assert status_and_errors(writer) == (141, "")


@on_linux
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.pte -o loop.npz", "Cannot write loop.npz: Too many levels"),
        ("run m.pte -o loop.npz/out.npz", "Too many levels"),
        ("run m.pte -o m.pte/out.npz", "Not a directory"),
        ("run m.pte -o dangling.npz", "absent does not exist"),
        ("run m.pte -o pipe.npz", "not a regular file"),
        ("run m.pte -o folder.npz", "not a regular file"),
        (f"run m.pte -o {'x' * 300}/out.npz", "too long"),
        ("run m.pte loop.npz", "Cannot read loop.npz"),
        (f"run m.pte {'[' * 5000}", "Cannot read"),
        ("run loop.npz", "Cannot read loop.npz"),
        ("profile m.pte --repeats 1 --trace .", "not a regular file"),
    ],
    ids=lambda text: text[:32],
)
def test_odd_paths_are_explained(line, message, capsys):
    os.symlink("loop.npz", "loop.npz")
    os.symlink("absent/out.npz", "dangling.npz")
    os.mkfifo("pipe.npz")
    os.mkdir("folder.npz")
    before = sorted(os.listdir())
    assert main(line.split()) == 1
    said = capsys.readouterr().err
    assert message in said
    assert "bug" not in said
    assert sorted(os.listdir()) == before
