"""The programs of native/, built with sanitizers. `make test-native` runs this."""

import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from exporting import Wrap

import vkdelegate
from scripts import native
from scripts.platforms import runner
from scripts.stress import stored
from vkdelegate.vk.device import open_device

RELEASE, SANITIZED = (Path(os.environ[f"VKDELEGATE_{each}"]) for each in ("NATIVE", "SANITIZED"))
RUNNER = SANITIZED / "vkdelegate-run"
STATE, DYNAMIC, EXTERNAL, CAUSAL = (
    stored.FOLDER / f"v1/native_{name}.pte"
    for name in ("state", "dynamic_fp16", "external_weights", "causal")
)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    # A driver that the loader unloads would leave its own globals behind as leaks.
    settings = {"VKDELEGATE_CACHE": str(folder), "VK_LOADER_DISABLE_DYNAMIC_LIBRARY_UNLOADING": "1"}
    leaks = f"suppressions={native.SOURCES / 'tests/leaks.txt'}:print_suppressions=0"
    return os.environ | settings | {"LSAN_OPTIONS": leaks}


@pytest.fixture
def run(environment):
    def run(*words, status=0, **settings):
        result = subprocess.run(
            list(map(str, words)), env=environment | settings, capture_output=True, text=True
        )
        said = result.stdout + result.stderr
        assert result.returncode == status and "Sanitizer" not in said, said
        return result.stderr if status else result.stdout

    return run


@pytest.mark.parametrize("name", runner.native_files())
def test_the_runner_gives_the_stored_answers(name, environment, tmp_path):
    layer = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
    layer["VK_KHRONOS_VALIDATION_VALIDATE_SYNC"] = "1"
    is_validating = os.environ["VKDELEGATE_VALIDATE"] != "0"
    runner.assert_answers([RUNNER], name, tmp_path, environment | (layer if is_validating else {}))


