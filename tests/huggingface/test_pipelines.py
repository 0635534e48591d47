"""Pipelines and sentence-transformers take what `from_pretrained` returns, and agree with torch."""

import copy
import shutil
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import saved_models
import torch
import transformers
from pipelines import assert_pipelines_agree

import vkdelegate
from vkdelegate.api.inspector import Inspector
from vkdelegate.huggingface.hub import pretrained
from vkdelegate.huggingface.hub.checkpoint import Checkpoint
from vkdelegate.huggingface.hub.samples import picture

pytestmark = pytest.mark.whole_model
TEXTS = ["Ada lives in Köln.", "No.", "A somewhat longer text, of over 32 bytes."]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKDELEGATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return folder, saved_models.save_bert(folder, num_labels=3), vkdelegate.from_pretrained(folder)


def test_text_classification(classifier):
    folder, _, ours = classifier
    assert_pipelines_agree("text-classification", folder, ours, TEXTS, top_k=None, batch_size=3)


def test_token_classification(tmp_path):
    saved_models.save_bert(tmp_path, transformers.BertForTokenClassification, num_labels=4)
    assert_pipelines_agree("ner", tmp_path, vkdelegate.from_pretrained(tmp_path), TEXTS[:2])


def test_feature_extraction_and_sentence_transformers(tmp_path):
    saved_models.save_bert(tmp_path, transformers.BertForMaskedLM)
    ours = vkdelegate.from_pretrained(tmp_path, task="feature-extraction")
    assert_pipelines_agree("feature-extraction", tmp_path, ours, TEXTS[:2])
    assert ours(torch.tensor([[5]])).pooler_output is None  # its weights were never saved

    sentences = pytest.importorskip("sentence_transformers").SentenceTransformer(str(tmp_path))
    expected = sentences.encode(TEXTS)
    sentences[0].model = ours
    assert not list(sentences.parameters())
    np.testing.assert_allclose(sentences.encode(TEXTS), expected, atol=1e-4)


def test_object_detection(tmp_path):
    saved_models.save_yolos(tmp_path)
    images, ours = [picture(50, 40), picture(40, 90)], vkdelegate.from_pretrained(tmp_path)
    assert_pipelines_agree("object-detection", tmp_path, ours, images, threshold=0)


def test_text_generation(tmp_path):
    saved_models.save_llama(tmp_path, no_repeat_ngram_size=2)
    ours, options = vkdelegate.from_pretrained(tmp_path), {"max_new_tokens": 6, "do_sample": False}
    chat = [{"role": "user", "content": "Hi"}]
    assert_pipelines_agree("text-generation", tmp_path, ours, [chat], **options)
    assert_pipelines_agree("text-generation", tmp_path, ours, ["No."], num_beams=2, **options)
    assert_pipelines_agree("text-generation", tmp_path, ours, TEXTS[:2], batch_size=2, **options)
    with pytest.raises(vkdelegate.InputError, match="only the last position"):
        ours(torch.tensor([[5, 6]]))


def test_texts_are_padded_to_a_few_lengths_and_batches_split(classifier):
    _, theirs, ours = classifier
    with Inspector(ours.loaded).watching() as calls:
        for tokens in (torch.randint(3, 259, shape) for shape in [(1, 1), (1, 11), (33, 9)]):
            torch.testing.assert_close(
                ours(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=0
            )
    assert [call.inputs[0].shape for call in calls] == [(1, 16), (1, 16), (32, 16), (1, 16)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"position_ids": torch.zeros(1, 4).long()}, "without position_ids"),
        ({"labels": torch.tensor([0])}, "without labels"),
        ({"output_hidden_states": True}, "without output_hidden_states"),
        ({"input_ids": None}, "needs input_ids"),
        ({"input_ids": torch.ones(4).long()}, r"shape \[4\]"),
        ({"input_ids": torch.ones(1, 97).long()}, "97 tokens, and the model takes 96"),
        ({"attention_mask": torch.ones(2, 4).long()}, r"shape \[2, 4\]"),
        ({"attention_mask": torch.ones(1, 3).long()}, "attention_mask"),
    ],
)
def test_what_the_file_cannot_do_is_refused(classifier, arguments, message):
    with pytest.raises(vkdelegate.InputError, match=message):
        classifier[2](**{"input_ids": torch.ones(1, 4).long()} | arguments)


