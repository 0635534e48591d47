"""What "fp16" learns from the example inputs, and from a model's `_keep_in_fp32_modules`."""

import copy

import pytest
import torch
import transformers
from exporting import Exported, Wrap, assert_matches, export, lower
from torch import nn

import vkdelegate
from vkdelegate.format.dtypes import DType
from vkdelegate.format.graph import Role

X = torch.linspace(-1, 1, 64).reshape(2, 32)


def loud_model(gain=1e4):
    layers = [nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4)]
    layers[0].weight.data = torch.eye(32) * gain
    return nn.Sequential(*layers)


def in_full(exported):
    """The layers whose products may not round."""
    nodes = [node for graph in exported.graphs for node in graph.nodes]
    return [n.layer for n in nodes if n.op in ("aten.linear", "aten.matmul") and not n.half]


@pytest.mark.parametrize("block", [(), "relu"])
def test_what_overflows_on_the_example_keeps_float32_and_weights_stay_half(block):
    model = loud_model()
    with pytest.warns(UserWarning, match=r"overflow float16(.|\n)*3e\+05  0"):
        exported = export(model, X * 30, precision="fp16", block=block)
    assert in_full(exported) == ["0", "2"]
    assert {exported.held()[f"{n}.weight"].stored for n in "024"} == {DType.FLOAT16}
    if not block:
        assert_matches(exported, model, (X * 30,), tolerance=5e-3)


def test_there_is_room_for_inputs_larger_than_the_example():
    model = loud_model()
    with pytest.warns(UserWarning, match="overflow float16"):
        data = vkdelegate.export(torch.export.export(model, (X * 4,)), precision="fp16")
    assert_matches(Exported(data), model, (X * 30,), tolerance=5e-3)


def test_the_partitioner_reports_it():
    partitioner = vkdelegate.VulkanPartitioner(precision="fp16")
    exported = lower(loud_model(), X * 30, route="transform", partitioner=partitioner)
    assert in_full(exported) == ["0", "2"]
    assert partitioner.report.overflows["0"] == pytest.approx(3e5, rel=1e-3)
    assert "Kept in float32" in str(partitioner.report)


def test_large_inputs_and_state_keep_float32_and_masks_are_no_news(recwarn):
    def function(self, x, *, quiet):
        self.cache[:2] = x * 2
        return self.layer(x), self.cache / 100, torch.softmax(quiet + (quiet > 0) * -1e9, -1)

    class Keywords(Wrap):
        def forward(self, x, *, quiet):
            return self.function(self, x, quiet=quiet)

    model = Keywords(function, cache=torch.zeros(4, 32), layer=nn.Linear(32, 4))
    model.layer.weight.data = torch.eye(4, 32) / 128
    inputs = {"quiet": X, "x": X * 1e5}
    exported = Exported(vkdelegate.export(copy.deepcopy(model), inputs, precision="fp16"))
    assert exported.held(Role.STATE)["cache"].stored is None
    with exported.load() as loaded:
        torch.testing.assert_close(loaded(**inputs), model(**inputs), rtol=2e-3, atol=2e-3)

    recwarn.clear()
    export(Wrap(lambda _, x: torch.softmax(x + (x > 0) * -1e9, -1)), X, precision="fp16")
    assert not [each for each in recwarn if "float32" in str(each.message)]


def test_the_trial_leaves_no_trace():
    def function(self, x):
        self.total.add_(1)
        return x.mul_(2) + torch.rand_like(x)

    model, x = Wrap(function, total=torch.zeros(2, 32)), X.clone()
    program, generator = torch.export.export(model, (x,)), torch.get_rng_state()
    vkdelegate.export(program, precision="fp16", block="rand_like")
    assert not model.total.any() and not program.state_dict["total"].any()
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), generator)


def test_a_program_that_cannot_run_on_its_example_still_exports():
    model = Wrap(
        lambda self, x, ids: (self.table(ids), self.loud(x)),
        table=nn.Embedding(4, 8),
        loud=loud_model(),
    )
    partitioner = vkdelegate.VulkanPartitioner(precision="fp16")
    exported = lower(model, X * 30, torch.tensor([9]), route="transform", partitioner=partitioner)
    assert "aten.embedding failed with IndexError" in str(partitioner.report)
    assert_matches(exported, model, (X * 30, torch.tensor([3])), tolerance=5e-3)


class Careful(nn.Module):
    _keep_in_fp32_modules = ("wo",)
    _keep_in_fp32_modules_strict = ("router",)

    def __init__(self):
        super().__init__()
        self.two, self.wo = nn.Linear(32, 32), nn.Linear(32, 32)
        self.router = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return self.wo(self.two(x)) @ self.router.T


def wrapped():
    return Wrap(lambda self, x: self.wo(self.inner(x)), inner=Careful(), wo=nn.Linear(32, 4))


def test_a_models_own_list_is_honoured_below_that_model_only():
    with pytest.warns(UserWarning, match="_keep_in_fp32_modules asks: router, wo"):
        data = vkdelegate.export(torch.export.export(wrapped(), (X,)), precision="fp16")
    assert in_full(Exported(data)) == ["inner.wo", "inner"]
    narrowed = {name for name, value in Exported(data).held().items() if value.stored}
    assert narrowed == {"inner.two.weight", "wo.weight"}


def test_a_list_on_the_instance_counts_and_does_not_stop_quantization():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4))
    model._keep_in_fp32_modules = ["1"]
    with pytest.warns(UserWarning, match="_keep_in_fp32_modules"):
        exported = export(model, X, precision="fp16", quantize="int8")
    assert in_full(exported) == ["1"]
    assert exported.held()["1.weight"].dtype is DType.INT8
    assert_matches(exported, model, (X,), tolerance=2e-2)


@pytest.mark.whole_model
def test_t5_needs_no_option():
    config = transformers.T5Config(
        vocab_size=32,
        d_model=32,
        d_kv=16,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    for name, weight in t5.named_parameters():
        # As in Flan-T5, the largest values are in `wo`, but not only there.
        weight.data *= 5e4 if name.endswith(("wo.weight", "EncDecAttention.o.weight")) else 1

    def function(self, ids, answer):
        return self.t5(input_ids=ids, decoder_input_ids=answer, use_cache=False).logits

    model, inputs = Wrap(function, t5=t5), (torch.arange(2, 9)[None], torch.tensor([[0, 5, 6]]))
    with pytest.warns(UserWarning, match=r"asks: wo\n(.|\n)*EncDecAttention\.o"):
        exported = export(model, *inputs, precision="fp16")
    assert_matches(exported, model, inputs, (inputs[0] + 9, inputs[1] * 2), tolerance=2e-2)


@pytest.mark.whole_model
def test_a_language_model_with_large_activations_generates_the_right_tokens():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, pad_token_id=0, eos_token_id=None, initializer_range=0.3
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.model.layers[0].mlp.down_proj.weight.data *= 3e4
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)
    with pytest.warns(UserWarning, match="down_proj"):
        data = vkdelegate.export_causal_lm(model, context=32, precision="fp16")
    with vkdelegate.load(data) as loaded:
        assert list(vkdelegate.generate(loaded, [5, 6, 7], 4)) == expected[0, 3:].tolist()