@pytest.fixture
def stress(run):
    loader = str(SANITIZED / "libfaulty_loader.so")
    return lambda *words: run(SANITIZED / "stress", *words, VKDELEGATE_LOADER=loader)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A model without state, whose weight is packed as it loads."""
    path = tmp_path_factory.mktemp("packed") / "model.pte"
    layer, image = torch.nn.Conv2d(3, 4, 3), torch.zeros(1, 3, 5, 5)
    vkdelegate.export(layer, image, path=path, native=["baseline"])
    return path


@pytest.mark.parametrize("trial", ["faults", "damage"])
def test_a_model_with_state_under_stress(trial, stress):
    stress(trial, STATE)


@pytest.mark.parametrize("trial", ["faults", "threads", "repeat", "hang"])
def test_a_model_with_packed_weights_under_stress(trial, stress, packed):
    stress(trial, packed)


def test_the_runner_is_small():
    assert (RELEASE / "vkdelegate-run").stat().st_size < 1_000_000


def test_the_device_is_described_as_python_sees_it(run):
    expected = asdict(open_device().physical.report)
    del expected["features"]["subgroup_size"]  # which is for the table of targets to choose
    described = json.loads(run(RUNNER, "--describe"))
    described["features"]["unified_memory"] &= expected["features"]["unified_memory"]  # conftest
    assert described == expected


def test_generation_gives_pythons_tokens(run):
    prompt = [5, 9, 17, 3, 1]
    with vkdelegate.load(CAUSAL) as model:
        expected = list(vkdelegate.generate(model, prompt, 6))
    words = RUNNER, CAUSAL, "--generate", ",".join(map(str, prompt)), "--max-tokens"
    assert json.loads(f"[{run(*words, 6)}]") == expected
    assert run(*words, 6, "--stop", expected[0], "--stop", 999) == "\n"
    assert "do not fit in the context of 16" in run(*words, 20, status=1)


def test_raw_files_and_a_damaged_cache(run, tmp_path):
    row, position = stored.read("v1/native_state").calls[0].inputs
    row.tofile(tmp_path / "row.bin")
    position.tofile(tmp_path / "position.raw")
    words = RUNNER, STATE, tmp_path / "row.bin", tmp_path / "position.raw", "-o"
    run(*words, tmp_path / "first.npy", VKDELEGATE_CACHE=str(tmp_path))
    (cache,) = tmp_path.glob("pipelines/*/*")
    whole = cache.read_bytes()
    cache.write_bytes(whole[:-1])
    said = run(*words, tmp_path / "second.bin", "--bench", 3, VKDELEGATE_CACHE=str(tmp_path))
    assert "3 more calls" in said and len(cache.read_bytes()) == len(whole)
    assert (tmp_path / "second.bin").read_bytes() == np.load(tmp_path / "first.npy").tobytes()


def test_npy_files_in_any_order_and_a_method_that_cannot_run(run, tmp_path):
    inputs = torch.randn(2, 3, 4, dtype=torch.complex64), torch.arange(6).view(3, 2).short()
    inputs += (torch.randn(2, 2).bfloat16(), torch.tensor(-2.5))
    doubled = Wrap(lambda _, *inputs: [each * 2 for each in inputs])
    methods = {"forward": Wrap(lambda _, *inputs: (inputs[3] * 2, 7)), "doubled": doubled}
    methods = {name: torch.export.export(each, inputs) for name, each in methods.items()}
    with pytest.warns(UserWarning, match="cannot run 'forward': its result 'output1' is a const"):
        vkdelegate.export(methods, model := tmp_path / "model.pte", native=["baseline"])

    arrays = [inputs[0].numpy(), inputs[1].numpy(), inputs[2].float().numpy()]
    given, results = ([tmp_path / f"{kind}{at}.npy" for at in range(4)] for kind in ("in", "out"))
    given[3] = "-2.5"
    for major, order, ends in [(1, "F", "<"), (2, "C", ">"), (3, "F", ">")]:
        for path, array in zip(given, arrays):
            with open(path, "wb") as file:
                laid_out = array.astype(array.dtype.newbyteorder(ends), order)
                np.lib.format.write_array(file, laid_out, (major, 0))
        saves = [word for path in results for word in ("-o", path)]
        run(RUNNER, model, "--method", "doubled", *given, *saves)
        for path, array in zip(results, [*arrays, np.float32(-2.5)]):
            np.testing.assert_array_equal(np.load(path), array * 2)
    assert "'forward' needs ExecuTorch's runtime" in run(RUNNER, model, *given, status=1)


def test_the_runner_explains_its_failures(run, tmp_path):
    def saved(name, array, cut=None):
        np.save(path := tmp_path / f"{name}.npy", array)
        path.write_bytes(path.read_bytes()[:cut])
        return path

    tokens = stored.read("v1/native_dynamic_fp16").calls[0].inputs[0]
    for words, message in [
        ([tmp_path / "absent.pte"], "No such file"),
        ([tmp_path], "not a regular file"),
        ([stored.FOLDER / "v1/state.pte"], "native=True"),
        ([EXTERNAL], ".ptd file"),
        ([STATE, "--method", "other"], "It has forward, read"),
        ([STATE, "--target", "other"], "no target 'other'"),
        ([STATE, "--device", "no such name"], "No Vulkan device matches"),
        ([DYNAMIC], "but the method is forward("),
        ([DYNAMIC, saved("floats", tokens.astype("float32"))], "must be int64["),
        ([DYNAMIC, saved("beyond", tokens + 20)], "out of range"),
        ([DYNAMIC, saved("unsigned", tokens.astype("uint32"))], "NumPy's type '<u4'"),
        ([DYNAMIC, saved("records", np.zeros(2, [("shape", "<i8")]))], "not plain numbers"),
        ([DYNAMIC, saved("header", tokens, 40)], "cut short"),
        ([DYNAMIC, saved("body", tokens, -1)], "does not fit its shape"),
        ([DYNAMIC, saved("fine", tokens), "-o", tmp_path / "absent/out.npy"], "Cannot write"),
        ([DYNAMIC, "--generate", "1"], "export_causal_lm"),
    ]:
        assert message in run(RUNNER, *words, status=1)
    for words, message in [
        (["--other"], "no option --other"),
        (["-b", 3], "no option -b"),
        (["--max-tokens", 3], "go with --generate"),
        (["--list", "--describe"], "only one of"),
        (["-o", tmp_path / "same.npy"] * 2, "a file of its own"),
    ]:
        assert message in run(RUNNER, STATE, *words, status=2)
    assert "No Vulkan loader" in run(RUNNER, STATE, status=1, VKDELEGATE_LOADER="absent.so")


def test_the_examples_and_the_installed_package(run, tmp_path):
    torch.manual_seed(0)
    model, zeros = torch.nn.Linear(6, 40), torch.zeros(1, 6)
    vkdelegate.export(model, zeros, path=(path := tmp_path / "model.pte"), native=["baseline"])
    prefix, built, examples = tmp_path / "prefix", tmp_path / "built", native.SOURCES / "examples"
    paths = f"{prefix};{Path(torch.__file__).parents[1] / 'executorch'}"
    run("cmake", "--install", RELEASE, "--prefix", prefix)
    run("cmake", "-S", examples, "-B", built, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={paths}")
    run("ninja", "-C", built)
    for example in ("example_c", "example_module"):
        assert run(built / example, path).split()[1].rstrip(",") == str(int(model(zeros).argmax()))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(3, 4, 1), torch.nn.Linear(5, 9)

    def forward(self, image):
        return self.last(self.first(image).erf().double().sin().float()).tanh()


def test_the_backend_works_beside_xnnpack_and_cpu_kernels(run, tmp_path):
    torch.manual_seed(0)
    model, zeros = Mixed().eval(), torch.zeros(1, 3, 1, 5)
    partitioners = [
        vkdelegate.VulkanPartitioner(native=["baseline"], float64="cpu"),
        XnnpackPartitioner(),
    ]
    lowered = to_edge_transform_and_lower(
        torch.export.export(model, (zeros,)), partitioner=partitioners[::-1]
    ).to_executorch()
    (plan,) = lowered.executorch_program.execution_plan
    assert {each.id for each in plan.delegates} == {"VkDelegateBackend", "XnnpackBackend"}
    assert plan.operators
    (path := tmp_path / "mixed.pte").write_bytes(lowered.buffer)
    assert run(SANITIZED / "example_module", path) == f"class {int(model(zeros).argmax())}\n"
    assert "needs ExecuTorch's runtime" in run(RUNNER, path, status=1)
    assert "native=True" in run(
        SANITIZED / "example_module", stored.FOLDER / "v1/convolutions.pte", status=1
    )


def test_the_runner_takes_a_seed(run, tmp_path):
    class Noise(torch.nn.Module):
        def forward(self):
            return torch.randint(2**62, (4,))

    model, result = tmp_path / "noise.pte", tmp_path / "noise.npy"
    vkdelegate.export(Noise(), (), model, native=["baseline"])
    run(RUNNER, model, "--seed", 2**64 - 1, "-o", result)
    with vkdelegate.load(model, seed=2**64 - 1) as loaded:
        np.testing.assert_array_equal(np.load(result), loaded())
    assert "--seed takes whole numbers" in run(RUNNER, model, "--seed", 2**64, status=2)
    assert "VKDELEGATE_SEED must be" in run(RUNNER, model, status=1, VKDELEGATE_SEED="-1")
