"""Why training names are missing: pair their patterns with the trainer's unused ones, and word the difference."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from snapshot.core.edits import FUSIONS, Edit, common_ends, edits_between, rivals, words_of
from snapshot.core.patterns import split_indices
from snapshot.trainers.naming import WRAPPERS

Segments = tuple[str, ...]  # of a name, with INDEX for each layer or expert number

INDEX = "{n}"
_LORA_WRAPPERS = {"base_model", "base_layer"}


class Candidate(NamedTuple):
    """A pattern of unused trainer names, or the pattern that several would have if they were fused."""

    segments: Segments
    patterns: tuple[Segments, ...]
    parts: Segments = ()


class MissingCause(NamedTuple):
    message: str
    rewrite: tuple[str, ...] = ()  # where a declaration would fix it: the mapping's segments, and the trainer's


def inline_table(mapping: str, trainer: str) -> str:
    """A rewrite as an item of `rewrites` in `[tool.snapshot.trainer]`."""
    old, new = (json.dumps(word, ensure_ascii=False) for word in (mapping, trainer))
    return f"{{ mapping = {old}, trainer = {new} }}"


def explain_missing(
    missing: Iterable[str], unused: Iterable[str], *, some_found: bool
) -> tuple[dict[str, list[MissingCause]], set[str]]:
    """The causes for each missing name that has any, and the unused names that those causes point to."""
    wanted, offered = _by_pattern(missing), _by_pattern(unused)
    pairs = _pair(wanted, offered)
    edits = {pattern: edits_between(pattern, candidate.segments) for pattern, candidate in pairs.items()}
    support = Counter(edit for of_pattern in edits.values() for edit in of_pattern)
    examples = {edit: wanted[pattern][0] for pattern in sorted(edits, reverse=True) for edit in edits[pattern]}
    only_some = {edit for edit in examples if some_found or support[edit] < len(edits)}
    causes: dict[str, list[MissingCause]] = {}
    suggested: set[str] = set()
    for pattern, candidate in pairs.items():
        at_start = common_ends(pattern, candidate.segments)[0] == 0
        placed = [(edit, at_start and place == 0) for place, edit in enumerate(edits[pattern])]
        if pattern.count(INDEX) != candidate.segments.count(INDEX):
            messages = [MissingCause(_stacking_message(pattern, candidate.segments))]
        elif all(support[edit] > 1 or _plausible(edit, first) for edit, first in placed):
            messages = [_edit_cause(edit, first, examples[edit], edit in only_some) for edit, first in placed]
        else:
            continue
        if candidate.parts:
            messages.append(
                MissingCause(
                    f"the trainer has separate {', '.join(candidate.parts)} where one fused tensor is expected, as a "
                    "Hugging Face export has. Fuse them as you send, or check the trainer's own fused tensors"
                )
            )
        layers = {_layer(name) for part in candidate.patterns for name in offered[part]}
        causes.update((name, messages) for name in wanted[pattern] if _layer(name) in layers)
        suggested.update(name for part in candidate.patterns for name in offered[part])
    return causes, suggested


def _by_pattern(names: Iterable[str]) -> dict[Segments, list[str]]:
    groups: dict[Segments, list[str]] = defaultdict(list)
    for name in sorted(names):
        groups[tuple(INDEX.join(split_indices(name)[0]).split("."))].append(name)
    return groups


def _layer(name: str) -> tuple[int, ...]:
    template, indices = split_indices(name)
    return () if template[0].endswith("experts.") else indices[:1]


def _candidates(offered: dict[Segments, list[str]]) -> list[Candidate]:
    candidates = [Candidate(pattern, (pattern,)) for pattern in offered]
    for pattern in offered:
        for parts, fused_names in FUSIONS.items():
            if parts[0] in pattern:
                siblings = tuple(_replaced(pattern, parts[0], part) for part in parts)
                if all(sibling in offered for sibling in siblings):
                    candidates += [
                        Candidate(_replaced(pattern, parts[0], name), siblings, parts) for name in fused_names
                    ]
    return candidates


def _replaced(pattern: Segments, old: str, new: str) -> Segments:
    return tuple(new if segment == old else segment for segment in pattern)


def _pair(wanted: dict[Segments, list[str]], offered: dict[Segments, list[str]]) -> dict[Segments, Candidate]:
    """The most alike first, each trainer pattern once."""
    layers = [{pattern: set(map(_layer, names)) for pattern, names in side.items()} for side in (wanted, offered)]
    own = [Candidate(pattern, (pattern,)) for pattern in wanted]
    scored = [
        (_distance(pattern, candidate.segments), pattern, candidate)
        for (pattern, *_), candidate in rivals(own, _candidates(offered), lambda one: one.segments)
        if _may_pair(pattern, candidate) and not layers[0][pattern].isdisjoint(layers[1][candidate.patterns[0]])
    ]
    pairs: dict[Segments, Candidate] = {}
    taken: set[Segments] = set()
    for _, pattern, candidate in sorted(scored):
        if pattern not in pairs and taken.isdisjoint(candidate.patterns):
            pairs[pattern] = candidate
            taken.update(candidate.patterns)
    return pairs


def _may_pair(pattern: Segments, candidate: Candidate) -> bool:
    other = candidate.segments
    if (pattern == other and not candidate.parts) or any(segment.startswith("lora_") for segment in other):
        return False
    if pattern.count(INDEX) != other.count(INDEX):
        return abs(pattern.count(INDEX) - other.count(INDEX)) == 1 and "experts" in pattern and "experts" in other
    return True


def _distance(pattern: Segments, other: Segments) -> tuple[int, int]:
    edits = edits_between(words_of(".".join(pattern)), words_of(".".join(other)))
    return sum(edit.cost for edit in edits), sum(len(edit.old + edit.new) for edit in edits)


def _plausible(edit: Edit, at_start: bool) -> bool:
    """Whether one pair is evidence enough: a part put in or left out, a respelling, or another root."""
    if not all(edit) or (at_start and len(edit.old) == len(edit.new) == 1 and "model" in edit.old + edit.new):
        return True
    old, new = (words_of(".".join(segments)) for segments in edit)
    return {*old} <= {*new} or {*new} <= {*old} or all(one.is_respelling for one in edits_between(old, new))


def _edit_cause(edit: Edit, at_start: bool, example: str, only_some: bool) -> MissingCause:
    old, new = ".".join(edit.old), ".".join(edit.new)
    dot = "" if not at_start and old and new else "."
    if old and new:
        cause = f"the trainer has `{new}{dot}` where the mapping says `{old}{dot}`"
    elif f".{old}.{old}." in f".{example}.":
        return MissingCause(f"the mapping has `{old}.` twice, as in `{example}`. Is a rename applied twice?")
    elif old:
        cause = f"the mapping has `{old}.` where the trainer has nothing, as in `{example}`"
    else:
        origin = ""
        if wrappers := set(WRAPPERS).intersection(edit.new):
            origin = " (LoRA's wrapper)" if wrappers & _LORA_WRAPPERS else " (a wrapper)"
        cause = f"the trainer's names have an extra `{new}.`{origin}"
        if not at_start:
            return MissingCause(f"{cause}. If the sync renames, declare a rewrite for each module that has it")
        if only_some:  # such a prefix must be declared with the segment that follows it
            old = example.partition(".")[0]
            new = f"{new}.{old}"
    if INDEX in old + new:
        return MissingCause(cause)
    return MissingCause(f"{cause}. If the sync renames, declare a rewrite", (old, new))


def _stacking_message(pattern: Segments, other: Segments) -> str:
    if pattern.count(INDEX) > other.count(INDEX):
        return "the trainer stacks a layer's experts in one tensor, where the mapping names each expert"
    return "the trainer has a tensor for each expert, where the mapping names one stacked tensor"
