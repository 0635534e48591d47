"""The stand-in for a model that answers in one call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from vkdelegate.api.encoding import MASK, TOKENS
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import Model
from vkdelegate.api.signature import TensorInput
from vkdelegate.errors import InputError
from vkdelegate.huggingface.hub.padding import Padding
from vkdelegate.huggingface.hub.samples import Inputs
from vkdelegate.huggingface.hub.stand_ins.base import StandIn, class_of_transformers
from vkdelegate.text.carried import DESCRIPTION, unusable


class OnePassModel(StandIn):
    def __init__(self, config: Any, loaded: Model, description: Mapping[str, Any]) -> None:
        super().__init__(config, loaded)
        inputs = Inspector(loaded).signature.inputs
        self._inputs = {each.name: each for each in inputs if isinstance(each, TensorInput)}
        try:
            self._output = class_of_transformers(*description["output"])
            self._defaults = dict(description["defaults"])
            self._padding = Padding(**description["padding"]) if "padding" in description else None
        except (KeyError, TypeError, ValueError) as error:
            raise unusable(DESCRIPTION, repr(error)) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _, *names = inspect.signature(self._original.forward).parameters
        kwargs |= dict(zip(names, args))
        inputs = self._take_inputs(kwargs)
        self._refuse_others(kwargs)
        rows = self._inputs[self.main_input_name].bounds[0][1]
        if rows == 1 and MASK in inputs and not inputs[MASK][:, -1].all():
            raise InputError(
                "This model scores a row's last token, and was exported without a pad_token_id to "
                "find that by. Give one text at a time, pad on the left, or save the model with "
                "one in its config."
            )
        parts = zip(*(values.split(rows) for values in inputs.values()), strict=True)
        results = [self._call(dict(zip(inputs, part))) for part in parts]
        joined = pytree.tree_map(lambda *same: torch.cat(same).to(self.device), *results)
        output = self._output(**joined)
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _take_inputs(self, arguments: dict[str, Any]) -> Inputs:
        given = {name: arguments.pop(name, None) for name in self._inputs}
        inputs = {n: torch.as_tensor(v).detach().cpu() for n, v in given.items() if v is not None}
        if missing := given.keys() - inputs.keys() - self._defaults.keys():
            raise InputError(f"The model needs {min(missing)}. It takes {', '.join(given)}.")
        main = inputs[self.main_input_name]
        for name, wanted in self._inputs.items():
            if name not in inputs:  # a mask has no channels
                shape = (*main.shape[:1], *main.shape[1 - len(wanted.shape) :])
                inputs[name] = torch.full(shape, self._defaults[name])
            if inputs[name].dim() != len(wanted.shape) or len(inputs[name]) != len(main):
                raise InputError(
                    f"{name} must be {wanted.describe()}, with as many rows as the other inputs, "
                    f"but has the shape {list(inputs[name].shape)}."
                )
        most = self._inputs[self.main_input_name].bounds[1][1]
        if TOKENS in inputs and main.shape[1] > most:
            raise InputError(
                f"The text has {main.shape[1]} tokens, and the model takes {most}. Have the "
                "tokenizer truncate it, or give a larger `context` if the model allows one."
            )
        return inputs

    def _call(self, inputs: Inputs) -> dict[str, Any]:
        if self._padding is None:
            return self.loaded(**inputs)  # type: ignore[no-any-return]
        return self._padding.call(self.loaded, inputs)
