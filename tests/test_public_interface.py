"""The public interface is a promise. Add to `public_interface.txt`, but never take from it."""

import argparse
import inspect
import re
from pathlib import Path

import vkdelegate
from vkdelegate.cli import _COMMANDS


def signature(function):
    """Without annotations, and without the `**unknown` that only words an error."""
    given = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in given if each.name != "unknown"]
    return str(inspect.Signature(kept))


def describe_python():
    for name in vkdelegate.__all__:
        item = getattr(vkdelegate, name)
        if not isinstance(item, type):
            yield f"{name}{signature(item)}"
        elif issubclass(item, Exception):
            yield f"class {name}({item.__base__.__name__})"
        else:
            is_made_by_users = item is vkdelegate.VulkanPartitioner
            yield f"class {name}{signature(item) if is_made_by_users else ''}"
            for key, member in vars(item).items():
                if not key.startswith("_") or key in ("__call__", "__enter__", "__reduce__"):
                    yield f"{name}.{key}{signature(member) if callable(member) else ''}"


def describe_commands():
    for name, module in _COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.configure(parser)
        for action in parser._actions:
            for word in action.option_strings or [action.dest.upper()]:
                yield f"vkdelegate {name} {word}"


def describe_variables():
    for path in Path(vkdelegate.__file__).parent.rglob("*.py"):
        yield from re.findall(r'"(VKDELEGATE_[A-Z_]+)"', path.read_text(encoding="utf-8"))


def test_the_public_interface_is_pinned():
    pinned = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    assert {*describe_python(), *describe_commands(), *describe_variables()} == set(pinned)
