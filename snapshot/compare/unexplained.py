"""What a pairing does not explain. Each is a change of its own, which a declared rename or merge does not hide."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from snapshot.compare.fields import FieldChange, as_change
from snapshot.compare.sides import Entry, Pairing, Side, distinct_pairs
from snapshot.core.changes import Change
from snapshot.core.edits import FUSIONS, add_up, are_opposites, words_of
from snapshot.core.manifest import Parameter, Shape, names_in, split_on
from snapshot.core.patterns import Template, natural_key, split_indices, split_names

_TemplatePair = tuple[Template, Template]
_NUMBER = re.compile("[0-9]{1,18}")


def contradictions(renames: Sequence[Pairing]) -> dict[str, str]:
    """For each old key whose training name went to a key that says something else, how the two disagree."""
    details = {}
    keys: dict[_TemplatePair, list[str]] = defaultdict(list)
    old_keys = [rename.old_keys[0] for rename in renames]
    new_parts = split_names([rename.new_keys[0] for rename in renames])
    for key, before, after in zip(old_keys, split_names(old_keys), new_parts, strict=True):
        keys[before[::2], after[::2]].append(key)
        if before[1::2] != after[1::2] and not _one_within_other(before[1::2], after[1::2]):
            details[key] = "its training name went to a key with other indices"
    for key in _out_of_order(keys, renames):
        details[key] = "its training name went to a key with other indices"
    for rewrite in _crossed(keys):
        details.update(dict.fromkeys(keys[rewrite], "its training name went to a key that is named for another tensor"))
    return details


def _out_of_order(keys: Mapping[_TemplatePair, list[str]], renames: Sequence[Pairing]) -> Iterator[str]:
    """Numbers within words, as in `layer_3` or `fc1`, may be counted anew, but they keep their order."""
    alike: dict[str, list[_TemplatePair]] = defaultdict(list)
    for rewrite in keys:
        alike[_NUMBER.sub("", repr(rewrite))].append(rewrite)
    numbered = [rewrites for rewrites in alike.values() if len(rewrites) > 1]
    new_keys = {rename.old_keys[0]: rename.new_keys[0] for rename in renames} if numbered else {}
    for rewrites in numbered:
        before = sorted((key for rewrite in rewrites for key in keys[rewrite]), key=_numbers)
        after = sorted(before, key=lambda key: _numbers(new_keys[key]))
        yield from (key for key, other in zip(before, after, strict=True) if key != other)


def _numbers(key: str) -> list[int]:
    return list(map(int, _NUMBER.findall(key)))


def _one_within_other(first: Sequence[object], second: Sequence[object]) -> bool:
    """In order. So indices may come or go, as when experts are stacked, but not change."""
    shorter, longer = sorted((first, second), key=len)
    rest = iter(longer)
    return all(index in rest for index in shorter)


def _crossed(rewrites: Iterable[_TemplatePair]) -> set[_TemplatePair]:
    """Those that turn a word into its opposite, and any two whose words fit better the other way round."""
    words = {rewrite: [frozenset(words_of("#".join(side))) for side in rewrite] for rewrite in rewrites}
    counts = Counter(word for sides in words.values() for side in sides for word in side)
    # A rival's name is made of this rewrite's words, so it is enough to look for its rarest.
    by_rarest: dict[str, list[_TemplatePair]] = defaultdict(list)
    for rewrite, sides in words.items():
        for side in sides:
            by_rarest[min(side, key=lambda word: (counts[word], word))].append(rewrite)
    crossed = set()
    for rewrite, (old, new) in words.items():
        if are_opposites(old - new, new - old):
            crossed.add(rewrite)
        for rival in chain.from_iterable(by_rarest.get(word, ()) for word in old | new):
            rival_old, rival_new = words[rival]
            swapped = len(old ^ rival_new) + len(rival_old ^ new)
            if swapped < len(old ^ new) + len(rival_old ^ rival_new) and any(
                side <= old | new for side in words[rival]
            ):
                crossed.update((rewrite, rival))
    return crossed


def regrouping_changes(pairing: Pairing, old: Side, new: Side) -> list[Change]:
    """How the one tensor of a merge or a split is more than its parts put together, on any rank."""
    merged = len(pairing.old_keys) > 1
    parts, (whole,) = pairing[:2] if merged else pairing[1::-1]
    parts_side, whole_side = (old, new) if merged else (new, old)
    if old.ranks == new.ranks:
        views = distinct_pairs(zip(parts_side.views, whole_side.views, strict=True))
    else:
        views = [(parts_side.union, view) for view, _ in whole_side.alike_ranks]
    in_order = sorted(parts, key=natural_key)
    details: dict[str, str] = {}
    for parts_view, whole_view in views:
        on_rank = {key: Entry.of(parts_view, key) for key in in_order if key in parts_view.parameters}
        entry = Entry.of(whole_view, whole)
        if on_rank and entry.parameter:
            tensors = [part.parameter for part in on_rank.values() if part.parameter]
            copies = len({part.names for part in on_rank.values()}) == 1
            details = dict(_tensor_faults(tensors, entry.parameter, copies)) | details
            details = dict(_name_faults(on_rank, entry)) | details
        elif on_rank or entry.parameter:
            details.setdefault("resharded", "the fused tensor and its parts are on different ranks")
    indices = zip(*(split_indices(key)[1] for key in parts), strict=False)
    if not _one_within_other([same[0] for same in indices if len(set(same)) == 1], split_indices(whole)[1]):
        details.setdefault("remapped", "the fused tensor and its parts have different indices")
    sides = Entry.of(old.union, pairing.old_keys[0]), Entry.of(new.union, pairing.new_keys[0])
    return [
        as_change(FieldChange(kind, detail, *(side.value(kind) for side in sides)), *pairing[:2])
        for kind, detail in details.items()
    ]


def _tensor_faults(parts: list[Parameter], whole: Parameter, copies: bool) -> Iterator[tuple[str, str]]:
    """`copies`: the parts are fed alike, so each may be all of the one tensor."""
    if whole.shape is None:
        return
    shapes = [part.shape or () for part in parts]
    same = copies and set(shapes) == {whole.shape}
    if not (same or add_up(shapes, whole.shape) or _stack_up(shapes, whole.shape)):
        yield "reshaped", f"{_listed(list(shape) for shape in shapes)} do not concatenate to {list(whole.shape)}"
    if any(part.dtype != whole.dtype for part in parts):
        yield "retyped", f"{_listed(part.dtype for part in parts)} as parts, {whole.dtype} when fused"
    placements = [part.placement for part in parts if part.placement]
    if whole.placement and any(not _placed_alike(part, whole) for part in parts if part.placement):
        yield "resharded", f"{_listed(placements)} as parts, {whole.placement} when fused"
    if same and any(part.digest != whole.digest for part in parts):
        yield "revalued", ""


def _stack_up(shapes: list[Shape], whole: Shape) -> bool:
    """Whether each row of the stack is one part, or several of them joined."""
    if not whole or not whole[0] or len(shapes) % whole[0]:
        return False
    size = len(shapes) // whole[0]
    rows = [shapes[start : start + size] for start in range(0, len(shapes), size)]
    return all(row == [whole[1:]] or add_up(row, whole[1:]) for row in rows)


def _placed_alike(part: Parameter, whole: Parameter) -> bool:
    if len(part.shape or ()) == len(whole.shape or ()):
        return part.placement == whole.placement
    # A stack has one more axis, in front, and is split on it where the ranks hold other parts.
    axis = str(part.placement).partition(":")[2]
    return whole.placement == split_on(int(axis) + 1) if axis else whole.placement in (part.placement, split_on(0))


def _name_faults(parts: dict[str, Entry], whole: Entry) -> Iterator[tuple[str, str]]:
    if all(part.names == whole.names for part in parts.values()):
        return
    names = names_in(whole.names)
    part_names = {key: names_in(part.names) for key, part in parts.items()}
    if all(part_names.values()) and Counter(names) == Counter(chain.from_iterable(part_names.values())):
        if not _keeps_order(part_names, names):
            yield "reordered", "the list is not in the order of the parts"
    elif not (len(names) == 1 and all(names[0] in _fused_names(key, value) for key, value in part_names.items())):
        yield "remapped", "the fused tensor and its parts have different training names"


def _keeps_order(parts: dict[str, tuple[str, ...]], names: tuple[str, ...]) -> bool:
    """Parts that differ in an index must ascend, and q, k and v, or gate and up, must follow each other."""
    runs: dict[Template, list[str]] = defaultdict(list)
    for key, part_names in parts.items():
        runs[split_indices(key)[0]] += part_names
    fused: dict[str, list[str]] = defaultdict(list)
    for part in chain.from_iterable(FUSIONS):
        for key in (key for key in parts if f"{part}." in key):
            fused[key.replace(f"{part}.", "")].append(parts[key][0])
    return all(_one_within_other(run, names) for run in (*runs.values(), *fused.values()))


def _fused_names(key: str, names: tuple[str, ...]) -> list[str]:
    """What a projection's training name becomes when the trainer fuses it too."""
    return [
        names[0].replace(f"{part}.", f"{fused}.")
        for parts, fused_names in FUSIONS.items()
        for part in parts
        if len(names) == 1 and f"{part}." in key and f"{part}." in names[0]
        for fused in fused_names
    ]


def _listed(values: Iterable[object]) -> str:
    return ", ".join(f"{count} x {text}" if count > 1 else text for text, count in Counter(map(str, values)).items())
