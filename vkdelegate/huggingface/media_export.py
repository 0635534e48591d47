"""Tries and traces the part of a decoder that sees or hears, or else says why it is left out."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from vkdelegate.api.media import FILE
from vkdelegate.api.slots import parts
from vkdelegate.errors import Error, ExportError
from vkdelegate.huggingface.decoder import CacheLayout, Decoder
from vkdelegate.huggingface.media import Encoder, Marker, Tower, example_inputs, with_features
from vkdelegate.huggingface.trial import example_tokens, is_close, own_logits
from vkdelegate.pytorch.export import trace

_TOWER = re.compile("vision|visual|image|video|audio|speech")  # in the name of its configuration
_TEXT_AROUND = 2  # tokens on each side of the trial's picture
_CALLER = 3


class Media(NamedTuple):
    model: Any  # which reads the features that the methods leave
    methods: dict[str, ExportedProgram]
    files: dict[str, bytes]


def export_media(
    model: Any, original: Any, layout: CacheLayout, context: int, slots: int, inputs: Any
) -> Media:
    """Without `inputs` it tries a picture of the usual size, and only warns if that fails."""
    towers = _TOWER.findall(" ".join(filter(vars(model.config).get, model.config.sub_configs)))
    if (inputs is None and not towers) or (isinstance(inputs, Mapping) and not inputs):
        return Media(model, {}, {})
    try:
        if slots > 1:
            raise ExportError("that needs conversations=1")
        tower = Tower.of(original, example_inputs(original, inputs))
        if (count := tower.placement.count) >= context:
            raise ExportError(f"one {tower.kind} takes {count} tokens, so `context` must be more")
        check_placement(model, original, layout, tower)
        return _traced(with_features(model, tower, context), tower, context)
    except MemoryError:
        raise
    except Exception as error:  # the model's own code runs here
        said = str(error).partition("\n")[0].rstrip(".")
        reason = said if isinstance(error, Error) else f"{type(error).__name__}: {said}"
        if inputs is not None:
            raise ExportError(f"export_causal_lm cannot take these inputs: {reason}.") from error
    warnings.warn(
        f"The program reads only text: the model's {' and '.join(dict.fromkeys(towers))} layers "
        f"are left out ({reason}). Pass what its processor makes of one picture as `inputs`, or "
        "inputs={} for text alone.",
        stacklevel=_CALLER,
    )
    return Media(model, {}, {})


def check_placement(model: Any, original: Any, layout: CacheLayout, tower: Tower) -> None:
    """A picture within a text, read as `generate` does, must end like the model itself."""
    placement, markers = tower.placement, _markers(model.config)
    around = example_tokens(model, 2 * _TEXT_AROUND)[0]
    around[around == placement.token] = int(not placement.token)
    before, after = around.view(2, -1).tolist()
    tokens = torch.tensor([[*before, *[placement.token] * placement.count, *markers, *after]])
    length = tokens.shape[1]
    own = tower.own_arguments(original, tokens)
    expected = own_logits(original, input_ids=tokens, logits_to_keep=1, **own)

    model, places = with_features(model, tower, length), placement.places(tokens[0].tolist(), 1)
    model.placed_features.values[places[0]] = tower.features
    Marker(model)(*map(torch.from_numpy, placement.marks(places, length)))
    decoder = Decoder(model, layout, length)
    for start, end in parts(0, length, layout.switch, overlaps=False):
        decoder(tokens[:, start:end], torch.tensor([start]))
    if not is_close(model, decoder.logits, expected):
        raise ExportError(
            f"the model does more with its {tower.kind} features than to read them as tokens"
        )


def _markers(config: Any) -> list[int]:
    """Tokens that a processor puts around a picture. Ovis2 embeds them by its tower too."""
    lists = (value for name, value in vars(config).items() if name.endswith("_token_ids"))
    vocabulary = range(config.get_text_config().vocab_size)
    return [token for tokens in lists for token in tokens or () if token in vocabulary]


def _traced(model: Any, tower: Tower, context: int) -> Media:
    places = torch.arange(tower.placement.count)
    marks = tower.placement.marks(places[None].numpy(), context)
    methods = {
        "encode": trace(Encoder(model, tower), (places,), tower.floats, None, strict=False),
        "mark": trace(Marker(model), marks, None, None, strict=False),
    }
    return Media(model, methods, {FILE: tower.placement.to_bytes()})
