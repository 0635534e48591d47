"""Pipelines on pretrained models. They download about 1 GB, so only `make examples` runs them."""

import numpy as np
import pytest
import saved_models
from pipelines import assert_pipelines_agree
from sentence_transformers import CrossEncoder, SentenceTransformer

import vkdelegate
from vkdelegate.huggingface.hub.samples import picture

TEXTS = ["Maria Silva flew from Lisbon to Köln with Lufthansa.", "What a dull film."]
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKDELEGATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.mark.parametrize(
    ("task", "name", "inputs"),
    [
        (
            "text-classification",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            TEXTS,
        ),
        ("token-classification", "dslim/bert-base-NER", TEXTS[:1]),
        ("feature-extraction", MINI_LM, TEXTS),
        ("image-classification", "microsoft/resnet-18", [picture(300, 200)]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_pipeline_agrees(task, name, inputs):
    assert_pipelines_agree(task, name, vkdelegate.from_pretrained(name), inputs)


def test_a_detector_takes_any_size(tmp_path):
    """A seeded one, since DETR's published weights need timm."""
    saved_models.save_detr(tmp_path)
    images, ours = [picture(50, 40), picture(40, 90)], vkdelegate.from_pretrained(tmp_path)
    assert_pipelines_agree("object-detection", tmp_path, ours, images, threshold=0)


def test_sentences_are_embedded_alike():
    sentences = SentenceTransformer(MINI_LM)
    expected = sentences.encode(TEXTS)
    sentences[0].model = vkdelegate.from_pretrained(MINI_LM)
    np.testing.assert_allclose(sentences.encode(TEXTS), expected, atol=1e-5)


def test_pairs_are_scored_alike():
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("Who flew?", each) for each in TEXTS]
    scorer = CrossEncoder(name)
    expected = scorer.predict(pairs)
    scorer[0].model = vkdelegate.from_pretrained(name)
    np.testing.assert_allclose(scorer.predict(pairs), expected, atol=1e-4)
