"""Flan-T5's activations pass 65,504. This downloads it, so only `make examples` runs it."""

import pytest
import torch
import transformers

import vkdelegate

NAME = "google/flan-t5-small"
MOST_TOKENS = 40
PROMPTS = [
    "translate English to German: How old are you?",
    "translate English to German: The house is wonderful, and the garden behind it is very large.",
    "translate English to French: I would like a cup of coffee with milk, please.",
    "translate English to Romanian: The train leaves at seven in the morning.",
    "translate English to German: Thank you.",
]


def test_flan_t5_translates_in_fp16_with_no_option():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32)
    with pytest.warns(UserWarning, match="_keep_in_fp32_modules asks: wo"):
        data = vkdelegate.export_seq2seq_lm(t5, context=64, precision="fp16")

    start, stop = [t5.config.decoder_start_token_id], tokenizer.eos_token_id
    with vkdelegate.load(data) as ours:
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt")
            expected = t5.generate(**inputs, max_new_tokens=MOST_TOKENS)[0]
            answer = list(vkdelegate.generate(ours, start, MOST_TOKENS, inputs=inputs, stop=stop))
            assert tokenizer.decode(answer) == tokenizer.decode(expected[1:-1])
            print(tokenizer.decode(answer))
