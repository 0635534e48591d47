"""Says which of transformers' generative architectures export, and why the others do not."""

from __future__ import annotations

import argparse
import warnings
from collections import defaultdict

import torch
import transformers

from scripts.architectures.tiny import KINDS, names_of
from scripts.architectures.verdicts import verdict


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.architectures", description=__doc__)
    parser.add_argument("kind", choices=KINDS, help="which of transformers' Auto classes")
    parser.add_argument("names", nargs="*", help="model types, such as llama; all by default")
    parser.add_argument(
        "--run", action="store_true", help="export and generate too, beyond the trial on the CPU"
    )
    parser.add_argument("--layers", type=int, default=3, help="fewer export faster")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(names_of(options.kind)):
        parser.error(f"transformers has no {options.kind} model of the types {sorted(unknown)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for name in options.names or names_of(options.kind):
        with torch.no_grad():
            found = verdict(name, options.kind, options.run, options.layers)
        print(f"{name:<28} {found}", flush=True)
        groups["untried" if found.startswith("untried") else found].append(name)
    for found, names in sorted(groups.items()):
        print(f"\n{len(names)} x {found}\n{' '.join(names)}")
    return any(found.startswith("FAILED") for found in groups)


if __name__ == "__main__":
    raise SystemExit(main())
