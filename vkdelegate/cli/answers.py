"""What `generate` and `chat` share: their options, and the printing of an answer."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from vkdelegate.api.model import load
from vkdelegate.cli import terminal
from vkdelegate.errors import InputError, needing_extras

if TYPE_CHECKING:
    from vkdelegate.text.template import Message
    from vkdelegate.text.writer import Writer

_SAMPLING = {
    "temperature": (float, "0 takes the likeliest token. More samples"),
    "top_k": (int, "sample among this many tokens. 0 is all"),
    "top_p": (float, "sample among the likeliest tokens that add up to this probability"),
    "min_p": (float, "leave out tokens below this share of the highest probability"),
    "repetition_penalty": (float, "above 1, it makes tokens that the text has less likely"),
    "seed": (int, "makes sampling repeatable"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--image", metavar="FILE", help="a picture, for a model that sees")
    parser.add_argument("--device", help="a device's index, or part of its name")
    group = parser.add_argument_group("generation (default: the model's own settings)")
    group.add_argument("--max-tokens", type=_count, metavar="N", help="in one answer")
    for name, (kind, meaning) in _SAMPLING.items():
        metavar = "N" if kind is int else "X"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)


@contextmanager
def open_writer(options: argparse.Namespace) -> Iterator[Writer]:
    chosen = {n: value for n in _SAMPLING if (value := getattr(options, n)) is not None}
    with (
        needing_extras("Generating text", "text"),
        load(options.model, device=options.device) as model,
    ):
        from vkdelegate.text.writer import Writer

        writer = Writer(model, chosen, options.max_tokens)
        if options.image is not None:
            writer.look_at(options.image)
        yield writer


def opening(options: argparse.Namespace) -> list[Message]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def print_answer(writer: Writer, pieces: Iterable[str], shown: list[str]) -> None:
    """Each piece is added to `shown`, which so holds an interrupted answer too."""
    _print_notes(writer)
    try:
        for piece in pieces:
            shown.append(piece)
            print(terminal.harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    except BaseException:
        print(end="\n" if shown else "", flush=True)
        raise
    print(flush=True)
    _print_notes(writer)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("Standard input is closed.")
    return sys.stdin.buffer


def as_text(data: bytes) -> str:
    """Without the line's end that `echo` and editors add."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"Standard input is not valid UTF-8, at byte {error.start + 1}. Convert it first."
        ) from None


def _print_notes(writer: Writer) -> None:
    while writer.notes:
        terminal.print_note(f"note: {writer.notes.pop(0)}")


def _count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError("it must be a whole number, 1 or more")
    return int(word)
