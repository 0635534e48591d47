"""Says which of transformers' decoders export_causal_lm takes, and why it refuses the others."""

from __future__ import annotations

import argparse
import re
import warnings
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import vkdelegate
from scripts.architectures.tiny import WINDOW, tiny_model, tiny_picture
from vkdelegate.api.media import FILE, Placement
from vkdelegate.huggingface import causal
from vkdelegate.huggingface.media import Tower
from vkdelegate.huggingface.media_export import export_media

_CONTEXT, _NEW_TOKENS, _TOLERANCE = 96, 3, 1e-3
_TEXT = list(range(20, 21 + 2 * WINDOW))
_REASON = re.compile(r"^(This model|export_causal_lm) cannot .*?: | Use vkdelegate.export, .*")


def verdict(name: str, pictures: bool, runs: bool) -> str:
    auto = "AutoModelForImageTextToText" if pictures else "AutoModelForCausalLM"
    try:
        model = tiny_model(name, getattr(transformers, auto))
        inputs = tiny_picture(model) if pictures else {}
        if not model.config.is_encoder_decoder:
            model(input_ids=torch.tensor([_TEXT]), use_cache=False)
        if getter := pictures and getattr(model.base_model, "get_image_features", None):
            getter(**inputs)
    except Exception as error:
        return f"untried: the tiny model fails by itself ({_first_line(error)})"
    try:
        if runs:
            return _run(model, inputs)
        export_media(*causal.tried(model, _CONTEXT), _CONTEXT, 1, inputs)
    except vkdelegate.ExportError as error:
        return f"refused: {_REASON.sub('', _first_line(error))}"
    except vkdelegate.Error as error:
        return f"FAILED: {_first_line(error)}"
    return "passes the trial"


def _run(model: Any, inputs: dict[str, torch.Tensor]) -> str:
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        program = vkdelegate.export_causal_lm(model, context=_CONTEXT, inputs=inputs)
    if on_cpu := [each.message for each in said if "stays on the CPU" in str(each.message)]:
        return f"FAILED: {on_cpu[0]}"
    assert program is not None
    with vkdelegate.load(program) as loaded:
        tokens, tower = list(_TEXT), Tower.of(model, inputs) if inputs else None
        if tower:
            placement = Placement.from_bytes(loaded.files[FILE])
            tokens[3:3] = [placement.token] * placement.count
        for token in vkdelegate.generate(loaded, tokens, _NEW_TOKENS, inputs=inputs):
            text = torch.tensor([tokens])
            own = tower.own_arguments(model, text) if tower else {}
            expected = model(input_ids=text, use_cache=False, **own).logits[0, -1]
            error = (torch.from_numpy(loaded.method("logits")()) - expected).norm()
            if not error <= _TOLERANCE * expected.norm():
                return f"FAILED: its logits are off by {error / expected.norm():.1e}"
            tokens.append(token)
    return "gives transformers' logits"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; all by default")
    parser.add_argument("--pictures", action="store_true", help="the models that see, with one")
    parser.add_argument(
        "--run", action="store_true", help="export and generate too, beyond the trial on the CPU"
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    task = "IMAGE_TEXT_TO_TEXT" if options.pictures else "CAUSAL_LM"
    groups = defaultdict(list)
    for name in options.names or getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"):
        with torch.no_grad():
            found = verdict(name, options.pictures, options.run)
        print(f"{name:<28} {found}", flush=True)
        groups["untried" if found.startswith("untried") else found].append(name)
    for found, names in sorted(groups.items()):
        print(f"\n{len(names)} x {found}\n{' '.join(names)}")
    return any(found.startswith("FAILED") for found in groups)


if __name__ == "__main__":
    raise SystemExit(main())
