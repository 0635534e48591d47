"""Our tokenizer and templates give what transformers' do."""

import random

import pytest
import tokenizers
import transformers
from saved_models import byte_tokenizer
from tokenizers import decoders, models, pre_tokenizers

import vkdelegate
from vkdelegate.huggingface.hub.checkpoint import saved_files
from vkdelegate.text import defaults, template
from vkdelegate.text.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "<é> 'a'"}, {"role": "assistant", "content": "b"}]


def sentence_pieces():
    """A word's first token has its space, which the text's first token loses."""
    names = ["</s>", "▁", "▁a", "b", "▁é", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True)
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def cleaned_words():
    names = ["</s>", "do", "n't", "n", "t", "'", "'s", ".", ",", "longer", "re"]
    backend = tokenizers.Tokenizer(models.WordLevel({w: n for n, w in enumerate(names)}, "</s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", clean_up_tokenization_spaces=True
    )


@pytest.mark.parametrize(
    ("make", "count"), [(byte_tokenizer, 259), (sentence_pieces, 5), (cleaned_words, 11)]
)
def test_the_pieces_add_up_to_the_text(make, count):
    theirs, draw = make(), random.Random(0)
    ours = Tokenizer(saved_files(theirs))
    for _ in range(300):
        tokens = draw.choices(range(count), k=12)
        assert "".join(ours.decode(tokens)) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("make", [byte_tokenizer, sentence_pieces])
def test_each_character_comes_whole_and_at_once(make):
    ours, text = Tokenizer(saved_files(make())), "bü結🙂b"
    tokens = iter(ours.encode(text, add_special_tokens=False))
    pieces = ours.decode(tokens)
    assert [next(pieces) for _ in range(4)] == list(text[:4])
    assert len(list(tokens)) == 1


def test_saved_truncation_and_padding_do_not_apply():
    theirs = byte_tokenizer()
    theirs(["a", "bcdef"], padding="max_length", truncation=True, max_length=4)
    ours = Tokenizer(saved_files(theirs))
    assert [ours.encode(text) for text in ("a", "bcdef")] == theirs(["a", "bcdef"]).input_ids


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}\n  {% for m in messages %}\n{{ m.content }}\n  {% endfor %}\n",
        "{{ messages | tojson }}{{ {'b': 1, 'a': 2} | tojson(indent=1) }}",
        "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}{{ add_generation_prompt }}",
        "{% for m in messages %}{% generation %} {{ loop.index }}{% endgeneration %}{% endfor %}",
        "{% set n = namespace(a=1) %}{% for m in messages %}{% set n.a = 2 %}{% endfor %}{{ n.a }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%%') }}{{ strftime_now('%C') }}",
        "{{ tools is none }}{{ documents is none }}{{ unk_token is defined }}{{ image_token }}",
    ],
)
def test_templates_render_as_in_transformers(source):
    theirs = byte_tokenizer(chat_template=source, extra_special_tokens={"image_token": "<i>"})
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert Tokenizer(saved_files(theirs)).render(MESSAGES) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.clear() }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(_private=1) }}",
        "{% include 'pyproject.toml' %}",
        "{{ range(10 ** 9) | list }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% if %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(vkdelegate.FormatError, match="chat template failed"):
        template.render(source, MESSAGES, {})
    assert MESSAGES[0]["role"] == "user"


def test_a_template_may_refuse():
    with pytest.raises(vkdelegate.InputError, match=r"refuses this conversation: No systems\."):
        template.render("{{ raise_exception('No systems.') }}", MESSAGES, {})


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_broken_file_is_named(name):
    with pytest.raises(vkdelegate.FormatError, match=f"Cannot use the model's {name}"):
        Tokenizer(saved_files(byte_tokenizer()) | {name: b"[\xff"})


@pytest.mark.parametrize(
    ("config", "chosen", "expected"),
    [
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_p": 0.9}, {}, {"temperature": 1, "top_k": 50, "top_p": 0.9}),
        ({"do_sample": True, "top_k": 5}, {"temperature": 0}, {"temperature": 0, "top_k": 5}),
        ({"temperature": 0.6}, {"top_k": 0}, {"temperature": 0.6, "top_k": 0}),
        ({}, {"seed": 1}, {"seed": 1}),
    ],
)
def test_flags_override_the_models_sampling(config, chosen, expected):
    assert defaults.sampling(config, chosen) == expected
