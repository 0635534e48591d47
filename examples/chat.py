"""Streams a language model's answer from the GPU.

python examples/chat.py "Why is the sky blue?"
python examples/chat.py "Write a limerick." --temperature 0.8 --top-p 0.9 --file smollm2.pte
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import vkdelegate

CONTEXT = 1024


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp16")
    parser.add_argument("--quantize", choices=["int8", "int4", "mxfp4"])
    parser.add_argument("--file", type=Path, help="keep the export here; if it exists, just run it")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="0 takes the likeliest token"
    )
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float)
    parser.add_argument("--repetition-penalty", type=float, default=1.0)
    parser.add_argument("--seed", type=int)
    return parser.parse_args()


def answer(options: argparse.Namespace, path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": options.question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    else:
        prompt = tokenizer(options.question).input_ids
    if len(prompt) >= CONTEXT:
        sys.exit(f"The question has {len(prompt)} tokens, and the context holds {CONTEXT}.")

    if not path.exists():
        print(f"Exporting {options.model}...", file=sys.stderr)
        vkdelegate.export_causal_lm(
            AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
            path,
            context=CONTEXT,
            precision=options.precision,
            quantize=options.quantize,
        )

    with vkdelegate.load(path) as model:
        streamer, times = TextStreamer(tokenizer), []
        for token in vkdelegate.generate(
            model,
            prompt,
            min(options.max_tokens, CONTEXT - len(prompt)),
            stop=tokenizer.eos_token_id,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            seed=options.seed,
        ):
            streamer.put(torch.tensor([token]))
            times.append(time.perf_counter())
        streamer.end()
        if len(times) > 2:  # the first two tokens wait for their shaders to compile
            rate = (len(times) - 2) / (times[-1] - times[1])
            print(f"{rate:.1f} tokens/s on {model.device}", file=sys.stderr)


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        try:
            answer(options, options.file or Path(folder, "model.pte"))
        except vkdelegate.Error as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
