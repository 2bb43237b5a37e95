"""Changes in which keys share one tensor."""

from __future__ import annotations

from collections.abc import Iterable

from snapshot.compare.fields import REASONS
from snapshot.compare.sides import Pairing, Side
from snapshot.compare.training_names import relative
from snapshot.core.changes import Change
from snapshot.core.manifest import View


def tie_changes(old: Side, new: Side, pairings: Iterable[Pairing]) -> list[Change]:
    """Only keys that both sides have count: a second name that comes or goes is reported as added or removed."""
    if old.uniform and new.uniform:
        views = [(old.views[0], new.views[0])]
    elif old.ranks == new.ranks:
        views = list(zip(old.views, new.views, strict=True))
    else:
        views = [(view, new.views[0]) for view in old.views] + [(old.views[0], view) for view in new.views]
    changes: dict[str, Change] = {}
    new_names: dict[str, str] | None = None
    for before, after in views:
        old_ties, new_ties = before.ties(), after.ties()
        if old_ties or new_ties:
            if new_names is None:
                new_names = {one.old_keys[0]: one.new_keys[0] for one in pairings if len(one[0]) == len(one[1])}
            for change in _view_changes(before, after, old_ties, new_ties, new_names):
                changes.setdefault(change.new_keys[0], change)
    return list(changes.values())


def _view_changes(
    before: View,
    after: View,
    old_ties: dict[str, frozenset[str]],
    new_ties: dict[str, frozenset[str]],
    new_names: dict[str, str],
) -> Iterable[Change]:
    old_names = {new_key: old_key for old_key, new_key in new_names.items()}
    tied = {new_names.get(key, key) for key in old_ties} | new_ties.keys()
    kept = {key for key in tied if key in after.parameters and old_names.get(key, key) in before.parameters}
    for key in kept:
        old_key = old_names.get(key, key)
        was = sorted({new_names.get(other, other) for other in old_ties.get(old_key, ())} & kept - {key})
        now = sorted(new_ties.get(key, frozenset()) & kept - {key})
        if was != now:
            texts = [", ".join(relative(other, key) for other in others) or "nothing" for others in (was, now)]
            detail = f"shares its tensor with {texts[0]} -> {texts[1]}"
            old_others = tuple(sorted(old_names.get(other, other) for other in was))
            yield Change("retied", "breaking", REASONS["retied"], (old_key,), (key,), detail, old_others, tuple(now))
