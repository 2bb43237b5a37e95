"""Which pattern of removed keys could be which pattern of added keys, and how far apart their names are."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from snapshot.compare.sides import Side
from snapshot.core.edits import Edit, Words, edits_between, words_of
from snapshot.core.manifest import names_in
from snapshot.core.patterns import Indices, Template, by_template

# Past this many pairs of patterns, only those that end in the same words are held against each other.
_MOST_PAIRS = 10_000
_MOST_PAIRS_THAT_END_ALIKE = 36


@dataclass(eq=False)
class Group:
    """The keys of one side that differ only in their indices."""

    template: Template
    words: Words
    keys: dict[Indices, str]


@dataclass(eq=False)
class Match:
    old: Group
    new: Group
    edits: tuple[Edit, ...]
    same_shape: bool | None  # None where the sources hold no shapes
    same_names: bool
    names_conflict: bool  # each has training names of its own, and the edits do not explain their difference

    def pairs(self) -> Iterator[tuple[str, str]]:
        new_keys = self.new.keys
        return ((key, new_keys[indices]) for indices, key in self.old.keys.items() if indices in new_keys)

    def spans_segments(self, edit: Edit) -> bool:
        """True when the edit takes whole segments, as `self_attn` to `attention` does and `q_norm` to `q_proj` not."""
        return all(
            not words or re.search(rf"\.{'[._]+'.join(map(re.escape, words))}\.", f".{'#'.join(group.template)}.")
            for words, group in zip(edit, (self.old, self.new), strict=True)
        )

    def distance(self, trusted: Collection[Edit]) -> tuple[bool, int, bool]:
        """Coarse on purpose: two names that are both a respelling away are equally near, and so neither wins."""
        cost = sum(
            1 if edit in trusted else 4 if edit.is_respelling else 6 + len(edit.old) + len(edit.new)
            for edit in self.edits
        )
        return not self.same_names, cost, self.same_shape is False


def template_words(template: Template) -> Words:
    return words_of("#".join(template))


def find_matches(removed: Collection[str], added: Collection[str], old: Side, new: Side) -> list[Match]:
    old_groups, new_groups = (
        [Group(template, template_words(template), keys) for template, keys in by_template(side).items()]
        for side in (removed, added)
    )
    matches = (_match(*groups, old, new) for groups in _rivals(old_groups, new_groups, 0))
    return [match for match in matches if match is not None]


def _rivals(old: list[Group], new: list[Group], depth: int) -> Iterator[tuple[Group, Group]]:
    if len(old) * len(new) <= (_MOST_PAIRS_THAT_END_ALIKE if depth else _MOST_PAIRS):
        yield from ((before, after) for before in old for after in new)
        return
    by_word: dict[str, tuple[list[Group], list[Group]]] = defaultdict(lambda: ([], []))
    for side, groups in enumerate((old, new)):
        for group in groups:
            if depth < min(len(group.words), 64):
                by_word[group.words[-1 - depth]][side].append(group)
    for old_part, new_part in by_word.values():
        yield from _rivals(old_part, new_part, depth + 1)


def _match(before: Group, after: Group, old: Side, new: Side) -> Match | None:
    if len(before.template) != len(after.template) or before.keys.keys().isdisjoint(after.keys):
        return None
    if any((word in before.words) != (word in after.words) for word in ("bias", "scale")):
        return None
    edits = edits_between(before.words, after.words)
    # One pair of keys speaks for the pattern; each pair's own differences are reported once it is paired.
    sample = min(before.keys)
    if sample not in after.keys:
        sample = min(before.keys.keys() & after.keys.keys())
    old_key, new_key = before.keys[sample], after.keys[sample]
    old_shape, new_shape = old.shape(old_key), new.shape(new_key)
    old_names, new_names = names_in(old.mapping.get(old_key)), names_in(new.mapping.get(new_key))
    same_names = not set(old_names).isdisjoint(new_names)
    own_names = old_names not in ((), (old_key,)) and new_names not in ((), (new_key,))
    conflict = (
        own_names
        and not same_names
        and not set(edits_between(words_of(min(old_names)), words_of(min(new_names)))) <= set(edits)
    )
    return Match(before, after, edits, None if old_shape is None else old_shape == new_shape, same_names, conflict)
