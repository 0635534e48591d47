"""Runs the experts of transformers' models by one operator, whose weights can be quantized."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from vkdelegate.backend.operators import linear_by_expert

# transformers gives these to each module whose experts may be computed in several ways.
_DESCRIPTION = ("has_gate", "has_bias", "is_transposed")
_UNUSUAL = ("has_post_expert_norm", "_is_expert_parallel")


def use_expert_operator(model: torch.nn.Module) -> None:
    """Changes `model`, but none of its tensors."""
    for module in model.modules():
        is_described = all(hasattr(module, name) for name in _DESCRIPTION)
        if is_described and not any(getattr(module, name, False) for name in _UNUSUAL):
            _stack(module, _first_layer(module), bool(module.is_transposed))
            module.forward = MethodType(_forward, module)
        elif type(module).__name__ == "Llama4TextMoe":
            _stack(module.experts, "gate_up_proj", is_transposed=True)
            module.forward = MethodType(_forward_of_llama4, module)


def _stack(experts: Any, first_layer: str, is_transposed: bool) -> None:
    experts.expert_count = len(experts.down_proj)
    for name in (first_layer, "down_proj"):
        weight = getattr(experts, name).detach()
        stack = (weight.mT if is_transposed else weight).flatten(0, 1)
        setattr(experts, name, torch.nn.Parameter(stack, requires_grad=False))


def _first_layer(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def linear(x: Tensor, name: str) -> Tensor:
        weight = getattr(self, name)
        y: Tensor = linear_by_expert(x.to(weight.dtype), weight, top_k_index, self.expert_count)
        return y + getattr(self, f"{name}_bias")[top_k_index] if self.has_bias else y

    activate = self._apply_gate if self.has_gate else self.act_fn
    inner = activate(linear(hidden_states[:, None], _first_layer(self)))
    answers = linear(inner, "down_proj") * top_k_weights[..., None]
    return answers.sum(1).to(hidden_states.dtype)


def _forward_of_llama4(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """It weighs an expert's input, not its answer. Its own code runs every expert."""
    states, experts = hidden_states.flatten(0, -2), self.experts
    scores, logits = self.router(states)
    chosen = logits.topk(self.top_k).indices
    weighed = states[:, None] * scores.gather(1, chosen)[..., None]
    both = linear_by_expert(weighed, experts.gate_up_proj, chosen, experts.expert_count)
    gate, up = both.chunk(2, -1)
    inner = up * experts.act_fn(gate)
    answers = linear_by_expert(inner, experts.down_proj, chosen, experts.expert_count)
    return self.shared_expert(states) + answers.sum(1), logits
