"""Prints docs/reference/library.md, which griffe2md renders from the docstrings of the public names."""

import re
from pathlib import Path

import griffe
import griffe2md

INTRODUCTION = """\
# The library

<!-- Generated: python scripts/api_reference.py > docs/reference/library.md -->

`import snapshot` loads no framework, and the library prints nothing. It is typed, so `mypy --strict` checks your calls.
The names on this page and `snapshot.__version__` [keep working](formats.md#what-stays-compatible) in later releases.
Everything else is internal.

- A **model** is anything with `state_dict()`, or a dict of tensors. A **tensor** is anything with `shape` and `dtype`.
  Values can be read from Paddle, torch and numpy.
- A call that takes a baseline by name uses the project's [settings](settings.md), as the commands do. A `settings` dict
  adds to them, and a file replaces them. Other calls use only the settings that you pass.
- A prediction passes against a real capture only if `capture_path(engine="predict")` made it in the same process.
- FastDeploy caches the first name mapping that it builds. Capturing leaves that cache as it was, unless it is in a
  global or a closure. `assert_matches` raises if the cached mapping is for another `trainer_degree`.

The examples run in a project with the baseline `tiny`, which is `examples/tiny-moe` on one rank. `trainer` has the
weights that are saved in `checkpoint/`, and `rollout_model` was synced from it.
"""
SECTIONS = {
    "Capture and compare": ["capture", "capture_path", "load", "diff", "accept"],
    "Check and plan a sync": ["check", "plan"],
    "Guard a job": ["assert_matches", "assert_synced", "checksums"],
    "Returned types": ["Manifest", "DiffReport", "Change", "CheckReport", "Finding", "SyncPlan", "Copy"],
    "Errors": ["MismatchError", "SnapshotError"],
}
METHODS = {"Manifest": ["rank", "save"], "SyncPlan": ["copies", "apply", "load"]}
OPTIONS = {"heading_level": 3, "summary": False, "show_bases": False, "merge_init_into_class": False}
OPTIONS |= {"inherited_members": False, "members_order": "source"}


def reference() -> str:
    package = griffe.load("snapshot", search_paths=[Path(__file__).parent.parent], docstring_parser="google")
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        for name in names:
            options = OPTIONS | {"members": METHODS.get(name, False)}
            parts.append(griffe2md.render_object_docs(package[name], options, format_md=True))
    # griffe2md links every type to an anchor, which GitHub's Markdown does not have.
    return re.sub(r"\[([^][]+)\]\(#[^)]*\)", r"\1", "\n".join(parts))


if __name__ == "__main__":
    print(reference(), end="")
