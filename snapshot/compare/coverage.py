"""What one manifest holds and another does not, and so cannot be compared."""

from __future__ import annotations

from snapshot.manifest import Facet, Manifest

_FACET_WORDS: dict[Facet, str] = {
    "shapes": "shapes and dtypes",
    "mapping": "the name mapping",
    "ties": "shared tensors",
    "digests": "digests",
}


def lacks(manifest: Manifest, other: Manifest) -> list[str]:
    """What `other` shows that `manifest` cannot."""
    facets = other.holds - manifest.holds
    if "ties" in facets and not other.union.ties():
        facets -= {"ties"}
    lacking = [words for facet, words in _FACET_WORDS.items() if facet in facets]
    if len(manifest.views) < len(other.views) and not _has_every_rank(manifest):
        lacking.append("the other ranks")
    return lacking


def _has_every_rank(manifest: Manifest) -> bool:
    """Fewer ranks are a change when the model was built that way, and a loss when they were not looked at."""
    recipe = manifest.provenance.recipe
    if recipe is None:
        return False
    sizes = [recipe.settings.get("tensor_parallel_size")]
    if recipe.settings.get("enable_expert_parallel"):
        sizes.append(recipe.settings.get("data_parallel_size", 1))
    ranks = 1
    for size in sizes:
        if type(size) is not int:
            return False
        ranks *= size
    return len(manifest.views) >= ranks
