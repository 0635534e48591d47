"""Hold a conversation with a model. Each line of input is a turn.

examples:
  vkdelegate chat smollm2.pte --system "Answer in one sentence."
  printf 'My name is Ada.\\nWhat is my name?\\n' | vkdelegate chat smollm2.pte

Ctrl-C stops an answer, and Ctrl-D ends the conversation. The file is one that `vkdelegate export`
made. It needs the `text` extra, and no torch.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import BinaryIO

from vkdelegate.cli import answers, terminal
from vkdelegate.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pte")
    answers.add_arguments(parser)


@terminal.plain_warnings()
def execute(options: argparse.Namespace) -> None:
    source = answers.standard_input()
    with answers.open_writer(options) as writer:
        writer.prompts.check_chats()
        messages = answers.opening(options)
        for line in _lines(source):
            shown: list[str] = []
            try:
                if not (text := answers.as_text(line)).strip():
                    continue
                asked = [*messages, {"role": "user", "content": text}]
                answers.print_answer(writer, writer.reply(asked), shown)
            except (InputError, KeyboardInterrupt) as error:
                if not source.isatty():  # later lines of a script count on this one
                    raise
                if isinstance(error, InputError):
                    terminal.print_error(error)
                if not shown:
                    continue
            messages = [*asked, {"role": "assistant", "content": "".join(shown)}]


def _lines(source: BinaryIO) -> Iterator[bytes]:
    is_typed = source.isatty()
    while True:
        terminal.print_note("> " if is_typed else "", end="")
        if not (line := source.readline()):
            terminal.print_note("\n" if is_typed else "", end="")
            return
        yield line
