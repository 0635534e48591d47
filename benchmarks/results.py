"""The file of measured figures, which holds a list of rows for each script."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
PATH = Path(__file__).with_name("results.json")


def load(path: Path = PATH) -> dict[str, list[Row]]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, section: str, rows: list[Row]) -> None:
    """Leaves the other sections as they are."""
    path.write_text(json.dumps(load(path) | {section: rows}, indent=1) + "\n")
