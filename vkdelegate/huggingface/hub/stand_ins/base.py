"""What every stand-in has."""

from __future__ import annotations

import importlib
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from vkdelegate.api.model import Model
from vkdelegate.errors import InputError, UnsupportedError
from vkdelegate.huggingface.hub.checkpoint import Checkpoint
from vkdelegate.text.carried import DESCRIPTION, unusable

_HARMLESS = {"return_dict", "use_cache"}
_MORE_OUTPUTS = {"output_attentions", "output_hidden_states"}


class StandIn(transformers.PreTrainedModel):  # type: ignore[misc]
    _original: Any

    def __init__(self, config: Any, loaded: Model) -> None:
        config._attn_implementation = config._experts_implementation = "eager"  # nothing runs them
        super().__init__(config)
        self.loaded = loaded
        self.register_buffer("_place", torch.empty(0), persistent=False)
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where torch holds its results. `loaded.device` is where it runs."""
        return self._place.device  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @cached_property
    def processor(self) -> Any:
        """The tokenizer, image processor or feature extractor that the file carries."""
        with unpacked(self.loaded.files) as checkpoint:
            return checkpoint.processor()

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("This model has no torch weights to save. See `vkdelegate export`.")

    def __reduce__(self) -> tuple[Callable[[Model], Any], tuple[Model]]:
        from vkdelegate.huggingface.hub.stand_ins import stand_in

        return stand_in, (self.loaded,)

    def _refuse_others(self, arguments: Mapping[str, Any]) -> None:
        """The original ignores what it does not know. Anything else would change its answer."""
        known = {*inspect.signature(self._original.forward).parameters, *_MORE_OUTPUTS}
        for name, value in arguments.items():
            if name in known - _HARMLESS and value is not None and value is not False:
                raise InputError(
                    f"The model was exported without {name}. Leave it out, or export the model "
                    "with it by vkdelegate.export."
                )


def class_of_transformers(module: Any, name: Any) -> Any:
    """A file names it, so nothing else is imported or called."""
    kinds = transformers.PreTrainedModel, transformers.utils.ModelOutput
    try:
        if module == "transformers" or module.startswith("transformers.model"):
            found = getattr(importlib.import_module(module), name)
            if issubclass(found, kinds):
                return found
    except (AttributeError, ImportError, TypeError):
        pass
    raise unusable(DESCRIPTION, f"this release of transformers has no class {name!r}")


@contextmanager
def unpacked(files: Mapping[str, bytes]) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        yield Checkpoint(folder)
