"""Models of transformers whose layers are a loaded file's."""

from __future__ import annotations

from typing import Any

from vkdelegate.api.model import Model
from vkdelegate.errors import FormatError
from vkdelegate.huggingface.hub.stand_ins.base import class_of_transformers, unpacked
from vkdelegate.huggingface.hub.stand_ins.generating import CausalModel, Seq2SeqModel
from vkdelegate.huggingface.hub.stand_ins.one_pass import OnePassModel
from vkdelegate.text.carried import DESCRIPTION, read_settings


def stand_in(loaded: Model) -> Any:
    """It has the name of the original's class, by which pipelines tell what it is for."""
    if not (description := read_settings(loaded.files, DESCRIPTION)):
        raise FormatError(
            "The file does not say what model it holds. Make it with `vkdelegate export`, or open "
            "it with vkdelegate.load."
        )
    original = class_of_transformers("transformers", description.get("model"))
    with unpacked(loaded.files) as checkpoint:
        config = checkpoint.config
    generating = Seq2SeqModel if config.is_encoder_decoder else CausalModel
    kind = OnePassModel if "output" in description else generating
    shared = ("main_input_name", "base_model_prefix", "input_modalities")
    members = {name: getattr(original, name) for name in shared} | {"_original": original}
    return type(original.__name__, (kind,), members)(config, loaded, description)
