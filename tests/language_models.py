"""Small seeded language models, and how to compare our tokens with transformers'."""

import numpy as np
import torch
import transformers
from exporting import Exported
from harness import assert_matches

import vkdelegate

SIZES = {"vocab_size": 1100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True),
    "mistral": lambda: transformers.MistralConfig(
        **SIZES | {"num_hidden_layers": 1}, **HEADS, sliding_window=6
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=1100, n_embd=64, n_layer=1, n_head=4, initializer_range=0.2
    ),
}
PROMPT = [5, 900, 17, 3, 1050, 8, 77]
CONTEXT = 300


def build(name):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # gains of 1 and biases of 0 would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def with_nan(program, name, row):
    """The file with NaN in one row of the float32 weight that has `name` in its own."""
    exported = Exported(program)
    (weight,) = (value for key, value in exported.held().items() if name in key)
    data = bytes(exported.weights[weight.data_key])
    spoiled = np.frombuffer(data, np.float32).reshape(weight.shape).copy()
    spoiled[row] = np.nan
    return program.replace(data, spoiled.tobytes())


def last_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def assert_continues_like(model, loaded, prompt, count, tolerance=1e-4):
    tokens = list(prompt)
    for token in vkdelegate.generate(loaded, prompt, count):
        logits = torch.from_numpy(loaded.method("logits")())
        assert_matches(logits, expected := last_logits(model, tokens), tolerance)
        assert token == logits.argmax()
        assert token == expected.argmax() or tolerance > 1e-4  # halves may swap a near tie
        tokens.append(token)
    assert len(tokens) == len(prompt) + count
