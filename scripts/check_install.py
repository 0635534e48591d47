"""Installs vkdelegate as a user would, from a wheel and from a git URL, and uses each install.

Everything happens outside the checkout and without glslc. The wheel holds the working tree, the git
URL the last commit. What exporting needs is borrowed from the environment that runs this script.
The pretrained models take 1 GB of downloads, and espeak-ng speaks for Whisper.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
import transformers

ROOT = Path(__file__).resolve().parents[1]

EXPORT_AND_RUN = """
import sys, numpy, torch, vkdelegate

assert vkdelegate.__file__.startswith(sys.prefix), vkdelegate.__file__
torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
x = torch.randn(4, 32)
expected = module(x).detach()
vkdelegate.export(module.eval(), (x,), "model.pte")
torch.testing.assert_close(vkdelegate.load("model.pte")(x), expected, rtol=0, atol=1e-4)
vkdelegate.register()  # compiles the C++ file, which the install must hold
numpy.save("x.npy", x.numpy())
numpy.save("expected.npy", expected.numpy())
"""
SPOKEN = "The train leaves at seven in the morning."
TO_TRANSLATE = "Translate to German: The house is small."
TURNS = ["My name is Ada.", "What is my name?"]
MOST_TOKENS = 24
LACKS_TORCH = "import importlib.util; assert importlib.util.find_spec('torch') is None"


def main() -> None:
    if not shutil.which("espeak-ng"):
        sys.exit("Install espeak-ng, which makes the speech for Whisper.")
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "PATH": str(path_without_glslc(Path(scratch, "bin")))}
        environment["VKDELEGATE_CACHE"] = str(Path(scratch, "cache"))
        environment.pop("PYTHONPATH", None)
        wheel = build_wheel(Path(scratch, "tree"), environment)
        check(str(wheel), Path(scratch, "wheel"), environment)
        check(f"git+{ROOT.as_uri()}", Path(scratch, "git"), environment)
        check_pretrained(wheel, Path(scratch), environment)
    print("Both installs export and run a model, and run it again without torch.")
    print("Whisper, Flan-T5 and SmolLM2 answer as in transformers, without torch.")


def path_without_glslc(directory: Path) -> Path:
    """A directory of links to every program on the path but that one."""
    directory.mkdir()
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path())):
        for program in folder.iterdir():
            link = directory / program.name
            if program.name != "glslc" and not link.is_symlink():
                link.symlink_to(program.absolute())
    return directory


def build_wheel(tree: Path, environment: dict[str, str]) -> Path:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", "dist", "."]
    subprocess.run(command, cwd=tree, env=environment, check=True)
    (wheel,) = (tree / "dist").glob("*.whl")
    return wheel


class Install:
    """A new virtual environment, whose programs run in the folder above it."""

    def __init__(self, requirement: str, place: Path, environment: dict[str, str]) -> None:
        print(f"==> {requirement}", flush=True)
        self._place, self._environment = place, environment
        subprocess.run([sys.executable, "-m", "venv", place], check=True)
        self.run("pip", "install", "--quiet", requirement)

    def run(self, program: str, *arguments: str, given: str = "") -> str:
        return subprocess.check_output(
            [self._place / "bin" / program, *arguments],
            input=given,
            cwd=self._place.parent,
            env=self._environment,
            text=True,
        )

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        (packages,) = (self._place / "lib").glob("*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        yield
        (packages / "borrowed.pth").unlink()


def check(requirement: str, place: Path, environment: dict[str, str]) -> None:
    install = Install(requirement, place / "venv", environment)
    with install.borrowing():
        install.run("python", "-c", EXPORT_AND_RUN)
    install.run("python", "-c", LACKS_TORCH)
    install.run("vkdelegate", "run", "model.pte", "x.npy", "-o", "y.npy")
    result, expected = np.load(place / "y.npy"), np.load(place / "expected.npy")
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)


def check_pretrained(wheel: Path, place: Path, environment: dict[str, str]) -> None:
    """Two commands for each model: the second runs with only the wheel and its `text` extra."""
    exporter = Install(str(wheel), place / "exporter", environment)
    device = Install(f"{wheel}[text]", place / "device", environment)
    device.run("python", "-c", LACKS_TORCH)
    subprocess.run(["espeak-ng", "-s", "140", "-w", place / "speech.wav", SPOKEN], check=True)
    cases = [
        ("openai/whisper-tiny", "fp32", ["generate", "m.pte", "speech.wav"], transcript),
        ("google/flan-t5-small", "fp16", ["generate", "m.pte", TO_TRANSLATE], translation),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "fp16", ["chat", "m.pte"], conversation),
    ]
    for name, precision, words, answer in cases:
        with exporter.borrowing():
            print(
                exporter.run("vkdelegate", "export", name, "-o", "m.pte", "--precision", precision)
            )
        limit = "--max-tokens", str(MOST_TOKENS)
        found = device.run("vkdelegate", *words, *limit, given="\n".join(TURNS))
        print(found, flush=True)
        if found != (expected := answer(name, place)):
            sys.exit(f"{name} gives {found!r}, but transformers gives {expected!r}.")


def transcript(name: str, place: Path) -> str:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32")
    samples, rate = soundfile.read(place / "speech.wav", dtype="float32")
    inputs = processor(
        soxr.resample(samples, rate, 16_000), sampling_rate=16_000, return_tensors="pt"
    )
    return processor.decode(model.generate(**inputs)[0], skip_special_tokens=True).strip() + "\n"


def translation(name: str, place: Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    tokens = model.generate(
        **tokenizer(TO_TRANSLATE, return_tensors="pt"), max_new_tokens=MOST_TOKENS
    )
    return tokenizer.decode(tokens[0], skip_special_tokens=True) + "\n"


def conversation(name: str, place: Path) -> str:
    chat, messages = transformers.pipeline("text-generation", name, dtype="float32"), []
    for turn in TURNS:
        asked = [*messages, {"role": "user", "content": turn}]
        messages = chat(asked, do_sample=False, max_new_tokens=MOST_TOKENS)[0]["generated_text"]
    return "".join(each["content"] + "\n" for each in messages[1::2])


if __name__ == "__main__":
    main()
