"""The command line of the benchmarks that export in one run, and time in another."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path

from benchmarks import results


def parser_for(description: str | None, models: Collection[str] = ()) -> argparse.ArgumentParser:
    """With `models`, it has `--only` to choose among them."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("phase", choices=["prepare", "measure"])
    parser.add_argument("folder", type=Path)
    if models:
        parser.add_argument("--only", nargs="+", choices=models, default=list(models))
    parser.add_argument("--json", type=Path, default=results.PATH)
    return parser
