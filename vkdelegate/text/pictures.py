"""Prepares a picture as the simpler of transformers' image processors do."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vkdelegate.errors import InputError


@dataclass(frozen=True)
class PictureSteps:
    """The export tries them against the model's own processor, and stores them if they agree."""

    size: dict[str, int]  # a width and a height, or the shortest edge
    resample: int
    crop: dict[str, int] | None
    scale: list[float]  # of each channel
    shift: list[float]
    # For a decoder alone: the text that stands for a picture, and the tokens that replace it.
    placeholder: str = ""
    tokens: list[int] | None = None

    def pixel_values(self, image: Image.Image) -> NDArray[np.float32]:
        image = image.resize(self._resized(image), self.resample)
        if self.crop:
            width, height = self.crop["width"], self.crop["height"]
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        values = np.asarray(image) * np.array(self.scale) + self.shift
        return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)

    def _resized(self, image: Image.Image) -> tuple[int, int]:
        if "shortest_edge" not in self.size:
            return self.size["width"], self.size["height"]
        width, height = (self.size["shortest_edge"] * n // min(image.size) for n in image.size)
        return width, height


def read_picture(path: str) -> Image.Image:
    """Upright and in RGB, as transformers' `load_image` gives it."""
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} as a picture: {cause}.") from None
