"""Files that earlier releases wrote still give PyTorch's answers, and damaged ones do no harm."""

import sys

import pytest

import vkdelegate
from scripts.stress import stored
from vkdelegate.format import pte_reader
from vkdelegate.format.blob_layout import VERSION
from vkdelegate.format.source import Source

WHOLE_MODELS = ("causal", "chat", "conversations", "whisper")
FILES = [
    pytest.param(name, marks=pytest.mark.whole_model if name.endswith(WHOLE_MODELS) else ())
    for name in stored.names()
]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("features", ["all", "baseline"])
def test_stored_files_still_run(name, features, shipped_spirv, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", features)
    file = stored.read(name)
    with file.load() as model:
        file.assert_answers(model)


def test_every_format_version_has_stored_files():
    folders = {name.partition("/")[0] for name in stored.names()}
    missing = {f"v{version}" for version in range(1, VERSION + 1)} - folders
    assert not missing, "run `python -m scripts.stress.store`"


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory need Linux")
def test_damaged_files_run_or_raise_our_error(baseline):
    from scripts.stress import fuzz

    counts = fuzz.run(range(300))
    assert "FAILED" not in counts
    assert min(counts[outcome] for outcome in ("ran", "FormatError", "UnsupportedError")) >= 10


def test_damaged_weights_are_found_on_request():
    file = stored.read("v1/external_weights")
    vkdelegate.load(file.program, data=file.data, verify_weights=True).close()
    weight = bytes(max(pte_reader.read_data(Source(file.data)).values(), key=len))
    damaged = file.data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:])
    with pytest.raises(vkdelegate.FormatError, match=r"linear\.weight.*checksum"):
        vkdelegate.load(file.program, data=damaged, verify_weights=True)
