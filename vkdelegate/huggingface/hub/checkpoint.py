"""A saved model of transformers, in a folder or on the Hub. None of its own code is ever run."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from vkdelegate.errors import Error, ExportError
from vkdelegate.huggingface.hub.tasks import FEATURES, Task, find_task

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TOKENIZERS = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
# What lies beside a model, but is no part of it: exports, other frameworks' weights, training.
_UNREAD = {".pte", ".ptd", ".pt2", ".onnx", ".gguf", ".h5", ".msgpack", ".ot", ".pt", ".md"}
_CHUNK_BYTES = 1 << 24


class Checkpoint:
    """Everything comes from one revision, even if the Hub gets another meanwhile."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self._is_folder = os.path.isdir(name)
        if self._is_folder and revision is not None:
            raise ExportError(f"{name} is a folder, which has no revisions. Leave that option out.")
        if not self._is_folder and (os.path.exists(name) or not _HUB_ID.fullmatch(name)):
            raise ExportError(f"{name} is neither a model's folder nor an id on Hugging Face.")
        if (config := self._find("config.json")) is None:
            raise ExportError(
                f"Found no config.json in {name}. Give a folder that save_pretrained wrote, or the "
                "id of a model that Hugging Face lets you download."
            )
        if not self._is_folder:
            self.revision = config.parent.name  # the commit
        self.config = self._load(transformers.AutoConfig)

    def fingerprint(self) -> str:
        """It changes whenever the model may have."""
        if not self._is_folder:
            return f"{self.name}@{self.revision}"
        digest = hashlib.sha256()
        with self._reading():
            templates = Path(self.name, transformers.utils.CHAT_TEMPLATE_DIR).glob("*")
            for path in sorted([*Path(self.name).iterdir(), *templates]):
                if path.is_file() and path.suffix not in _UNREAD:
                    digest.update(os.fsencode(f"{path.name}/{path.stat().st_size}/"))
                    with path.open("rb") as file:
                        while chunk := file.read(_CHUNK_BYTES):
                            digest.update(chunk)
        return digest.hexdigest()

    def task(self, name: str | None) -> Task:
        return find_task(self.config, name, self._find("modules.json") is not None)

    def model(self, task: Task) -> tuple[Any, set[str]]:
        """In float32, and the names of its outputs that rest on weights which were never saved."""
        model, report = self._load(
            getattr(transformers, task.loader), dtype=torch.float32, output_loading_info=True
        )
        missing = set(report["missing_keys"])
        unused = {name for name in missing if name.endswith("masked_spec_embed")}  # trains only
        pooler = {name for name in missing if task.name == FEATURES and name.startswith("pooler.")}
        if missing := missing - unused - pooler:
            raise ExportError(
                f"{self.name} lacks {len(missing)} of the weights that {task.name} needs, such as "
                f"{min(missing)!r}, so its results would be random. Choose another task, or train "
                "the model for this one."
            )
        return model.eval(), {"pooler_output"} if pooler else set()

    def processor(self) -> Any:
        """What makes the model's inputs: a tokenizer, an image processor, several, or None."""
        if any(map(self._find, _PROCESSORS)):
            return self._load(transformers.AutoProcessor)
        return self.tokenizer()

    def tokenizer(self) -> Any:
        """None without its files, where transformers would make one that knows no word."""
        return self._load(transformers.AutoTokenizer) if any(map(self._find, _TOKENIZERS)) else None

    def _find(self, file: str) -> Path | None:
        with self._reading():
            found = transformers.utils.cached_file(
                self.name,
                file,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
            )
        return None if found is None else Path(found)

    def _load(self, loader: Any, **options: Any) -> Any:
        with self._reading():
            return loader.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, **options
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:  # each reader of weights and tokenizers has its own kinds
            raise ExportError(f"transformers cannot load {self.name}: {error}") from error


def saved_files(*parts: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes for configurations and processors."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            if isinstance(part, transformers.GenerationConfig):
                # Its own method refuses settings that published models have, and generate with.
                part.to_json_file(Path(folder, "generation_config.json"))
            elif part is not None:
                part.save_pretrained(folder)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
