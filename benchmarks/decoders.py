"""The language models that the benchmark runs. The weights are seeded."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Decoder:
    """A Llama, or a Mixtral if it has experts, of which a token uses two."""

    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0
    is_tied: bool = True  # the embedding is also the last layer
    quantize: str | None = None
    precision: str = "fp16"
    matrix_units: bool = True
    conversations: int = 1  # with more, it is those together that are timed
    # In tokens. Decoding is timed after the short prompt, and after the long one.
    short_prompt: int = 32
    long_prompt: int = 8192
    answer: int = 128

    @property
    def context(self) -> int:
        return self.long_prompt + 2 * self.answer

    def shrunk(self) -> Decoder:
        narrow = replace(self, width=128, mlp_width=256, heads=2, key_heads=1, vocabulary=512)
        return replace(narrow, layers=1, long_prompt=64, answer=4)

    def build(self) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

        torch.manual_seed(0)
        experts = {"num_local_experts": self.experts} if self.experts else {}
        config = (MixtralConfig if self.experts else LlamaConfig)(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.context,
            tie_word_embeddings=self.is_tied,
            **experts,
        )
        return AutoModelForCausalLM.from_config(config).eval()


_LLAMA = Decoder("Llama-3.2-1B, fp16", 16, 2048, 8192, 32, 8, 128256)
_LLAMA_INT4 = replace(_LLAMA, name="Llama-3.2-1B, int4", quantize="int4-only")
DECODERS = {
    "smollm2": Decoder("SmolLM2-135M, fp16", 30, 576, 1536, 9, 3, 49152),
    "llama": _LLAMA,
    "llama-int4": _LLAMA_INT4,
    "llama-together": replace(_LLAMA, conversations=8, long_prompt=512),
    "llama-int4-together": replace(_LLAMA_INT4, conversations=8, long_prompt=512),
    "llama-portable": replace(
        _LLAMA_INT4, name="The same, with matrix units off", precision="fast", matrix_units=False
    ),
    "llama-8b": Decoder(
        "8 layers of Llama-3-8B, int4", 8, 4096, 14336, 32, 8, 32000, 0, False, "int4-only"
    ),
    "mixtral": Decoder("A small Mixtral, fp16", 8, 1024, 2048, 16, 4, 32000, 8, False),
}


def round_weights(model: torch.nn.Module, scheme: str) -> None:
    """Makes a model of Llama's kind the dequantized reference of an export with this `quantize`."""
    from vkdelegate.backend.quantization import SCHEMES, quantize
    from vkdelegate.format.packings import AFFINE

    packings = SCHEMES[scheme]
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for name, weight in model.named_parameters():
        packing = packings.sensitive if re.search(r"\.([qkv]|down)_proj", name) else packings.usual
        rows = weight.data.view(-1, weight.shape[-1])
        if weight.dim() > 1 and (
            matrix := quantize(rows, packings.tied if uses[id(weight)] > 1 else packing)
        ):
            codes, scales = matrix.codes.tensor, matrix.scales.tensor
            if matrix.op == AFFINE:
                rows.copy_((codes.view(*scales.shape, -1) * scales[..., None]).flatten(1))
            else:
                decode = getattr(torch.ops.vkdelegate, matrix.op.removeprefix("vkdelegate."))
                rows.copy_(decode(codes, scales, rows.dtype))
