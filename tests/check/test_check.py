"""`vkdelegate check` covers every shader, and names one that is wrong."""

import json
from pathlib import Path

import numpy as np
import pytest
from planting import subtracting

import vkdelegate
from vkdelegate.check import findings, trials
from vkdelegate.check.cases import CASES
from vkdelegate.check.sketch import Answer
from vkdelegate.cli import main
from vkdelegate.errors import DeviceError
from vkdelegate.format.target import LEVELS, Fragment
from vkdelegate.format.tuning import OWN_WEIGHT_TILES
from vkdelegate.kernels import tiles
from vkdelegate.vk.device import open_device


@pytest.fixture(scope="module")
def full_target():
    """The device's, with the optional features that it may lack."""
    unit = Fragment(16, 16, 16)
    return open_device().physical.target.with_features(
        max_invocations=1024,
        max_shared_bytes=48 << 10,
        subgroup_size=32,
        fragment=unit,
        fragment_conversions=True,
        int8_fragment=unit,
        packed_dot=True,
        half_arithmetic=True,
    )


@pytest.fixture(scope="module")
def planned(full_target):
    return trials.plan(CASES, full_target, LEVELS, tiles=True)


def test_every_shader_has_a_case(planned):
    """If this fails for a new shader, add a case to its family in vkdelegate/check/cases."""
    shipped = {path.stem for path in Path(vkdelegate.__file__).parent.glob("glsl/spirv/*.spv")}
    parts = [part for each in planned for part in (each.executable, *each.executable.prepacks)]
    assert {each.kernel.split()[0] for part in parts for each in part.dispatches} == shipped


@pytest.mark.parametrize("case", ["linear", "convolution", "int4 product"])
@pytest.mark.parametrize("half", [False, True])
def test_every_tile_has_a_case(planned, full_target, case, half):
    own = [each for each in planned if each.case.name == case + " in fp16" * half]
    words = {word for trial in own for kernel in trial.kernels for word in kernel.split()}
    usable = tiles.candidates(full_target, half, False)
    assert len(usable) > 1
    assert {f"{tile.m}x{tile.n}x{tile.k}" for tile in usable if tile.shared or not half} <= words


def test_every_tile_for_prepacked_weights_has_a_case(planned):
    kernels = {kernel for trial in planned for kernel in trial.kernels}
    assert {f"gemm_cooperative {t.m}x{t.n}x{t.k} unshared" for t in OWN_WEIGHT_TILES} <= kernels


@pytest.fixture
def plant(monkeypatch):
    """Makes the kernels whose names start with a text subtract where they should add."""
    compile_sketch = trials.compile_sketch

    def apply(name):
        def compile_wrongly(sketch, target):
            executable = compile_sketch(sketch, target)
            for at in {d.pipeline for d in executable.dispatches if d.kernel.startswith(name)}:
                executable.pipelines[at] = subtracting(executable.pipelines[at])
            return executable

        monkeypatch.setattr(trials, "compile_sketch", compile_wrongly)

    return apply


def test_a_sound_device_passes(capsys):
    assert main(["check", "--quick", "--only", "rms norm", "pooling", "bad index", "half"]) == 0
    assert "checks passed" in capsys.readouterr().out


@pytest.mark.parametrize("quick", [[], ["--quick"]])
def test_a_wrong_kernel_is_named_with_the_setting_that_avoids_it(plant, quick, capsys, monkeypatch):
    if not open_device().target.features.subgroup_size:
        pytest.skip("the device has no subgroups")
    plant("normalize.subgroups")
    assert main(["check", *quick, "--only", "rms norm"]) == 1
    output, errors = capsys.readouterr()
    assert "FAILED: rms norm" in output
    assert "normalize.subgroups rms_norm" in output
    assert "To avoid it, set VKDELEGATE_FEATURES=baseline." in output
    assert "All pass with VKDELEGATE_FEATURES=baseline." in errors
    monkeypatch.setenv("VKDELEGATE_FEATURES", "baseline")
    assert main(["check", *quick, "--only", "rms norm"]) == 0


def test_the_report_of_a_kernel_that_is_wrong_on_every_path(plant, capsys):
    plant("normalize")
    assert main(["check", "--json", "--only", "rms norm", "embedding"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["device"]["name"] == open_device().name
    assert (report["setting"], report["families"]["movement"]["failed"]) == ("", 0)
    assert {level for each in report["failures"] for level in each["levels"]} == set(LEVELS)
    assert all("block=['aten.rms_norm']" in each["remedy"] for each in report["failures"])


def test_a_failure_of_the_driver_ends_only_its_own_trial(monkeypatch):
    run, failures = trials.results_of, [DeviceError("vkCreateComputePipelines failed.")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return run(*arguments)

    monkeypatch.setattr(trials, "results_of", fail_once)
    found = findings.check(open_device(), findings.select(["embedding", "bad index"]))
    assert [each.problem for each in found.failures] == ["vkCreateComputePipelines failed"]
    assert len(found.trials) > 1


def test_a_kernel_that_writes_nothing_does_not_pass_on_the_results_of_an_earlier_one():
    (trial,) = trials.plan(findings.select(["rms norm"]), open_device().target, ["all"], False)
    trials.run([trial], open_device())
    assert not trial.problem
    trial.executable.submissions[-1].pop()
    trials.run([trial], open_device())
    assert "it gives nan" in trial.problem


def test_an_unknown_word_is_refused(capsys):
    assert main(["check", "--only", "nonsense"]) == 1
    assert "The families are attention, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        (1, 1.001),
        (1, np.nan),
        (1, np.inf),
        (np.inf, 3e38),
        (np.inf, -np.inf),
        (np.nan, 0),
        (0, 0.01),
    ],
)
def test_one_wrong_element_is_seen_beside_a_huge_one(expected, found):
    others = [1e30, 1.0, 1.0, -np.inf, np.nan]
    answer = Answer("op", np.array([*others, expected]), 1e-4)
    assert not answer.mismatch(np.array([*others, expected], np.float32))
    assert "1 of 6 places: at [5]" in answer.mismatch(np.array([*others, found], np.float32))
