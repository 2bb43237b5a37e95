"""`[[tool.snapshot.baseline]]` and `diff --pending`, through the commands."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

import snapshot
from snapshot.cli.app import parse_command
from snapshot.core import progress
from support import ROOT, edited_example

PREDICT = ("--engine", "predict")
SCHEMA = json.loads((ROOT / "snapshot/report/schema.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    edited_example("qwen3-8b", tmp_path / "project/model", num_hidden_layers=1)
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def call(monkeypatch, capsys):
    """Run a command, for its exit code and its output."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["snapshot", *map(str, arguments)])
        with progress.shown():
            return parse_command()(), capsys.readouterr().out

    return call


def declare(**baselines):
    """Each baseline's name, with its further lines of TOML."""
    tables = (
        f'[[tool.snapshot.baseline]]\nname = "{name}"\nmodel_path = "model"\n{more}\n'
        for name, more in baselines.items()
    )
    Path("pyproject.toml").write_text("".join(tables))


def tp(size):
    return f"settings = {{ tensor_parallel_size = {size} }}"


def follow(call, report):
    """Run the command with which a text report ends."""
    program, *arguments = shlex.split(report.splitlines()[-1])
    assert program == "snapshot"
    assert call(*arguments)[0] == 0


def comparisons(call, *arguments):
    code, text = call("diff", *arguments, "--format", "json")
    jsonschema.validate(report := json.loads(text), SCHEMA)
    return code, {one["old"]: one for one in report["comparisons"]}


@pytest.fixture
def accepted(call):
    declare(one="", two=tp(2))
    follow(call, call("diff", *PREDICT)[1])


@pytest.mark.parametrize("selection", [[], ["two"], ["t*"], ["--baselines_dir", "my store"]])
def test_a_baseline_that_was_never_accepted_fails_until_the_command_is_followed(call, selection):
    declare(one="", two=tp(2))
    code, text = call("diff", *selection, *PREDICT, "--fail_on", "breaking", "--allow_partial")
    assert code == 1
    assert "two: declared, but never accepted" in text
    follow(call, text)
    code, found = comparisons(call, *selection, *PREDICT)
    assert (code, found["two@1"]["compared"]) == (0, 11)  # 8 tensors in the layer, and 3 around it


def test_every_format_shows_it_as_a_failure(call):
    declare(one="")
    code, found = comparisons(call, *PREDICT)
    assert (code, found["one"]["status"], found["one"]["never_accepted"]) == (1, "failed", True)
    command = found["one"]["accept_command"]
    reports = {name: call("diff", *PREDICT, "--format", name)[1] for name in ("markdown", "github", "junit")}
    assert all(command in text for text in reports.values())
    assert "### FAIL: ` one: declared, but never accepted `" in reports["markdown"]
    assert "::error::one: declared, but never accepted" in reports["github"]
    assert ElementTree.fromstring(reports["junit"]).get("failures") == "1"


def test_a_changed_declaration_is_what_is_captured(call, accepted, monkeypatch):
    declare(one=tp(4), two=tp(2))
    with open("pyproject.toml", "a") as file:
        file.write('[tool.snapshot]\nbaselines_dir = "baselines"')
    monkeypatch.chdir("model")  # model_path is from the project's root
    code, text = call("diff", *PREDICT)
    assert (code, "tensor_parallel_size 1 -> 4" in text) == (1, True)
    follow(call, text)
    assert snapshot.load("one").parameters["lm_head.linear.weight"].shape == (4096, 151936 // 4)
    assert call("diff", *PREDICT)[0] == call("diff", "one@1", *PREDICT)[0] == 0


def test_a_new_path_and_setting_that_change_no_key_are_offered(call, accepted):
    declare(one='settings = { dtype = "bfloat16" }')
    shutil.move("model", "moved")
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text().replace('"model"', '"moved"'))
    code, text = call("diff", "one", *PREDICT)
    assert code == 0
    follow(call, text)
    recipe = snapshot.load("one").recipe
    assert (recipe.settings["dtype"], recipe.config_file.parent.name) == ("bfloat16", "moved")
    assert "accept" not in call("diff", "one", *PREDICT)[1]


def test_a_stored_baseline_that_is_not_declared_is_reported_and_still_compared(call, accepted):
    declare(one="")
    for name in ("text", "markdown", "github", "junit"):
        code, text = call("diff", *PREDICT, "--format", name)
        assert (code, "two@1 is not declared" in text, "one@1 is not declared" in text) == (0, True, False)
    edited_example("qwen3-8b", Path("model"), num_hidden_layers=2)
    code, found = comparisons(call, "two", *PREDICT)
    assert (code, found["two@1"]["undeclared"]) == (1, True)


def test_a_declared_prediction_needs_the_option(call, accepted):
    declare(one='engine = "predict"', new='engine = "predict"')
    code, found = comparisons(call, "[no]*")
    assert code == 2
    assert all("Pass --engine predict" in found[name]["errors"][0] for name in ("one", "new"))
    assert call("diff", "one", *PREDICT)[0] == 0


def test_declaring_another_engine_does_not_take_a_baseline_out_of_the_gate(call, accepted):
    declare(one="", two='engine = "vllm"\nsettings = { no_such_setting = 1 }')  # so that it fails with vLLM too
    assert call("diff", *PREDICT)[0] == 2


