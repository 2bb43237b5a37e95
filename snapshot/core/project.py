"""The user's project: its root folder, and how a file inside it is named from there."""

from __future__ import annotations

import os
from pathlib import Path


def project_root(manifest: Path | None = None) -> Path:
    """The nearest folder at or above the working directory with a pyproject.toml or .git, or else that directory.

    Without either, a `manifest` that is saved above the working directory shows that the project reaches up to there.
    """
    folder = manifest.absolute().parent.resolve() if manifest else Path.cwd()
    return marked_root(Path.cwd()) or (folder if Path.cwd().is_relative_to(folder) else Path.cwd())


def find_in_project(path: str, manifest: Path, project: Path | None) -> Path:
    """The file that a manifest names. Where nothing marks the root, it may have been captured in its own folder."""
    roots = [project or project_root()]
    roots += [] if project or marked_root(Path.cwd()) else [manifest.absolute().parent.resolve()]
    return next((root / path for root in roots if os.path.isfile(root / path)), roots[0] / path)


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
    A copy without .git does not show where the repository ends, so there a relative path such as ../model counts.
    """
    anywhere = Path(file.anchor) if file.is_relative_to(project) else project
    boundary = marked_root(project, markers=(".git",)) or anywhere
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
