import numpy as np
import pytest
import torch
import transformers
from exporting import Exported
from harness import assert_matches, check, rand
from language_models import (
    CONTEXT,
    PROMPT,
    assert_continues_like,
    build,
    last_logits,
    with_nan,
)

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.backend.operators import attend
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Role
from vkdelegate.huggingface.decoder import best

pytestmark = pytest.mark.whole_model


@pytest.fixture(scope="module")
def llama():
    model = build("llama")
    return model, vkdelegate.export_causal_lm(model, context=CONTEXT)


def test_llama_continues_like_transformers(llama, level):
    with vkdelegate.load(llama[1]) as loaded:
        assert_continues_like(llama[0], loaded, PROMPT, 4)


def test_long_prompts_are_read_in_parts_and_a_full_cache_is_an_error(llama):
    model, program = llama
    prompt = torch.randint(1100, (CONTEXT - 1,)).tolist()
    with vkdelegate.load(program) as loaded:
        assert_continues_like(model, loaded, prompt, 2)
        for count, start in ((1, CONTEXT), (1, -1), (43, CONTEXT - 42)):
            with pytest.raises(vkdelegate.InputError, match="context of 300"):
                loaded(np.ones((1, count), np.int64), np.array([start]))
        loaded(np.array([prompt[-1:]]), np.array([CONTEXT - 2]))  # the cache is as it was
        assert_matches(
            torch.from_numpy(loaded.method("logits")()), last_logits(model, prompt), 1e-4
        )


def test_prompts_of_any_length_need_few_plans(llama):
    with vkdelegate.load(llama[1]) as loaded:
        with Inspector(loaded).watching() as calls:
            for length in (1, 3, 6, 7):
                assert_continues_like(llama[0], loaded, PROMPT[:length], 1)
        assert {call.inputs[0].shape[1] for call in calls if call.inputs} == {1, 2, 4}
        with pytest.raises(vkdelegate.InputError, match="context of 300"):
            next(vkdelegate.generate(loaded, [1] * 600, 1))


def test_a_decode_step_takes_five_dependent_dispatches_a_layer(llama, many_bindings):
    with vkdelegate.load(llama[1]) as loaded:
        with Inspector(loaded).watching() as calls:
            loaded(np.array([[1]]), np.array([0]))
        stages = [[each.kernel for each in stage] for stage in calls[0].executable.stages]
    first, second = (at for at, stage in enumerate(stages) if "attention_cached" in stage[0])
    assert [len(stage) for stage in stages[first:second]] == [1] * 5, stages


