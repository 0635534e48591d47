"""Times language models in llama.cpp with Vulkan and in CUDA graphs, in tokens a second."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.decoders import Decoder
from benchmarks.peers import as_cuda_graph, as_if_eager
from benchmarks.timing import median_milliseconds, require_close

_NO_MATRIX_UNITS = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
_POOL_ROWS = 509  # a prime, so that no two experts are alike


def has_llama_cpp() -> bool:
    return shutil.which("llama-bench") is not None


def write_gguf(decoder: Decoder, path: Path) -> None:
    """A file of the same shape. Its rows repeat, since only its speed is measured."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(decoder.layers)
    writer.add_context_length(decoder.context)
    writer.add_embedding_length(decoder.width)
    writer.add_feed_forward_length(decoder.mlp_width)
    writer.add_head_count(decoder.heads)
    writer.add_head_count_kv(decoder.key_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(decoder.vocabulary)
    writer.add_tokenizer_model("none")
    if decoder.experts:
        writer.add_expert_count(decoder.experts)
        writer.add_expert_used_count(2)
    random, types = np.random.default_rng(0), gguf.GGMLQuantizationType
    for name, shape in _tensors(decoder):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        kind = types.F32 if "inp" in name else types.Q4_0 if decoder.quantize else types.F16
        pool = gguf.quantize(random.standard_normal((_POOL_ROWS, shape[-1]), np.float32) / 50, kind)
        rows = np.resize(pool, (*shape[:-1], pool.shape[-1]))
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(decoder: Decoder) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = decoder.width, decoder.mlp_width
    keys = width // decoder.heads * decoder.key_heads
    stack, suffix = ((decoder.experts,), "_exps") if decoder.experts else ((), "")
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, inner, width),
        f"ffn_up{suffix}": (*stack, inner, width),
        f"ffn_down{suffix}": (*stack, width, inner),
    }
    if decoder.experts:
        layer["ffn_gate_inp"] = decoder.experts, width
    yield "output_norm", (width,)
    for name in ["token_embd"] if decoder.is_tied else ["token_embd", "output"]:
        yield name, (decoder.vocabulary, width)
    for number in range(decoder.layers):
        yield from ((f"blk.{number}.{name}", shape) for name, shape in layer.items())


def time_llama_cpp(decoder: Decoder, path: Path) -> dict[str, float]:
    """The best of each test's repeats. The prompt comes first, and warms the GPU."""

    def rates(*options: object) -> list[float]:
        command = ["llama-bench", "-m", path, "-ngl", 99, "-fa", 1, "-r", 4, "-o", "json", *options]
        environment = os.environ | ({} if decoder.matrix_units else _NO_MATRIX_UNITS)
        done = subprocess.run(list(map(str, command)), env=environment, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode()[-500:])
        return [max(test["samples_ts"]) for test in json.loads(done.stdout)]

    prompt, decode = rates("-p", decoder.long_prompt, "-n", decoder.answer)
    (late_decode,) = rates("-p", 0, "-n", decoder.answer, "-d", decoder.long_prompt)
    return {"decode": decode, "late_decode": late_decode, "prompt": prompt}


def time_cuda(decoder: Decoder) -> dict[str, float]:
    """transformers' own model, with dense fp16 weights."""
    with torch.device("cuda"), torch.no_grad():
        model = decoder.build().half()
        prompt, token = torch.randint(decoder.vocabulary, (1, decoder.long_prompt)), torch.tensor(0)
        with as_if_eager():
            read = as_cuda_graph(
                lambda: token.copy_(model(prompt, logits_to_keep=1).logits.argmax())
            )
        milliseconds = median_milliseconds(lambda: (read(), token.item()))
        decode = _decoding_rate(decoder, model, prompt[:, : decoder.short_prompt])
    return {"decode": decode, "prompt": decoder.long_prompt * 1e3 / milliseconds}


def _decoding_rate(decoder: Decoder, model: torch.nn.Module, prompt: torch.Tensor) -> float:
    """With a static cache that is no longer than it must be."""
    from transformers import StaticCache

    length = decoder.short_prompt
    slots = torch.arange(length + decoder.answer)
    cache = StaticCache(config=model.config, max_cache_len=len(slots))
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(2)
    first, position = token.clone(), slots[length].clone().view(1, 1)
    logits = model(torch.cat([prompt, first], 1), use_cache=False).logits[:, -1:]
    expected = logits.float().cpu()

    def step() -> None:
        mask = (slots <= position)[None, None]
        logits.copy_(model(token, mask, position, past_key_values=cache).logits)
        token.copy_(logits.argmax(2))
        position.add_(1)

    def rewind() -> None:
        token.copy_(first)
        position.fill_(length)
        for layer in cache.layers:
            layer.cumulative_length.fill_(length)

    def answer() -> None:
        rewind()
        for _ in range(decoder.answer):
            replay()
            token.item()

    replay = as_cuda_graph(step)
    rewind()
    replay()
    require_close(f"{decoder.name} in PyTorch", logits.float().cpu(), expected, 2e-2)
    return decoder.answer * 1e3 / median_milliseconds(answer)
