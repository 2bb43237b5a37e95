"""Runs the `console` blocks of a page of the manual, and compares what they print with what the page shows."""

import os
import re
import shutil
import subprocess

from markdown_it import MarkdownIt

from support import ROOT

END = "--- exit code"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def session(page):
    """Each command of the `console` blocks, the lines under it, and its exit code, which is 0 unless shown."""
    steps = []
    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        if command == "echo $?":
            steps[-1][2] = int(*shown)
        else:
            steps.append([command, shown, 0])
    return steps


def as_pattern(shown):
    """`...` stands for any lines, or at the end of a line for the rest of it."""
    return "".join(
        r"(.*\n)*"
        if line == "..."
        else re.escape(line.removesuffix(" ...")) + (".*\n" if line[-4:] == " ..." else "\n")
        for line in shown or ["..."]
    )


def run_session(page, folder, programs):
    """`programs` is the folder that has `python` and `snapshot`."""
    for name in ("examples", "baselines"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    steps = session(page)
    result = subprocess.run(
        ["bash", "-c", "".join(f'{command}\necho "{END} $?"\n' for command, _, _ in steps)],
        cwd=folder,
        env={**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    printed = re.findall(rf"(.*?){END} (\d+)\n", result.stdout, re.DOTALL)
    for (command, shown, code), (output, found) in zip(steps, printed, strict=True):
        assert int(found) == code, f"{command}\n{output}\n{result.stderr}"
        assert re.fullmatch(as_pattern(shown), output), f"{command}\n{output}"
