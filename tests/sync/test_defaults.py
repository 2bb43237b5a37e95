"""Inputs that must never pass or be converted under default settings, through every public way in."""

from sync.tiny_moe import TinyMoe, command

import snapshot


def test_what_convert_wrote_passes_with_the_same_arguments_and_no_warning(tmp_path, monkeypatch, capsys):
    model = TinyMoe(tmp_path)
    arguments = model.manifest_file(2), "--trainer", model.checkpoint
    assert command(monkeypatch, capsys, "convert", *arguments, "-o", tmp_path / "sent")[0] == 0
    check = "check", *arguments, "--sent", tmp_path / "sent", "--values", "--fail_on", "warning"
    assert command(monkeypatch, capsys, *check)[0] == 0
    assert snapshot.check(arguments[0], model.checkpoint, tmp_path / "sent", values=True).findings == []
