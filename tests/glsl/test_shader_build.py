from pathlib import Path

from vkdelegate.glsl import build


def write_nothing(*arguments, **options):
    """Stands for glslc, which the tests do not need."""
    if "-o" in arguments:
        Path(arguments[arguments.index("-o") + 1]).touch()
    return ""


def test_a_variant_goes_when_its_pragma_does(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "ROOT", tmp_path)
    monkeypatch.setattr(build, "COMPILED", tmp_path)
    monkeypatch.setattr(build, "_glslc", write_nothing)

    def compiled(source):
        (tmp_path / "scan.comp").write_text(source)
        build._compile("scan")
        return {path.stem for path in tmp_path.glob("*.spv")}

    assert compiled("#pragma variant A\n#pragma variant B\n") == {"scan", "scan.a", "scan.b"}
    assert compiled("#pragma variant B\n") == {"scan", "scan.b"}
