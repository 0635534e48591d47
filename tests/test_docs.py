"""Runs the code in the README and the manual, each page from top to bottom.

Code that downloads a model is only compiled here. `make examples` runs it too.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import their_backend  # noqa: F401  (for the page that exports with it)
import torch

import vkdelegate
from vkdelegate.cli import main
from vkdelegate.ops import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.name


@pytest.fixture(scope="module")
def given_files(tmp_path_factory):
    """What a page may use without making it."""
    folder, image = tmp_path_factory.mktemp("docs"), torch.randn(1, 3, 224, 224)
    program = torch.export.export(torch.nn.Sequential(torch.nn.ReLU()), (image,))
    torch.export.save(program, folder / "model.pt2")
    vkdelegate.export(program, path=folder / "model.pte")
    np.save(folder / "image.npy", image)
    return folder


@pytest.fixture
def operator_table():
    """Takes back what a page registers."""
    before = set(OPERATORS)
    yield
    for name in OPERATORS.keys() - before:
        del OPERATORS[name]


def run_line(words):
    """Builds and scripts have tests of their own, so here they only have to exist."""
    match words:
        case ["vkdelegate", *arguments] | ["python", "-m", "vkdelegate", *arguments]:
            assert main(arguments) == 0, words
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE), words
        case ["python", "-m", module, *_]:
            path = ROOT / module.replace(".", "/")
            assert path.is_dir() or path.with_suffix(".py").is_file(), words
        case ["python", script, *_]:
            assert (ROOT / script).is_file(), words


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_code_runs(page, given_files, tmp_path, monkeypatch, operator_table, request):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    monkeypatch.chdir(shutil.copytree(given_files, tmp_path / "page"))
    names = {"__name__": "__main__"}
    for language, code in blocks:
        if language == "sh":
            for line in code.splitlines():
                run_line(shlex.split(line, comments=True))
            continue
        compiled = compile(code, page.name, "exec")
        if "from_pretrained" not in code or request.config.getoption("--downloads"):
            exec(compiled, names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
