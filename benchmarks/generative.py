"""Times language models and MXFP4 products beside PyTorch CUDA graphs, on seeded weights.

python -m benchmarks.generative prepare FOLDER     export, and work out expected values; no GPU
python -m benchmarks.generative measure FOLDER     check each result, then time it
"""

from __future__ import annotations

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

import vkdelegate
from benchmarks.peers import as_if_eager
from benchmarks.timing import median_milliseconds, require_close
from vkdelegate.api.generation import _MOST_TOKENS_AT_ONCE
from vkdelegate.api.inspector import Inspector

PROMPT, ANSWER, LONG_PROMPT = 32, 128, 1000  # tokens
CHECKED_COLUMNS = 256


def round_weights(model: torch.nn.Module, scheme: str) -> None:
    """Makes `model` the dequantized reference of an export with `quantize=scheme`."""
    from vkdelegate.backend import mxfp4, quantization

    for weight in model.parameters():
        rows = weight.data.view(-1, weight.shape[-1])
        if weight.dim() > 1 and (matrix := quantization.quantize(rows, scheme)):
            codes, scales = matrix.codes.tensor, matrix.scales.tensor
            if scheme == "mxfp4":
                rows.copy_(mxfp4.decode(codes, scales))
            else:
                rows.copy_((codes.view(*scales.shape, -1) * scales[..., None]).flatten(1))


def as_cuda_graph(step: Callable[[], object]) -> Callable[[], object]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@dataclass(frozen=True)
class Decoding:
    """A Llama that answers a prompt greedily. Each token comes back to the host."""

    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    vocabulary: int
    quantize: str | None = None
    checked_tokens: ClassVar[int] = PROMPT + ANSWER

    def shrunk(self) -> Decoding:
        return replace(
            self, layers=2, width=128, mlp_width=256, heads=2, key_heads=1, vocabulary=512
        )

    def build(self) -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        config = LlamaConfig(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            vocab_size=self.vocabulary,
            tie_word_embeddings=True,
        )
        return LlamaForCausalLM(config).eval()

    def prepare(self, stem: Path) -> None:
        model, program = self.build(), stem.with_suffix(".pte")
        vkdelegate.export_causal_lm(model, program, precision="fp16", quantize=self.quantize)
        if self.quantize:
            round_weights(model, self.quantize)
        tokens = torch.randint(self.vocabulary, (1, self.checked_tokens))
        kept = torch.tensor([PROMPT - 1, self.checked_tokens - 1])
        logits = model(tokens, use_cache=False, logits_to_keep=kept).logits[0]
        np.savez(stem, tokens=tokens.numpy(), logits=logits.numpy())

    def check(self, model: vkdelegate.Model, arrays: Any) -> tuple[float, list[Any]]:
        """The error after the prompt and after the last step, and that step's inputs."""
        tokens, logits = arrays["tokens"], model.method("logits")
        model(tokens[:, :PROMPT], np.array([0]))
        found = [logits()]
        for at in range(PROMPT, PROMPT + ANSWER):
            model(*(inputs := [tokens[:, at : at + 1], np.array([at])]))
        return require_close(self.name, [*found, logits()], arrays["logits"], 1e-2), inputs

    def time(self, model: vkdelegate.Model, inputs: list[Any]) -> float:
        def answer() -> None:
            token = inputs[0]
            for at in range(PROMPT, PROMPT + ANSWER):
                token = model(token, np.array([at]))[None]

        return median_milliseconds(answer) / ANSWER

    def time_pytorch(self, device: str) -> float:
        """transformers' own model and static cache, with the cache no longer than it must be."""
        from transformers import StaticCache

        with torch.device(device):
            model = self.build().half()
            prompt = torch.randint(self.vocabulary, (1, PROMPT))
            slots = torch.arange(PROMPT + ANSWER)
        cache = StaticCache(config=model.config, max_cache_len=PROMPT + ANSWER)
        token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(2)
        first, position = token.clone(), slots[PROMPT].clone().view(1, 1)
        logits = model(torch.cat([prompt, first], 1), use_cache=False).logits[:, -1:]
        expected = logits.float().cpu()

        def step() -> None:
            mask = (slots <= position)[None, None]
            logits.copy_(model(token, mask, position, past_key_values=cache).logits)
            token.copy_(logits.argmax(2))
            position.add_(1)

        def rewind() -> None:
            token.copy_(first)
            position.fill_(PROMPT)
            for layer in cache.layers:
                layer.cumulative_length.fill_(PROMPT)

        def answer() -> None:
            rewind()
            for _ in range(ANSWER):
                replay()
                token.item()

        replay = as_cuda_graph(step) if device == "cuda" else step
        rewind()
        replay()
        require_close(f"{self.name} in PyTorch", logits.float().cpu(), expected, 2e-2)
        return median_milliseconds(answer) / ANSWER


