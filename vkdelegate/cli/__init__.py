"""The `vkdelegate` command. Each subcommand is a module with `configure` and `execute`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from vkdelegate.cli import bench, devices, inspect, profile, run, verify
from vkdelegate.cli.terminal import styled
from vkdelegate.errors import Error

_COMMANDS = {
    "run": run,
    "inspect": inspect,
    "bench": bench,
    "profile": profile,
    "verify": verify,
    "devices": devices,
}
if getattr(sys, "frozen", False):  # the runner binary holds no torch
    del _COMMANDS["verify"]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="vkdelegate", description="Run PyTorch models on any Vulkan GPU."
    )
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
        parser.parse_args(words)  # prints the help or the mistake, and exits
    # Only a parser without subcommands lets options stand between positional arguments.
    options = subparsers.choices[words[0]].parse_intermixed_args(words[1:])
    try:
        _COMMANDS[words[0]].execute(options)
        sys.stdout.flush()
    except (Error, MemoryError) as error:
        cause = str(error) or "The host is out of memory."
        print(f"{styled('error:', '1;31', sys.stderr)} {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return 141
    return 0
