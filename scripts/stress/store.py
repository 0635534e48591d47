"""Adds the files that tests/stored lacks for today's format version. It never replaces one.

python -m scripts.stress.store
"""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import vkdelegate
from scripts.stress.stored import FOLDER, Call, write_calls
from vkdelegate.format.blob_layout import VERSION

Inputs = tuple[Tensor, ...]
_TOLERANCES = {"fp32": 1e-5, "fp16": 4e-3}
_Maker = Callable[..., None]  # takes a path, and maybe options for the export
_MAKERS: dict[str, _Maker] = {}


class Wrap(nn.Module):
    """A module of `function(self, *inputs)`. Plain tensors in `members` become buffers."""

    def __init__(self, function: Callable[..., Any], **members: Tensor | nn.Module) -> None:
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.register_buffer if isinstance(member, Tensor) else self.add_module)(name, member)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self, *inputs)


def stored(make: _Maker) -> _Maker:
    _MAKERS[make.__name__] = make
    return make


def call_of(method: str, inputs: Inputs, outputs: Any) -> Call:
    results = [each.clone().numpy() for each in pytree.tree_leaves(outputs)]
    return Call(method, [each.numpy() for each in inputs], results)


def store(path: Path, model: nn.Module, calls: Sequence[Inputs], **options: Any) -> None:
    vkdelegate.export(copy.deepcopy(model.eval()), calls[0], path, **options)
    answered = [call_of("forward", inputs, model(*inputs)) for inputs in calls]
    write_calls(path, answered, _TOLERANCES[options.get("precision", "fp32")])


@stored
def convolutions(path: Path, **options: Any) -> None:
    norm = nn.BatchNorm2d(8)
    nn.init.normal_(norm.get_buffer("running_mean"))
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), norm, nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
    )
    store(path, model, [(torch.randn(1, 3, 12, 12),)], **options)


@stored
def dynamic_fp16(path: Path, **options: Any) -> None:
    def encode(self: Any, tokens: Tensor) -> Tensor:
        x = self.norm(self.table(tokens))
        heads = self.project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        return F.gelu(attended.transpose(1, 2).flatten(2)) + x / tokens.shape[1]

    layers = {"table": nn.Embedding(20, 16), "norm": nn.LayerNorm(16), "project": nn.Linear(16, 48)}
    calls = [(torch.randint(20, shape),) for shape in ((2, 7), (1, 12))]
    shapes = (({0: Dim("batch", min=1, max=64), 1: Dim("length", max=64)},),)
    store(path, Wrap(encode, **layers), calls, dynamic_shapes=shapes, precision="fp16", **options)


@stored
def state(path: Path, **options: Any) -> None:
    def write(self: Any, row: Tensor, position: Tensor) -> Tensor:
        self.cache.index_copy_(0, position, row)
        self.count.add_(1)
        return torch.as_tensor(self.cache * self.count)

    def read(self: Any) -> Any:
        return self.cache.sum(0), self.count * 2

    writer = Wrap(write, cache=torch.randn(4, 3), count=torch.zeros(1, dtype=torch.int64))
    reader = Wrap(read, **dict(writer.named_buffers()))
    rows = [(torch.randn(1, 3), torch.tensor([position])) for position in (2, 0)]
    methods = {
        "forward": torch.export.export(copy.deepcopy(writer), rows[0]),
        "read": torch.export.export(copy.deepcopy(reader), ()),
    }
    vkdelegate.export(methods, path, **options)
    calls = [call_of("forward", inputs, writer(*inputs)) for inputs in rows]
    write_calls(path, [*calls, call_of("read", (), reader())], _TOLERANCES["fp32"])


@stored
def indices(path: Path) -> None:
    def shuffle(self: Any, x: Tensor, index: Tensor) -> Any:
        values, order = x.topk(3)
        scattered = x.scatter_add(1, index, values).masked_fill(self.mask, -1)
        return scattered.cumsum(1), order // 2, x.gather(1, index) > 0, x.argmax(0)

    inputs = (torch.randn(4, 6), torch.randint(6, (4, 3)))
    store(path, Wrap(shuffle, mask=torch.rand(6) < 0.5), [inputs])


@stored
def external_weights(path: Path) -> None:
    def move(self: Any, x: Tensor) -> Any:
        padded = F.pad(x, (1, 2), mode="reflect").flip(0)[:, 1:]
        joined = torch.cat([padded, x[:, ::2].roll(1, 0)], 1).repeat(1, 2).tril(3)
        return self.linear(joined).softmax(-1), (x * torch.arange(4)).to(torch.int8)

    model = Wrap(move, linear=nn.Linear(16, 4))
    store(path, model, [(torch.randn(3, 4),)], external_weights=True)


@stored
def quantized(path: Path) -> None:
    from torchao import quantization as ao

    def project(self: Any, tokens: Tensor) -> Any:
        x = self.table(tokens)
        packed = vkdelegate.mxfp4_matmul(vkdelegate.quantize_mxfp4(x), (self.codes, self.scales))
        return self.int4(x), self.int8(x), packed

    codes, scales = vkdelegate.quantize_mxfp4(torch.randn(8, 32))
    layers = {"table": nn.Embedding(10, 32), "int4": nn.Linear(32, 8), "int8": nn.Linear(32, 8)}
    int4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ao.quantize_(layers["table"], int4, lambda *_: True)
    ao.quantize_(layers["int4"], int4)
    ao.quantize_(layers["int8"], ao.Int8DynamicActivationInt8WeightConfig())
    store(path, Wrap(project, codes=codes, scales=scales, **layers), [(torch.randint(10, (3,)),)])


