"""The model families, by the first name in config.json's `architectures`."""

from snapshot.engines.fastdeploy.predictor.families import ernie, glm, qwen

FAMILIES = ernie.FAMILIES | glm.FAMILIES | qwen.FAMILIES
WITHOUT_RL_CLASS = ernie.WITHOUT_RL_CLASS

# A text baseline names no family, so these facts are asked of all families at once.
_TWINS = [pair for family in FAMILIES.values() for pair in family.twins]
_DRAFT_MARKS = ["mtp", "draft", "nextn", *(f".{name}." for one in FAMILIES.values() for name in one.draft_modules)]


def known_twins(key: str) -> list[str]:
    """The keys that FastDeploy is known to share this one's tensor with, for a source that does not record ties."""
    return [key.removesuffix(second) + first for second, first in _TWINS if key.endswith(second)]


def is_draft(key: str) -> bool:
    """Whether the key is of a draft model for speculative decoding, such as an MTP layer."""
    return any(mark in key for mark in _DRAFT_MARKS)
