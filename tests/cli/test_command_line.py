"""What holds for every command: its arguments, its streams, its help, and how it fits a terminal."""

import io
import os
import signal
import subprocess
import sys

import pytest

import snapshot
from snapshot.cli.app import COMMANDS, parse_command
from snapshot.core.findings import Finding, Outcome
from snapshot.report.overview import overview_lines
from snapshot.report.reports import CheckReport, write
from snapshot.report.text import print_lines
from support import example, manifest_of, view

COMMAND = [sys.executable, "-m", "snapshot"]
needs_a_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest_of(view({"a": [1]})).save("old.json")
    manifest_of(view({"a": [2]})).save("new.json")
    return tmp_path


@pytest.fixture
def call(monkeypatch):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["snapshot", *arguments])
        return parse_command()()

    return call


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "old.json", "--sent", "a", "--sent=b"], "--sent is given 2 times"),
        (["diff", "old.json", "new.json", "--fail_on", "any", "--fail-on", "breaking"], "--fail_on is given 2 times"),
        (["capture", "-o", "a", "--output", "b"], "-o is given 2 times"),
        (["diff", "old.json", "--model_path", ""], "--model_path is empty"),
        (["baselines", "--baselines_dir="], "--baselines_dir is empty"),
        (["diff", "old.json", ""], "NEW is empty"),
        (["diff", "--fail_on", "x"], "'x' is not one of 'any', 'breaking'. See `snapshot diff --help`"),
        (["accept", "--reason", "r"], "NAME, or --all"),
        (["accept", "m", "--all", "--reason", "r"], "not both"),
    ],
)
def test_arguments_that_would_be_ignored_are_refused(call, arguments, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        call(*arguments)


def test_a_short_option_may_have_an_equals_sign(call, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "home"))
    assert call("capture", "--model_path", str(example("qwen3-8b")), "--engine", "predict", "-o=~/m.json") == 0
    assert (folder / "home/m.json").is_file()


def test_a_tilde_is_the_home_folder(call, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "home"))
    assert call("accept", "m", "old.json", "--reason", "~", "--baselines_dir=~/store") == 0
    assert (folder / "home/store/m").is_dir()
    assert not (folder / "~").exists()


@pytest.mark.parametrize("name", [command.__name__ for command in COMMANDS])
def test_each_help_has_an_example_and_plain_usage(call, capsys, name):
    assert call(name, "--help") == 0
    text = capsys.readouterr().out
    assert f"\nExample:\n  snapshot {name} " in text
    assert not any(mark in text.splitlines()[0] for mark in ("[[", "{"))


def test_the_list_of_commands_cuts_no_summary(call, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    call("--help")
    assert "..." not in capsys.readouterr().out.partition("Commands:")[2]


@needs_a_full_disk
@pytest.mark.parametrize("arguments", [["diff", "old.json", "new.json"], ["diff", "old.json", "absent"], ["--wrong"]])
def test_a_full_disk_under_the_log_is_exit_2(arguments):
    with open("/dev/full", "w") as full:
        assert subprocess.run([*COMMAND, *arguments], stdout=full, stderr=full, timeout=60).returncode == 2


def test_a_closed_standard_output_is_exit_2_without_a_traceback():
    command = [*COMMAND, "diff", "old.json", "old.json"]
    result = subprocess.run(command, preexec_fn=lambda: os.close(1), stderr=subprocess.PIPE, text=True, timeout=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize("module", ["typer", "snapshot.core.manifest"])
def test_ctrl_c_during_an_import_is_exit_2_without_a_traceback(module):
    script = f"""
import signal, sys
signal.signal({signal.SIGINT.value}, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(signal.SIGINT))
from snapshot.cli import main
main()
"""
    result = subprocess.run([sys.executable, "-c", script, "baselines"], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (2, "snapshot: error: interrupted\n")


@pytest.mark.parametrize("name", ["new\u3000file.json", "it's\na $x!.json", "-new.json", "~new", "\udcff.json"])
def test_the_suggested_command_can_be_pasted(folder, name):
    snapshot.accept("m", "old.json", "first")
    os.rename("new.json", name)
    command = str(snapshot.diff("m", name)).splitlines()[-1]
    script = f'snapshot() {{ printf "%s\\0" "$@"; }}\n{command}'
    words = subprocess.run(["bash", "-c", script], capture_output=True, timeout=60).stdout.split(b"\0")
    assert words[:2] == [b"accept", b"m"]
    assert not words[2].startswith((b"-", b"~"))
    assert os.path.samefile(words[2], name)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("width", [80, 160])
def test_show_fits_the_terminal_and_cuts_no_word(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    manifest = snapshot.capture_path(example("qwen3-235b-a22b-fp8"), "predict", 4)
    terminal, pipe = Terminal(), io.StringIO()
    print_lines(overview_lines("m", manifest, width), terminal)
    print_lines(overview_lines("m", manifest, None), pipe)
    assert max(map(len, terminal.getvalue().splitlines())) <= width
    assert terminal.getvalue().split() == pipe.getvalue().split()


def test_lines_to_paste_are_in_every_format_and_never_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    line = "rewrites = [{ mapping = 'a.long.name', trainer = 'another.long.name' }]"
    report = CheckReport("m", {"names": Outcome([Finding("missing-in-trainer", ("k",), "declare", paste=(line,))])})
    for output_format in ("text", "json", "markdown", "github", "junit"):
        terminal = Terminal()
        write(report, output_format, terminal)
        assert line in terminal.getvalue()
