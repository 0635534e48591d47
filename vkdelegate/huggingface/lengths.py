"""How long a text a model has positions for, and the lengths that a caller may ask for."""

from __future__ import annotations

from typing import Any

from vkdelegate.errors import ExportError

_NAMES = {
    "encoder": ("max_encoder_position_embeddings", "max_source_positions"),
    "decoder": ("max_decoder_position_embeddings", "max_target_positions"),
}


def most_positions(config: Any, side: str = "decoder") -> int | None:
    """How many tokens the "encoder" or the "decoder" has positions for, if that is limited."""
    limits = (getattr(config, name, None) for name in (*_NAMES[side], "max_position_embeddings"))
    return next((limit for limit in limits if limit and limit > 0), None)


def check_length(name: str, length: Any, fewest: int, most: int | None) -> None:
    if type(length) is not int or not fewest <= length <= (most or length):
        span = f"from {fewest} to {most}" if most else f"of at least {fewest}"
        raise ExportError(f"{name} must be an integer {span}, not {length!r}.")
