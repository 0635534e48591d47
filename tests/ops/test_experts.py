import pytest
import torch
import transformers
from exporting import Exported
from harness import check, rand
from language_models import HEADS, PROMPT, SIZES, assert_continues_like

import vkdelegate
from benchmarks.decoders import round_weights
from vkdelegate.backend.operators import linear_by_expert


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


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("tokens", "slots"), [(1, 1), (2, 2), (9, 1), (150, 2)])
@pytest.mark.parametrize("known", [range(5), [3], range(-1, 7)], ids=["even", "one", "unknown"])
def test_rows_meet_the_experts_that_they_chose(many_bindings, known, tokens, slots, half):
    experts = torch.tensor(known)[torch.randint(len(known), (tokens, 2))]
    x, weight = rand(tokens, slots, 40), rand(5 * 18, 40)
    kernels = check(lambda x, ids: linear_by_expert(x, weight, ids, 5), x, experts, half=half)
    (name,) = [kernel for kernel in kernels if "chosen" in kernel]
    assert name.startswith("projection" if tokens <= 2 else "gemm")


@pytest.mark.parametrize(("tokens", "length"), [(0, 8), (7, 0), (7, 5)])
def test_experts_of_odd_sizes(tokens, length):
    weight, experts = rand(3 * 6, length), torch.randint(3, (tokens, 2))
    check(lambda x, ids: linear_by_expert(x, weight, ids, 3), rand(tokens, 1, length), experts)


@pytest.mark.parametrize("tokens", [1, 20])
def test_chosen_experts_beyond_a_binding(many_bindings, restrict, tokens):
    restrict(max_binding_bytes=64 << 10)
    weight, experts = rand(7 * 64, 64), torch.randint(7, (tokens, 2))
    kernels = check(
        lambda x, ids: linear_by_expert(x, weight, ids, 7), rand(tokens, 1, 64), experts
    )
    assert sum("chosen" in name for name in kernels) == 2


@pytest.mark.whole_model
@pytest.mark.parametrize("scheme", [None, "int8", "int4", "mxfp4"])
def test_mixtral_is_one_delegate_and_continues_like_transformers(scheme):
    sizes = SIZES | {"num_hidden_layers": 1, "num_local_experts": 5}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **HEADS)).eval()
    experts = model.model.layers[0].mlp.experts
    program = vkdelegate.export_causal_lm(model, context=16, precision="fp16", quantize=scheme)
    exported = Exported(program)
    assert [node.op for node in exported.graph.nodes].count("vkdelegate.linear_by_expert") == 2
    heights = [5 * each.shape[1] for each in (experts.gate_up_proj, experts.down_proj)]
    stored = {
        str(value.stored_type)
        for value in exported.held().values()
        if value.shape[:1] and value.shape[0] in heights
    }
    assert {None: "float16", "mxfp4": "uint8"}.get(scheme, scheme) in stored
    if scheme:
        round_weights(model, scheme)
    with exported.load() as loaded:
        assert_continues_like(model, loaded, PROMPT, 3, tolerance=1e-2)
