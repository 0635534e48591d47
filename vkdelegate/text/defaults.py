"""What a model's generation_config.json means for `generate`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50}  # as in transformers
# The settings that `generate` lacks, with the values at which they do nothing.
LACKING: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": [],
    "stop_strings": [],
}
# The file of an encoder-decoder model applies these by itself.
_LACKING_WITHOUT_ENCODER: dict[str, Any] = {
    "bad_words_ids": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}


def sampling(config: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Options for `generate`. To choose any setting of sampling is to ask for sampling."""
    names = ["repetition_penalty", "seed"]
    if config.get("do_sample") or chosen.keys() & SAMPLING:
        names += SAMPLING
    settings = {**_WHEN_SAMPLING, **config, **chosen}
    return {name: settings[name] for name in names if name in settings}


def most_tokens(config: Mapping[str, Any], prompt_length: int) -> int | None:
    """How long the configuration lets an answer be. A limit that the prompt passes is none."""
    if isinstance(count := config.get("max_new_tokens"), int):
        return count
    total = config.get("max_length")
    return total - prompt_length if isinstance(total, int) and total > prompt_length else None


def unapplied(config: Mapping[str, Any], has_encoder: bool) -> list[str]:
    """The settings for which transformers would give another text."""
    lacking = LACKING if has_encoder else LACKING | _LACKING_WITHOUT_ENCODER
    return [f"{n}={config[n]}" for n, idle in lacking.items() if config.get(n, idle) != idle]
