"""A language model's perplexity in each precision, and its KL divergence from float32.

python -m benchmarks.perplexity
python -m benchmarks.perplexity int4 --text FILE
python -m benchmarks.perplexity greedy     compare 64 greedy tokens in fp32 with transformers'
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from transformers import AutoModelForCausalLM, AutoTokenizer

import vkdelegate
from benchmarks.decoders import round_weights
from benchmarks.timing import require_close

TEXT = (
    "A river begins as rain or melting snow on high ground. At first the water runs in thin "
    "streams, which join one another as they descend, until a single channel carries the drainage "
    "of a whole valley. In the mountains the current is fast enough to roll stones along the bed, "
    "and over thousands of years it cuts a narrow gorge. Lower down, where the land is almost "
    "flat, the river slows and drops the sand and mud that it has been carrying. It swings from "
    "side to side in wide bends, and after heavy storms it spills over its banks and leaves a "
    "fresh layer of soil on the fields. For this reason people have always settled near rivers, "
    "in spite of the danger of floods. The first cities depended on them for drinking water, for "
    "watering crops, and for moving grain and timber by boat. Later, mills used the current to "
    "grind flour and to weave cloth, and today large dams turn it into electricity. Each of these "
    "uses has a cost. A dam stops fish from swimming upstream to breed, and it traps the sediment "
    "that would otherwise rebuild the coast."
)
MOST_TOKENS = 2048
QUESTION, GREEDY_TOKENS = "Explain how a rainbow forms, step by step.", 64
# The precision, the quantization, and how far the logits may be from the reference's.
VARIANTS = {
    "fp32": ("fp32", None, 1e-4),
    "fp16": ("fp16", None, 1e-2),
    "int8": ("fp16", "int8", 1e-2),
    "int5": ("fp16", "int5", 1e-2),
    "int4": ("fp16", "int4", 1e-2),
    "int4-only": ("fp16", "int4-only", 1e-2),
    "mxfp4": ("fp16", "mxfp4", 1e-2),
    "fast": ("fast", None, 2e-2),
    "fast-int8": ("fast", "int8", 5e-2),
    "fast-int4": ("fast", "int4", 5e-2),
}


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, use_cache=False).logits[0]


def perplexity(logits: torch.Tensor, tokens: torch.Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1], tokens[0, 1:]).exp())


def divergence(logits: torch.Tensor, exact: torch.Tensor) -> float:
    pair = logits.log_softmax(1), exact.log_softmax(1)
    return float(torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True))


def compare_perplexities(name: str, variants: list[str], text: str) -> None:
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    tokens = tokens[:, :MOST_TOKENS]
    exact = Logits(name)(tokens)
    print(f"{tokens.shape[1]} tokens")
    print("| Weights | File, MB | Perplexity | In PyTorch | KL divergence | Error |")
    # Tracing is the slow part of exporting, so the variants share it.
    whole = [torch.ops.aten.linear.default, torch.ops.aten.scaled_dot_product_attention.default]
    config = EdgeCompileConfig(preserve_ops=whole, _check_ir_validity=False)
    edge = to_edge(torch.export.export(Logits(name), (tokens,)), compile_config=config)
    constants = dict(edge.exported_program().constants)
    for variant in variants:
        edge.exported_program().constants.update(constants)  # lowering takes them away
        precision, scheme, tolerance = VARIANTS[variant]
        partitioner = vkdelegate.VulkanPartitioner(precision=precision, quantize=scheme)
        program = bytes(edge.to_backend(partitioner).to_executorch().buffer)
        with vkdelegate.load(program) as loaded:
            found = loaded(tokens)
        model = Logits(name)
        if scheme:
            round_weights(model, scheme)
        expected = model(tokens)
        error = require_close(variant, found, expected, tolerance)
        figures = " | ".join(f"{perplexity(each, tokens):.2f}" for each in (found, expected))
        figures += f" | {divergence(found, exact):.3f}"
        print(f"| {variant} | {len(program) / 1e6:.0f} | {figures} | {error:.1e} |", flush=True)


def compare_greedy_tokens(name: str) -> None:
    model, tokenizer = Logits(name).model, AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)  # or the end of each message is taken for padding
    answer = model.generate(
        tokens, attention_mask=mask, max_new_tokens=GREEDY_TOKENS, do_sample=False, eos_token_id=[]
    )
    expected = answer[0, len(prompt) :].tolist()
    with vkdelegate.load(vkdelegate.export_causal_lm(model)) as loaded:
        found = list(vkdelegate.generate(loaded, prompt, GREEDY_TOKENS))
    if found != expected:
        raise SystemExit(f"The tokens differ:\n{found}\n{expected}")
    print(f"{len(found)} greedy tokens are transformers' own: {tokenizer.decode(found)!r}")


def main() -> None:
    choices = ["greedy", *VARIANTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="|".join(choices), default=choices)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help=f"its first {MOST_TOKENS} tokens are read")
    options = parser.parse_args()
    if unknown := set(options.only) - set(choices):
        parser.error(f"{unknown.pop()} is not one of {', '.join(choices)}")
    with torch.no_grad():
        if "greedy" in options.only:
            compare_greedy_tokens(options.model)
        if variants := [each for each in options.only if each in VARIANTS]:
            text = options.text.read_text("utf-8-sig") if options.text else TEXT
            compare_perplexities(options.model, variants, text)


if __name__ == "__main__":
    main()
