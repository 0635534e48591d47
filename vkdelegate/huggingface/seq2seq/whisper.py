"""What Whisper needs around the model: its log-mel front end, and its special tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vkdelegate.api.seq2seq_facts import SPAN_OF_FEATURES, Speech


class LogMel(torch.nn.Module):
    """transformers' WhisperFeatureExtractor, with the Fourier transform as a product."""

    waves: Tensor
    filters: Tensor

    def __init__(self, config: Any) -> None:
        from transformers import WhisperFeatureExtractor

        super().__init__()
        extractor = WhisperFeatureExtractor(config.num_mel_bins)
        self.rate, self.hop, self._size = (
            extractor.sampling_rate,
            extractor.hop_length,
            extractor.n_fft,
        )
        self.frames = 2 * config.max_source_positions
        window = torch.hann_window(self._size, dtype=torch.float64)
        waves = torch.view_as_real(torch.fft.rfft(window.diag()))
        self.register_buffer("waves", waves.flatten(1).float())
        self.register_buffer("filters", torch.from_numpy(extractor.mel_filters).float())

    def forward(self, waveform: Tensor) -> Tensor:
        """From [1, samples] to [1, bands, frames]."""
        padded = torch.nn.functional.pad(waveform, (self._size // 2,) * 2, "reflect")[0]
        frames = padded.unfold(0, self._size, self.hop)[: self.frames]
        power = (frames @ self.waves).unflatten(1, (-1, 2)).square().sum(2)
        features = ((power @ self.filters).clamp(min=1e-10).log10().T[None] + 4) / 4
        return features.maximum(features.amax() - SPAN_OF_FEATURES)


def speech_of(model: Any, front_end: LogMel) -> Speech:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    def setting(name: str) -> Any:
        return getattr(model.generation_config, name, None)

    languages = {name.strip("<|>"): token for name, token in (setting("lang_to_id") or {}).items()}
    languages |= {
        name: languages[code] for name, code in TO_LANGUAGE_CODE.items() if code in languages
    }
    forced = setting("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None)
    return Speech(
        rate=front_end.rate,
        hop=front_end.hop,
        frames=front_end.frames,
        languages=languages,
        tasks=setting("task_to_id") or {},
        language=setting("language"),
        task=setting("task"),
        forced=[token for _, token in forced or ()],
        no_timestamps=setting("no_timestamps_token_id"),
        latest_first_timestamp=setting("max_initial_timestamp_index"),
    )
