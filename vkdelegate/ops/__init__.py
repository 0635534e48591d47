"""The operator table. Each module here registers one family."""

import importlib
import pkgutil

from vkdelegate.ops.table import OPERATORS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPERATORS"]
