"""Keys that have taken each other's training names. Where the shapes agree, every other check takes their word."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from snapshot.core.edits import words_of
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Finding
from snapshot.core.manifest import Manifest, Shape, TrainingNames, names_in
from snapshot.core.patterns import Template, split_indices
from snapshot.engines.fastdeploy.predictor.families import family_of
from snapshot.engines.fastdeploy.predictor.prediction import lay_out

# With more rivals than this, a word is a respelling that the whole mapping has, and tells no siblings apart.
_MOST_RIVALS = 100


class _EntryWords(NamedTuple):
    """A mapping entry without its indices, which `layer-mismatch` and `expert-order` look at."""

    key: frozenset[str]  # its words
    name: frozenset[str]
    shape: Shape | None


def check_crossed(manifest: Manifest, families: Mapping[str, str] | None) -> list[Finding]:
    ties, tied_head = manifest.union.ties(), manifest.ties_head
    owners: dict[str, str] = {}
    for key, owner in (*_by_family(manifest, families), *_by_words(manifest)):
        both = f"{key} {owner}"
        if owner not in ties.get(key, ()) and not (tied_head and "lm_head" in both and "embed_tokens" in both):
            owners.setdefault(key, owner)
    causes = Causes()
    for key, owner in owners.items():
        pattern = "{n}".join(split_indices(owner)[0])
        causes.add("crossed-names", f"the key is mapped to the trainer tensor that belongs to `{pattern}`", key)
    for key, variants in manifest.variants.items():
        if len(variants) > 1 and key not in owners:
            # Ranks may count layers or experts from their own first, so only the words must agree.
            patterns = {split_indices(names)[0] for _, names, _ in variants if isinstance(names, str)}
            if len(patterns) > 1:
                causes.add("crossed-names", "the key is mapped to different trainer tensors on different ranks", key)
    return causes.findings()


def _by_family(manifest: Manifest, families: Mapping[str, str] | None) -> Iterator[tuple[str, str]]:
    """Each key whose names the family gives to another key, with that key, unless the two share them."""
    recipe = manifest.recipe
    if recipe is None or not family_of(recipe, families):
        return
    try:
        usual = lay_out(recipe, families, manifest.parameters).mapping()
    except SnapshotError:  # the plan says that there are no specs
        return
    owners: dict[TrainingNames | None, str] = {names: key for key, names in usual.items() if key in manifest.variants}
    for key, variants in manifest.variants.items():
        for _, names, ranks in variants:
            owner = owners.get(names, key)
            moved = owner != key and manifest.views[ranks[0]].mapping.get(owner) != names
            if moved and split_indices(owner)[0] != split_indices(key)[0]:
                yield key, owner


def _by_words(manifest: Manifest) -> Iterator[tuple[str, str]]:
    patterns: dict[tuple[Template, Template, Shape | None], list[str]] = defaultdict(list)
    for key, variants in manifest.variants.items():
        template = None
        for parameter, names, _ in variants:
            if names and names != key:
                template = template or split_indices(key)[0]
                patterns[template, split_indices(names_in(names)[0])[0], parameter.shape].append(key)
    entries = [(_EntryWords(_words(key), _words(name), shape), keys) for (key, name, shape), keys in patterns.items()]
    losers: dict[str, list[tuple[_EntryWords, str]]] = defaultdict(list)
    for entry, keys in entries:
        for word in entry.key - entry.name:
            losers[word].append((entry, keys[0]))
    for entry, keys in entries:
        for word in sorted(entry.name - entry.key):
            for other, owner in losers[word] if len(losers[word]) <= _MOST_RIVALS else ():
                if _has_the_name_of(entry, other):
                    yield from ((key, owner) for key in keys)


def _has_the_name_of(one: _EntryWords, other: _EntryWords) -> bool:
    """By the words that tell the two keys apart, of which neither name may have any of its own key's."""
    own, others = one.key - other.key, other.key - one.key
    if own & one.name or others & other.name or not others & one.name:
        return False
    return bool(own & other.name) or (others <= one.name and one.shape == other.shape)


def _words(template: Template) -> frozenset[str]:
    return frozenset(words_of("".join(template)))
