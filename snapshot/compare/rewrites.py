"""Pairing keys whose training names do not tell: by index set, shape, and a rewrite that other keys share.

Two patterns are paired only when each is the other's one nearest, and something beside nearness speaks for it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from snapshot.compare.sides import Candidates, Pairing, Side
from snapshot.core.edits import Edit, Words, are_opposites, edits_between, rivals, words_of
from snapshot.core.manifest import names_in
from snapshot.core.patterns import Indices, Template, by_template, split_names


@dataclass(eq=False)
class KeyPattern:
    """The keys of one side that differ only in their indices."""

    template: Template
    words: Words
    keys: dict[Indices, str]


@dataclass(eq=False)
class Proposal:
    """That the keys of one pattern became those of another."""

    old: KeyPattern
    new: KeyPattern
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
        cost = sum(1 if edit in trusted else edit.cost for edit in self.edits)
        return not self.same_names, cost, self.same_shape is False


def _words(template: Template) -> Words:
    return words_of("#".join(template))


def _propose(before: KeyPattern, after: KeyPattern, old: Side, new: Side) -> Proposal | None:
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
    return Proposal(before, after, edits, None if old_shape is None else old_shape == new_shape, same_names, conflict)


def pair_by_rewrite(
    removed: Collection[str],
    added: Collection[str],
    old: Side,
    new: Side,
    paired: Iterable[Pairing],
    candidates: Candidates,
) -> list[Pairing]:
    """`paired` are the pairings so far, whose rewrites are trusted. What stays ambiguous is put in `candidates`."""
    patterns = [
        [KeyPattern(template, _words(template), keys) for template, keys in by_template(side).items()]
        for side in (removed, added)
    ]
    pairs = rivals(patterns[0], patterns[1], attrgetter("words"))
    proposals = [proposal for pair in pairs if (proposal := _propose(*pair, old, new))]
    if not proposals:
        return []
    proven = _edits_of(paired)
    trusted = set(proven)
    movers = [_modules_of(side) for side in patterns]
    pairings: list[Pairing] = []
    while True:
        nearest = _nearest(proposals, trusted)
        mutual = [proposal for proposal in proposals if nearest[proposal.old] == nearest[proposal.new] == [proposal]]
        shared = trusted | _shared_edits(mutual)
        accepted = {
            proposal: why for proposal in mutual if (why := _evidence(proposal, shared, proven, movers, old, new))
        }
        if not accepted:
            break
        for proposal, evidence in accepted.items():
            pairings += [Pairing((old_key,), (new_key,), evidence) for old_key, new_key in proposal.pairs()]
            trusted.update(proposal.edits)
        taken = {group for proposal in accepted for group in (proposal.old, proposal.new)}
        proposals = [proposal for proposal in proposals if proposal.old not in taken and proposal.new not in taken]
    _add_candidates(proposals, nearest, candidates)
    return pairings


def _edits_of(pairings: Iterable[Pairing]) -> set[Edit]:
    renames = [pairing for pairing in pairings if len(pairing.old_keys) == len(pairing.new_keys)]
    old_parts, new_parts = (split_names(pairing[side][0] for pairing in renames) for side in (0, 1))
    templates = {(before[::2], after[::2]) for before, after in zip(old_parts, new_parts, strict=True)}
    return {edit for before, after in templates for edit in edits_between(*map(_words, (before, after)))}


def _nearest(proposals: list[Proposal], trusted: set[Edit]) -> dict[KeyPattern, list[Proposal]]:
    """Each group's nearest proposals: more than one when they are equally near."""
    best: dict[KeyPattern, tuple[bool, int, bool]] = {}
    nearest: dict[KeyPattern, list[Proposal]] = {}
    for proposal in proposals:
        distance = proposal.distance(trusted)
        for group in (proposal.old, proposal.new):
            if group not in best or distance < best[group]:
                best[group], nearest[group] = distance, [proposal]
            elif distance == best[group]:
                nearest[group].append(proposal)
    return nearest


