"""Two manifests to a comparison: the changes, their causes, and what could not be compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from snapshot.compare.causes import ContextChange, context_changes, find_causes
from snapshot.compare.config_changes import with_config_changes
from snapshot.compare.coverage import OTHER_RANKS, lacks
from snapshot.compare.join import find_changes, in_order
from snapshot.compare.sides import Side
from snapshot.compare.slices import newly_skipped, not_followed, with_slice_changes
from snapshot.core.changes import Change, Step
from snapshot.core.manifest import Manifest
from snapshot.core.patterns import Template, split_names

UNDECLARED = "not declared in [[tool.snapshot.baseline]]. Declare it, or delete its folder from the store"


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str = "capture"
    changes: Sequence[Change] = ()
    compared: int = 0  # keys of either side
    ranks: int = 1  # of the new side
    causes: Sequence[str] = ()
    context: Sequence[ContextChange] = ()
    notices: Sequence[str] = ()
    lacking: Sequence[str] = ()  # what the old side holds and the new one does not
    lacks_only_untraceable: bool = False  # which no new capture would add
    old_predicted: bool = False
    new_predicted: bool = False
    new_is_fallback: bool = False  # predicted only because FastDeploy was missing
    digests_compared: Mapping[Template, int] = field(default_factory=dict)  # only when some differ
    advice: Sequence[Step] = ()
    takes_files: bool = False  # the old side is a rollout model for which snapshot files may be stored
    old_file: Path | None = None
    baseline: str | None = None  # the old side's name in the store, to which declarations may be scoped
    worth_accepting: bool = False  # even without any change, as when the config has a new place
    never_accepted: bool = False  # the baseline is declared but not stored, so there is no old side
    undeclared: bool = False  # the project declares its baselines, and this is not one of them
    accept_command: str | None = None
    accept_all_command: str | None = None  # where that would accept this capture too
    error: str | None = None  # why there is no result
    skip_reason: str | None = None

    @property
    def all_notices(self) -> list[str]:
        """With those that other fields stand for."""
        lacking = [f"not compared, since {self.new} lacks them: {', '.join(self.lacking)}"] if self.lacking else []
        undeclared = [f"{self.old} is {UNDECLARED}"] if self.undeclared else []
        return [*lacking, *undeclared, *self.notices]

    def with_notices(self, *notices: str) -> Comparison:
        return replace(self, notices=[*notices, *self.notices])


def compare(old: Manifest, new: Manifest, *, old_name: str, new_name: str) -> Comparison:
    shared = old.holds & new.holds
    before, after = Side(old, shared), Side(new, shared)
    changes = in_order(with_config_changes(with_slice_changes(find_changes(before, after), old, new), old, new))
    context = context_changes(old, new)
    notices = []
    not_in_old = lacks(old, new)
    if OTHER_RANKS in not_in_old:
        not_in_old.remove(OTHER_RANKS)
        notices.append(
            f"{old_name} does not record {len(new.views)} ranks, so each rank was compared with the same entries"
        )
    if not_in_old:
        notices.append(f"not compared, since {old_name} lacks them: {', '.join(not_in_old)}")
    if "shapes" in shared and len(new.views) > 1 and _has_placements(old) != _has_placements(new):
        notices.append("not compared, since one side does not know it: how tensors are sharded over ranks")
    if "digests" not in old.holds | new.holds and "checkpoint" in (old.provenance.engine, new.provenance.engine):
        notices.append("not compared: the tensors' values; `snapshot capture --checkpoint PATH --digests` records them")
    if "digests" in shared and any(change.kind in ("merged", "split") for change in changes):
        notices.append(
            "not compared: the values of tensors that were merged or split, since their digests are not comparable"
        )
    notices += newly_skipped(old, new)
    notices += dict.fromkeys((*new.provenance.notes, *(old.provenance.notes if old.traces else ())))
    lacking = lacks(new, old)
    return Comparison(
        old_name,
        new_name,
        changes,
        compared=max(len(before.parameters), len(after.parameters)),
        ranks=len(new.views),
        causes=find_causes(changes, before, after, context) if changes else (),
        context=context,
        notices=notices,
        lacking=lacking + not_followed(new),
        lacks_only_untraceable=not lacking,
        old_predicted=old.predicted,
        new_predicted=new.predicted,
        new_is_fallback=new.provenance.fallback,
        takes_files="mapping" in shared and not old.traces,
        digests_compared=_digests_compared(changes, before, after),
    )


def _has_placements(manifest: Manifest) -> bool:
    return any(parameter.placement for parameter in manifest.union.parameters.values())


def _digests_compared(changes: Sequence[Change], old: Side, new: Side) -> Counter[Template]:
    if not changes or changes[-1].kind != "revalued":
        return Counter()
    keys = [*(old.parameters.keys() & new.parameters.keys())]
    keys += [key for change in changes if change.kind == "renamed" and (key := change.new_keys[0]) in new.parameters]
    return Counter(parts[::2] for parts in split_names(keys))
