"""The stand-ins for models that write tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vkdelegate.api.conversations import conversations_of
from vkdelegate.api.encoding import MASK
from vkdelegate.api.generation import generate
from vkdelegate.api.inspector import Inspector
from vkdelegate.api.model import Model
from vkdelegate.api.seq2seq_facts import facts_of
from vkdelegate.errors import InputError, UnsupportedError
from vkdelegate.huggingface.hub.stand_ins.base import StandIn
from vkdelegate.text import defaults
from vkdelegate.text.carried import read_settings

WHISPER_ADVICE = (
    "Whisper does not run in a pipeline. Use `vkdelegate export` and then "
    "`vkdelegate generate FILE speech.wav`."
)
_SETTINGS = {*defaults.SAMPLING, "do_sample", "repetition_penalty", "max_new_tokens", "max_length"}
# These change no token, or matter only with beams.
_HARMLESS = {"pad_token_id", "use_cache", "length_penalty", "early_stopping"}
_HARMLESS |= {"transformers_version", "_from_model_config"}


class _Generating(StandIn, transformers.GenerationMixin):  # type: ignore[misc]
    def __init__(self, config: Any, loaded: Model, description: Mapping[str, Any]) -> None:
        super().__init__(config, loaded)
        settings = read_settings(loaded.files, "generation_config.json")
        self.generation_config = transformers.GenerationConfig.from_dict(settings)
        self._exported: dict[str, Any] = self.generation_config.to_diff_dict()


class CausalModel(_Generating):
    """transformers' own `generate` drives it. The file's cache keeps what it has read."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        self._refuse_others(kwargs)
        if logits_to_keep != 1:
            raise InputError(
                "This model gives only the last position's logits. Pass logits_to_keep=1, or call "
                "its generate method."
            )
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        logits = [self._logits(row[kept.bool()].tolist()) for row, kept in zip(input_ids, mask)]
        return transformers.modeling_outputs.CausalLMOutputWithPast(
            logits=torch.stack(logits)[:, None].to(self.device)
        )

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("input_ids") is not None:
            inputs = kwargs.pop("input_ids")
        kwargs |= {"use_cache": False, "cache_implementation": None}
        return super().generate(inputs, *args, **kwargs)

    def _logits(self, tokens: list[int]) -> Tensor:
        with Inspector(self.loaded).weights.lock:
            list(generate(self.loaded, tokens, 1))
            return torch.from_numpy(conversations_of(self.loaded).latest_logits())


class Seq2SeqModel(_Generating):
    """Its `generate` is ours, since the file applies the model's rules for tokens by itself."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("This model only generates. Call its generate method.")

    def generate(self, inputs: Tensor | None = None, **kwargs: Any) -> Tensor:
        facts, context = facts_of(self.loaded), conversations_of(self.loaded).context
        if facts is None or facts.speech:
            raise UnsupportedError(WHISPER_ADVICE)
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        sources = {
            name: kwargs.pop(name) for name in (self.main_input_name, MASK) if name in kwargs
        }
        sources |= {} if inputs is None else {self.main_input_name: inputs}
        if self.main_input_name not in sources:
            raise InputError(f"generate needs {self.main_input_name}.")
        config = self._settings(kwargs)
        count = defaults.most_tokens(config, 1) or context - 1
        rows = []
        for row in zip(*sources.values(), strict=True):
            given = {name: values[None].cpu() for name, values in zip(sources, row)}
            seed = int(torch.randint(1 << 62, ())) if config.get("do_sample") else None
            options = defaults.sampling(config, {"seed": seed})
            tokens = [facts.start]
            for token in generate(self.loaded, [facts.start], count, inputs=given, **options):
                tokens.append(token)
                if token in facts.stop:
                    break
            rows.append(torch.tensor(tokens, device=self.device))
        padding = config.get("pad_token_id", next(iter(facts.stop), 0))
        return pad_sequence(rows, batch_first=True, padding_value=padding)

    def _settings(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The file holds its rules as they were exported, whatever `generation_config` says now."""
        config: dict[str, Any] = {**self.generation_config.to_diff_dict(), **chosen}
        changed = {n for n in {*config, *self._exported} if config.get(n) != self._exported.get(n)}
        fixed = sorted(changed - _SETTINGS - _HARMLESS - defaults.LACKING.keys())
        if unapplied := defaults.unapplied(config, has_encoder=True) or fixed:
            raise InputError(
                f"generate cannot apply {', '.join(unapplied)}. It takes "
                f"{', '.join(sorted(_SETTINGS))} and num_beams=1. Rules such as min_length "
                "and forced_bos_token_id are fixed by the generation_config that was exported."
            )
        return config
