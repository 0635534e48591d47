"""Copies of a user's module that can be changed freely."""

from __future__ import annotations

import copy
from itertools import chain
from typing import Any

import torch

from vkdelegate.errors import ExportError


def copy_sharing_tensors(model: torch.nn.Module) -> Any:
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    try:
        return copy.deepcopy(model, shared)
    except Exception as error:
        raise ExportError(f"The model must allow copy.deepcopy, which failed: {error}") from error
