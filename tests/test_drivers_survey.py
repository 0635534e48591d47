"""What `make drivers` compiles, and what it counts as a failure. No driver is downloaded here."""

import pytest

from scripts.drivers import workloads
from scripts.drivers.__main__ import summarize
from scripts.drivers.gpus import GPUS
from vkdelegate.compiler import targets

VEGA = next(gpu for gpu in GPUS if gpu.name == "vega")


def statistics(spills=0, waves=4):
    return {"Spilled VGPRs": spills, "Spilled SGPRs": 0, "Subgroups per SIMD": waves}


@pytest.mark.parametrize(
    ("label", "result", "problems"),
    [
        ("gemm_portable", statistics(), []),
        ("pool", statistics(waves=1), []),
        ("pool", statistics(spills=7), ["pool spills 7"]),
        ("pool", "it crashed", ["pool fails: it crashed"]),
        ("gemm_portable", statistics(waves=2), ["gemm_portable has too few Subgroups per SIMD: 2"]),
    ],
)
def test_what_fails_a_survey(label, result, problems):
    assert summarize(VEGA, [("gemm_dot", statistics()), (label, result)])[1] == problems


@pytest.mark.parametrize(("name", "kind"), [("rdna3", "cooperative"), ("mali", "portable")])
def test_the_workloads_reach_the_heavy_kernels(name, kind):
    labels = workloads.pipelines(targets.named(name), tuple(workloads.WORKLOADS)).values()
    shaders = {label.split()[0].partition(".")[0] for label in labels}
    heavy = {"gemm_integer", "projection", "matvec", "attention_cached", "normalize", "depthwise"}
    assert shaders >= {f"gemm_{kind}", f"attention_{kind}", *heavy}
