"""One upstream change over several baselines is read once and accepted once."""

import json
import re
from pathlib import Path

import pytest

import snapshot
from snapshot.core.settings import Settings, read_settings
from snapshot.report.reports import DiffReport, render
from snapshot.workflows.baselines import run_accept, run_baselines
from snapshot.workflows.gate import compare_capture
from snapshot.workflows.sources import open_source
from support import manifest_of, view

ROOT = Path("baselines")
OLD = manifest_of(view({"gate": [1], "head": [1]}))
GATE, HEAD = (
    manifest_of(view({"gate": [1], "head": [1], key: [2]}), notes=("built on CUDA",)) for key in OLD.parameters
)
CAPTURES = {"glm-a": GATE, "qwen-a": HEAD, "glm-b": GATE, "qwen-b": HEAD}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in CAPTURES:
        snapshot.accept(name, OLD, "first")


def upgrade(captures=CAPTURES, **options):
    comparisons = [compare_capture(open_source(name, ROOT), capture, Settings()) for name, capture in captures.items()]
    return DiffReport(comparisons, **options)


@pytest.mark.parametrize("output_format", ["text", "markdown"])
def test_baselines_with_the_same_changes_share_a_block(output_format):
    text = render(upgrade(), output_format)
    assert text.count("gate  [1] -> [2]") == text.count("head  [1] -> [2]") == text.count("built on CUDA") == 1
    assert text.index("glm-a@1, glm-b@1") < text.index("gate  [1]") < text.index("qwen-a@1, qwen-b@1")
    assert re.findall("snapshot accept.*", text) == ['snapshot accept --all --reason "..."']


def test_json_stays_per_baseline():
    comparisons = json.loads(render(upgrade(), "json"))["comparisons"]
    assert [one["accept_command"].split()[2] for one in comparisons] == list(CAPTURES)


def test_a_capture_that_holds_less_is_accepted_by_name_and_holds_up_no_other():
    less = manifest_of(GATE.union, holds=["shapes"])
    text = str(upgrade(CAPTURES | {"glm-b": less}))
    assert re.findall("snapshot accept (.*) --reason", text) == ["glm-b --allow_partial", "--all"]
    assert text.count("lacks them: the name mapping") == 1
    answer = run_accept(ROOT, None, None, "upgrade", every=True, allow_partial=False)
    assert re.findall(r"accepted (\S+)", "\n".join(map(str, answer.lines))) == ["glm-a@2", "qwen-a@2", "qwen-b@2"]
    assert (answer.exit_code, "glm-b was not accepted" in answer.notices[0]) == (2, True)
    assert [snapshot.load(name) for name in CAPTURES] == [GATE, HEAD, OLD, HEAD]


def test_a_declaration_holds_for_its_baselines_and_is_no_notice_for_others():
    settings = {"known": [{"kind": "reshaped", "keys": "*", "reason": "agreed", "baselines": "glm-*"}]}
    report = upgrade(known=read_settings(settings).known)
    assert [verdict.exit_code for verdict in report.verdicts] == [0, 1, 0, 1]
    assert snapshot.diff("glm-a@1", GATE, settings=settings).ok
    for old in ("qwen-a", OLD):
        other = snapshot.diff(old, GATE, settings=settings)
        assert (other.ok, "agreed" in str(other)) == (False, False)


def test_a_diff_that_is_given_a_settings_file_does_not_need_the_working_directorys():
    Path("pyproject.toml").write_text("[tool.snapshot]\nmisspelt = 1\n")
    Path("mine.toml").write_text("[tool.snapshot]\n")
    assert snapshot.diff("glm-a", OLD, settings="mine.toml").ok
    assert snapshot.diff("glm-a", GATE, settings="mine.toml").exit_code == 1


def test_baselines_takes_a_pattern():
    assert [str(line).split()[0] for line in run_baselines(Settings(ROOT), "glm-*").lines] == ["NAME", "glm-a", "glm-b"]
    with pytest.raises(snapshot.SnapshotError, match="ernie"):
        run_baselines(Settings(ROOT), "ernie-*")


def test_annotations_start_with_the_verdict_and_count_what_github_would_drop():
    snapshot.accept("wide", manifest_of(view({f"w{n}": [1] for n in range(25)})), "first")
    report = upgrade({"wide": manifest_of(view({f"w{n}": [n + 2] for n in range(25)}))})
    lines = render(report, "github").split("\n")
    assert lines[0].startswith("::error title=snapshot diff::FAIL: wide@1 -> capture: 25 reshaped")
    assert "accept it: snapshot accept wide" in lines[0]
    assert sum(line.startswith("::error") for line in lines) == 10
    assert "16 more annotations are left out" in lines[0]


def test_a_file_against_itself_says_so():
    assert "with itself" in str(snapshot.diff("glm-a", "baselines/glm-a/manifest.json"))
    assert "with itself" not in str(snapshot.diff("glm-a", "glm-b"))


def test_a_prediction_that_nobody_asked_for_does_not_pass_against_another():
    predicted, fallback = (manifest_of(OLD.union, engine="predict", fallback=flag) for flag in (False, True))
    assert [snapshot.diff(*sides).exit_code for sides in ((predicted, fallback), (fallback, predicted))] == [2, 0]


def test_the_librarys_accept_command_names_a_store_that_is_not_the_projects():
    Path("pyproject.toml").write_text('[tool.snapshot]\nbaselines_dir = "store"')
    GATE.save("new.json")
    command = str(snapshot.diff("glm-a", "new.json", baselines_dir="baselines")).splitlines()[-1]
    assert command == '  snapshot accept glm-a new.json --baselines_dir baselines --reason "..."'
