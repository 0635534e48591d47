"""The tasks that a model can be exported for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import transformers

from vkdelegate.errors import ExportError


@dataclass(frozen=True)
class Task:
    name: str  # that of transformers' pipeline, where it has one
    loader: str  # the class that loads a model for it
    generates: bool = False
    aliases: tuple[str, ...] = ()

    def model_classes(self, config: Any) -> list[Any]:
        """The classes that serve it with this configuration."""
        found = getattr(transformers, self.loader)._model_mapping.get(type(config), ())
        return list(found) if isinstance(found, tuple | list) else [found]


FEATURES = "feature-extraction"
_PRETRAINING = ("fill-mask", "text-generation")
_WHOLE = Task(FEATURES, "AutoModel", aliases=("image-feature-extraction", "sentence-similarity"))
_ENCODER = Task(FEATURES, "AutoModelForTextEncoding")
# A model's task is the first that has its class. A name may come twice, for two kinds of model.
TASKS = (
    Task("image-text-to-text", "AutoModelForImageTextToText", True, ("image-to-text",)),
    Task("automatic-speech-recognition", "AutoModelForSpeechSeq2Seq", True),
    Task("text2text-generation", "AutoModelForSeq2SeqLM", True, ("translation", "summarization")),
    Task("text-generation", "AutoModelForCausalLM", True),
    Task(
        "text-classification",
        "AutoModelForSequenceClassification",
        aliases=("sentiment-analysis", "zero-shot-classification"),
    ),
    Task("token-classification", "AutoModelForTokenClassification", aliases=("ner",)),
    Task("question-answering", "AutoModelForQuestionAnswering"),
    Task("fill-mask", "AutoModelForMaskedLM"),
    Task("image-classification", "AutoModelForImageClassification"),
    Task("object-detection", "AutoModelForObjectDetection"),
    Task("image-segmentation", "AutoModelForSemanticSegmentation"),
    Task("depth-estimation", "AutoModelForDepthEstimation"),
    Task("audio-classification", "AutoModelForAudioClassification"),
    Task("automatic-speech-recognition", "AutoModelForCTC"),
    _WHOLE,
    _ENCODER,
)


def find_task(config: Any, name: str | None, embeds_sentences: bool) -> Task:
    """The task of this name, or else the one that the model was saved for."""
    possible = [task for task in TASKS if task.model_classes(config)]
    if config.is_encoder_decoder and _ENCODER in possible:  # the whole would want a target too
        possible.remove(_WHOLE)
    saved_as = set(config.architectures or ())
    own = [t for t in possible if saved_as & {each.__name__ for each in t.model_classes(config)}]
    # sentence-transformers' models are often saved with the head that they were pretrained with.
    if name is None and embeds_sentences and own and own[0].name in _PRETRAINING:
        name = FEATURES
    if name is None:
        found = own
    elif any(_is_called(task, name) for task in TASKS):
        found = [task for task in own + possible if _is_called(task, name)]
    else:
        raise ExportError(f"There is no task {name!r}. Choose from {_names(TASKS)}.")
    if not found:
        cause = (
            f"A {config.model_type} model cannot be exported for {name}."
            if name
            else f"The task of {' or '.join(saved_as) or 'this model'} is not known."
        )
        advice = f"Name one of these tasks: {_names(possible)}. " if possible else ""
        raise ExportError(f"{cause} {advice}vkdelegate.export takes any module, in Python.")
    return found[0]


def _is_called(task: Task, name: str) -> bool:
    return name in (task.name, *task.aliases)


def _names(tasks: tuple[Task, ...] | list[Task]) -> str:
    return ", ".join(sorted({task.name for task in tasks}))
