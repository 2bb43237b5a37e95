"""The manual's examples that need an engine or a GPU cannot run here, but their calls and commands must exist."""

import ast
import functools
import inspect
import re
import shlex
import sys

import pytest
from project.sessions import blocks

import snapshot
from snapshot.cli.app import parse_command
from support import ROOT

# library.md is generated from the signatures themselves.
PAGES = [ROOT / "README.md", *sorted(page for page in (ROOT / "docs").rglob("*.md") if page.name != "library.md")]


def example_functions():
    """The functions of the guards in examples/, without their bodies, since those files import torch."""
    functions = {}
    for path in (ROOT / "examples").rglob("*_guard.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                source = f"from __future__ import annotations\ndef {node.name}({ast.unparse(node.args)}): pass"
                exec(source, functions)
    return {name: function for name, function in functions.items() if inspect.isfunction(function)}


EXAMPLE_FUNCTIONS = example_functions()


def calls(page):
    nodes = (node for block in blocks(page, "python") for node in ast.walk(ast.parse(block)))
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        if re.fullmatch(r"(snapshot|plan)\.\w+", name) or name in EXAMPLE_FUNCTIONS:
            yield pytest.param(call, id=f"{page.name}: {name}")


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for arguments in re.findall(r"(?m)(?:^|&& )(?:\S*/)?snapshot ([^\n|&>]*)", text):
        words = shlex.split(arguments, comments=True)
        yield pytest.param(words, id=f"{page.name}: {words[0]}")


CALLS = [call for page in PAGES for call in calls(page)]
COMMANDS = [command for page in PAGES for command in commands(page)]


def test_the_examples_are_found():
    assert len(CALLS) > 20 and len(COMMANDS) > 10


@pytest.mark.parametrize("call", CALLS)
def test_a_call_fits_the_real_signature(call):
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if owner == "plan":
        function = functools.partial(getattr(snapshot.SyncPlan, name), "self")
    else:
        function = getattr(snapshot, name) if owner else EXAMPLE_FUNCTIONS[name]
    inspect.signature(function).bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_parses(words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["snapshot", *words])
    # The chosen command is returned and not run. After a usage error, only an exit code is.
    assert isinstance(parse_command(), functools.partial), capsys.readouterr().err