class Reading(Decoding):
    """The same Llama reads a long prompt, and gives its first token."""

    checked_tokens = LONG_PROMPT

    def check(self, model: vkdelegate.Model, arrays: Any) -> tuple[float, list[Any]]:
        tokens = arrays["tokens"]
        next(vkdelegate.generate(model, tokens, 1))
        error = require_close(self.name, model.method("logits")(), arrays["logits"][1], 1e-2)
        start = LONG_PROMPT - _MOST_TOKENS_AT_ONCE
        return error, [tokens[:, start:], np.array([start])]

    def time(self, model: vkdelegate.Model, inputs: list[Any]) -> float:
        prompt = np.resize(inputs[0], LONG_PROMPT)
        return median_milliseconds(lambda: next(vkdelegate.generate(model, prompt, 1)))

    def time_pytorch(self, device: str) -> float:
        """All at once, into a new cache."""
        with torch.device(device):
            model = self.build().half()
            prompt, token = torch.randint(self.vocabulary, (1, LONG_PROMPT)), torch.tensor(0)

        def read() -> None:
            with as_if_eager():
                token.copy_(model(prompt, logits_to_keep=1).logits.argmax())

        replay = as_cuda_graph(read) if device == "cuda" else read
        return median_milliseconds(lambda: (replay(), token.item()))


