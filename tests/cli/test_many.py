"""The commands on a store of several baselines."""

import json
import shlex
import sys

import jsonschema
import pytest

import snapshot
from snapshot.cli.app import parse_command
from snapshot.core import progress
from support import ROOT, edited_example, example, manifest_of, view

HEALTHY = manifest_of(view({"a": [1], "b": [1]}))
UNMAPPED = manifest_of(view({"a": [1], "b": [1]}, {"a": "a"}))
PREDICT = ("--engine", "predict")


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Run a command, for its exit code, its result and its notices."""
    monkeypatch.chdir(tmp_path)
    for name, manifest in {"glm-air": HEALTHY, "glm-mtp": UNMAPPED, "qwen": HEALTHY}.items():
        snapshot.accept(name, manifest, "first")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["snapshot", *map(str, arguments)])
        with progress.shown():
            return parse_command()(), *capsys.readouterr()

    return call


def declare(folder, kind, keys, more=""):
    text = f'[[tool.snapshot.known]]\nkind = "{kind}"\nkeys = "{keys}"\nreason = "meant"\n{more}'
    (folder / "pyproject.toml").write_text(text)


def test_check_has_a_section_for_each_baseline_that_matches(call):
    code, text, _ = call("check", "glm-*")
    assert code == 1
    assert "PASS: glm-air@1: the name mapping of" in text
    assert "FAIL: glm-mtp@1: errors in 1 key," in text
    assert "qwen" not in text
    assert text.count("not checked: the trainer") == 1
    assert text.startswith("FAIL: 2 baselines checked: 1 failed, 1 passed\n")
    assert call("check", "q*")[0] == 0


def test_a_baseline_that_cannot_be_checked_is_the_worst_and_hides_no_other(call, tmp_path):
    (tmp_path / "baselines/glm-air/manifest.json").write_text("{")
    code, text, _ = call("check", "*", "--format", "json")
    report = json.loads(text)
    jsonschema.validate(report, json.loads((ROOT / "snapshot/report/schema.json").read_text()))
    assert (code, report["ok"]) == (2, False)
    assert report["baselines"] == {"glm-air": "could not tell", "glm-mtp": "failed", "qwen": "passed"}
    found = [(one["baseline"], one["rule"], one["keys"]) for one in report["findings"]]
    assert found == [("glm-mtp", "unmapped-parameter", ["b"])]
    assert [error.partition(":")[0] for error in report["errors"]] == ["glm-air"]
    for name in ("text", "markdown", "github", "junit"):
        code, text, _ = call("check", "*", "--format", name)
        assert (code, "unmapped-parameter" in text, "glm-air/manifest.json" in text) == (2, True, True)


@pytest.mark.parametrize(("scope", "code"), [("glm-mtp", 0), ("glm-air", 1)])
def test_each_baseline_is_checked_with_its_own_declarations(call, tmp_path, scope, code):
    declare(tmp_path, "unmapped-parameter", "b", f'baselines = "{scope}"')
    assert call("check", "glm-*")[0] == code


@pytest.mark.parametrize("command", ["diff", "check", "baselines"])
def test_a_pattern_that_matches_nothing_is_refused(call, command):
    with pytest.raises(snapshot.SnapshotError, match="no baseline matches 'ernie-"):
        call(command, "ernie-*")


@pytest.mark.parametrize("rest", ["plan --trainer t", "convert --trainer t -o out", "show", "diff qwen"])
def test_a_pattern_is_refused_where_one_baseline_is_needed(call, rest):
    command, *options = rest.split()
    with pytest.raises(snapshot.SnapshotError, match="a pattern is not allowed here"):
        call(command, "glm-*", *options)


def test_a_file_whose_name_looks_like_a_pattern_is_that_file(call):
    HEALTHY.save("glm-*")
    assert call("check", "glm-*")[0] == 0


def test_a_declaration_that_may_be_for_another_model_is_no_notice(call, tmp_path):
    declare(tmp_path, "unmapped-parameter", "nowhere")
    assert "matches nothing" not in call("check", "qwen")[1]
    assert "matches nothing" in call("check", "glm-mtp")[1]  # it may be meant for the finding that is shown
    declare(tmp_path, "expert-gap", "nowhere")
    assert "matches nothing" in call("check", "*")[1]
    declare(tmp_path, "added", "nowhere")
    assert "matches nothing" not in call("diff", "qwen", "glm-air")[1]


def test_accept_all_is_not_offered_while_a_capture_waits_that_the_report_does_not_show(call, tmp_path):
    folder = edited_example("qwen3-8b", tmp_path / "model", num_hidden_layers=1)
    captured = snapshot.capture_path(folder, "predict")
    older = manifest_of(view({"gone": [1]}), engine="predict", recipe=captured.recipe)
    for name in ("new-1", "new-2", "other"):
        snapshot.accept(name, older, "first")
    assert "snapshot accept --all" in call("diff", "new-*", *PREDICT)[1]
    call("diff", "other", *PREDICT)
    text = call("diff", "new-*", *PREDICT)[1]
    assert ("--all" in text, "snapshot accept new-1 " in text, "snapshot accept new-2 " in text) == (False, True, True)


def test_the_first_line_names_the_changes_and_the_last_the_prediction(call):
    for name, size in (("one.json", "1"), ("two.json", "2")):
        call("capture", "--model_path", example("qwen3-8b"), *PREDICT, "--tensor_parallel_size", size, "-o", name)
    first, *_, last = call("diff", "one.json", "two.json")[1].splitlines()
    assert first.startswith("FAIL: one.json (predicted) -> two.json (predicted): ") and "reshaped" in first
    assert "the layout is predicted" in last


def test_one_notice_says_that_it_is_a_prediction(call):
    call("capture", "--model_path", example("qwen3-8b"), *PREDICT, "-o", "p.json")
    for command in (["check", "p.json"], ["diff", "p.json", "p.json"]):
        text = call(*command)[1]
        assert (text.count("the layout is predicted"), text.count("unconfirmed")) == (1, 0)
    assert call("capture", "--model_path", example("qwen3-8b"), "-o", "p.json")[2].count("note: ") <= 1


def test_a_job_summary_that_cannot_be_written_goes_to_the_log(call, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    code, _, notices = call("check", "glm-mtp", "--format", "github")
    assert (code, "cannot be written" in notices, "unmapped-parameter" in notices) == (1, True, True)


def test_an_empty_format_is_refused(call, tmp_path):
    with pytest.raises(snapshot.SnapshotError, match="--trainer_format is empty"):
        call("check", "qwen", "--trainer", "glm-air", "--trainer_format", "")
    (tmp_path / "pyproject.toml").write_text('[tool.snapshot.trainer]\nformat = ""')
    with pytest.raises(snapshot.SnapshotError, match="format"):
        call("check", "qwen")


def test_the_accept_commands_succeed_in_the_order_given(call, tmp_path):
    recipe = snapshot.capture_path(edited_example("qwen3-8b", tmp_path / "m", num_hidden_layers=1), "predict").recipe
    for name, engine in (("new-1", "predict"), ("new-2", "predict"), ("new-3", "fastdeploy")):
        snapshot.accept(name, manifest_of(view({"gone": [1]}), engine=engine, recipe=recipe), "first")
    commands = call("diff", "new-*", *PREDICT)[1].partition("accept it:\n")[2].splitlines()
    assert [call(*shlex.split(command)[1:])[0] for command in commands] == [0, 0]
    assert call("diff", "new-*", *PREDICT)[0] == 0
