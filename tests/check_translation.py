"""Flan-T5's activations pass 65,504. This downloads it, so only `make examples` runs it."""

import pytest
import torch
import transformers
from exporting import Wrap

import vkdelegate

NAME = "google/flan-t5-small"
MOST_TOKENS = 40
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
PROMPTS = [
    "translate English to German: How old are you?",
    "translate English to German: The house is wonderful, and the garden behind it is very large.",
    "translate English to French: I would like a cup of coffee with milk, please.",
    "translate English to Romanian: The train leaves at seven in the morning.",
    "translate English to German: Thank you.",
]


def next_scores(self, prompt, answer):
    return self.t5(input_ids=prompt, decoder_input_ids=answer, use_cache=False).logits[:, -1]


def test_flan_t5_translates_in_fp16_with_no_option():
    """Every token is transformers' own, unless two scores are too close for half to tell apart."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    t5 = transformers.T5ForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32).eval()
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in PROMPTS]
    start = t5.config.decoder_start_token_id
    sizes = tuple({1: torch.export.Dim(name, min=1, max=64)} for name in ("prompt", "answer"))
    example = prompts[0], torch.tensor([[start, *prompts[0][0, :2]]])
    with pytest.warns(UserWarning, match="_keep_in_fp32_modules asks: wo"):
        data = vkdelegate.export(
            Wrap(next_scores, t5=t5), example, dynamic_shapes=(sizes,), precision="fp16"
        )

    with vkdelegate.load(data) as ours:
        for prompt in prompts:
            expected = t5.generate(prompt, max_new_tokens=MOST_TOKENS, **GREEDY)
            answer = [start]
            for token, (scores,) in zip(expected.sequences[0, 1:].tolist(), expected.logits):
                found = int(ours(prompt, torch.tensor([answer])).argmax())
                if found != token:
                    gap = scores[token] - scores[found]
                    assert gap < scores[token].abs() * torch.finfo(torch.float16).eps
                    print(f"a tie, {gap:.4f} apart: {tokenizer.decode([token, found])}")
                answer.append(token)
            print(tokenizer.decode(answer, skip_special_tokens=True))