def test_padding_is_refused_by_a_file_that_cannot_find_a_rows_end(classifier, monkeypatch):
    """Such a file takes one row, as that of a Llama classifier without a pad_token_id does."""
    ours, tokens = classifier[2], torch.tensor([[4, 5], [6, 0]])
    one_row = replace(ours._inputs["input_ids"], bounds=((1, 1), (1, 96)))
    monkeypatch.setitem(ours._inputs, "input_ids", one_row)
    assert len(ours(tokens).logits) == 2
    with pytest.raises(vkdelegate.InputError, match="without a pad_token_id"):
        ours(tokens, attention_mask=tokens != 0)


@pytest.mark.parametrize("option", ["precision", "quantize", "device"])
def test_a_wrong_option_is_refused_before_the_model_is_read(option):
    with pytest.raises(vkdelegate.Error, match="misspelt"):
        vkdelegate.from_pretrained("./absent/model", **{option: "misspelt"})


def test_it_is_copied_but_not_saved(classifier, tmp_path):
    ours, tokens = classifier[2], torch.tensor([[4, 5]])
    assert torch.equal(copy.deepcopy(ours)(tokens, return_dict=False)[0], ours(tokens).logits)
    with pytest.raises(vkdelegate.UnsupportedError, match="no torch weights"):
        ours.save_pretrained(tmp_path)


def test_the_cache_is_keyed_by_all_that_matters(classifier, tmp_path, monkeypatch):
    class Miss(Warning):
        pass

    def is_cached(**options):
        try:
            return vkdelegate.from_pretrained(folder, **options) is not None
        except Miss:
            return False

    def export_again(*_):
        raise Miss

    monkeypatch.setattr(pretrained, "model_job", export_again)
    folder = shutil.copytree(classifier[0], tmp_path / "moved")
    assert is_cached()
    assert is_cached(task="sentiment-analysis", precision="fp32")
    for options in [{"precision": "fp16"}, {"quantize": "int8"}, {"context": 8}, {"task": "ner"}]:
        assert not is_cached(**options)
    with monkeypatch.context() as patch:
        patch.setattr(vkdelegate, "__version__", "99")
        assert not is_cached()
    (other := folder / "additional_chat_templates").mkdir()
    (other / "tools.jinja").write_text("{{ tools }}")
    assert not is_cached()
    shutil.rmtree(other)

    entry = Path(classifier[2].loaded._loaded.file.source.reference())
    whole, weight = entry.read_bytes(), classifier[1].classifier.weight[0, :1].detach().numpy()
    assert whole.count(weight.tobytes()) == 1
    (damaged := tmp_path / "damaged.pte").write_bytes(whole.replace(weight.tobytes(), bytes(4)))
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "_cached_path", lambda *_: damaged)
        assert not is_cached()

    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert not is_cached()


def test_image_classifiers_share_one_export_and_keep_no_weights(tmp_path, monkeypatch):
    saved_models.save_vit(tmp_path / "model")
    load, weights, models = Checkpoint.model, [], []

    def watched(*arguments):
        model, left_out = load(*arguments)
        weights.append([weakref.ref(each.untyped_storage()) for each in model.parameters()])
        return model, left_out

    monkeypatch.setattr(Checkpoint, "model", watched)
    monkeypatch.setattr(pretrained, "_cached_path", lambda *_: tmp_path / "cached.pte")
    (tmp_path / "cached.pte").write_bytes(b"cut short")

    def call():
        models.append(vkdelegate.from_pretrained(tmp_path / "model"))

    threads = [threading.Thread(target=call) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (len(models), len(weights)) == (2, 1)
    assert all(each() is None for each in weights[0])
    images = [picture(50, 40), picture(20, 90)]
    assert_pipelines_agree("image-classification", tmp_path / "model", models[1], images)
