"""The user's project: its root folder, and how a file inside it is named from there."""

from __future__ import annotations

import os
from pathlib import Path


def project_root() -> Path:
    """The nearest folder at or above the working directory with a pyproject.toml or .git, or else that directory."""
    return marked_root(Path.cwd()) or Path.cwd()


def project_of_store(store: Path) -> Path:
    """The project that holds the store. Where no pyproject.toml or .git marks one, it is the folder around it."""
    parent = store.absolute().parent.resolve()  # the store itself may be a link to a shared folder
    if root := marked_root(parent):
        return root
    if (current := marked_root(Path.cwd())) and current.is_relative_to(parent):
        return current  # a store that is kept beside several clones must not tie all of them to one
    return Path.cwd() if parent.is_relative_to(Path.cwd()) else parent


def path_in_project(file: Path, project: Path) -> str | None:
    """The file's path from the project's root, or None if it is outside both the project and its git repository.

    Links inside the project are not resolved: a link is what a clone has, and it may be pointed at another model.
    """
    boundary = marked_root(project, markers=(".git",)) or project
    for prefix in (*reversed(file.parents), file):
        rest = file.relative_to(prefix)
        if ".." not in rest.parts and (resolved := Path(os.path.realpath(prefix))).is_relative_to(boundary):
            return Path(os.path.relpath(resolved / rest, project)).as_posix()
    return None


def marked_root(start: Path, markers: tuple[str, ...] = ("pyproject.toml", ".git")) -> Path | None:
    for folder in (start, *start.parents):
        if any(os.path.exists(folder / marker) for marker in markers):
            return folder
    return None
