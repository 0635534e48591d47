"""What a file from `export_seq2seq_lm` says of its special tokens, and of the sound it takes."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from vkdelegate.api.model import Model
from vkdelegate.errors import FormatError

FILE_NAME = "seq2seq.json"
SPAN_OF_FEATURES = 2.0  # Whisper raises whatever is further below its loudest: 80 dB


@dataclass(frozen=True)
class Speech:
    """Whisper's settings."""

    rate: int  # samples a second
    hop: int  # samples from one frame to the next
    frames: int  # that the encoder takes
    languages: dict[str, int]  # tokens, by code and by name
    tasks: dict[str, int]
    language: str | None  # the defaults
    task: str | None
    forced: list[int | None]  # the tokens after the first, in older models. None is the language
    no_timestamps: int | None  # the tokens after this one are timestamps, two frames apart
    latest_first_timestamp: int | None


@dataclass(frozen=True)
class Facts:
    start: int  # the decoder's first token
    stop: list[int]
    speech: Speech | None

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def facts_of(model: Model) -> Facts | None:
    if FILE_NAME not in model.files:
        return None
    try:
        data = json.loads(model.files[FILE_NAME])
        return Facts(**data | {"speech": data["speech"] and Speech(**data["speech"])})
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(
            f"The file's {FILE_NAME} is damaged, or from a later release. Export it again."
        ) from error
