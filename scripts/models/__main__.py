"""Checks that real models export as one delegate and match eager PyTorch. Downloads about 1 GB."""

from __future__ import annotations

import argparse
import time

import transformers

from scripts.models.cases import CASES, build
from scripts.models.compare import Comparison, compare, export

TOLERANCE = 1e-4
HALF_COSINE = 0.999
EMBEDDERS = {"minilm"}  # these meet the tolerance unscaled, and are checked in fp16 as well
_ROW = "{:<22} {:<9} {:>9} {:>6} {:>9} {:>9} {:>9} {:>7}  {}"


def passes(name: str, precision: str, found: Comparison) -> bool:
    if found.delegates != 1 or found.on_cpu:
        return False
    if precision == "fp16":
        return found.cosine > HALF_COSINE
    return found.relative <= TOLERANCE and (name not in EMBEDDERS or found.absolute <= TOLERANCE)


def check(name: str, precision: str) -> bool:
    case, start = build(name), time.perf_counter()
    found = compare(case, export(case, precision))
    passed = passes(name, precision, found)
    figures = f"{found.absolute:.1e}", f"{found.relative:.1e}", f"{found.cosine:.6f}"
    ending = f"{time.perf_counter() - start:.0f}", "ok" if passed else "FAILED"
    row = _ROW.format(name, precision, found.delegates, len(found.on_cpu), *figures, *ending)
    print(row, flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no model {min(unknown)!r}. Choose from {', '.join(CASES)}.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    titles = "delegates", "on CPU", "error", "of scale", "cosine", "seconds"
    print(_ROW.format("model", "precision", *titles, "").rstrip())
    results = [
        check(name, precision)
        for name in names
        for precision in (("fp32", "fp16") if name in EMBEDDERS else ("fp32",))
    ]
    if not all(results):
        raise SystemExit(f"{results.count(False)} of {len(results)} checks failed.")


if __name__ == "__main__":
    main()
