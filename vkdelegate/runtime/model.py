"""Models that release 0.1.0 pickled look for `load` here."""

from vkdelegate import load

__all__ = ["load"]