def _shared_edits(proposals: list[Proposal]) -> set[Edit]:
    """The edits of several modules, of which one at least keeps its shape. A weight and its bias are one module."""
    modules: dict[Edit, set[tuple[str, str]]] = defaultdict(set)
    shape_kept, likely = set(), set()
    for proposal in proposals:
        if proposal.names_conflict:
            continue
        for edit in proposal.edits:
            modules[edit].add((_module(proposal.old), _module(proposal.new)))
            if proposal.same_shape is not False:
                shape_kept.add(edit)
            if edit not in likely and (edit.is_respelling or proposal.spans_segments(edit)):
                likely.add(edit)
    # Siblings such as `q_norm` and `k_norm` come and go together, so two do not vouch for unrelated words.
    return {
        edit
        for edit in shape_kept
        if min(len(set(side)) for side in zip(*modules[edit], strict=True)) >= (2 if edit in likely else 3)
    }


def _module(group: KeyPattern) -> str:
    return "#".join(group.template).removesuffix(".weight").removesuffix(".bias")


def _evidence(
    proposal: Proposal, shared: set[Edit], proven: set[Edit], movers: Sequence[Counter[Words]], old: Side, new: Side
) -> str | None:
    unshared = [edit for edit in proposal.edits if edit not in shared]
    indices = proposal.old.keys.keys(), proposal.new.keys.keys()
    same_indices = len(indices[0]) > 1 and indices[0] == indices[1]
    several = min(map(len, indices)) > 1
    if proposal.names_conflict and not proven.issuperset(proposal.edits):
        return None
    # A dense layer that becomes a mixture loses `mlp.down_proj` and gains `mlp.shared_experts.down_proj`, as the
    # other layers have had all along. That is no rename.
    if not (proposal.same_shape or proposal.same_names) and (
        proposal.old.template in new.templates or proposal.new.template in old.templates
    ):
        return None
    if not proposal.edits:
        why = "the same words, with other separators"
    elif not unshared:
        why = "other keys were renamed the same way"
    elif all(edit.is_respelling for edit in unshared):
        # Without shapes, words put into a segment are too little: `shared_expert_gate` is not `gate`.
        plain = all(all(edit) or proposal.spans_segments(edit) for edit in unshared)
        if not (proposal.same_names or proposal.same_shape or (proposal.same_shape is None and several and plain)):
            return None
        why = "a similar name"
    elif not (proposal.same_shape and same_indices and (module := _replaced_in(proposal)) is not None):
        return None
    elif proposal.spans_segments(proposal.edits[0]) and all(side[module] == 1 for side in movers):
        why = "the only key pattern removed from this module, and the only one added"
    elif _has_own_shape(proposal, old, new):
        why = "the only keys of this shape, in the same place"
    else:
        return None
    facts = {"same training name": proposal.same_names, "same shape": proposal.same_shape, "same indices": same_indices}
    return ", ".join([why, *(fact for fact, holds in facts.items() if holds)])


def _segments(template: Template) -> Words:
    return tuple("#".join(template).split("."))


def _modules_of(patterns: list[KeyPattern]) -> Counter[Words]:
    """How many of these patterns each module holds, at any depth."""
    names = (_segments(pattern.template) for pattern in patterns)
    return Counter(segments[:end] for segments in names for end in range(len(segments)))


def _replaced_in(proposal: Proposal) -> Words | None:
    """The module in which one segment, which is no `weight` and names no sibling, took the place of another."""
    before, after = _segments(proposal.old.template), _segments(proposal.new.template)
    places = [place for place, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]]
    if len(before) != len(after) or len(places) != 1 or len(proposal.edits) != 1:
        return None
    lost, gained = map(set, proposal.edits[0])
    return None if "weight" in lost ^ gained or are_opposites(lost, gained) else before[: places[0]]


def _has_own_shape(proposal: Proposal, old: Side, new: Side) -> bool:
    shape = old.shape(next(proposal.pairs())[0])
    return len(shape or ()) > 1 and old.shape_counts[shape] == new.shape_counts[shape] == len(proposal.old.keys)


def _add_candidates(
    proposals: list[Proposal], nearest: dict[KeyPattern, list[Proposal]], candidates: Candidates
) -> None:
    matches: dict[str, list[str]] = defaultdict(list)
    for proposal in proposals:
        close = len(proposal.edits) <= 1 and proposal.same_shape is not False and not proposal.names_conflict
        if close and (proposal in nearest[proposal.old] and proposal in nearest[proposal.new]):
            for old_key, new_key in proposal.pairs():
                matches[old_key].append(new_key)
                matches[new_key].append(old_key)
    for key, others in matches.items():
        candidates.setdefault(key, tuple(others))
