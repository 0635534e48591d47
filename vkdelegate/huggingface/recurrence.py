"""Runs a model of transformers with a function of ours for each convolution and recurrence.

Such layers call the kernels of causal-conv1d, mamba-ssm and flash-linear-attention by name, and
each model's file has its own copy of those in PyTorch. Their loops cannot be traced for any length,
and Mamba's cannot go on from a state. So they are replaced, and the rest of the layer is its own.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from vkdelegate.backend.recurrence import recur

_L2_EPSILON = 1e-6


class Convolution(NamedTuple):
    """Of each channel's latest inputs. `x` and the result are [batch, channel, token]."""

    x: Tensor
    weight: Tensor  # [channel, tap]
    bias: Tensor | None
    dilation: int

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.x)

    def of_token(self, token: int) -> list[Tensor]:
        return [self.x[:, :, token]]

    def empty_state(self) -> Tensor:
        channels, taps = self.weight.shape
        return self.x.new_zeros(len(self.x), max((taps - 1) * self.dilation, 1), channels)

    def run(self, state: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """As `recur` does. Channels come last in memory, as the layers around it have them."""
        first, (channels, taps), count = start[:, None, None], self.weight.shape, self.x.shape[2]
        known = torch.cat([torch.where(first > 0, state, 0), self.x.mT], 1)
        needed = known if taps > 1 else self.x.mT
        result = F.conv1d(needed.mT, self.weight[:, None], self.bias, 1, 0, self.dilation, channels)
        return torch.where(first < 0, state, known.narrow(1, count, state.shape[1])), result


class Recurrence(NamedTuple):
    """The operands of `recur`."""

    query: Tensor
    key: Tensor
    value: Tensor
    step: Tensor
    rate: Tensor | None = None
    strength: Tensor | None = None

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.value)

    def of_token(self, token: int) -> list[Tensor]:
        return [each[:, token] for each in self[:4]]

    def empty_state(self) -> Tensor:
        batches, _, heads, rows = self.value.shape
        return torch.zeros(batches, heads, rows, self.key.shape[3], dtype=torch.float32)

    def run(self, state: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        return recur(*self, state, start)  # type: ignore[no-any-return]


Memory = Convolution | Recurrence
Remember = Callable[[Memory], Tensor]

_remember: ContextVar[Remember | None] = ContextVar("remember", default=None)


@contextmanager
def remembering(model: torch.nn.Module, remember: Remember) -> Iterator[None]:
    """Meanwhile the model's convolutions and recurrences call `remember`, in this thread."""
    files = {each.__module__ for module in model.modules() for each in type(module).__mro__}
    with ExitStack() as stack:
        stack.callback(_remember.reset, _remember.set(remember))
        for file in (sys.modules[name] for name in files if name.startswith("transformers.")):
            for name in _KERNELS.keys() & vars(file).keys():
                either = partial(_call_either, _KERNELS[name], getattr(file, name))
                stack.enter_context(patch.object(file, name, either))
        yield


def _call_either(
    ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    remember = _remember.get()
    return ours(remember, *args, **kwargs) if remember else theirs(*args, **kwargs)


def _convolution(
    remember: Remember,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    from transformers.activations import ACT2FN

    result = remember(Convolution(x.to(weight.dtype), weight, bias, dilation))
    return (ACT2FN[activation](result) if activation else result).to(x.dtype)


def _selective_scan(
    remember: Remember,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Mamba: one head, in which every element decays at its own rate. Tokens come last."""
    step = _time_step(dt.mT, delta_bias, delta_softplus)
    operands = (each[:, :, None] for each in (C.mT, B.mT, step * x.mT, step))
    result = remember(Recurrence(*operands, rate=A[None]))[:, :, 0]  # type: ignore[misc]
    result = result if D is None else result + x.mT * D
    return (result if z is None else result * F.silu(z.mT)).mT


def _chunk_scan(
    remember: Remember,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    """Mamba 2: each head decays as a whole."""
    step = _time_step(dt, dt_bias, dt_softplus).clamp(*dt_limit)[..., None]
    result = remember(Recurrence(C, B, step * x, step * A[:, None]))
    return result if D is None else result + x * D[:, None]


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return (F.softplus(dt) if softplus else dt).float()


def _delta_rule(
    remember: Remember,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Gated DeltaNet, and Kimi's form of it, in which each column has its own decay."""
    width = key.shape[3]
    if use_qk_l2norm_in_kernel:
        query, key = (
            F.rms_norm(each.float(), [width], eps=_L2_EPSILON / width) * width**-0.5
            for each in (query, key)
        )
    step = g if g.dim() == 4 else g[..., None]
    return remember(Recurrence(query * width**-0.5, key, value, step, None, beta[..., None])), None


_KERNELS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "mamba_selective_scan": _selective_scan,
    "mamba2_chunk_scan": _chunk_scan,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}
