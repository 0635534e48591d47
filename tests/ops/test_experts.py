import math

import pytest
import torch
import transformers
from exporting import Exported
from harness import check, rand
from language_models import HEADS, PROMPT, SIZES, assert_continues_like

import vkdelegate


@pytest.mark.parametrize(("bins", "low", "high"), [(1, 0, 1), (7, 0, 6), (30, -1.5, 1.5)])
def test_histc(bins, low, high):
    edges = torch.linspace(low, high, bins + 1)
    odd = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    x = torch.cat([edges, odd, torch.arange(8.0), rand(200) * 3])
    check(lambda x: torch.histc(x.expand(2, -1), bins, low, high), x)


def test_histc_of_nothing():
    check(lambda x: torch.histc(x, 3, 0, 1), rand(0, 2))


@pytest.mark.parametrize("ends", [[9], [0, 4, 4, 5, 9], [0, 0, 9], [2, 3]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_group_meets_its_own_matrix(ends, dtype):
    x, weights = rand(9, 24).to(dtype), rand(len(ends), 16, 24).to(dtype)
    defined, ends = ends[-1], torch.tensor(ends, dtype=torch.int32)
    check(lambda x, ends: torch._grouped_mm(x, weights.mT, ends)[:defined], x, ends)


def test_experts_beyond_a_binding(baseline, restrict):
    restrict(max_binding_bytes=32 << 10)
    weights, ends = rand(7, 64, 48), torch.tensor([1, 3, 3, 4, 8, 9, 12], dtype=torch.int32)
    kernels = check(lambda x, ends: torch._grouped_mm(x, weights, ends), rand(12, 64), ends)
    assert sum(name.startswith("reduce") for name in kernels) > 2


def test_mixtral_is_one_delegate_and_continues_like_transformers():
    sizes = SIZES | {"num_hidden_layers": 1, "num_local_experts": 5}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **HEADS)).eval()
    exported = Exported(vkdelegate.export_causal_lm(model, context=16, precision="fp16"))
    assert [node.op for node in exported.graph.nodes].count("aten._grouped_mm") == 2
    experts = [value for value in exported.held().values() if len(value.shape) == 3]
    assert [str(value.stored) for value in experts if value.shape[0] == 5] == ["float16"] * 2
    with exported.load() as loaded:
        assert_continues_like(model, loaded, PROMPT, 3, tolerance=1e-2)
