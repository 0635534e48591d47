"""Files that a .pte carries."""

import io
import json
import zipfile

import pytest
import torch

import vkdelegate
from vkdelegate.cli import main
from vkdelegate.format import attachments
from vkdelegate.format.source import Source

FILES = {"tokenizer.json": b"{}" * 500, "labels/empty.txt": b""}


def read(packed, key=None):
    return dict(attachments.Attachments(Source(b"model"), {key or attachments.key(packed): packed}))


def test_files_stay_in_the_program_and_are_listed(tmp_path, capsys):
    path = tmp_path / "model.pte"
    layer = torch.nn.Linear(2, 2)
    vkdelegate.export(layer, torch.ones(2), path, files=FILES, external_weights=True)
    assert dict(vkdelegate.load(path).files) == FILES
    path.with_suffix(".ptd").unlink()
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"] == {n: len(d) for n, d in FILES.items()}
    assert main(["inspect", str(path)]) == 0
    assert "tokenizer.json    1000 B" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["../up", "/root", "a/../../b", "C:\\x", "", "a\n"])
def test_a_name_must_stay_inside_a_folder(name):
    with pytest.raises(vkdelegate.ExportError, match="plain relative name"):
        attachments.pack({name: b""})
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), b"")
    with pytest.raises(vkdelegate.FormatError, match="plain relative name"):
        read(packed.getvalue())


def test_damage_is_found():
    packed = attachments.pack(FILES)
    with pytest.raises(vkdelegate.FormatError, match="checksum"):
        read(packed.replace(b"empty", b"emptz"), attachments.key(packed))
    with pytest.raises(vkdelegate.FormatError, match="cannot be unpacked"):
        read(packed[:-9])
