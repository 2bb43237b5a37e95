"""The model families, by the first name in config.json's `architectures`."""

from __future__ import annotations

from collections.abc import Mapping

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Recipe
from snapshot.core.validation import checked
from snapshot.engines.fastdeploy.predictor.families import ernie, glm, qwen
from snapshot.engines.fastdeploy.predictor.layout import Family, Loader, loads_torch_layout

FAMILIES = ernie.FAMILIES | glm.FAMILIES | qwen.FAMILIES
WITHOUT_RL_CLASS = ernie.WITHOUT_RL_CLASS

# A text baseline names no family, so these facts are asked of all families at once.
_ALIASES = [pair for family in FAMILIES.values() for pair in family.aliases]
_DRAFT_MARKS = ["mtp", "draft", "nextn", *(f".{name}." for one in FAMILIES.values() for name in one.draft_modules)]


def family_of(recipe: Recipe, families: Mapping[str, str] | None = None) -> Family | None:
    """`families` is the user's: an architecture -> the known one that it is laid out as."""
    check_families(families)
    architecture = recipe.architecture or ""
    return FAMILIES.get((families or {}).get(architecture, architecture))


def loader_of(recipe: Recipe, families: Mapping[str, str] | None = None) -> Loader | None:
    """What the `load_weights` of the model's family takes, for a checkpoint in the format that the config names."""
    family = family_of(recipe, families)
    if family is None:
        return None
    loader = family.loader
    if loader.paddle_text_root and not loads_torch_layout(recipe):
        return loader._replace(text_root=loader.paddle_text_root)
    return loader


def check_families(families: Mapping[str, str] | None) -> None:
    for architecture, known in checked({} if families is None else families, dict[str, str], "families").items():
        if known not in FAMILIES:
            raise SnapshotError(
                f"families: {architecture} is declared to be laid out as {known!r}, which is not a known family. "
                f"The known ones are {', '.join(FAMILIES)}"
            )


def known_aliases(key: str) -> list[str]:
    """The keys that FastDeploy is known to share this one's tensor with, for a source that does not record ties."""
    return [key.removesuffix(alias) + mapped for alias, mapped in _ALIASES if key.endswith(alias)]


def is_draft(key: str) -> bool:
    """Whether the key is of a draft model for speculative decoding, such as an MTP layer."""
    return any(mark in key for mark in _DRAFT_MARKS)
