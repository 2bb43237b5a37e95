"""Versions, the log, and what `accept` refuses."""

import datetime
import subprocess

import pytest

import snapshot
from snapshot.core.manifest import Parameter, Recipe
from support import manifest_of, run, view


def model(width, **provenance):
    return manifest_of(view({f"k{n}": [1] for n in range(9)} | {"w": [width]}), **provenance)


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], capture_output=True, text=True)


def commit(width):
    snapshot.accept("m", model(width), reason="the same reason")
    git("add", "-A")
    assert git("commit", "-m", f"width {width}").returncode == 0


def test_every_version_stays_readable_and_the_log_tells_why():
    assert snapshot.accept("m", model(1, engine="fastdeploy", versions={"fastdeploy": "2.4.0"}), reason="first") == 1
    assert snapshot.accept("m", model(2), reason="wider \u6743\n[red]") == 2
    assert [snapshot.load(name).parameters["w"].shape for name in ("m@1", "m@2", "m")] == [(1,), (2,), (2,)]
    log = run("baselines", "m").stdout
    assert f"m@1  {datetime.date.today()}  fastdeploy 2.4.0" in log
    assert "reason:  wider \u6743\\n[red]\n  changes: 1 reshaped" in log
    assert run("baselines").stdout.splitlines()[1].split()[:2] == ["m", "2"]
    with pytest.raises(snapshot.SnapshotError, match="no version 3"):
        snapshot.load("m@3")


def test_the_same_content_changes_nothing(tmp_path):
    snapshot.accept("m", model(1), reason="first")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    assert snapshot.accept("m", model(1, versions={"paddle": "newer"}), reason="again") == 1
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == before


@pytest.mark.parametrize(
    ("config", "settings", "environment", "version"),
    [
        ({"num_attention_heads": 4}, {}, {}, 2),
        ({}, {"enable_expert_parallel": True}, {}, 2),
        ({}, {}, {"FLAGS_weight_only_linear_arch": "75"}, 2),
        ({"_name_or_path": "/another/folder"}, {}, {}, 1),
    ],
)
def test_another_recipe_is_a_new_version_though_no_key_changed(config, settings, environment, version):
    first = Recipe({"num_attention_heads": 8}, {"tensor_parallel_size": 1})
    second = Recipe(first.config | config, first.settings | settings, environment)
    snapshot.accept("m", model(1, recipe=first), reason="first")

    assert snapshot.accept("m", model(1, recipe=second), reason="second") == version
    assert snapshot.load("m").recipe == (first, second)[version - 1]


def test_the_command_shows_what_it_changes():
    snapshot.accept("m", model(1), reason="first")
    model(2).save("new.json")
    result = run("accept", "m", "new.json", "--reason", "wider")
    assert result.returncode == 0
    assert "[1] -> [2]" in result.stdout
    assert "FAIL" not in result.stdout


@pytest.mark.parametrize(
    "less", [model(1, engine="predict"), manifest_of(view({"w": Parameter()}), holds=["mapping"], engine="text")]
)
def test_a_prediction_or_less_replaces_a_real_capture_only_with_allow_partial(less):
    snapshot.accept("m", model(1), reason="first")
    with pytest.raises(snapshot.SnapshotError, match="allow_partial"):
        snapshot.accept("m", less, reason="less")
    assert snapshot.accept("m", less, reason="less", allow_partial=True) == 2


def test_a_real_capture_replaces_an_equal_prediction():
    snapshot.accept("m", model(1, engine="predict"), reason="first")
    assert snapshot.accept("m", model(1), reason="confirmed") == 2
    assert not snapshot.load("m").predicted


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/b", "..", ".", "", "m@1", "a\\b", "m\n"])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(snapshot.SnapshotError, match="cannot name a baseline"):
        snapshot.accept(name, model(1), reason="why")
    assert list(tmp_path.iterdir()) == []


def test_a_link_cannot_leave_the_folder(tmp_path):
    for folder in ("outside", "baselines"):
        (tmp_path / folder).mkdir()
    (tmp_path / "baselines" / "m").symlink_to(tmp_path / "outside")
    with pytest.raises(snapshot.SnapshotError, match="outside"):
        snapshot.accept("m", model(1), reason="why")


def test_nothing_but_accept_writes_a_baseline(tmp_path):
    snapshot.accept("m", model(1), reason="first")
    file = tmp_path / "baselines" / "m" / "manifest.json"
    with pytest.raises(snapshot.SnapshotError, match="only `snapshot accept`"):
        model(2).save(file)
    file.write_text(file.read_text().replace("bfloat16", "int8"))
    with pytest.raises(snapshot.SnapshotError, match="was edited"):
        snapshot.load("m")


def test_a_checkout_with_crlf_opens(tmp_path):
    for width in (1, 2):
        snapshot.accept("m", model(width), reason="why")
    for path in tmp_path.rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert (snapshot.load("m@1"), snapshot.load("m")) == (model(1), model(2))


def test_a_word_that_is_both_a_path_and_a_name_is_refused(tmp_path):
    snapshot.accept("m", model(1), reason="first")
    model(2).save("m")
    with pytest.raises(snapshot.SnapshotError, match="both a path and a baseline"):
        snapshot.load("m")
    assert snapshot.load("./m") == model(2)


def test_a_pull_request_shows_the_changed_line_in_place():
    git("init")
    commit(1)
    commit(2)
    assert "1\t1\tbaselines/m/manifest.json" in git("show", "--numstat").stdout


@pytest.mark.parametrize("attributes", ["", "*.jsonl merge=union\n*.json merge=union\n"])
def test_two_branches_that_add_the_same_version_end_in_a_conflict_or_an_error(tmp_path, attributes):
    git("init", "-b", "main")
    (tmp_path / ".gitattributes").write_text(attributes)
    commit(1)
    git("checkout", "-b", "other")
    commit(2)
    git("checkout", "main")
    commit(3)
    assert (git("merge", "other").returncode == 0) == bool(attributes)
    with pytest.raises(snapshot.SnapshotError, match="from one branch"):
        snapshot.load("m")
