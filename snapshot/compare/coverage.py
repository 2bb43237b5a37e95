"""What one manifest holds and another does not, and so cannot be compared."""

from __future__ import annotations

from snapshot.core.manifest import Facet, Manifest

OTHER_RANKS = "the other ranks"
_FACET_WORDS: dict[Facet, str] = {
    "shapes": "shapes and dtypes",
    "mapping": "the name mapping",
    "ties": "tied weights",
    "digests": "digests",
}


def lacks(manifest: Manifest, other: Manifest) -> list[str]:
    """What `other` shows that `manifest` cannot."""
    facets = other.holds - manifest.holds
    if "ties" in facets and not other.union.ties():
        facets -= {"ties"}
    lacking = [words for facet, words in _FACET_WORDS.items() if facet in facets]
    if other.traces and not manifest.traces and "mapping" not in facets:
        lacking.append("the slices that the loader takes")
    # Fewer ranks are a change when the model was built that way, and a loss when they were not looked at.
    if len(manifest.views) < min(len(other.views), manifest.recipe.ranks if manifest.recipe else len(other.views)):
        lacking.append(OTHER_RANKS)
    return lacking


def losses(manifest: Manifest, baseline: Manifest) -> list[str]:
    """What a baseline would lose if `manifest` replaced it."""
    lost = lacks(manifest, baseline)
    if manifest.predicted and not baseline.predicted:
        lost.append("its real capture (the new one is a prediction)")
    if manifest.recipe is None and baseline.recipe is not None:
        lost.append("the config and settings needed to capture it again")
    return lost
