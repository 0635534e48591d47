"""What Whisper needs around the model: its log-mel front end, and its special tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vkdelegate.api.seq2seq_facts import SPAN_OF_FEATURES, Speech


class LogMel(torch.nn.Module):
    """What transformers' WhisperFeatureExtractor computes, with its window and its filters."""

    window: Tensor
    filters: Tensor

    def __init__(self, config: Any) -> None:
        from transformers import WhisperFeatureExtractor

        super().__init__()
        extractor = WhisperFeatureExtractor(config.num_mel_bins)
        self.rate, self.hop = extractor.sampling_rate, extractor.hop_length
        self.frames = 2 * config.max_source_positions
        self.register_buffer("window", torch.hann_window(extractor.n_fft))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T).float().contiguous())

    def forward(self, waveform: Tensor) -> Tensor:
        """From [1, samples] to [1, bands, frames]."""
        size = len(self.window)
        spectra = torch.stft(waveform, size, self.hop, window=self.window, return_complex=True)
        power = spectra[..., :-1].abs() ** 2
        features: Tensor = ((self.filters @ power).clamp(min=1e-10).log10() + 4) / 4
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
