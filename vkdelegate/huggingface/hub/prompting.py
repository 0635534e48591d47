"""Tries the torch-free way to a prompt against a model's own processor."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from vkdelegate.huggingface.hub.samples import TEXT, picture, tokenizer_of
from vkdelegate.text.carried import DESCRIPTION
from vkdelegate.text.pictures import PictureSteps
from vkdelegate.text.prompts import Prompts, in_parts
from vkdelegate.text.tokenizer import VOCABULARY

_MESSAGES = [{"role": "user", "content": TEXT}]
_SHAPES = (320, 240), (201, 555), (20, 20)
_LEVELS = 3  # of 255: torchvision and Pillow round differently as they resize


def describe_prompts(
    processor: Any, files: Mapping[str, bytes], has_encoder: bool
) -> dict[str, Any]:
    """What `Prompts` needs beside transformers' own files."""
    if VOCABULARY not in files:
        _warn(f"The model has no {VOCABULARY}, so `vkdelegate generate` cannot use the file.")
        return {}
    is_composite = processor is not tokenizer_of(processor)
    found: dict[str, Any] = {"template_has_parts": is_composite and bool(processor.chat_template)}
    if not hasattr(processor, "image_processor"):
        return found
    try:
        with_picture = found | {"picture": asdict(_picture_steps(processor, has_encoder))}
        prompts = Prompts({**files, DESCRIPTION: json.dumps(with_picture).encode()})
        _compare(prompts, processor, has_encoder)
    except Exception as error:  # processors differ in every way
        _warn(f"`vkdelegate generate` cannot prepare pictures as this model does: {error}")
        return found
    return with_picture


def _picture_steps(processor: Any, has_encoder: bool) -> PictureSteps:
    own = json.loads(processor.image_processor.to_json_string())
    scale = own["rescale_factor"] if own.get("do_rescale") else 1
    mean, spread = (own["image_mean"], own["image_std"]) if own.get("do_normalize") else (0, 1)
    mean, spread = np.broadcast_to(mean, 3), np.broadcast_to(spread, 3)
    steps = {
        "size": {name: size for name, size in own["size"].items() if size},
        "resample": own["resample"],
        "crop": own["crop_size"] if own.get("do_center_crop") else None,
        "scale": (scale / spread).tolist(),
        "shift": (-mean / spread).tolist(),
    }
    if not has_encoder:
        text = steps["placeholder"] = str(processor.image_token)
        made = processor(text=[text], images=[picture(*_SHAPES[0])], add_special_tokens=False)
        steps["tokens"] = np.ravel(made["input_ids"]).tolist()
    return PictureSteps(**steps)


def _compare(prompts: Prompts, processor: Any, has_encoder: bool) -> None:
    steps = prompts.picture_steps
    for image in (picture(*shape) for shape in _SHAPES):
        made = dict(processor.image_processor(images=[image], return_tensors="np"))
        if others := made.keys() - {"pixel_values"}:
            raise ValueError(f"its processor also makes {min(others)}.")
        ours, theirs = steps.pixel_values(image), made["pixel_values"]
        if ours.shape != theirs.shape or abs(ours - theirs).max() > _LEVELS * max(steps.scale):
            raise ValueError("its processor does more than resize, crop and normalize.")
        if not has_encoder and _our_prompt(prompts) != _their_prompt(processor, image):
            raise ValueError("its processor puts them into the text in another way.")


def _our_prompt(prompts: Prompts) -> list[int]:
    if prompts.tokenizer.template is None:
        return prompts.of_text(TEXT, has_picture=True)
    return prompts.of_conversation(_MESSAGES, has_picture=True)


def _their_prompt(processor: Any, image: Any) -> Any:
    if processor.chat_template is None:
        made = processor(text=[f"{processor.image_token}{TEXT}"], images=[image])
    else:
        messages = in_parts(_MESSAGES, {"type": "image", "image": image})
        made = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True
        )
    return np.ravel(made["input_ids"]).tolist()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
