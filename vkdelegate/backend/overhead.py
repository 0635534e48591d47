"""Spares torch and ExecuTorch work that has no effect on what they export."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from torch._export import utils

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def less_overhead() -> Iterator[None]:
    """Each pass copies the graph, which sets off Python's collector over all that is alive, and
    each decomposition has torch list every registered operator once for each namespace."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and _OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with patch.object(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops)):
            yield
    finally:
        gc.set_threshold(*thresholds)