@pytest.mark.parametrize("count", [7, 1024, 2047, 3100])
def test_the_search_finds_the_first_of_equal_logits(count):
    logits = torch.randn(6, count)
    for row, first in enumerate([0, count // 3, count // 2, count - 2, count - 1]):
        logits[row, [first, count - 1]] = 9
    check(best, logits)
    assert best(logits).tolist() == logits.argmax(1).tolist()


def test_one_nan_among_the_logits_gives_no_token(llama):
    with vkdelegate.load(with_nan(llama[1], "lm_head", 1090)) as loaded:
        assert loaded(np.array([[5]]), np.array([0])).tolist() == [-1]
        assert np.isnan(loaded.method("logits")()).sum() == 1
        with pytest.raises(vkdelegate.InputError, match="not finite"):
            next(vkdelegate.generate(loaded, [5], 1))


def test_other_architectures():
    model = build("gpt2")
    with vkdelegate.load(vkdelegate.export_causal_lm(model, context=16)) as loaded:
        assert_continues_like(model, loaded, PROMPT, 4)
    model = build("mistral")
    with vkdelegate.load(
        vkdelegate.export_causal_lm(model, context=16, precision="fp16")
    ) as loaded:
        assert_continues_like(model, loaded, PROMPT, 4, tolerance=1e-2)
    assert model.config._attn_implementation == "sdpa"


def test_fast_precision_keeps_its_cache_in_halves(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", "portable")
    model = build("llama")
    exported = Exported(vkdelegate.export_causal_lm(model, context=16, precision="fast"))
    assert exported.held(Role.STATE)["cache0"].dtype is DType.FLOAT16
    with exported.load() as loaded:
        assert_continues_like(model, loaded, PROMPT, 2, tolerance=1e-2)


def test_models_that_a_cache_would_get_wrong_are_refused():
    own_attention = transformers.BloomForCausalLM(
        transformers.BloomConfig(vocab_size=100, n_layer=1)
    )
    for model, context, reason in (
        (own_attention, 16, "AttentionInterface"),
        (torch.nn.Linear(2, 2), 16, "AutoModelForCausalLM"),
        (build("gpt2"), 2000, "from 2 to 1024"),
    ):
        with pytest.raises(vkdelegate.ExportError, match=reason):
            vkdelegate.export_causal_lm(model, context=context)


def test_sampling_and_stopping(llama):
    with vkdelegate.load(llama[1]) as loaded:

        def run(**options):
            return list(vkdelegate.generate(loaded, PROMPT, 6, **options))

        greedy = run()
        assert run(stop=greedy[3]) == greedy[: greedy.index(greedy[3])]
        assert run(temperature=1.0, top_p=1e-6) == greedy
        assert run(temperature=2.0, seed=1) == run(temperature=2.0, seed=1) != greedy
        for options in ({"temperature": -1}, {"top_p": 0}, {"seed": -1}):
            with pytest.raises(vkdelegate.InputError, match=next(iter(options))):
                run(**options)
        with pytest.raises(vkdelegate.InputError, match="prompt"):
            vkdelegate.generate(loaded, [], 1)
        overtaken = vkdelegate.generate(loaded, PROMPT, 6)
        next(overtaken), run()
        with pytest.raises(vkdelegate.InputError, match="taken over"):
            next(overtaken)


@pytest.mark.parametrize(
    ("queries", "width", "capacity", "start", "window"),
    [(1, 64, 2100, 1500, None), (1, 20, 2100, 0, None), (1, 128, 400, 399, 300), (3, 8, 9, 6, 4)],
)
def test_attention_to_a_cache(queries, width, capacity, start, window, level, retune):
    retune(cores=64)
    query, key, value = (rand(2, heads, queries, width) for heads in (4, 2, 2))
    cache = rand(2, 2, 2, capacity, width)
    cache[:, :, :, start:] = torch.nan  # what is not filled must not be read
    kernels = check(
        lambda *operands: attend(*operands, 0.3, window),
        *(query, key, value, cache, torch.tensor([start])),
    )
    assert any("split 3" in kernel for kernel in kernels) == (capacity > 2048)


def test_a_cache_is_filled_even_if_nothing_else_reads_it():
    operands = *(rand(1, 1, 3, 16) for _ in range(3)), rand(1, 1, 2, 9, 16), torch.tensor([4])
    check(lambda *given: attend(*given, 0.3, None)[1], *operands)


@pytest.mark.parametrize(
    ("queries", "width", "capacity", "start", "window"),
    [(32, 16, 32, 0, None), (45, 20, 600, 131, None), (70, 16, 600, 530, 50), (33, 16, 90, 5, 7)],
)
@pytest.mark.parametrize("half", [False, True])
def test_a_prompt_is_read_by_flash_attention(
    queries, width, capacity, start, window, half, kernel_for, many_bindings
):
    query, key, value = (rand(2, heads, queries, width) for heads in (4, 2, 2))
    cache = rand(2, 2, 2, capacity, width)
    cache[:, :, :, start:] = torch.nan
    kernels = check(
        lambda *operands: attend(*operands, 0.3, window),
        *(query, key, value, cache, torch.tensor([start])),
        half=half,
    )
    (kernel,) = [each for each in kernels if each.startswith("attention")]
    assert kernel.startswith(kernel_for("attention", half))
    assert kernel.endswith(" cached")


@pytest.mark.parametrize(("rows", "depth", "half"), [(1, 576, True), (3, 4100, False)])
def test_a_written_out_norm_joins_the_next_product(rows, depth, half, level):
    gain, weight = rand(depth), rand(22, depth)

    def layer(x):
        unit = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5)
        return torch.nn.functional.linear(gain * unit, weight)

    kernels = " ".join(check(layer, rand(rows, depth), half=half))
    assert "normalized" in kernels
    assert "reduce" not in kernels
    assert "rms_norm" not in kernels


def test_what_only_resembles_a_norm_is_left_alone():
    def layer(x, y):
        other_rows = x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.5)
        return other_rows, x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.5)

    assert "rms_norm" not in " ".join(check(layer, rand(8, 8), rand(8, 8)))
