"""Sound files of every common kind become the same samples."""

import io
import struct

import numpy as np
import pytest
import soundfile

import vkdelegate
from vkdelegate.api import audio
from vkdelegate.api.audio import read_audio

RATE = 16_000


def tone(rate, hertz=440):
    return np.sin(2 * np.pi * hertz * np.arange(rate // 5) / rate) / 2


def written(samples, rate=RATE, subtype="PCM_16", format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("rate", "subtype", "channels", "format", "tolerance"),
    [
        (16_000, "PCM_16", 1, "WAV", 1e-4),
        (8_000, "PCM_U8", 1, "WAV", 2e-2),
        (8_000, "ULAW", 2, "WAV", 3e-2),
        (22_050, "PCM_24", 2, "WAV", 1e-4),
        (44_100, "PCM_32", 2, "WAVEX", 1e-4),
        (48_000, "FLOAT", 6, "WAVEX", 1e-4),
        (96_000, "DOUBLE", 1, "WAV", 1e-4),
        (11_025, "PCM_16", 2, "FLAC", 1e-4),
    ],
)
def test_every_rate_width_and_channel_count(rate, subtype, channels, format, tolerance, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    path = tmp_path / "tône.wav"
    path.write_bytes(written(np.outer(tone(rate), gains), rate, subtype, format))
    found = read_audio(path, RATE)
    assert found.dtype == np.float32 and found.shape == tone(RATE).shape
    np.testing.assert_allclose(found[400:-400], tone(RATE)[400:-400], atol=tolerance)


def test_what_the_new_rate_cannot_hold_is_not_folded_into_speech():
    found = read_audio(written(tone(48_000, hertz=9_000), 48_000, "FLOAT"), RATE)
    assert np.abs(found[400:-400]).max() < 1e-4


def test_a_file_that_is_cut_short_is_read_with_a_warning():
    whole = written(tone(RATE))
    with pytest.warns(UserWarning, match=r"missing, after 0\.1 s"):
        found = read_audio(whole[:-3200], RATE)
    np.testing.assert_array_equal(found, read_audio(whole, RATE)[:1600])


@pytest.mark.filterwarnings("error")
def test_a_header_from_a_pipe_promises_more_than_there_is():
    whole = written(tone(RATE))
    endless = struct.pack("<I", 0x7FFFF000)
    piped = whole[:4] + endless + whole[8:40] + endless + whole[44:]
    np.testing.assert_array_equal(read_audio(piped, RATE), read_audio(whole, RATE))


def test_a_flac_from_a_pipe_does_not_know_its_length():
    whole = written(tone(RATE), format="FLAC")
    piped = whole[:22] + bytes(4) + whole[26:]
    np.testing.assert_array_equal(read_audio(piped, RATE), read_audio(whole, RATE))


@pytest.mark.parametrize(("format", "subtype"), [("MP3", None), ("OGG", "VORBIS")])
def test_compressed_sound_has_no_seams_between_blocks(format, subtype, monkeypatch):
    data = written(np.tile(tone(44_100), 5), 44_100, subtype, format)
    monkeypatch.setattr(audio, "_BLOCK", 10_000)
    expected = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    np.testing.assert_allclose(read_audio(data, 44_100), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"This is only text, and long enough for a header.", "Format not recognised"),
        (written(tone(RATE))[:30], "as sound"),
        (written(np.zeros(0)), "no samples"),
        (written(np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        (written(tone(RATE), rate=1), "too few"),
    ],
    ids=["empty", "text", "cut", "header", "NaN", "rate"],
)
def test_what_cannot_be_read_names_the_cause(data, cause, tmp_path):
    (path := tmp_path / "speech.wav").write_bytes(data)
    with pytest.raises(vkdelegate.InputError, match=rf"speech\.wav.*{cause}"):
        read_audio(path, RATE)


def test_a_path_that_is_no_file(tmp_path):
    for path in (tmp_path / "absent.wav", tmp_path):
        with pytest.raises(vkdelegate.InputError, match=f"Cannot read .*{path.name}: "):
            read_audio(path, RATE)
