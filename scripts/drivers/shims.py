"""Has a vendor's driver compile pipelines on Mesa's no-op kernel driver, and keeps its answers."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import pickle
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from scripts.drivers import intel_shim
from scripts.drivers.debian import Tree
from scripts.drivers.gpus import Gpu
from scripts.with_tools import ROOT
from vkdelegate.format.device_report import DeviceReport
from vkdelegate.format.executable import PipelineSpec

Statistics = dict[str, float]

_PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "python3-cffi-backend", "python3-numpy")
_READERS = "vk/physical.py", "format/device_report.py", "format/target.py"


@cache
def tree_for(architecture: str) -> Tree:
    extras = (*intel_shim.PACKAGES, "spirv-cross") if architecture == "amd64" else ()
    return Tree(architecture, _PACKAGES + extras)


def digest(pipeline: PipelineSpec) -> str:
    return hashlib.sha256(pipeline.spirv + repr(pipeline[1:]).encode()).hexdigest()[:32]


class Shim:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._tree = gpu, tree_for(gpu.driver.architecture)
        self._answers = self._tree.root.with_name("answers") / gpu.name
        self._answers.mkdir(parents=True, exist_ok=True)

    def report(self) -> DeviceReport:
        sources = b"".join((ROOT / "vkdelegate" / name).read_bytes() for name in _READERS)
        file = self._answers / f"{hashlib.sha256(sources).hexdigest()[:32]}.report"
        if not file.exists() and (error := self._probe("report", [file])):
            raise SystemExit(f"The driver for {self._gpu.name} did not start: {error}")
        found: DeviceReport = pickle.loads(file.read_bytes())
        return found

    def compile(self, pipelines: Iterable[PipelineSpec]) -> dict[PipelineSpec, Statistics | str]:
        """The statistics of each, or its error. A driver may crash, so it is started anew then."""
        answers = {each: self._answers / f"{digest(each)}.json" for each in pipelines}
        waiting = {each: file.with_suffix(".job") for each, file in answers.items()}
        waiting = {each: job for each, job in waiting.items() if not answers[each].exists()}
        for pipeline, job in waiting.items():
            job.write_bytes(pickle.dumps(pipeline))
        errors: dict[PipelineSpec, str] = {}
        while waiting:
            error = self._probe("compile", waiting.values())
            waiting = {each: job for each, job in waiting.items() if not answers[each].exists()}
            if failed := next(iter(waiting), None):
                errors[failed] = error or "the driver gave no answer"
                waiting.pop(failed).unlink()
        return {each: errors.get(each) or json.loads(answers[each].read_text()) for each in answers}

    def _probe(self, verb: str, files: Iterable[Path]) -> str:
        """What went wrong, if anything did."""
        driver, tree = self._gpu.driver, self._tree
        shim = tree.libraries / f"lib{driver.shim}_noop_drm_shim.so"
        command = tree.command(
            "python3", intel_shim.intel_shim(tree) if driver.shim == "intel" else shim
        )
        if driver.architecture == "arm64":
            command.insert(0, str(Tree("amd64", ["qemu-user"]).root / "usr/bin/qemu-aarch64"))
        with tempfile.TemporaryDirectory() as scratch:
            # Only this package is borrowed: the others beside it are built for another Python.
            bindings = importlib.util.find_spec("vulkan")
            assert bindings and bindings.origin
            Path(scratch, "vulkan").symlink_to(Path(bindings.origin).parent)
            environment = {
                "PYTHONPATH": f"{ROOT}:{scratch}",
                "XDG_CACHE_HOME": scratch,
                "MESA_SHADER_CACHE_DISABLE": "1",
                "VK_DRIVER_FILES": f"{tree.root}/usr/share/vulkan/icd.d/{driver.name}_icd.json",
                "VK_LOADER_LAYERS_DISABLE": "~implicit~",
                **({driver.selector: self._gpu.model} if driver.selector else {}),
            }
            command += ["-m", "scripts.drivers.probe", verb, *map(str, files)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return f"{done.stderr[-600:].strip()} (exit {done.returncode})" if done.returncode else ""
