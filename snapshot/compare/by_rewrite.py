"""Pairing keys whose training names do not tell: by index set, shape, and a rewrite that other keys share.

Two patterns are paired only when each is the other's one nearest, and something beside nearness speaks for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from snapshot.compare.matches import Group, Match, find_matches, template_words
from snapshot.compare.sides import Candidates, Pairing, Side
from snapshot.core.edits import Edit, edits_between
from snapshot.core.patterns import split_names


def pair_by_rewrite(
    removed: Collection[str],
    added: Collection[str],
    old: Side,
    new: Side,
    paired: Iterable[Pairing],
    candidates: Candidates,
) -> list[Pairing]:
    """`paired` are the pairings so far, whose rewrites are trusted. What stays in doubt is put in `candidates`."""
    matches = find_matches(removed, added, old, new)
    if not matches:
        return []
    proven = _edits_of(paired)
    trusted = set(proven)
    pairings: list[Pairing] = []
    while True:
        nearest = _nearest(matches, trusted)
        mutual = [match for match in matches if nearest[match.old] == nearest[match.new] == [match]]
        shared = trusted | _shared_edits(mutual)
        accepted = {match: why for match in mutual if (why := _evidence(match, shared, proven, old, new))}
        if not accepted:
            break
        for match, evidence in accepted.items():
            pairings += [Pairing((old_key,), (new_key,), evidence) for old_key, new_key in match.pairs()]
            trusted.update(match.edits)
        taken = {group for match in accepted for group in (match.old, match.new)}
        matches = [match for match in matches if match.old not in taken and match.new not in taken]
    _add_candidates(matches, nearest, candidates)
    return pairings


def _edits_of(pairings: Iterable[Pairing]) -> set[Edit]:
    renames = [pairing for pairing in pairings if len(pairing.old_keys) == len(pairing.new_keys)]
    old_parts, new_parts = (split_names(pairing[side][0] for pairing in renames) for side in (0, 1))
    templates = {(before[::2], after[::2]) for before, after in zip(old_parts, new_parts, strict=True)}
    return {edit for before, after in templates for edit in edits_between(*map(template_words, (before, after)))}


def _nearest(matches: list[Match], trusted: set[Edit]) -> dict[Group, list[Match]]:
    """Each group's nearest matches: more than one when they are equally near."""
    best: dict[Group, tuple[bool, int, bool]] = {}
    nearest: dict[Group, list[Match]] = {}
    for match in matches:
        distance = match.distance(trusted)
        for group in (match.old, match.new):
            if group not in best or distance < best[group]:
                best[group], nearest[group] = distance, [match]
            elif distance == best[group]:
                nearest[group].append(match)
    return nearest


def _shared_edits(matches: list[Match]) -> set[Edit]:
    """The edits of several modules, of which one at least keeps its shape. A weight and its bias are one module."""
    modules: dict[Edit, set[tuple[str, str]]] = defaultdict(set)
    shape_kept, likely = set(), set()
    for match in matches:
        for edit in () if match.names_conflict else match.edits:
            modules[edit].add((_module(match.old), _module(match.new)))
            if match.same_shape is not False:
                shape_kept.add(edit)
            if edit not in likely and (edit.is_respelling or match.spans_segments(edit)):
                likely.add(edit)
    # Siblings such as `q_norm` and `k_norm` come and go together, so two do not vouch for unrelated words.
    return {
        edit
        for edit in shape_kept
        if min(len(set(side)) for side in zip(*modules[edit], strict=True)) >= (2 if edit in likely else 3)
    }


def _module(group: Group) -> str:
    return "#".join(group.template).removesuffix(".weight").removesuffix(".bias")


def _evidence(match: Match, shared: set[Edit], proven: set[Edit], old: Side, new: Side) -> str | None:
    unshared = [edit for edit in match.edits if edit not in shared]
    indices = match.old.keys.keys(), match.new.keys.keys()
    same_indices = len(indices[0]) > 1 and indices[0] == indices[1]
    several = min(map(len, indices)) > 1
    if match.names_conflict and not proven.issuperset(match.edits):
        return None
    # A dense layer that becomes a mixture loses `mlp.down_proj` and gains `mlp.shared_experts.down_proj`, as the
    # other layers have had all along. That is no rename.
    if not (match.same_shape or match.same_names) and (
        match.old.template in new.templates or match.new.template in old.templates
    ):
        return None
    if not match.edits:
        why = "the same words, with other separators"
    elif not unshared:
        why = "a rewrite that other keys share"
    elif all(edit.is_respelling for edit in unshared):
        # Without shapes, words put into a segment are too little: `shared_expert_gate` is not `gate`.
        plain = all(all(edit) or match.spans_segments(edit) for edit in unshared)
        if not (match.same_names or match.same_shape or (match.same_shape is None and several and plain)):
            return None
        why = "a respelling of the name"
    elif match.same_shape and same_indices and len(match.edits) == 1 and _in_place_with_own_shape(match, old, new):
        why = "the only keys of this shape, in the same place"
    else:
        return None
    facts = {"same training name": match.same_names, "same shape": match.same_shape, "same indices": same_indices}
    return ", ".join([why, *(fact for fact, holds in facts.items() if holds)])


def _in_place_with_own_shape(match: Match, old: Side, new: Side) -> bool:
    before, after = ("#".join(group.template).split(".") for group in (match.old, match.new))
    if len(before) != len(after) or before[-1] != after[-1] or sum(map(str.__ne__, before, after)) != 1:
        return False
    shape = old.shape(next(match.pairs())[0])
    counts = [sum(parameter.shape == shape for parameter in side.parameters.values()) for side in (old, new)]
    return len(shape or ()) > 1 and counts == [len(match.old.keys)] * 2


def _add_candidates(matches: list[Match], nearest: dict[Group, list[Match]], candidates: Candidates) -> None:
    found: dict[str, list[str]] = defaultdict(list)
    for match in matches:
        close = len(match.edits) <= 1 and match.same_shape is not False and not match.names_conflict
        if close and (match in nearest[match.old] and match in nearest[match.new]):
            for old_key, new_key in match.pairs():
                found[old_key].append(new_key)
                found[new_key].append(old_key)
    for key, others in found.items():
        candidates.setdefault(key, tuple(others))