def test_the_declared_engine_decides_what_is_skipped(call, accepted):
    traced = snapshot.load(ROOT / "tests/project/format_2/headless.json")
    snapshot.accept("two", traced, "served by vLLM", allow_partial=True)
    declare(one="", two='engine = "vllm"', new='engine = "vllm"')
    code, found = comparisons(call, *PREDICT)
    assert {name: one["status"] for name, one in found.items()} == {
        "new": "failed",
        "one@1": "passed",
        "two@2": "skipped",
    }
    assert code == 1
    assert "`snapshot diff new --engine vllm` and then `snapshot accept new" in found["new"]["notices"][-1]


@pytest.mark.parametrize("selection", [[], ["one"]])
def test_in_a_subfolder_the_error_names_the_projects_store(call, accepted, monkeypatch, selection):
    monkeypatch.chdir("model")
    with pytest.raises(snapshot.SnapshotError, match=r"\.\./baselines"):
        call("diff", *selection, *PREDICT)
    assert call("diff", *selection, *PREDICT, "--baselines_dir", "../baselines")[0] == 0


def test_a_capture_of_a_removed_baseline_is_named_so_that_it_can_be_deleted(call, accepted):
    declare(one=tp(2))
    call("diff", "one", *PREDICT)
    shutil.rmtree("baselines/one")
    code, text = call("diff", "--pending")
    assert (code, "baselines-pending/one.json" in text) == (2, True)


def test_a_subfolder_keeps_its_own_store(call, accepted, monkeypatch):
    monkeypatch.chdir("model")
    snapshot.accept("scratch", snapshot.capture_path(".", "predict"), "first")
    code, found = comparisons(call, *PREDICT)
    assert (code, {name: one["undeclared"] for name, one in found.items()}) == (0, {"scratch@1": False})


def test_a_store_outside_the_project_is_declared_only_if_it_has_one_of_the_names(call, accepted, tmp_path):
    store = tmp_path / "store"
    for name, expected in (("other", {"other@1"}), ("one", {"other@1", "one@1", "two"})):
        snapshot.accept(name, snapshot.load("one"), "copied", baselines_dir=store)
        assert set(comparisons(call, *PREDICT, "--baselines_dir", store)[1]) == expected


@pytest.mark.parametrize(
    ("baselines", "cause"),
    [
        ({"one": 'engine = "vlm"'}, "one: unknown engine 'vlm'"),
        ({"../one": ""}, "cannot name a baseline"),
        ({"one": "tensor_parallel_size = 2"}, "unknown field `tensor_parallel_size`"),
        ({"one": "settings = { tensor_paralel_size = 2 }"}, "tensor_paralel_size"),
        ({"one": '[[tool.snapshot.baseline]]\nname = "one"\nmodel_path = "x"'}, "declared 2 times"),
    ],
)
def test_a_wrong_declaration_is_refused(call, baselines, cause):
    declare(**baselines)
    with pytest.raises(snapshot.SnapshotError, match=cause):
        call("diff", "one", *PREDICT)


def test_pending_shows_what_accept_takes_without_the_model(call, accepted):
    declare(one=tp(2), two=tp(2), new="")
    _, captured = comparisons(call, *PREDICT)
    shutil.rmtree("model")
    files = {path: path.read_bytes() for path in Path().rglob("*.json*")}
    code, found = comparisons(call, "--pending")
    assert (code, set(found), found["new"]["never_accepted"]) == (1, {"new", "one@1"}, True)
    assert found["one@1"]["changes"] == captured["one@1"]["changes"] != []
    assert set(comparisons(call, "--pending", "o*")[1]) == {"one@1"}
    assert files == {path: path.read_bytes() for path in Path().rglob("*.json*")}
    follow(call, call("diff", "--pending")[1])
    assert len(snapshot.load("one@2").views) == 2
    with pytest.raises(snapshot.SnapshotError, match="no capture is waiting"):
        call("diff", "--pending")


def test_a_capture_that_accept_would_refuse_is_exit_2(call, accepted):
    declare(one=tp(2), new="")
    call("diff", *PREDICT)
    for name in ("one", "new"):
        snapshot.accept(name, snapshot.capture_path("model", "predict", 4), "from another branch")
    code, found = comparisons(call, "--pending")
    assert code == 2
    assert all("has changed since" in found[name]["errors"][0] for name in ("one", "new"))
    assert call("accept", "--all", "--reason", "late")[0] == 2


def test_a_waiting_prediction_of_a_real_baseline_needs_consent(call):
    snapshot.accept("one", snapshot.capture_path("model", "predict").with_provenance(engine="fastdeploy"), "real")
    declare(one=tp(2))
    call("diff", *PREDICT)
    assert call("diff", "--pending")[0] == 2
    code, text = call("diff", "--pending", *PREDICT)
    assert (code, "only with --allow_partial" in text) == (1, True)
    follow(call, text)


@pytest.mark.parametrize("arguments", [["a", "b"], ["--model_path", "model"], ["--engine", "vllm"], ["--timeout", "1"]])
def test_pending_refuses_what_it_cannot_use(call, arguments):
    with pytest.raises(snapshot.SnapshotError, match="--pending"):
        call("diff", "--pending", *arguments)
