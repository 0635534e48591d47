"""Times language models beside llama.cpp and PyTorch CUDA graphs, where those are installed.

python -m benchmarks.generative prepare FOLDER     export, and work out expected values
python -m benchmarks.generative measure FOLDER     check each result, then time it
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, pairwise
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import vkdelegate
from benchmarks import decoder_peers, results
from benchmarks.decoders import DECODERS, Decoder, round_weights
from benchmarks.phases import parser_for
from benchmarks.timing import median_milliseconds, require_close
from vkdelegate.api.inspector import Inspector

_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "seed": 0}
_REFERENCE_PART = 512  # tokens. All at once, float32 scores would take tens of gigabytes.
_ANSWERS = 5  # that are timed, after a first one
_TOLERANCES = {"fp16": 1e-2, "fast": 5e-2}


def _checked_lengths(decoder: Decoder) -> list[int]:
    """Each prompt, and one step after it."""
    return [each + step for each in (decoder.short_prompt, decoder.long_prompt) for step in (0, 1)]


def prepare(decoder: Decoder, stem: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    model, start = decoder.build(), perf_counter()
    names = "context", "precision", "quantize", "conversations"
    options = {name: getattr(decoder, name) for name in names}
    vkdelegate.export_causal_lm(model, stem.with_suffix(".pte"), **options)
    seconds = perf_counter() - start
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if decoder.quantize:
        round_weights(model, decoder.quantize)  # on the CPU, or some scales differ from the file's
    model.to(device)
    tokens = torch.randint(decoder.vocabulary, (1, decoder.long_prompt + 1))
    checked, cache, logits = _checked_lengths(decoder), None, []
    ends = sorted({*checked, *range(0, decoder.long_prompt, _REFERENCE_PART)})
    with torch.no_grad():
        for first, end in pairwise(ends):
            part = model(tokens[:, first:end].to(device), past_key_values=cache, logits_to_keep=1)
            cache = part.past_key_values
            logits += [part.logits[0, 0].cpu().numpy()] * (end in checked)
    np.savez(stem, tokens=tokens.numpy(), logits=logits, export_seconds=seconds)


def check(decoder: Decoder, model: vkdelegate.Model, arrays: Any) -> float:
    tokens, logits, found = arrays["tokens"], model.method("logits"), []
    for length in (decoder.short_prompt, decoder.long_prompt):
        next(vkdelegate.generate(model, tokens[:, :length], 1))
        found.append(logits())
        model(tokens[:, length : length + 1], np.array([length]))
        found.append(logits())
    return require_close(decoder.name, found, arrays["logits"], _TOLERANCES[decoder.precision])


def check_together(decoder: Decoder, model: vkdelegate.Model, arrays: Any) -> float:
    """One step of all the conversations, of which every other has read the long prompt."""
    tokens, slots = arrays["tokens"][0], np.arange(decoder.conversations)
    starts = np.where(slots % 2, decoder.long_prompt, decoder.short_prompt)
    for slot, start in zip(slots, starts):
        model(tokens[None, :start], np.array([0]), np.array([slot]))
    model(tokens[starts, None], starts, slots)
    found, expected = model.method("logits")(slots), arrays["logits"][1 + slots % 2 * 2]
    return require_close(decoder.name, list(found), expected, _TOLERANCES[decoder.precision])


def decoding_rate(model: vkdelegate.Model, prompts: Any, count: int, **sampling: Any) -> float:
    """Of all the prompts' answers together."""

    def seconds() -> float:
        steps = zip(*(vkdelegate.generate(model, each, count + 1, **sampling) for each in prompts))
        next(steps)
        start = perf_counter()
        assert len(list(steps)) == count
        return perf_counter() - start

    seconds()
    return len(prompts) * count / float(np.median([seconds() for _ in range(_ANSWERS)]))


def print_profile(model: vkdelegate.Model, tokens: Any, start: int, *slots: Any) -> None:
    """The time of each dispatch of one call when it runs alone, by kernel and size."""
    with Inspector(model).watching() as calls:
        model(tokens, np.full(len(tokens), start), *slots)
    (call,) = calls
    times = defaultdict(list)
    for node, (_, seconds) in zip(call.compute_graph().nodes, call.profile(), strict=True):
        sizes = [f"{info.name}={info.value}" for info in node.step.push if info.name in ("n", "k")]
        times[" ".join([node.kernel, *sizes])].append(seconds * 1e6)
    print(f" {tokens.size} tokens after {start}:")
    for kernel, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"  {sum(each):9.1f} us = {len(each):3} x {np.mean(each):7.1f}  {kernel}")