class _Mxfp4Layer(torch.nn.Module):
    def __init__(self, codes: torch.Tensor, scales: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def forward(self, *x: Any) -> Any:
        return vkdelegate.mxfp4_matmul(x if len(x) == 2 else x[0], (self.codes, self.scales))


@dataclass(frozen=True)
class Product:
    """MXFP4 weights times rows that are on the GPU. PyTorch has float16 on both sides."""

    name: str
    rows: int
    both_sides: bool
    depth: int = 16384
    columns: int = 53248

    def shrunk(self) -> Product:
        return replace(self, depth=256, columns=512)

    def prepare(self, stem: Path) -> None:
        torch.manual_seed(0)
        codes = torch.randint(256, (self.columns, self.depth // 2), dtype=torch.uint8)
        scales = torch.randint(116, 124, (self.columns, self.depth // 32), dtype=torch.uint8)
        x = torch.randn(max(self.rows, 2), self.depth).half()
        inputs = vkdelegate.quantize_mxfp4(x) if self.both_sides else (x,)
        sizes = (({0: torch.export.Dim("rows", max=4096)},) * len(inputs),)
        layer = _Mxfp4Layer(codes, scales)
        vkdelegate.export(layer, inputs, stem.with_suffix(".pte"), dynamic_shapes=sizes)
        inputs = [each[: self.rows] for each in inputs]
        picked = torch.linspace(0, self.columns - 1, CHECKED_COLUMNS).long()
        expected = _Mxfp4Layer(codes[picked], scales[picked])(*inputs)
        np.savez(stem, *(each.numpy() for each in (picked, expected, *inputs)))

    def check(self, model: vkdelegate.Model, arrays: Any) -> tuple[float, list[Any]]:
        picked, expected, *given = arrays.values()
        inputs = [model.to_device(each) for each in given]
        return require_close(self.name, model(*inputs).numpy()[:, picked], expected, 1e-3), inputs

    def time(self, model: vkdelegate.Model, inputs: list[Any]) -> float:
        return median_milliseconds(lambda: model(*inputs))

    def time_pytorch(self, device: str) -> float:
        x, weight = (
            torch.randn(count, self.depth, dtype=torch.float16, device=device)
            for count in (self.rows, self.columns)
        )
        if device != "cuda":
            return median_milliseconds(lambda: x @ weight.T)
        replay = as_cuda_graph(lambda: x @ weight.T)
        return median_milliseconds(lambda: (replay(), torch.cuda.synchronize()))


_SMOLLM2, _LLAMA = (30, 576, 1536, 9, 3, 49152), (16, 2048, 8192, 32, 8, 128256)
WORKLOADS: dict[str, Decoding | Product] = {
    "smollm2": Decoding("SmolLM2-135M decode, fp16", *_SMOLLM2),
    "llama": Decoding("Llama-3.2-1B shape decode, int4", *_LLAMA, "int4"),
    "smollm2-prompt": Reading("SmolLM2-135M prompt, fp16", *_SMOLLM2),
    "llama-prompt": Reading("Llama-3.2-1B shape prompt, int4", *_LLAMA, "int4"),
    "mxfp4-1": Product("MXFP4 linear, 1 row", 1, both_sides=False),
    "mxfp4-128": Product("MXFP4 linear, 128 rows, both sides MXFP4", 128, both_sides=True),
}


def kernel_times(model: vkdelegate.Model, inputs: list[Any]) -> dict[str, list[float]]:
    """The microseconds of each dispatch of one call when it runs alone, by kernel and size."""
    with Inspector(model).watching() as calls:
        model(*inputs)
    (call,) = calls
    times = defaultdict(list)
    for node, (_, seconds) in zip(call.compute_graph().nodes, call.profile(), strict=True):
        sizes = [f"{info.name}={info.value}" for info in node.step.push if info.name in ("n", "k")]
        times[" ".join([node.kernel, *sizes])].append(seconds * 1e6)
    return times


def prepare(workload: Decoding | Product, stem: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    with torch.no_grad():
        workload.prepare(stem)


def measure(workload: Decoding | Product, stem: Path, with_profile: bool) -> dict[str, Any]:
    with vkdelegate.load(stem.with_suffix(".pte")) as model:
        error, inputs = workload.check(model, np.load(stem.with_suffix(".npz")))
        row = {"name": workload.name, "device": model.device, "error": error}
        row["ms"] = workload.time(model, inputs)
        print(f"{workload.name}: {describe(workload, row['ms'])}, error {error:.1e}", flush=True)
        times = kernel_times(model, inputs) if with_profile else {}
    for kernel, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"  {sum(each):9.1f} us = {len(each):3} x {np.mean(each):7.1f}  {kernel}")
    return row


def describe(workload: Decoding | Product, ms: float) -> str:
    return f"{1e3 / ms:.0f} tokens/s" if type(workload) is Decoding else f"{ms:.3f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("phase", choices=["prepare", "measure"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    parser.add_argument("--profile", action="store_true", help="print GPU time by kernel")
    parser.add_argument("--peer", choices=["cuda", "cpu", "none"], default="cuda")
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()
    chosen = {
        options.folder / key: WORKLOADS[key].shrunk() if options.small else WORKLOADS[key]
        for key in options.only
    }

    if options.phase == "prepare":
        options.folder.mkdir(parents=True, exist_ok=True)
        workers = max(min((os.cpu_count() or 1) // 4, len(chosen)), 1)
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            for job in [pool.submit(prepare, each, stem, 4) for stem, each in chosen.items()]:
                job.result()
        return
    rows = [measure(each, stem, options.profile) for stem, each in chosen.items()]
    if options.peer == "cpu" or (options.peer == "cuda" and torch.cuda.is_available()):
        for row, workload in zip(rows, chosen.values()):
            with torch.no_grad():
                ms = row[f"pytorch_{options.peer}_ms"] = workload.time_pytorch(options.peer)
            print(f"{workload.name}, PyTorch {options.peer} fp16: {describe(workload, ms)}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
