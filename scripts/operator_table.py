"""Rewrites the table in docs/operators.md from the operator table."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from vkdelegate.ops import OPERATORS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
_GENERATED = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_INTERNAL = ("fused", "generation", "sym")  # no model calls these by name


def table() -> str:
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, operator in OPERATORS.items():
        namespace, function, *overload = name.split(".")
        if namespace in _INTERNAL:
            continue
        label = function if namespace == "aten" else f"{namespace}::{function}"
        families[operator.family][label].append(overload[0] if overload else "default")
    lines = ["| Family | Operators |", "|---|---|"]
    for family, functions in sorted(families.items()):
        entries = [
            f"`{name}`" + ("" if overloads == ["default"] else f" ({', '.join(sorted(overloads))})")
            for name, overloads in sorted(functions.items(), key=lambda item: item[0].lstrip("_"))
        ]
        lines.append(f"| {family} | {', '.join(entries)} |")
    return "\n".join([*lines, ""])


def current_page() -> str:
    page, count = _GENERATED.subn(lambda _: table(), PAGE.read_text(encoding="utf-8"))
    if count != 1:
        raise SystemExit(f"{PAGE} has lost the comments that mark its table.")
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
