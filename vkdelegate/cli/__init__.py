"""The `vkdelegate` command. Each subcommand is a module with `configure` and `execute`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from vkdelegate import __version__
from vkdelegate.cli import (
    bench,
    chat,
    check,
    devices,
    export,
    generate,
    inspect,
    profile,
    run,
    terminal,
    tune,
    verify,
)
from vkdelegate.errors import Error, only_our_errors

_COMMANDS = {
    "export": export,
    "generate": generate,
    "chat": chat,
    "run": run,
    "inspect": inspect,
    "bench": bench,
    "profile": profile,
    "verify": verify,
    "devices": devices,
    "check": check,
    "tune": tune,
}
if getattr(sys, "frozen", False):  # the runner binary holds none of the extras
    del _COMMANDS["export"], _COMMANDS["verify"], _COMMANDS["generate"], _COMMANDS["chat"]


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with terminal.collected_output(), only_our_errors("running the command"):
            _execute(list(sys.argv[1:] if argv is None else argv))
    except terminal.ReaderGone:
        return 141
    except Error as error:
        terminal.print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _execute(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="vkdelegate", description="Run PyTorch models on any Vulkan GPU."
    )
    parser.add_argument("--version", action="version", version=f"vkdelegate {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.configure(subparser)
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)  # prints the help, the version or the mistake, and exits
        parser.error("the command must come first")
    # Only a parser without subcommands lets options stand between positional arguments.
    options = subparsers.choices[words[0]].parse_intermixed_args(words[1:])
    _COMMANDS[words[0]].execute(options)
