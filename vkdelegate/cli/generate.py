"""Print a model's answer to a text, or its transcript of a recording.

examples:
  vkdelegate generate smollm2.pte "Why is the sky blue?" --temperature 0.7
  vkdelegate generate t5.pte "Translate to German: The house is small."
  vkdelegate generate whisper.pte speech.wav
  vkdelegate generate llava.pte "What is this?" --image photo.jpg
  vkdelegate generate smollm2.pte < question.txt

The file is one that `vkdelegate export` made. It needs the `text` extra, and no torch.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vkdelegate.cli import answers, terminal
from vkdelegate.errors import InputError

if TYPE_CHECKING:
    from vkdelegate.text.writer import Writer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pte")
    parser.add_argument(
        "text", nargs="?", default="-", metavar="TEXT", help="or a .wav (default: standard input)"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--language", help="of a recording, such as de (default: it is detected)")
    parser.add_argument("--translate", action="store_true", help="write a recording in English")
    answers.add_arguments(parser)


@terminal.plain_warnings()
def execute(options: argparse.Namespace) -> None:
    with answers.open_writer(options) as writer:
        answers.print_answer(writer, _answer(writer, options), [])


def _answer(writer: Writer, options: argparse.Namespace) -> Iterator[str]:
    if writer.hears:
        _refuse(options, ["system", "raw"], "a model that reads sound")
        sound = answers.standard_input().read() if options.text == "-" else options.text
        task = "translate" if options.translate else None
        return writer.transcribe(sound, language=options.language, task=task)
    _refuse(options, ["language", "translate"], "a model that reads no sound")
    if writer.only_sees:
        _refuse(options, ["system"], "a model that reads only a picture")
        if options.text != "-" or options.image is None:
            raise InputError("This model reads only a picture. Give one with --image, and no text.")
        return writer.complete("")
    text = options.text
    if text == "-":
        text = answers.as_text(answers.standard_input().read())
    if options.raw:
        _refuse(options, ["system"], "--raw")
    elif not text.strip() and options.image is None:  # as when the command before a pipe failed
        raise InputError("The text is empty.")
    if options.raw or (writer.prompts.tokenizer.template is None and options.system is None):
        return writer.complete(text)
    return writer.reply([*answers.opening(options), {"role": "user", "content": text}])


def _refuse(options: argparse.Namespace, names: list[str], reason: str) -> None:
    if given := [name for name in names if getattr(options, name) not in (None, False)]:
        raise InputError(f"--{given[0]} does not go with {reason}. Leave it out.")
