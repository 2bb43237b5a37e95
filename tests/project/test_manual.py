"""The manual is true: its commands print what it shows, its examples work, and the reference names everything."""

import re
import sys
from pathlib import Path
from typing import get_args

import pytest
from project.sessions import blocks, run_session, session, tokens

import snapshot
from snapshot.cli.app import COMMANDS
from snapshot.cli.options import Format, Strategy
from snapshot.core import settings
from snapshot.core.changes import KINDS
from snapshot.core.findings import LEVELS
from snapshot.core.manifest import Parameter, View
from snapshot.engines import vllm
from snapshot.engines.fastdeploy.predictor.families import FAMILIES
from snapshot.engines.fastdeploy.predictor.options import Options
from snapshot.engines.recipes import LAYOUT_VARIABLES
from snapshot.engines.registry import ENGINES
from snapshot.trainers.formats import FORMATS
from support import ROOT, manifest_of, run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def words(*pages):
    return set(re.findall(r"[\w-]+", " ".join((DOCS / page).read_text() for page in pages)))


def rows(page):
    """The cells of each table row that starts with a name."""
    lines = (DOCS / page).read_text().splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| `")]


def sections(page):
    """Each heading that is a name, what follows the name in it, and the text under it."""
    return re.findall(r"^### `([a-z-]+)`([^\n]*)\n(.*?)(?=^#|\Z)", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_commands_print_what_is_shown(page, tmp_path):
    run_session(page, tmp_path, Path(sys.executable).parent)


def test_the_readmes_finding_is_a_failing_step_of_the_tutorial():
    [finding] = blocks(ROOT / "README.md", "text")
    command, *shown = finding.removeprefix("$ ").splitlines()
    assert [command, shown, 1] in session(DOCS / "tutorial.md")


def example_manifest(cell):
    """From entries such as `gate shape=8,4 dtype=float32`."""
    parameters, mapping = {}, {}
    for entry in re.findall(r"`(.+?)`", cell):
        key, *fields = entry.split()
        given = {"shape": "2,4", "dtype": "bfloat16", "maps_to": key} | dict(field.split("=") for field in fields)
        names = given.pop("maps_to")
        mapping[key] = tuple(names.split(",")) if "," in names else names
        parameters[key] = Parameter(tuple(map(int, given.pop("shape").split(","))), **given)
    view = View(parameters, mapping)
    return manifest_of(view, view, holds=("shapes", "mapping", "ties", *["digests"] * ("digest=" in cell)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_before_and_after_gives_its_kind(kind):
    [text] = [text for name, _, text in sections("reference/diff.md") if name == kind]
    [(before, after)] = re.findall(r"\*\*Example:\*\* (.+) → (.+)", text)
    report = snapshot.diff(example_manifest(before), example_manifest(after))
    assert {change.kind for change in report.changes} == {kind}


def test_every_rule_is_listed_once_with_its_level():
    listed = [(rule, mark) for rule, mark, _ in sections("reference/check.md")]
    assert sorted(listed) == sorted((rule, {"error": "", "warning": " (warning)"}[LEVELS[rule]]) for rule in LEVELS)


@pytest.mark.parametrize(("page", "names"), [("reference/check.md", LEVELS), ("reference/diff.md", KINDS)])
def test_every_rule_and_kind_has_a_meaning_a_cause_and_a_remedy(page, names):
    complete = re.compile(r"\n\w.+\*\*Usual cause:\*\* \S.+\*\*To do:\*\* \S", re.DOTALL)
    assert sorted(name for name, _, text in sections(page) if complete.match(text)) == sorted(names)


def test_the_commands_and_options_listed_are_those_that_exist():
    commands = [command.__name__ for command in COMMANDS]
    helps = run("--help").stdout + "".join(run(command, "--help").stdout for command in commands)
    options = set(re.findall(r"^  (?:-\w, )?(--\w+)", helps, re.MULTILINE)) - {"--help"}
    listed = " ".join(row[0] for row in rows("reference/commands.md"))
    assert set(re.findall(r"--\w+", listed)) == options
    assert set(re.findall(r"`([a-z]+)", listed)) == set(commands)


TABLES = (settings._ToolTable, settings.Known, settings.KeyLayout, settings.Conventions, settings.Rewrite)
TABLES += (settings.DeclaredPart, settings.DeclaredBaseline)
SETTINGS = {name for table in TABLES for name in table.__struct_fields__}


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        (SETTINGS, ["reference/settings.md", "how-to/own-model.md"]),
        (Options.__struct_fields__, ["reference/prediction.md"]),
        (vllm._EngineArguments.__struct_fields__, ["reference/engines.md", "reference/prediction.md"]),
        (LAYOUT_VARIABLES, ["reference/engines.md"]),
        (FAMILIES, ["reference/prediction.md"]),
        (ENGINES, ["reference/engines.md"]),
        (FORMATS, ["reference/trainers.md"]),
        (get_args(Format), ["reference/reports.md"]),
        (get_args(Strategy), ["reference/checkpoints.md"]),
        (snapshot.__all__, ["reference/library.md"]),
        ([path.stem for path in (ROOT / "snapshot").glob("[a-z]*") if path.suffix != ".typed"], ["development.md"]),
    ],
)
def test_the_reference_names_them_all(names, pages):
    assert set(names) - words(*pages) == set()


def test_the_settings_shown_are_accepted(tmp_path):
    shown = [block for page in PAGES for block in blocks(page, "toml")]
    assert shown
    for block in shown:
        (tmp_path / "pyproject.toml").write_text(block)
        assert settings.read_settings(tmp_path / "pyproject.toml") != settings.Settings(), block


def test_the_manifest_shown_opens(tmp_path):
    (tmp_path / "shown.json").write_text(*blocks(DOCS / "reference/formats.md", "json"))
    assert snapshot.load(tmp_path / "shown.json").mapping["down"] == tuple(f"experts.{n}.w" for n in range(128))


def links(page):
    """The file and the anchor of each link within the repository."""
    found = [
        child.attrs["href"] for token in tokens(page) for child in token.children or () if child.type == "link_open"
    ]
    parts = [link.partition("#") for link in found if "://" not in link]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    for page in PAGES:
        for target, anchor in links(page):
            assert target.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {target.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert {target for target, _ in links(ROOT / "README.md")} >= set(PAGES[1:])


def test_pages_that_the_code_names_exist():
    files = (ROOT / "snapshot").rglob("*.py")
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []
