"""How one name differs from another, for the diff's renames and for the names that a trainer lacks.

Names are compared in words: `a.gate_weight` has the words a, gate and weight.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from difflib import SequenceMatcher
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple, TypeVar

Words = tuple[str, ...]
Named = TypeVar("Named")

FUSIONS = {
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("up_gate_proj", "gate_up_fused_proj", "gate_up_proj"),
}
# Past this many pairs of names, only those that share their rarest words are compared with each other.
_MOST_PAIRS = 10_000
_FEW_RIVALS, _MOST_RIVALS = 6, 100
# Words that tell sibling tensors apart. No refactor turns one into another of its row.
_OPPOSITES = [
    [{"q", "query"}, {"k", "key"}, {"v", "value"}, {"o"}],
    [{"gate"}, {"up"}, {"down"}],
    [{"w1"}, {"w2"}, {"w3"}],
    [{"fc1"}, {"fc2"}],
    [{"norm1"}, {"norm2"}],
    [{"input", "pre"}, {"post"}],
    [{"text"}, {"image"}],
    [{"weight"}, {"bias"}],
]
_SEGMENT = re.compile(r"(?:\{[^{}]*\}|[^.])*\.")
_INITIALS = {"q": ("query",), "k": ("key",), "v": ("value",), "o": ("out", "output"), "ln": ("layernorm",)}
_SEPARATORS = re.compile(r"[._]+")


class Edit(NamedTuple):
    old: Words
    new: Words

    @property
    def is_respelling(self) -> bool:
        """Words put in, left out or reordered, or written out in full: `attn` for `attention`."""
        old, new = self
        if not old or not new or sorted(old) == sorted(new) or "".join(old) == "".join(new):
            return True
        return len(old) == len(new) and all(_abbreviates(*sorted(pair, key=len)) for pair in zip(old, new, strict=True))

    @property
    def cost(self) -> int:
        """Coarse on purpose: two names that are both a respelling away are equally near, and so neither wins."""
        return 4 if self.is_respelling else 6 + len(self.old) + len(self.new)


def _abbreviates(short: str, long: str) -> bool:
    if len(short) < 3 or long[-1].isdigit():  # `q` is no short form of `qkv`, nor `norm` of `norm2`
        return long in _INITIALS.get(short, ())
    letters = iter(long)
    return long.endswith(short) or (short[0] == long[0] and all(letter in letters for letter in short))


def words_of(name: str) -> Words:
    return tuple(_SEPARATORS.split(name))


def segments_of(pattern: str) -> tuple[str, ...]:
    """Each with a closing dot. A dot within braces, as in `{0..3}`, ends none."""
    return tuple(_SEGMENT.findall(f"{pattern}."))


def edits_between(old: Words, new: Words) -> tuple[Edit, ...]:
    """The edits from `old` to `new`. Swapping the two gives the same edits, reversed."""
    if old > new:
        return tuple(Edit(edit.new, edit.old) for edit in edits_between(new, old))
    start, end = common_ends(old, new)
    return _edits(old[start : len(old) - end], new[start : len(new) - end])


def common_ends(old: Words, new: Words) -> tuple[int, int]:
    """How many items the two share at their start and at their end. The end has the first claim."""
    shortest = min(len(old), len(new))
    end = next((back for back in range(shortest) if old[-1 - back] != new[-1 - back]), shortest)
    return next((place for place in range(shortest - end) if old[place] != new[place]), shortest - end), end


@lru_cache(maxsize=4096)
def _edits(old: Words, new: Words) -> tuple[Edit, ...]:
    if old and sorted(old) == sorted(new):
        return (Edit(old, new),)
    opcodes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return tuple(Edit(old[a:b], new[c:d]) for action, a, b, c, d in opcodes if action != "equal")


def are_opposites(lost: Set[str], gained: Set[str]) -> bool:
    """Whether a name that loses and gains these words now names a sibling, as `q_norm` to `k_norm` does."""
    for row in _OPPOSITES:
        was, now = ({place for place, words in enumerate(row) if words & side} for side in (lost, gained))
        if was and now and was != now:
            return True
    return False


def rivals(old: Sequence[Named], new: Sequence[Named], words: Callable[[Named], Words]) -> list[tuple[Named, Named]]:
    """The pairs that are worth holding against each other."""
    if len(old) * len(new) <= _MOST_PAIRS:
        return list(product(old, new))
    before, after = ([frozenset(words(name)) for name in side] for side in (old, new))
    places = {*_sharing_rare_words(before, after), *(pair[::-1] for pair in _sharing_rare_words(after, before))}
    return [(old[first], new[second]) for first, second in sorted(places)]


def _sharing_rare_words(names: list[frozenset[str]], others: list[frozenset[str]]) -> Iterator[tuple[int, int]]:
    holders: dict[str, set[int]] = defaultdict(set)
    for place, words in enumerate(others):
        for word in words:
            holders[word].add(place)

    @cache
    def nearest(shared: frozenset[str]) -> set[int]:
        found: set[int] = set()
        for word in sorted(shared, key=lambda word: (len(holders[word]), word)):
            found = (found & holders[word] or found) if found else holders[word]
            if len(found) <= _FEW_RIVALS:
                break
        return found if len(found) <= _MOST_RIVALS else set()

    for place, words in enumerate(names):
        yield from ((place, other) for other in nearest(frozenset(filter(holders.__contains__, words))))


def add_up(parts: list[tuple[int, ...]], whole: tuple[int, ...]) -> bool:
    """Whether these shapes, joined along one axis, make that of the fused tensor."""
    if any(len(part) != len(whole) for part in parts):
        return False
    differing = [axis for axis, length in enumerate(whole) if any(part[axis] != length for part in parts)]
    return len(differing) == 1 and sum(part[differing[0]] for part in parts) == whole[differing[0]]


def changed_part(old: str, new: str) -> tuple[str, str, str, str]:
    """What two names share at the start, what each has in between, and the shared end. Cut at whole segments."""
    old_parts, new_parts = (segments_of(name) for name in (old, new))
    start, end = common_ends(old_parts, new_parts)
    if end == 0 and start == min(len(old_parts), len(new_parts)):
        start -= 1
    before, after = "".join(old_parts[:start]), "".join(old_parts[len(old_parts) - end :])[:-1]
    was, now = (name[len(before) : len(name) - len(after)] for name in (old, new))
    if was.endswith(".") and now.endswith("."):
        return before, was[:-1], now[:-1], f".{after}"
    return before, was, now, after
