"""Times Whisper-base, with seeded weights in fp16, beside transformers in CUDA graphs.

python -m benchmarks.speech prepare FOLDER     export, and work out expected values
python -m benchmarks.speech measure FOLDER     check each result, then time it
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

import vkdelegate
from benchmarks import results
from benchmarks.generative import decoding_rate, print_profile
from benchmarks.peers import as_cuda_graph, as_if_eager
from benchmarks.phases import parser_for
from benchmarks.timing import TOLERANCES, median_milliseconds, require_close

_NAME = "Whisper-base"
_PROMPT = [50258, 50259, 50359, 50363]  # transcribe English, without timestamps
_STEP = 440  # any token
_SUPPRESSED = [*range(1, 9000, 100), 50358]  # as many as in the real model


def build(small: bool) -> Any:
    torch.manual_seed(0)
    width, layers, heads = (64, 1, 1) if small else (512, 6, 8)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": sizes[name] for name in sizes for side in ("encoder", "decoder")}
    config = transformers.WhisperConfig(
        d_model=width, max_source_positions=50 if small else 1500, **both
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.update(suppress_tokens=_SUPPRESSED, begin_suppress_tokens=[220, 50257])
    return model


def prepare(stem: Path, small: bool) -> None:
    model, start = build(small), perf_counter()
    vkdelegate.export_seq2seq_lm(model, stem.with_suffix(".pte"), precision="fp16")
    seconds = perf_counter() - start
    samples = 320 * model.config.max_source_positions
    waveform = np.random.default_rng(0).standard_normal(samples, np.float32) / 8
    extractor = transformers.WhisperFeatureExtractor()
    features = extractor(waveform, sampling_rate=16_000, max_length=samples, return_tensors="pt")
    with torch.no_grad():
        logits = model(**features, decoder_input_ids=torch.tensor([[*_PROMPT, _STEP]])).logits
    arrays = {"waveform": waveform, "features": features.input_features, "logits": logits[0, -1]}
    np.savez(stem, export_seconds=seconds, **arrays)


def measure(stem: Path, count: int, with_profile: bool) -> results.Row:
    """Rates are in tokens a second."""
    arrays = dict(np.load(stem.with_suffix(".npz")))
    inputs, step = {"input_features": arrays["features"]}, np.array([[_STEP]])
    with vkdelegate.load(stem.with_suffix(".pte")) as model:
        next(vkdelegate.generate(model, _PROMPT, 2, inputs={"waveform": arrays["waveform"]}))
        model(step, np.array([len(_PROMPT)]))
        found, expected = (
            np.delete(each, _SUPPRESSED) for each in (model.method("logits")(), arrays["logits"])
        )
        error = require_close(_NAME, found, expected, TOLERANCES["fp16"])
        front_end, encode = model.method("input_features"), model.method("encode")
        figures = {
            "front_end_ms": median_milliseconds(
                lambda: front_end(waveform=arrays["waveform"][None])
            ),
            "encode_ms": median_milliseconds(lambda: encode(**inputs)),
            "decode": decoding_rate(model, [_PROMPT], count, inputs=inputs),
            "sampled": decoding_rate(
                model, [_PROMPT], count, inputs=inputs, temperature=0.7, seed=0
            ),
        }
        if with_profile:
            print_profile(model, step, len(_PROMPT) + count // 2)
        row = {"name": _NAME, "device": model.device, "error": error, "vkdelegate": figures}
    return row | {"export_seconds": float(arrays["export_seconds"])}


def time_transformers(
    model: Any, arrays: Any, count: int, capture: Callable[[Any], Callable[[], object]]
) -> dict[str, float]:
    """With a static cache that is no longer than it must be, and no tokens to suppress."""
    features = torch.tensor(arrays["features"], dtype=model.dtype)
    encoded = model.get_encoder()(features)
    slots = torch.arange(len(_PROMPT) + count)
    own = transformers.StaticCache(config=model.config, max_cache_len=len(slots))
    cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
    shared = {"encoder_outputs": encoded, "past_key_values": cache}
    logits = model(decoder_input_ids=torch.tensor([_PROMPT]), **shared).logits[:, -1:].clone()
    token, position = torch.tensor([[_STEP]]), torch.tensor([[len(_PROMPT)]])

    def step() -> None:
        where = {
            "decoder_position_ids": position,
            "decoder_attention_mask": (slots <= position)[None, None],
        }
        logits.copy_(model(decoder_input_ids=token, **where, **shared).logits)
        token.copy_(logits.argmax(2))
        position.add_(1)

    def rewind() -> None:
        token.fill_(_STEP)
        position.fill_(len(_PROMPT))
        for layer in own.layers:
            layer.cumulative_length.fill_(len(_PROMPT))

    def answer() -> None:
        rewind()
        for _ in range(count):
            replay()
            token.item()

    with as_if_eager():
        replay, encode = capture(step), capture(lambda: model.get_encoder()(features))
    rewind()
    replay()
    require_close(f"{_NAME} in PyTorch", logits.float().cpu(), arrays["logits"], 2e-2)
    return {
        "encode_ms": median_milliseconds(lambda: (encode(), token.item())),
        "decode": count * 1e3 / median_milliseconds(answer),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try this script")
    parser.add_argument("--profile", action="store_true", help="print GPU time by kernel")
    options = parser.parse_args()
    stem, count = options.folder / "whisper", 4 if options.small else 128
    if options.phase == "prepare":
        options.folder.mkdir(parents=True, exist_ok=True)
        prepare(stem, options.small)
        return
    row = measure(stem, count, options.profile)
    print(row, flush=True)
    if torch.cuda.is_available():
        model, arrays = build(options.small).cuda().half(), np.load(stem.with_suffix(".npz"))
        with torch.device("cuda"), torch.no_grad():
            row["cuda_graph"] = time_transformers(model, arrays, count, as_cuda_graph)
        print(row["cuda_graph"])
    results.save(options.json, "speech", [row])


if __name__ == "__main__":
    main()
