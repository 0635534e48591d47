"""Inputs to trace and check a model with. They also show which sizes vary, and how far."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from vkdelegate.api.encoding import MASK, TOKENS
from vkdelegate.errors import ExportError

Inputs = dict[str, torch.Tensor]

TEXT = (
    "The ferry left the harbour at dawn, and by noon Maria could see the hills of Lisbon. She had "
    "never been so happy to eat a cold breakfast."
)
TYPES = "token_type_ids"
LARGEST_BATCH = 32
_LONGEST_BY_DEFAULT = 8192
_LONGEST_IF_UNLIMITED = 512
_LARGEST_SIDE = 2048  # of an image that nothing resizes
_LONGEST_SECONDS = 60


@dataclass(frozen=True)
class Samples:
    usual: list[Inputs]  # the first is traced, and all are checked
    extreme: list[Inputs]  # one row each, and too large to run


def samples(model: Any, processor: Any, context: int | None) -> Samples:
    kind = model.main_input_name
    if kind == TOKENS:
        return _texts(model, tokenizer_of(processor), context)
    if context is not None:
        raise ExportError(f"context counts tokens, but this model reads {kind}. Leave it out.")
    if kind == "pixel_values":
        return _images(model, getattr(processor, "image_processor", processor))
    if kind in ("input_values", "input_features") and processor is not None:
        return _sounds(getattr(processor, "feature_extractor", processor))
    raise ExportError(
        f"No example of {kind} can be made for this model. In Python, vkdelegate.export takes it "
        "with an example of yours."
    )


def tokenizer_of(processor: Any) -> Any:
    found = getattr(processor, "tokenizer", processor)
    return found if isinstance(found, transformers.PreTrainedTokenizerBase) else None


def example_tokens(model: Any, tokenizer: Any, count: int) -> list[int]:
    if tokenizer is not None:
        return [int(token) for token in np.resize(tokenizer(TEXT).input_ids, count)]
    config = model.config.get_text_config()
    special = [value for name, value in vars(config).items() if name.endswith("token_id")]
    plain = [token for token in range(config.vocab_size) if token not in special]
    return [int(token) for token in np.random.default_rng(0).choice(plain, count)]


def longest_text(model: Any) -> int | None:
    """The positions that the model has an encoding for, if they end."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if count is None or count < 0:
        return None
    for name, module in model.named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            return int(count - module.padding_idx - 1)  # RoBERTa counts from there
    return int(count)


def picture(width: int, height: int) -> Image.Image:
    """Smooth patches of colour, which are more like a photograph than noise is."""
    patches = np.random.default_rng([width, height]).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def sound(count: int) -> np.typing.NDArray[np.float32]:
    """A rising tone, in some noise."""
    noise = np.random.default_rng(count).standard_normal(count)
    return (0.3 * np.sin(np.arange(count) ** 1.5 / 1000) + 0.02 * noise).astype(np.float32)


def _texts(model: Any, tokenizer: Any, context: int | None) -> Samples:
    limit = longest_text(model)
    if context is None:
        context = min(limit or _LONGEST_IF_UNLIMITED, _LONGEST_BY_DEFAULT)
    if type(context) is not int or not 2 <= context <= (limit or context):
        allowed = f"from 2 to {limit}" if limit else "of at least 2"
        raise ExportError(f"context must be an integer {allowed}, not {context!r}.")
    if tokenizer is not None:
        names = {TOKENS, MASK, *tokenizer(TEXT)}
    else:
        names = {TOKENS, MASK} | ({TYPES} if getattr(model.config, "type_vocab_size", 0) else set())

    def batch(rows: int, length: int) -> Inputs:
        length = min(length, context)
        tokens = torch.tensor(example_tokens(model, tokenizer, rows * length)).view(rows, length)
        if (
            last := getattr(model.config, "eos_token_id", None)
        ) and model.config.is_encoder_decoder:
            tokens[tokens == last] = last + 1  # BART classifies by it, and wants one in each row
            tokens[:, -1] = last
        mask, types = torch.ones_like(tokens), torch.zeros_like(tokens)
        mask[1:2, length // 2 + 1 :] = 0
        types[:, length // 2 :] = getattr(model.config, "type_vocab_size", 0) > 1
        return {n: v for n, v in {TOKENS: tokens, MASK: mask, TYPES: types}.items() if n in names}

    return Samples([batch(3, 13), batch(1, 5), batch(2, 22)], [batch(1, 1), batch(1, context)])


def _images(model: Any, processor: Any) -> Samples:
    given = getattr(model.config, "image_size", None) or 224
    height, width = given if isinstance(given, list | tuple) else (given, given)
    has_mask = "pixel_mask" in inspect.signature(model.forward).parameters

    def batch(*sizes: tuple[int, int]) -> Inputs:
        images = [picture(*size) for size in sizes]
        if processor is not None:
            made = processor(images=images, return_tensors="pt")
            return {name: each for name, each in made.items() if isinstance(each, torch.Tensor)}
        values = torch.tensor(np.array(images) / 128 - 1).float().permute(0, 3, 1, 2)
        values = values[:, torch.arange(getattr(model.config, "num_channels", 3)) % 3]
        mask = {"pixel_mask": torch.ones_like(values[:, 0]).long()} if has_mask else {}
        return {"pixel_values": values.contiguous()} | mask

    narrow = _LARGEST_SIDE // 4
    extreme = [batch((_LARGEST_SIDE, narrow)), batch((narrow, _LARGEST_SIDE))]
    if processor is None:  # then only the configuration's size is sure to work
        return Samples([batch(*[(width, height)] * 2), batch((width, height))], extreme)
    return Samples([batch((320, 240), (320, 240)), batch((250, 300))], extreme)


def _sounds(extractor: Any) -> Samples:
    rate = extractor.sampling_rate

    def batch(rows: int, seconds: float) -> Inputs:
        clips = np.split(sound(rows * int(seconds * rate)), rows)
        return dict(extractor(clips, sampling_rate=rate, return_tensors="pt"))

    return Samples([batch(2, 1), batch(1, 0.7)], [batch(1, _LONGEST_SECONDS)])
