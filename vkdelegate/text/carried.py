"""The settings in a file that `vkdelegate export` made."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from vkdelegate.errors import FormatError

# What we know of the model, such as its task. The other files are transformers', by its names.
DESCRIPTION = "vkdelegate.json"


def read_text(files: Mapping[str, bytes], name: str) -> str:
    try:
        return files[name].decode()
    except UnicodeError as error:
        raise unusable(name, error) from None


def read_settings(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Those that have a value. There are none if the file is absent."""
    try:
        found = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise unusable(name, error) from None
    if not isinstance(found, dict):
        raise unusable(name, "it is not one JSON object")
    return {key: value for key, value in found.items() if value is not None}


def unusable(name: str, cause: object) -> FormatError:
    return FormatError(f"Cannot use the model's {name}: {cause}. Export the model again.")
