"""Runs a chat template in Jinja's sandbox, with what transformers gives to templates."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import ext, nodes, parser, sandbox, utils

from vkdelegate.errors import FormatError, InputError

Message = Mapping[str, Any]  # a role and its content


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """The conversation, up to where the assistant's answer starts."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "dict": _MakeDict(),
        "namespace": _Namespace,
    }
    try:
        return environment.from_string(template).render(
            special_tokens,
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
        )
    except InputError:
        raise
    except Exception as error:  # the template is a program, and not ours
        raise FormatError(
            f"The model's chat template failed ({type(error).__name__}: {error}). "
            "`vkdelegate generate --raw` does without it."
        ) from None


class _GenerationTag(ext.Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _MakeDict:
    """Stands in for `dict`, whose unbound methods could change what the sandbox protects."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(utils.Namespace):
    """Holds no private names: Python gives some of those a meaning."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise sandbox.SecurityError(f"a namespace cannot hold {name!r}")  # type: ignore[attr-defined]
        super().__setitem__(name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, and sorts."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses this conversation: {reason}")
