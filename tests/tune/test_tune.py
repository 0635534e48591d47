"""`vkdelegate tune` on the real device, with tiny workloads, and the targets that it saves."""

import json
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from planting import subtracting

from vkdelegate.check import trials
from vkdelegate.check.findings import select
from vkdelegate.cli import main
from vkdelegate.format.target import Target
from vkdelegate.format.tuning import ProductTile
from vkdelegate.tune import bench, candidates, session, vetting, workloads
from vkdelegate.tune.bench import Bench, Budget
from vkdelegate.tune.search import Outcome
from vkdelegate.tune.workloads import Layer
from vkdelegate.vk import device as devices
from vkdelegate.vk import saved_target
from vkdelegate.vk.device import Device, open_device

SMALL, OTHER = ProductTile(32, 32, 8, 8, 8), ProductTile(16, 32, 8, 8, 8)
TINY = partial(workloads.single, Layer(24, 16, 24), half=False)


@pytest.fixture(autouse=True)
def device(monkeypatch, tmp_path):
    """Nothing that a test saves outlasts it."""
    monkeypatch.setattr(saved_target, "path", lambda _, level: tmp_path / "targets" / level)
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0.01)
    device = open_device()
    monkeypatch.setattr(device, "target", device.target)
    return device


@pytest.fixture
def tuned(device):
    target = device.target.with_tuning(most_held_quads=3)
    saved_target.save(device.physical, device.level, target)
    return target


def reopened(device):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return Device(device.physical, device.level)


def test_a_saved_target_is_used_shown_exported_and_removed(
    device, tuned, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(devices, "_open", {})
    assert open_device().target == tuned
    assert main(["tune", "--show"]) == main(["tune", "--export", str(tmp_path / "t.json")]) == 0
    assert "most_held_quads\n  tuned:    3\n  built-in: 8" in capsys.readouterr().out
    assert Target.from_json((tmp_path / "t.json").read_text()) == tuned
    assert main(["tune", "--remove"]) == main(["tune", "--remove"]) == 0
    assert capsys.readouterr().out.endswith("None was saved.\n")
    assert reopened(device).target == device.target


def test_a_saved_target_brings_no_features(device):
    greedy = device.target.with_features(max_shared_bytes=1 << 30).with_tuning(most_held_quads=3)
    saved_target.save(device.physical, device.level, greedy)
    assert reopened(device).target == device.target.with_tuning(most_held_quads=3)


@pytest.mark.parametrize("cause", ["another driver", "another release", "is damaged"])
def test_a_stale_or_damaged_target_is_ignored_with_a_warning(device, tuned, cause):
    physical, path = device.physical, saved_target.path(device.physical, device.level)
    if cause == "another driver":
        physical = replace(physical, cache_id=physical.cache_id + "0")
    elif cause == "another release":
        physical = replace(physical, target=physical.target.with_tuning(most_per_stage=5))
    else:
        path.write_bytes(path.read_bytes().replace(b'quads": 3', b'quads": 0'))
    with pytest.warns(UserWarning, match=f"{cause}.*so it is not used.*--remove"):
        assert Device(physical, device.level).target == physical.target.restricted(device.level)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "or one of baseline, "),
        ("{", "not the JSON of a target"),
        ('{"tuning": {"splits": []}}', "tuning.splits cannot be empty"),
        ('{"tuning": {"longest_serial_run": 0}}', "tuning.longest_serial_run cannot be 0"),
        ('{"tuning": {"dispatch_microseconds": NaN}}', "cannot be nan"),
    ],
)
def test_a_bad_start_is_refused(tmp_path, capsys, contents, message):
    if contents:
        (tmp_path / "start.json").write_text(contents)
    assert main(["tune", "--from", str(tmp_path / "start.json")]) == 1
    assert message in capsys.readouterr().err


def test_every_built_in_target_may_be_a_start(device):
    for tuning in candidates.built_in_tunings(device.target.tuning):
        session.require_sense(tuning)


def planted(compile_rightly):
    """The kernels with the tile OTHER subtract."""

    def compile_wrongly(*arguments):
        executable = compile_rightly(*arguments)
        dispatches = executable.dispatches if executable else ()
        for at in {d.pipeline for d in dispatches if "16x32x8" in d.kernel}:
            executable.pipelines[at] = subtracting(executable.pipelines[at])
        return executable

    return compile_wrongly


def test_a_wrong_tile_is_left_out(device, monkeypatch):
    cases = [case for case in select(["linear"]) if case.name == "linear"]
    monkeypatch.setattr(vetting, "CASES", cases)
    monkeypatch.setattr(trials, "compile_sketch", planted(trials.compile_sketch))
    built_in, huge = device.target.with_tuning(portable_tiles=(OTHER,)), replace(SMALL, k=1 << 14)
    checked = vetting.Vetting(device, built_in, Budget(1e6))
    checked.try_tiles({"portable_tiles": [OTHER, SMALL, huge]})
    assert checked.wrong == [("portable_tiles", OTHER)]
    assert checked.cleaned(built_in.tuning).portable_tiles == (SMALL,)
    assert not checked.accepts(built_in.with_tuning(portable_tiles=(huge,)))
    sound = vetting.Vetting(device, built_in.with_tuning(portable_tiles=(SMALL,)), Budget(1e6))
    assert not sound.accepts(built_in)


def test_a_candidate_that_changes_the_results_or_cannot_run_has_no_time(device, monkeypatch):
    monkeypatch.setattr(bench, "_compile", planted(bench._compile))
    lists = (SMALL,), (OTHER,), (), (SMALL,)
    jobs = {TINY(): [device.target.with_tuning(portable_tiles=each) for each in lists]}
    ((first, wrong, impossible, same),) = Bench(device, Budget(1e6)).seconds(jobs).values()
    assert 0 < first == same < wrong == impossible == np.inf


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(workloads, "networks", lambda _: [TINY()])
    monkeypatch.setattr(vetting, "CASES", [])
    monkeypatch.setattr(workloads, "LAYERS", ())


def test_without_time_the_built_in_target_stays(device, tiny, capsys):
    before = device.target
    assert main(["tune", "--seconds", "1e-6"]) == 0
    output = capsys.readouterr().out
    assert "no time for every candidate" in output
    assert "Nothing beat the built-in target" in output
    assert device.target == reopened(device).target == before


def test_a_model_is_timed_too(device, tiny, capsys, request, monkeypatch):
    monkeypatch.setattr(candidates, "built_in_tunings", lambda _: [])
    monkeypatch.setattr(candidates, "alternatives", lambda *_: [[{"most_per_stage": 1}]])
    monkeypatch.setattr(candidates, "core_counts", lambda _: [])
    model = request.config.rootpath / "tests/stored/v1/external_weights.pte"
    assert main(["tune", str(model), "--from", "software", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["milliseconds"][model.name]) == ["built-in", "start", "tuned"]
    assert all(ms > 0 for times in report["milliseconds"].values() for ms in times.values())
    assert reopened(device).target == Target.from_json(json.dumps(report["target"]))


@pytest.mark.parametrize("winner", ["built-in", "saved", "tuned"])
def test_later_loads_use_the_winner(device, tiny, tuned, monkeypatch, winner):
    targets = {"built-in": device.target, "saved": tuned, "tuned": tuned.with_tuning(splits=(1,))}

    def run(search, rivals):
        assert rivals == {"saved": tuned.tuning}
        return Outcome(targets, {}, winner)

    monkeypatch.setattr(session.Search, "run", run)
    assert session.tune(device, 1).is_saved == (winner != "built-in")
    assert reopened(device).target == targets[winner]
