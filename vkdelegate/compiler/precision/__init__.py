"""Decides which float32 values may be float16. The exporter and the importer both ask.

docs/precision.md gives the rules in words.
"""

from vkdelegate.compiler.precision.evidence import Evidence, finite_range
from vkdelegate.compiler.precision.rules import Rules
from vkdelegate.compiler.precision.state import Choice, choose_halves

__all__ = ["Choice", "Evidence", "Rules", "choose_halves", "finite_range"]
