"""`vkdelegate export`, and the answers of the files that it makes."""

import io
import json
import os
import sys
from pathlib import Path

import pytest
import saved_models
import torch
import transformers

import vkdelegate
from vkdelegate.cli import main
from vkdelegate.huggingface.hub import samples
from vkdelegate.huggingface.hub.one_pass import OnePass
from vkdelegate.huggingface.hub.tasks import find_task
from vkdelegate.pytorch import checked

X = torch.linspace(-1, 1, 64).view(2, 32)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    torch.export.save(torch.export.export(torch.nn.Linear(32, 4), (X,)), folder / "layer.pt2")
    saved_models.save_bert(folder / "bert", transformers.BertModel)
    saved_models.save_bert(folder / "cut")
    os.truncate(folder / "cut/model.safetensors", 900)
    (folder / "custom").mkdir()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "custom/config.json").write_text(json.dumps(config))
    (folder / "custom/own.py").write_text("open('ran', 'w')")
    (folder / "old.pte").write_bytes(b"old")
    return folder


@pytest.fixture
def command(sources, monkeypatch, capsys):
    monkeypatch.chdir(sources)

    def run(*words):
        capsys.readouterr()
        return main(list(map(str, words))), *capsys.readouterr()

    return run


def test_a_program_is_exported_and_checked(command, tmp_path):
    options = "-o", tmp_path / "m.pte", "--quantize", "int8", "--json"
    status, output, progress = command("export", "layer.pt2", *options)
    assert status == 0
    assert "Checking against PyTorch" in progress
    expected = torch.export.load("layer.pt2").module()(X)
    error = (vkdelegate.load(tmp_path / "m.pte")(X) - expected).abs().max() / expected.abs().max()
    assert 0 < json.loads(output)["check"]["error"] == pytest.approx(error.item(), rel=1e-3)
    assert os.listdir(tmp_path) == ["m.pte"]


def test_without_a_device_the_file_is_not_checked(command, tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_DEVICE", "no such device")
    status, output, said = command("export", "layer.pt2", "-o", tmp_path / "m.pte")
    assert (status, "differs" in output) == (0, False)
    assert "warning: The file is not checked" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("layer.pt2 --precision fp16 --tolerance 1e-9", "differs from PyTorch by"),
        ("layer.pt2 --context 8", "--context is for models of transformers"),
        ("layer.pt2 -o layer.pt2", "is the model itself"),
        ("layer.pt2 -o bert", "not a regular file"),
        ("layer.pt2 -o absent/m.pte", "does not exist"),
        ("absent.pt2 -o /proc/m.pte", "Cannot write"),
        ("absent.pt2 --device misspelt", "misspelt"),
        ("absent.pt2", "Cannot read absent.pt2"),
        ("bert/config.json", "no .pt2 archive"),
        ("./absent/model", "neither a model's folder nor an id"),
        (".", "Found no config.json"),
        ("cut", "transformers cannot load cut"),
        ("custom", "custom code"),
        ("bert --quantize int3", "quantize must be one of"),
        ("bert --task poetry", "There is no task 'poetry'"),
        ("bert --task object-detection", "cannot be exported for object-detection"),
        ("bert --task text-classification", "such as 'classifier.bias'"),
        ("bert --context 97", "from 2 to 96"),
        ("bert --conversations 2", "for a decoder alone"),
        ("bert --revision main", "no revisions"),
    ],
)
def test_a_failure_is_explained_and_changes_no_file(command, line, message):
    before = sorted(os.listdir())
    status, output, said = command("export", "-o", "old.pte", *line.split())
    assert (status, output) == (1, "")
    assert message in said
    assert "bug" not in said
    assert (sorted(os.listdir()), Path("old.pte").read_bytes()) == (before, b"old")