def measure(decoder: Decoder, stem: Path, with_profile: bool) -> results.Row:
    """Rates are in tokens a second."""
    arrays = np.load(stem.with_suffix(".npz"))
    short, long = (arrays["tokens"][:, :n] for n in (decoder.short_prompt, decoder.long_prompt))
    features = {} if decoder.matrix_units else {"VKDELEGATE_FEATURES": "portable"}
    with patch.dict(os.environ, features), vkdelegate.load(stem.with_suffix(".pte")) as model:
        row = {"name": decoder.name, "device": model.device, "error": check(decoder, model, arrays)}
        unlike = cycle([long, long[:, ::-1]])  # or the cache would hold the prompt already
        reading = median_milliseconds(lambda: next(vkdelegate.generate(model, next(unlike), 1)))
        rates = {
            "prompt": decoder.long_prompt * 1e3 / reading,
            "decode": decoding_rate(model, short, decoder.answer),
            "sampled": decoding_rate(model, short, decoder.answer, **_SAMPLING),
            "late_decode": decoding_rate(model, long, decoder.answer),
        }
        if with_profile:
            print_profile(model, short[:, :1], decoder.short_prompt)
            print_profile(model, long[:, :512], decoder.long_prompt // 2)
    return row | {"export_seconds": float(arrays["export_seconds"]), "vkdelegate": rates}


def measure_together(decoder: Decoder, stem: Path, with_profile: bool) -> results.Row:
    """One conversation, and then all that the same file holds, each at its own position."""
    arrays, slots = np.load(stem.with_suffix(".npz")), np.arange(decoder.conversations)
    prompts = [arrays["tokens"][0, slot : decoder.short_prompt + 2 * slot] for slot in slots]
    with vkdelegate.load(stem.with_suffix(".pte")) as model:
        row = {"name": decoder.name, "device": model.device, "conversations": len(slots)}
        row["error"] = check_together(decoder, model, arrays)
        row["alone"] = decoding_rate(model, prompts[:1], decoder.answer)
        row["together"] = decoding_rate(model, prompts, decoder.answer)
        row["sampled"] = decoding_rate(model, prompts, decoder.answer, **_SAMPLING)
        if with_profile:
            print_profile(model, slots[:, None], decoder.short_prompt, slots)
    return row


def measure_peers(decoder: Decoder, stem: Path) -> results.Row:
    row = {}
    if decoder_peers.has_llama_cpp():
        row["llama.cpp"] = decoder_peers.time_llama_cpp(decoder, stem.with_suffix(".gguf"))
    if torch.cuda.is_available() and not decoder.quantize and not decoder.experts:
        row["cuda_graph"] = decoder_peers.time_cuda(decoder)
    return row


def main() -> None:
    parser = parser_for(__doc__, DECODERS)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    parser.add_argument("--profile", action="store_true", help="print GPU time by kernel")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    chosen = {
        options.folder / key: DECODERS[key].shrunk() if options.small else DECODERS[key]
        for key in options.only
    }

    if options.phase == "prepare":
        options.folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(max((os.cpu_count() or 1) // 2, 1), get_context("spawn")) as pool:
            threads = max((os.cpu_count() or 1) // len(chosen), 4)
            jobs = [pool.submit(prepare, each, stem, threads) for stem, each in chosen.items()]
            if options.peers and decoder_peers.has_llama_cpp():
                for stem, each in chosen.items():
                    if each.conversations == 1:
                        decoder_peers.write_gguf(each, stem.with_suffix(".gguf"))
            for job in jobs:
                job.result()
        return
    sections: dict[str, list[results.Row]] = defaultdict(list)
    for stem, decoder in chosen.items():
        is_one = decoder.conversations == 1
        rows = sections[section := "language" if is_one else "conversations"]
        try:
            rows.append((measure if is_one else measure_together)(decoder, stem, options.profile))
            rows[-1] |= measure_peers(decoder, stem) if options.peers and is_one else {}
            print(rows[-1], flush=True)
        except (SystemExit, OSError, RuntimeError, vkdelegate.Error) as failure:
            print(f"{decoder.name} failed: {failure}", file=sys.stderr)
        results.save(options.json, section, rows)
    if sum(map(len, sections.values())) < len(chosen):
        raise SystemExit("Some models failed.")


if __name__ == "__main__":
    main()
