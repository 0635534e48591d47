"""Print a model's answer to a text, or its transcript of a recording.

examples:
  vkdelegate generate smollm2.pte "Why is the sky blue?" --temperature 0.7
  vkdelegate generate t5.pte "Translate to German: The house is small."
  vkdelegate generate whisper.pte speech.wav
  vkdelegate generate smollm2.pte < question.txt

The file is one that `vkdelegate export` made. It needs the `text` extra, and no torch.
"""

from __future__ import annotations

import argparse

from vkdelegate.cli import answers
from vkdelegate.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pte")
    parser.add_argument(
        "text", nargs="?", default="-", metavar="TEXT", help="or a .wav (default: standard input)"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    answers.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    if options.raw and options.system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out.")
    with answers.open_writer(options) as writer:
        text = options.text
        if text == "-":
            text = answers.as_text(answers.standard_input().read())
        messages = [*answers.opening(options), {"role": "user", "content": text}]
        is_plain = options.raw or (writer.tokenizer.template is None and len(messages) == 1)
        answers.print_answer(
            writer, writer.complete(text) if is_plain else writer.reply(messages), []
        )
