"""Files that earlier releases wrote still give PyTorch's answers, and damaged ones do no harm."""

import sys

import pytest

from scripts.stress import stored
from vkdelegate.format.blob_layout import VERSION


@pytest.mark.parametrize("name", stored.names())
def test_stored_files_still_run(name, baseline):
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
