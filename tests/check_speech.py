"""Whisper on synthetic speech. This downloads it, so only `make examples` runs it."""

import shutil
import subprocess

import pytest
import torch
import transformers

import vkdelegate
from vkdelegate.api.audio import read_audio
from vkdelegate.api.speech import transcribe

NAME = "openai/whisper-tiny"
STORY = (
    "The train leaves at seven in the morning, and it arrives in the city just before noon. Many "
    "people like to read a book on the way, while others look out of the window at the fields and "
    "the rivers. When the weather is fine, you can see the mountains far away in the south. In "
    "winter they are covered with snow, and the children go there to ski. My grandmother lived in "
    "a small village near the sea. Every summer we went to visit her, and she baked bread for us. "
    "This is the end of the recording."
)
GERMAN = "Guten Morgen. Ich möchte heute mit dem Zug nach Berlin fahren."

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")


@pytest.fixture(scope="module")
def whisper():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME, dtype=torch.float32)
    with vkdelegate.load(vkdelegate.export_seq2seq_lm(model, precision="fp16")) as loaded:
        yield model, transformers.AutoProcessor.from_pretrained(NAME), loaded


@pytest.mark.parametrize(
    ("voice", "text", "options", "word"),
    [
        ("en-us", "The train leaves at seven in the morning.", {}, "morning"),
        ("de", GERMAN, {}, "Morgen"),
        ("de", GERMAN, {"language": "german", "task": "translate"}, "morning"),
        ("en-us", STORY, {}, "recording"),
    ],
    ids=["English", "German", "translated", "long"],
)
def test_whisper_hears_what_transformers_hears(whisper, tmp_path, voice, text, options, word):
    model, processor, loaded = whisper
    path = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, text], check=True)
    samples = read_audio(path, 16_000)
    assert (len(samples) > 30 * 16_000) == (text == STORY)
    whole = {"truncation": False, "padding": "longest"} if text == STORY else {}
    inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", **whole)
    expected = model.generate(**inputs, **options, return_timestamps=text == STORY)[0]
    found = processor.decode(list(transcribe(loaded, path, **options)))
    print(found)
    assert found == processor.decode(expected, skip_special_tokens=True)
    assert word in found
