"""Why training names are missing: pair their patterns with the trainer's unused ones, and word the difference."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import NamedTuple

from snapshot.compare.by_fusion import FUSIONS
from snapshot.core.patterns import split_indices

Segments = tuple[str, ...]  # of a name, with INDEX for each layer or expert number

INDEX = "{n}"
_WRAPPERS = {"module", "_orig_mod", "_layers", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_LORA_WRAPPERS = {"base_model", "base_layer"}
_MOST_PAIRS = 20_000  # past this many, only patterns that end alike are held against each other


class Candidate(NamedTuple):
    """A pattern of unused trainer names, or the pattern that several would have if they were fused."""

    segments: Segments
    patterns: tuple[Segments, ...]
    parts: Segments = ()


class Edit(NamedTuple):
    mapping: Segments
    trainer: Segments
    after: str  # the segment before the edit; empty at the start of the name


def explain_missing(
    missing: Iterable[str], unused: Iterable[str], *, some_found: bool
) -> tuple[dict[str, list[str]], set[str]]:
    """The causes for each missing name that has any, and the unused names that those causes point to."""
    wanted, offered = _by_pattern(missing), _by_pattern(unused)
    pairs = _pair(wanted, offered)
    edits = {pattern: _edits(pattern, candidate.segments) for pattern, candidate in pairs.items()}
    support = Counter(edit[:2] for found in edits.values() for edit in found)
    # A prefix that only some names need must be declared with the segment that follows it.
    roots = {edit: pattern[0] for pattern in sorted(edits, reverse=True) for edit in edits[pattern]}
    only_some = {edit for edit in roots if some_found or support[edit[:2]] < len(edits)}
    causes: dict[str, list[str]] = {}
    suggested: set[str] = set()
    for pattern, candidate in pairs.items():
        restacked = pattern.count(INDEX) != candidate.segments.count(INDEX)
        if restacked:
            messages = [_stacking_message(pattern, candidate.segments)]
        elif all(support[edit[:2]] > 1 or _plausible(edit) for edit in edits[pattern]):
            messages = [_edit_message(edit, roots[edit] if edit in only_some else "") for edit in edits[pattern]]
        else:
            continue
        if candidate.parts:
            messages.append(
                f"the trainer has separate {', '.join(candidate.parts)} where one fused tensor is expected, as a "
                "Hugging Face export has. Fuse them as you send, or check the trainer's own fused tensors"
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
    candidates = _candidates(offered)
    ending = slice(-2, None) if len(wanted) * len(candidates) > _MOST_PAIRS else slice(0)
    by_ending: dict[Segments, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_ending[candidate.segments[ending]].append(candidate)
    offered_layers = {pattern: set(map(_layer, names)) for pattern, names in offered.items()}
    scored = []
    for pattern, names in wanted.items():
        layers = set(map(_layer, names))
        rivals = by_ending[pattern[ending]]
        for candidate in rivals if len(rivals) * len(wanted) <= _MOST_PAIRS * 10 else ():
            if _may_pair(pattern, candidate) and not layers.isdisjoint(offered_layers[candidate.patterns[0]]):
                scored.append((_distance(pattern, candidate.segments), pattern, candidate))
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


def _edits(pattern: Segments, other: Segments) -> list[Edit]:
    # Matched from the end, so that `model.x` within `base_model.model.model.x` leaves one prefix.
    opcodes = SequenceMatcher(None, pattern[::-1], other[::-1], autojunk=False).get_opcodes()
    edits = []
    for action, start, end, other_start, other_end in reversed(opcodes):
        if action != "equal":
            first = len(pattern) - end
            old, new = pattern[first : len(pattern) - start], other[len(other) - other_end : len(other) - other_start]
            edits.append(Edit(old, new, pattern[first - 1] if first else ""))
    return edits


def _likeness(edit: Edit) -> float:
    return SequenceMatcher(None, ".".join(edit.mapping), ".".join(edit.trainer)).ratio()


def _distance(pattern: Segments, other: Segments) -> float:
    """Whole segments that differ count in full, less the likeness of their spelling. Insertions are cheap."""
    return sum(
        min(len(edit.mapping), len(edit.trainer)) * (1.5 - _likeness(edit))
        + 0.2 * abs(len(edit.mapping) - len(edit.trainer))
        for edit in _edits(pattern, other)
    )


def _plausible(edit: Edit) -> bool:
    """Whether one pair is evidence enough: a part put in or left out, another root, or a similar spelling."""
    if not edit.mapping or not edit.trainer:
        return True
    return _likeness(edit) >= 0.6 or (
        not edit.after and len(edit.mapping) == len(edit.trainer) == 1 and ("model" in edit.mapping + edit.trainer)
    )


def _edit_message(edit: Edit, root: str) -> str:
    old, new = ".".join(edit.mapping), ".".join(edit.trainer)
    dot = "" if edit.after and old and new else "."
    if old and new:
        cause = f"the trainer has `{new}{dot}` where the mapping says `{old}{dot}`"
    elif old:
        cause = f"the mapping has `{old}.` where the trainer has nothing"
    else:
        origin = " (LoRA's wrapper)" if _LORA_WRAPPERS.intersection(edit.trainer) else ""
        origin = origin or (" (a wrapper)" if _WRAPPERS.intersection(edit.trainer) else "")
        cause = f"the trainer's names have an extra `{new}.`{origin}"
        if edit.after:
            return f"{cause}. Mend the mapping, or declare a rewrite for each module that has it"
        if root:
            old, new = root, f"{new}.{root}"
    if INDEX in old + new:
        return cause
    return f'{cause}. Mend the mapping or, if the sync renames, declare {{ mapping = "{old}", trainer = "{new}" }}'


def _stacking_message(pattern: Segments, other: Segments) -> str:
    if pattern.count(INDEX) > other.count(INDEX):
        return "the trainer stacks a layer's experts in one tensor, where the mapping names each expert"
    return "the trainer has a tensor for each expert, where the mapping names one stacked tensor"
