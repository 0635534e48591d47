"""What each half of the package may import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from pte_files import module, program, ramp

import vkdelegate

PACKAGE = Path(vkdelegate.__file__).parent

# Makes some packages fail to import, as if they were absent.
PRELUDE = """
import sys
attempts = []
class Blocker:
    def find_spec(self, name, path=None, target=None):
        if name in {blocked}:
            attempts.append(name)
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Blocker())
import vkdelegate
def failure(function):
    try:
        function()
    except vkdelegate.Error as error:
        return f"{{type(error).__name__}}: {{error}}"
"""


def run_without(blocked, script, path):
    command = [sys.executable, "-c", PRELUDE.format(blocked=blocked) + script, path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_running_a_stateful_file_needs_no_torch(tmp_path):
    def forward(self, x):
        self.total.add_(x)
        self.last.copy_(x)
        return self.total * 2

    path = tmp_path / "model.pte"
    path.write_bytes(program(module(forward, total=ramp(2), last=ramp(2)), ramp(2)))
    script = """
from vkdelegate.cli import main
model = vkdelegate.load(sys.argv[1])
assert [model([1, 1]).tolist() for _ in range(2)] == [[4, 6], [6, 8]]
assert main(["run", sys.argv[1]]) == 0
assert not attempts, attempts
print(failure(lambda: vkdelegate.export))
"""
    output = run_without(["torch", "executorch", "torchao", "sympy"], script, path)
    assert "ExportError" in output
    assert "`export` extra" in output


def test_exporting_needs_no_vulkan(tmp_path):
    script = """
import torch
vkdelegate.export(torch.nn.Linear(3, 2), (torch.ones(1, 3),), sys.argv[1])
assert not attempts, attempts
sys.modules["vulkan"] = None
print(failure(lambda: vkdelegate.load(sys.argv[1])))
"""
    output = run_without(["vulkan"], script, tmp_path / "model.pte")
    assert "DeviceError: The `vulkan` package was not found" in output


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("package", "homes"),
    [
        ("torch", ("backend/", "partitioner/", "pytorch/", "huggingface/")),
        (
            "executorch",
            ("backend/", "partitioner/", "pytorch/", "bridge/", "api/executorch_runner"),
        ),
    ],
)
def test_packages_are_imported_only_at_home(package, homes):
    importers = [
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if package in imported_packages(path)
    ]
    assert importers
    assert [name for name in importers if not name.startswith(homes)] == []