@stored
def spectra(path: Path) -> None:
    def shift(self: Any, z: Tensor, delay: Tensor) -> Any:
        turns = (self.rates * delay * 1j).exp()
        return torch.fft.fft(z) * turns.to(z.dtype), turns, delay + 0.1

    model = Wrap(shift, rates=torch.arange(6, dtype=torch.float64) * 1e6)
    store(path, model, [(torch.randn(2, 6, dtype=torch.cfloat), torch.rand(1).double())])


def _tiny_llama() -> Any:
    import transformers

    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()


@stored
def causal(path: Path, **options: Any) -> None:
    model = _tiny_llama()
    vkdelegate.export_causal_lm(model, path, context=16, **options)
    tokens, calls = torch.randint(24, (1, 4)), []
    for start, end in ((0, 3), (3, 4)):
        logits = model(tokens[:, :end]).logits[0, -1]
        inputs = (tokens[:, start:end], torch.tensor([start]))
        calls += [call_of("forward", inputs, logits.argmax()[None]), call_of("logits", (), logits)]
    write_calls(path, calls, _TOLERANCES["fp32"])


@stored
def conversations(path: Path) -> None:
    model = _tiny_llama()
    vkdelegate.export_causal_lm(model, path, context=32, conversations=3)
    tokens, calls = torch.randint(24, (3, 4)), []
    for slots, starts, count in (([2], [0], 3), ([0], [0], 1), ([0, 2], [1, 3], 1)):
        texts = [tokens[slot, : start + count] for slot, start in zip(slots, starts)]
        logits = torch.stack([model(text[None]).logits[0, -1] for text in texts])
        new = torch.stack([text[-count:] for text in texts])
        calls.append(call_of("forward", (new, *torch.tensor([starts, slots])), logits.argmax(1)))
        calls.append(call_of("logits", (torch.tensor(slots),), logits))
    write_calls(path, calls, _TOLERANCES["fp32"])


@stored
def whisper(path: Path) -> None:
    import transformers

    side = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{each}_{name}": side[name] for name in side for each in ("encoder", "decoder")}
    sizes |= {"d_model": 16, "vocab_size": 24, "num_mel_bins": 8, "max_source_positions": 4}
    sizes |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(**sizes, init_std=0.3, max_target_positions=16)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.begin_suppress_tokens = [2]
    vkdelegate.export_seq2seq_lm(model, path)
    waveform, tokens = torch.randn(1, 1280) / 8, torch.tensor([[3, 7]])
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
    given = extractor(waveform[0], sampling_rate=16_000, max_length=1280, return_tensors="pt")
    logits = model(**given, decoder_input_ids=tokens).logits[0, -1]
    calls = [
        call_of("input_features", (waveform,), given.input_features),
        call_of("encode", (given.input_features,), torch.tensor([4])),
        call_of("expect", (torch.tensor([1, 9]),), torch.tensor([8])),
        call_of("forward", (tokens, torch.tensor([0])), logits.argmax()[None]),
        call_of("logits", (), logits),
    ]
    write_calls(path, calls, _TOLERANCES["fp32"])


@stored
def chat(path: Path) -> None:
    """Made by the command, so it carries a tokenizer, a template and settings."""
    from tests.saved_models import save_llama
    from vkdelegate.cli import main

    with tempfile.TemporaryDirectory() as folder:
        model = save_llama(folder, do_sample=True, top_k=3, max_new_tokens=12, min_length=2)
        assert main(["export", folder, "-o", str(path), "--context", "64"]) == 0
    inputs = torch.tensor([[1, 75, 76]]), torch.tensor([0])
    logits = model(inputs[0]).logits[0, -1]
    calls = [call_of("forward", inputs, logits.argmax()[None]), call_of("logits", (), logits)]
    write_calls(path, calls, _TOLERANCES["fp32"])


@stored
def executorch_vulkan(path: Path) -> None:
    """Written by ExecuTorch's own backend: several delegates, with CPU operators between them."""
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    def classify(self: Any, x: Tensor) -> Any:
        features = F.max_pool2d(self.convolve(x).relu(), 2).flatten(1).cumsum(1)
        return self.linear(self.norm(features)).softmax(1) * 2

    layers = {"convolve": nn.Conv2d(2, 4, 3), "norm": nn.LayerNorm(16), "linear": nn.Linear(16, 4)}
    model, inputs = Wrap(classify, **layers).requires_grad_(False), (torch.randn(1, 2, 6, 6),)
    program = torch.export.export(model, inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)
    write_calls(path, [call_of("forward", inputs, model(*inputs))], _TOLERANCES["fp32"])


@stored
def native_state(path: Path) -> None:
    state(path, native=True)


@stored
def native_external_weights(path: Path) -> None:
    convolutions(path, native=["baseline"], external_weights=True)


@stored
def native_dynamic_fp16(path: Path) -> None:
    dynamic_fp16(path, native=["common"], native_sizes={"batch": [1, 2], "length": [7, 12]})


@stored
def native_causal(path: Path) -> None:
    causal(path, native=["common"], native_sizes=[3])


@stored
def native_draws(path: Path) -> None:
    """Its answers are the same for every seed."""
    model = Wrap(lambda self, certain: torch.bernoulli(certain))
    store(path, model, [(torch.eye(3),)], native=["baseline"])


@stored
def native_sizes_from_data(path: Path) -> None:
    def keep(self: Any, x: Tensor) -> Any:
        rows = x[x[:, 0] > 0]
        most = x.argmax().item()
        torch._check(most < 12)
        return rows.T * most

    x = torch.randn(4, 3)
    store(path, Wrap(keep), [(x,), (-x.abs(),)], native=["baseline"])


def main() -> None:
    for name, make in _MAKERS.items():
        path = FOLDER / f"v{VERSION}" / f"{name}.pte"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            with torch.no_grad():
                make(path)
            print(f"Wrote {path}")


if __name__ == "__main__":
    main()
