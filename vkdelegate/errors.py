"""The errors that vkdelegate raises."""

from collections.abc import Iterator
from contextlib import contextmanager

_OPTIONAL_PACKAGES = {
    "PIL",
    "executorch",
    "filelock",
    "jinja2",
    "soundfile",
    "soxr",
    "tokenizers",
    "torch",
    "transformers",
}


class Error(Exception):
    """The base of every error that vkdelegate raises."""

    def __str__(self) -> str:
        return "\n".join(map(plain, super().__str__().split("\n")))


class ExportError(Error):
    """A model or an export option cannot be turned into a program."""


class FormatError(Error):
    """A model file is missing, damaged, or of a kind that this release cannot read."""


class InputError(Error):
    """The arguments of a call do not fit the model."""


class UnsupportedError(Error):
    """An operator, or one form of it, has no GPU implementation."""


class DeviceError(Error):
    """No usable Vulkan device was found, or its driver reported a failure."""


class OutOfMemoryError(DeviceError):
    """The device or the host has too little memory left."""


class DeviceLostError(DeviceError):
    """The device stopped answering. Models on it are unusable; loading them again works."""


class InternalError(Error):
    """vkdelegate itself is at fault."""


def internal_error(cause: BaseException, doing: str) -> InternalError:
    """For an exception that only a bug explains. `doing` reads like "planning aten.relu"."""
    return InternalError(
        f"vkdelegate failed while {doing} ({type(cause).__name__}: {cause}). This is a bug: "
        "please report it, with this message, the output of `vkdelegate --version` and the model."
    )


@contextmanager
def only_our_errors(doing: str) -> Iterator[None]:
    """Surrounds, or decorates, what a user calls, so that each failure is an `Error`."""
    try:
        yield
    except (Error, Warning):  # a warning is raised only where the user asked for that
        raise
    except MemoryError as error:
        detail = f": {error}" if str(error) else "."
        raise OutOfMemoryError(f"The host ran out of memory while {doing}{detail}") from None
    except Exception as error:
        raise internal_error(error, doing) from error


@contextmanager
def needing_extras(what: str, extra: str) -> Iterator[None]:
    """Surrounds imports of packages that the base install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _OPTIONAL_PACKAGES:
            raise
        kind = Error if extra == "text" else ExportError
        raise kind(
            f"{what} needs {error.name}, which is not installed. "
            f"Install vkdelegate with its `{extra}` extra."
        ) from error


def missing_weight_error(name: str) -> FormatError:
    return FormatError(
        f"The weight {name!r} is not in the file. If the model was exported with external "
        "weights, load it with its .ptd file."
    )


def closed_error() -> Error:
    return Error("This model is closed. Load it again.")


def plain(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
