"""The manual's table of trainers is what its script finds today. tests/torch_stack has the rows that need torch."""

import runpy
from importlib.metadata import version
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "trainer_table.py"))


def assert_row_is_current(library):
    manual = SCRIPT["MANUAL"].read_text()
    assert SCRIPT["HEADER"] in manual
    # Another release of the library must give the same verdicts.
    verdicts = SCRIPT["row"](library).removeprefix(f"| {library} {version(library)} ")
    [stated] = [line for line in manual.splitlines(keepends=True) if line.startswith(f"| {library} ")]
    assert stated.split(" ", 3)[3] == verdicts, f"run scripts/trainer_table.py {library}"


def test_the_row_of_paddleformers():
    pytest.importorskip("paddleformers")
    assert_row_is_current("paddleformers")
