"""Each format, read back by a parser that is not ours. Names stay text in all of them."""

import json
import os
import pty
import re
import subprocess
import sys
from importlib import resources
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

import snapshot
from snapshot.report.reports import render
from support import manifest_of, run, view

SCHEMA = json.loads(resources.files("snapshot.report").joinpath("schema.json").read_text())
HOSTILE = [
    "[bold red]x[/]",
    "a`b```c|d",
    "line\n::error::injected",
    "<img src=x> & ]]>",
    "\x1b[31mred\x07\x00\x01",
    "50%0A,done\r",
    "\u6743\u91cd\u202e\ud800",
]
PLAIN = manifest_of(view({"kept": [1]}))


@pytest.fixture(params=["diff", "check"])
def hostile_report(request):
    tensors = {"kept": [1]} | {key: [2] for key in HOSTILE}
    if request.param == "check":
        return snapshot.check(manifest_of(view(tensors, {"kept": "kept"})))
    return snapshot.diff(PLAIN, manifest_of(view(tensors)))


@pytest.fixture
def files(tmp_path):
    manifest_of(view({"a.w": [1], "b.w": [1], "m.gate_w": [1], "\u6743[red]": [1]})).save(tmp_path / "old.json")
    manifest_of(view({"a.w": [1], "b.w": [2], "m.gate.w": [1]})).save(tmp_path / "new.json")
    return tmp_path


def on_terminal(folder, **environment):
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "snapshot", "diff", "old.json", "new.json"]
    variables = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run(command, cwd=folder, stdout=follower, env=variables | environment, timeout=60)
    output = os.read(leader, 1 << 16).decode()
    os.close(follower)
    os.close(leader)
    return output


def test_json_follows_the_schema_and_keeps_names_exactly(hostile_report):
    document = json.loads(render(hostile_report, "json"))
    jsonschema.validate(document, SCHEMA)
    if "findings" in document:
        assert sorted(document["findings"][0]["keys"]) == sorted(HOSTILE)
    else:
        assert [change["new_keys"][0] for change in document["comparisons"][0]["changes"]] == sorted(HOSTILE)


def test_text_has_no_control_codes_and_no_line_of_a_name(hostile_report):
    lines = str(hostile_report).split("\n")
    assert all(line.isprintable() and not line.lstrip().startswith("::") for line in lines)
    assert any("line\\n::error::injected" in line for line in lines)


def test_markdown_holds_names_only_as_code(hostile_report):
    tokens = MarkdownIt("commonmark").enable("table").parse(render(hostile_report, "markdown"))
    fences = [token.content for token in tokens if token.type == "fence"]
    assert len(fences) == 1
    assert all(name in fences[0] for name in (HOSTILE[0], HOSTILE[1], HOSTILE[3]))
    assert not any("html" in part.type for token in tokens for part in [token, *(token.children or [])])


def test_long_markdown_fits_a_comment_and_says_what_it_left_out():
    many = manifest_of(view({"kept": [1]} | {f"part{n}.\u6743{n}.w{n}": [1] for n in range(9000)}))
    report = snapshot.diff(PLAIN, many)
    markdown = render(report, "markdown")
    assert len(markdown.encode()) < 65_536
    left_out = int(re.search(r"([\d,]+) more lines", markdown)[1].replace(",", ""))
    assert markdown.count(".w") + left_out == 9000 + 3  # a blank line, and two of advice
    assert str(report).count(".w") == 9000


def test_annotations_are_one_command_to_a_line(hostile_report):
    lines = render(hostile_report, "github").split("\n")
    assert all(re.match(r"::(error|notice|warning)( [^:]*)?::", line) and line.isprintable() for line in lines)
    assert len(lines) == 3
    assert "50%250A,done" in lines[1]


@pytest.mark.parametrize(("letter", "length"), [("a", 30), ("%", 30), ("\U00020000", 30), ("a", 5000)])
def test_an_annotation_stays_under_the_runners_cap_and_says_that_it_is_cut(letter, length):
    added = {f"{letter * length}{'x' * count}": [count] for count in range(1, 100)}
    output = render(snapshot.diff(PLAIN, manifest_of(view({**PLAIN.parameters, **added}))), "github")
    messages = [line.split("::", 2)[2] for line in output.split("\n")]
    assert 2000 < max(len(message.encode("utf-16-le")) // 2 for message in messages) <= 4096
    assert messages[1].endswith("(cut short; the job summary has the report)")


@pytest.mark.parametrize("name", ["old.json", "old.txt"])
def test_annotations_point_at_the_baselines_lines(files, name):
    snapshot.load(files / "old.json").save(files / "old.txt")
    output = run("diff", name, "new.json", "--format", "github", cwd=files).stdout
    line = int(re.search(rf"::error file={name},line=(\d+),title=renamed", output)[1])
    assert "m.gate_w" in (files / name).read_text().split("\n")[line - 1]


def test_the_github_format_writes_the_job_summary(files):
    run("diff", "old.json", "new.json", "--format", "github", cwd=files, env={"GITHUB_STEP_SUMMARY": "summary.md"})
    assert (files / "summary.md").read_text().startswith("### FAIL: ` old.json -> new.json: ")


def test_junit_parses_and_counts_its_failures(hostile_report):
    root = ElementTree.fromstring(render(hostile_report, "junit"))
    assert (root.get("failures"), root.get("errors")) == ("1", "0")
    assert "<img src=x> & ]]>" in root.find(".//failure").text


def test_junit_shows_could_not_tell_as_an_error_and_a_pass_as_none():
    undecided = snapshot.diff(PLAIN, manifest_of(view({"kept": [1]}), engine="predict"))
    assert ElementTree.fromstring(render(undecided, "junit")).get("errors") == "1"
    passed = ElementTree.fromstring(render(snapshot.diff(PLAIN, PLAIN), "junit"))
    assert (passed.get("tests"), passed.get("failures"), passed.get("errors")) == ("1", "0", "0")


@pytest.mark.parametrize("output_format", ["text", "json", "markdown", "github", "junit"])
def test_every_format_says_predicted(output_format):
    predicted = manifest_of(view({"kept": [1]}), engine="predict")
    for report in (snapshot.diff(predicted, predicted), snapshot.check(predicted)):
        assert re.search(r'\(predicted\)|predicted": true', render(report, output_format))


def test_a_terminal_gets_colour_and_the_changed_part_highlighted(files):
    output = on_terminal(files)
    assert "\x1b[1;31mgate_w\x1b[0m -> \x1b[1;32mgate.w\x1b[0m" in output
    assert "[red]" in output


def test_a_narrow_terminal_is_not_overrun_and_no_color_is_kept(files):
    output = on_terminal(files, NO_COLOR="1", COLUMNS="50")
    assert "\x1b" not in output
    assert max(map(len, output.splitlines())) <= 50


def test_a_pipe_gets_plain_text_in_any_locale(files):
    result = run("diff", "old.json", "new.json", cwd=files, env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"})
    assert result.returncode == 1
    assert "\x1b" not in result.stdout
    assert "\\u6743[red]" in result.stdout
    assert "\\u6743[red]" in on_terminal(files, PYTHONIOENCODING="ascii")
