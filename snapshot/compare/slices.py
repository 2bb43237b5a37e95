"""What two traces of a loader show beyond their mappings: which slices a rank takes, and what the loader raises on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from snapshot.core.changes import Change
from snapshot.core.copies import show_box
from snapshot.core.manifest import Manifest
from snapshot.core.trace import Trace, Write

_REASONS = {"resharded": "a rank needs different slices", "reordered": "the same slices go to different positions"}


def with_slice_changes(changes: list[Change], old: Manifest, new: Manifest) -> list[Change]:
    """`changes`, with one more for each key that is sliced in another way, unless a change of it says so already."""
    if not (old.traces and new.traces):
        return changes
    new_keys = {change.old_keys[0]: change.new_keys[0] for change in changes if change.kind == "renamed"}
    reported = {(change.kind, key) for change in changes for key in change.new_keys}
    same_size = len(old.traces) == len(new.traces)
    # With another number of ranks, only the first has a counterpart.
    pairs = list(zip(old.traces, new.traces, strict=False))[: None if same_size else 1]
    details_by_rank: dict[tuple[str, str, str], dict[int, str]] = defaultdict(dict)
    for rank, (before, after) in enumerate(pairs):
        for old_key in old.views[rank].parameters:
            key = new_keys.get(old_key, old_key)
            comparable = key in new.views[rank].parameters and (old_key in before.writes) == (key in after.writes)
            if not comparable or key in after.unclear_keys:
                continue
            # A new shape explains other targets, and not other sources.
            if ("reshaped", key) in reported and not (same_size and _reads_other_parts(before, old_key, after, key)):
                continue
            difference = _difference(before, old_key, after, key, remapped=("remapped", key) in reported)
            if difference and (difference[0], key) not in reported:
                details_by_rank[difference[0], old_key, key][rank] = difference[1]
    sliced = []
    for (kind, old_key, key), details in details_by_rank.items():
        ranks = tuple(details) if len(details) < len(pairs) else ()
        sliced.append(Change(kind, "breaking", _REASONS[kind], (old_key,), (key,), details[min(details)], ranks=ranks))
    sliced_keys = {change.new_keys for change in sliced}
    for change in changes:
        if change.kind == "renamed" and change.impact == "compatible" and change.new_keys in sliced_keys:
            change.impact, change.reason = "breaking", "its slices changed too"
    return [*changes, *sliced, *_rejections(old.traces, new.traces)]


def not_followed(manifest: Manifest) -> list[str]:
    """What a manifest lacks because the tracer did not understand its loader."""
    operations = {operation for trace in manifest.traces for operation in trace.unclear_keys.values()}
    operations |= {operation for trace in manifest.traces for operation in trace.unclear_names.values()}
    return [f"what the loader does through {operation}" for operation in sorted(operations)]


def newly_skipped(old: Manifest, new: Manifest) -> list[str]:
    """A notice of names that only the new side was fed, and that fill nothing."""
    added = new.traces[0].fed.keys() - old.traces[0].fed.keys() if old.traces and new.traces else set()
    if added and (skipped := added - _used(new.traces) - {name for trace in new.traces for name in trace.rejected}):
        return [
            f"the loader skips {len(skipped)} new training name(s), such as {min(skipped)}; `snapshot check` shows "
            "whether that matters"
        ]
    return []


def _reads_other_parts(old: Trace, old_key: str, new: Trace, key: str) -> bool:
    """True when the key is fed from the same trainer tensors as before, but from other parts of them."""
    was, now = (
        {(name, trace.fed[name].shape, write.source) for write in trace.writes.get(side, ()) for name in write.names}
        for trace, side in ((old, old_key), (new, key))
    )
    return was != now and {read[:2] for read in was} == {read[:2] for read in now}


def _difference(old: Trace, old_key: str, new: Trace, key: str, *, remapped: bool) -> tuple[str, str] | None:
    for was, now in zip_longest(old.writes.get(old_key, ()), new.writes.get(key, ())):
        if was is None or now is None or was[1:] != now[1:] or (was.names != now.names and not remapped):
            reads = [
                sorted(("" if remapped else name, write.source) for write in writes for name in write.names)
                for writes in (old.writes[old_key], new.writes[key])
            ]
            return "reordered" if reads[0] == reads[1] else "resharded", f"{_text(was)} -> {_text(now)}"
        for name in now.names:
            if not remapped and (before := old.fed[name].shape) != (after := new.fed[name].shape):
                return "resharded", f"the same slices, of {_short(name)} {list(before or ())} -> {list(after or ())}"
    if (old_key in old.never_loaded) != (fills_itself := key in new.never_loaded):
        return "resharded", f"the engine {'now' if fills_itself else 'no longer'} fills it itself"
    zeros = [
        " and ".join(f"[{show_box(box)}]" for box in boxes) or "nothing"
        for boxes in (old.zeroed.get(old_key, ()), new.zeroed.get(key, ()))
    ]
    return None if zeros[0] == zeros[1] else ("resharded", f"filled with zeros: {zeros[0]} -> {zeros[1]}")


def _text(write: Write | None) -> str:
    if write is None:
        return "nothing"
    transpose = ".T" if write.transpose else ""
    return f"{_short(write.names[0])}[{show_box(write.source)}]{transpose} at [{show_box(write.target)}]"


def _short(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _used(traces: Sequence[Trace]) -> set[str]:
    return {name for trace in traces for writes in trace.writes.values() for write in writes for name in write.names}


def _rejections(old: Sequence[Trace], new: Sequence[Trace]) -> Iterator[Change]:
    """A sync that sends such a name now fails, though no entry has changed."""
    rejected = {name: error for trace in new for name, error in trace.rejected.items()}
    reported = {name for trace in old for name in trace.rejected} | (_used(old) - _used(new)) if rejected else set()
    for name, error in rejected.items():
        if name not in reported:
            detail = f"the loader now raises {error}"
            yield Change("remapped", "breaking", "a sync that sends it fails", (name,), (name,), detail)