def test_an_interrupted_check_leaves_no_file(command, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(checked, "compare", interrupt)
    assert command("export", "layer.pt2", "-o", tmp_path / "m.pte")[0] == 130
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("kind", "name", "embeds_sentences", "loader"),
    [
        ("BartForConditionalGeneration", None, False, "AutoModelForSeq2SeqLM"),
        ("WhisperForConditionalGeneration", None, False, "AutoModelForSpeechSeq2Seq"),
        ("Wav2Vec2ForCTC", "automatic-speech-recognition", False, "AutoModelForCTC"),
        ("MPNetForMaskedLM", None, False, "AutoModelForMaskedLM"),
        ("MPNetForMaskedLM", None, True, "AutoModel"),
        ("Qwen3ForCausalLM", None, True, "AutoModel"),
        ("BertForSequenceClassification", None, True, "AutoModelForSequenceClassification"),
        ("T5EncoderModel", None, False, "AutoModelForTextEncoding"),
        ("ViTForImageClassification", "image-feature-extraction", False, "AutoModel"),
    ],
)
def test_the_task_is_found(kind, name, embeds_sentences, loader):
    config = getattr(transformers, kind).config_class(architectures=[kind])
    assert find_task(config, name, embeds_sentences).loader == loader


@pytest.mark.parametrize(
    ("kind", "options", "longest"),
    [
        ("RobertaModel", {"pad_token_id": 1}, 94),
        ("LlamaForSequenceClassification", {}, 96),
        ("LlamaForSequenceClassification", {"pad_token_id": None}, None),
        ("ConvBertModel", {"embedding_size": 32}, None),
        ("FNetModel", {}, None),
    ],
)
@torch.no_grad()
def test_only_exact_padding_is_used(kind, options, longest):
    kind = getattr(transformers, kind)
    model = kind(saved_models.text_config(kind.config_class, **options)).eval()
    padding = OnePass(model, samples.samples(model, None, None), set()).describe({})["padding"]
    assert (padding and padding["lengths"][-1]) == longest


def text_of(model, tokenizer, inputs, skipped=0):
    tokens = model.generate(**inputs, max_new_tokens=8)[0, skipped:]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    assert text
    return text


@pytest.mark.whole_model
def test_an_encoder_and_a_decoder_answer_like_transformers(command, tmp_path):
    model, tokenizer = saved_models.save_t5(tmp_path), saved_models.byte_tokenizer()
    file = tmp_path / "m.pte"
    assert command("export", tmp_path, "-o", file, "--context", 32)[0] == 0
    expected = text_of(model, tokenizer, tokenizer("Hé", return_tensors="pt"))
    assert command("generate", file, "Hé", "--max-tokens", 8) == (0, expected + "\n", "")
    assert "no chat template" in command("chat", file)[2]
    assert "41 tokens, and the model reads 32" in command("generate", file, "x" * 40)[2]

    ours = vkdelegate.from_pretrained(file)
    batch = tokenizer(["Hé", "longer"], padding=True, return_tensors="pt") | {"max_new_tokens": 4}
    assert torch.equal(ours.generate(**batch, use_cache=True), model.generate(**batch))
    for option in ({"num_beams": 2}, {"min_length": 3}):
        with pytest.raises(vkdelegate.InputError, match=f"cannot apply {min(option)}"):
            ours.generate(**batch, **option)
    ours.generation_config.forced_bos_token_id = 7
    with pytest.raises(vkdelegate.InputError, match="cannot apply forced_bos_token_id"):
        ours.generate(**batch)


@pytest.mark.whole_model
def test_a_chat_about_a_picture_goes_like_transformers(command, tmp_path, monkeypatch):
    model = saved_models.save_llava(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    status, _, said = command("export", tmp_path, "-o", file := tmp_path / "m.pte")
    assert (status, "warning" in said) == (0, False), said
    samples.picture(45, 30).save(image := tmp_path / "picture.png")
    messages, expected = [], ""
    for parts in ([{"type": "image", "path": str(image)}], []):
        messages += [{"role": "user", "content": [*parts, {"type": "text", "text": "Hé?"}]}]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
        text = text_of(model, processor, inputs, inputs.input_ids.shape[1])
        messages += [{"role": "assistant", "content": [{"type": "text", "text": text}]}]
        expected += text + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hé?\nHé?\n".encode())))
    assert command("chat", file, "--image", image, "--max-tokens", 8) == (0, expected, "")
    assert "as a picture" in command("generate", file, "Hi", "--image", file)[2]
