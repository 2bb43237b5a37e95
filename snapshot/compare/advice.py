"""What a sender that was right for the old manifest must now do.

Keys, names and dtypes follow from the changes. All else is the difference between the two sides' plans, which also
shows what no change does, such as a square matrix that is now transposed. What neither says is never guessed.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, get_args

from snapshot.compare.comparison import Comparison
from snapshot.compare.fields import FOLLOWS_KEY
from snapshot.compare.join import former_keys
from snapshot.compare.verdict import declarations_of
from snapshot.core.changes import Action, Change, Step
from snapshot.core.dtypes import is_quantized
from snapshot.core.manifest import Manifest, TrainingNames, names_in, swap_last_axes
from snapshot.core.patterns import show_ids
from snapshot.core.settings import Conventions, Rewrite, Settings

if TYPE_CHECKING:
    from snapshot.compare.plan_changes import KeyPlan


def with_advice(comparison: Comparison, old: Manifest, new: Manifest, settings: Settings) -> Comparison:
    """Only a rollout model has a sender, so two checkpoints get no advice."""
    if "mapping" not in new.holds or all(change.impact == "compatible" for change in comparison.changes):
        return comparison
    settings = settings.for_baseline(comparison.baseline)
    try:
        steps = _Adviser(old, new, settings).steps(comparison.changes)
    except Exception as error:  # advice must never cost the verdict
        steps = [Step("unknown", f"no advice can be given, because of a bug in rollout-snapshot: {error!r}")]
    return replace(comparison, advice=steps)


class _Adviser:
    def __init__(self, old: Manifest, new: Manifest, settings: Settings) -> None:
        self.old, self.new, self.settings = old, new, settings
        self.steps_by_text: dict[str, Step] = {}
        self.changes_layout = False  # in a way that depends on the trainer's format
        self.ties = {side: manifest.union.ties() for side, manifest in (("old", old), ("new", new))}
        self.conventions = Conventions() if new.traces else settings.trainer  # a loader takes names as they are
        self.obsolete = list(_obsolete_rewrites(self.conventions.rewrites, old, new))
        still_needed = tuple(rewrite for rewrite in self.conventions.rewrites if rewrite not in self.obsolete)
        self.still_declared = Conventions(rewrites=still_needed)

    def steps(self, changes: Sequence[Change]) -> list[Step]:
        known = self.settings.known
        shown = [change for change in changes if not declarations_of(change, known)] if known else changes
        breaking = [change for change in shown if change.impact == "breaking" and change.kind != "revalued"]
        if not breaking:
            return []
        if bool(self.old.traces) != bool(self.new.traces) and "mapping" in self.old.holds:
            return [Step("unknown", "no advice can be given, because only one side has a traced loader")]
        # Where the keys contradict their training name, to follow the rename would be the wrong sync.
        contradicted = {change.new_keys for change in changes if change.kind == "remapped" and change.old == change.new}
        for change in breaking:
            if change.kind != "renamed" or change.new_keys not in contradicted:
                self._follow(change)
        for change in shown:
            if change.kind == "renamed" and change.impact == "compatible" and change.new_keys[0] in self.new.parameters:
                text = "send {old_keys} as {keys}, unless the sender reads its keys from the mapping"
                self._say("rename", text, change.new_keys[0], old_keys=change.old_keys[0])
        self._compare_plans(changes, breaking)
        self._review_settings()
        self._add_notes()
        return sorted(self.steps_by_text.values(), key=lambda step: get_args(Action).index(step.action))

    def _say(self, action: Action, text: str, key: str | None = None, **columns: TrainingNames) -> None:
        if text not in self.steps_by_text:
            self.steps_by_text[text] = Step(action, text)
        if key is not None:
            self.steps_by_text[text].keys.setdefault(key, columns)

    # Keys, names and dtypes

    def _follow(self, change: Change) -> None:
        kind, keys = change.kind, change.new_keys
        if len(change.old_keys) != len(keys):
            for key in change.old_keys:
                self._stop(key)
            for key in keys:
                self._send(key)
            return
        key = keys[0]
        where = f", on rank {show_ids(change.ranks)}" if change.ranks else ""
        if kind == "renamed":
            self._say("rename", "send {old_keys} as {keys}", key, old_keys=change.old_keys[0])
        elif kind == "remapped":
            self._take(change, where)
        elif kind == "reordered" and not _is_of_layout(change):
            self._say("reorder", "stack {keys} in the new order" + where, key)
        elif kind == "retyped":
            self._cast(change, where)
        elif kind == "retied":
            if change.new:
                self._say("send", "send {keys} the same values as {twins}: they are one tensor", key, twins=change.new)
            else:
                self._say("send", "send {keys} separately: no other key fills the tensor any more", key)
        elif _moves_between_ranks(change):
            self._say("send", f"send {{keys}} to rank {show_ids(change.new)}, and to no other", key)

    def _stop(self, key: str) -> None:
        """A sender may have filled a shared tensor through this name alone."""
        kept = sorted(alias for alias in self.ties["old"].get(key, ()) if alias in self.new.parameters)
        if kept and key not in self.new.parameters:
            self._say(
                "stop", "stop sending {keys}, and make sure that its tensor is sent as {twins}", key, twins=kept[0]
            )
        else:
            self._say("stop", "stop sending {keys}", key)

    def _send(self, key: str) -> None:
        plan = self.plans[1][key]
        if plan.is_scale:
            self._send_scales(key)
        elif plan.filled_by_engine:
            self._say("note", "send nothing for {keys}: the engine fills it", key)
        else:
            self._say_source("send", key, self._names(key, "new"), "")
            self._convert(key, None, plan)

    def _send_scales(self, key: str) -> None:
        self._say("scales", "send the scales of each rank's newly quantized weight as {keys}", key)

    def _take(self, change: Change, where: str) -> None:
        (old_key,), (key,) = change.old_keys, change.new_keys
        if change.detail == FOLLOWS_KEY and change.new == key and not self.conventions.rewrites:
            self._say("take", "take {keys} from the new name in the trainer too, and no longer from the old", key)
        elif key not in self.new.parameters:
            self._say("stop", "stop sending {keys}: the loader now raises on it", key)
        elif change.old == change.new:
            self._say("unknown", f"cannot say what fills {{keys}}: {change.detail}. Check the mapping", key)
        else:
            was, now = self._names(old_key, "old", change.old), self._names(key, "new", change.new)
            if was and was == now:
                self._say("note", "keep the source of {keys}: only the mapping's name for it changed", key)
            elif was and now and not self._differs_by_rank(key):
                text = "take {keys} from {names}, and no longer from {old_names}" + where
                self._say("take", text, key, names=now, old_names=was)
            else:
                self._say_source("take", key, now, where)

    def _say_source(self, verb: Action, key: str, names: TrainingNames | None, where: str) -> None:
        if not names:
            self._say("unknown", "cannot say what fills {keys}: the mapping gives no training name", key)
        elif self._differs_by_rank(key):
            self._say(verb, f"{verb} {{keys}} from the names that each rank's own mapping gives", key)
        elif names == key:
            self._say(verb, f"{verb} {{keys}} from the same name in the trainer{where}", key)
        else:
            self._say(verb, f"{verb} {{keys}} from {{names}}{where}", key, names=names)

    def _names(self, key: str, side: str, on_rank: TrainingNames | None = None) -> TrainingNames | None:
        """As the trainer spells them. A key without any is fed like a key that shares its tensor."""
        manifest, conventions = (self.old, self.conventions) if side == "old" else (self.new, self.still_declared)
        aliases = (key, *sorted(self.ties[side].get(key, ())))
        names = on_rank or next(filter(None, map(manifest.union.mapping.get, aliases)), None)
        if not names or not conventions.rewrites:
            return names
        return (
            conventions.trainer_name(names) if isinstance(names, str) else tuple(map(conventions.trainer_name, names))
        )

    def _differs_by_rank(self, key: str) -> bool:
        names = self.new.union.mapping.get(key)
        return any(view.mapping.get(key, names) != names for view in self.new.distinct_views)

    def _cast(self, change: Change, where: str) -> None:
        key, (was, now) = change.new_keys[0], map(is_quantized, (change.old, change.new))
        requantized = (was or now) and self._quantize(key, self.plans[0][change.old_keys[0]], self.plans[1][key])
        if not now:
            before = "" if was else f", and no longer to {change.old}"
            self._say("cast", f"cast {{keys}} to {change.new}{before}{where}", key)
        elif not (requantized and self.plans[1][key].quantization):
            self._say("unknown", f"cannot say how to quantize {{keys}} to {change.new}: the layout is not known", key)

    # The two plans

    @cached_property
    def plans(self) -> tuple[dict[str, KeyPlan], dict[str, KeyPlan]]:
        from snapshot.compare.plan_changes import key_plans  # it brings the predictor, which most diffs do not need

        return key_plans(self.old, self.settings), key_plans(self.new, self.settings)

    def _compare_plans(self, changes: Sequence[Change], breaking: Sequence[Change]) -> None:
        relaid = {change.new_keys[0]: change for change in breaking if _is_of_layout(change)}
        if not (relaid or self.new.recipe or self.new.traces or self.settings.layout):
            return
        before, after = self.plans
        old_keys = former_keys(changes)
        shown = set(map(id, breaking))
        hidden = (change for change in changes if id(change) not in shown)
        declared = {change.new_keys[0] for change in hidden if change.kind == "retyped" or _is_of_layout(change)}
        for key in sorted((after.keys() - declared) | relaid.keys()):
            old_key = old_keys.get(key, key)
            if old_key not in self.old.union.parameters:
                continue
            was, now = before[old_key], after[key]
            unknown = now.unknown or was.unknown
            if now.is_scale:
                if key in relaid:
                    self._send_scales(key)
            elif (unknown or not self._convert(key, was, now)) and key in relaid:
                self._cannot_lay_out(relaid[key], unknown or "the two plans do not explain the change")
        # A scale goes with its weight, also where its own shape is kept.
        refilled = {
            key for step in self.steps_by_text.values() if step.action in ("take", "reorder") for key in step.keys
        }
        for key in sorted(refilled & after.keys()):
            if scale_key := after[key].scale_key:
                self._send_scales(scale_key)

    def _cannot_lay_out(self, change: Change, why: str) -> None:
        was, now = change.old, change.new
        question = "how to lay out {keys}"
        if change.kind == "reshaped" and was and now and now == swap_last_axes(was):
            question = "whether to transpose {keys}, whose last two axes were swapped"
        self._say("unknown", f"cannot say {question}: {why}", change.new_keys[0])

    def _convert(self, key: str, was: KeyPlan | None, now: KeyPlan) -> bool:
        """Say how the two plans differ for one key, and return whether they do. A new key has only one."""
        if now.unknown:
            if self._names(key, "new"):
                self._say("unknown", f"cannot say whether {{keys}} needs converting: {now.unknown}", key)
            return True
        texts = now.instructions_since(was)
        self.changes_layout |= now.reorients_since(was)
        other_shape = was is not None and was.source_shapes != now.source_shapes
        if other_shape:
            text = "cannot say how to fill {keys} from the old trainer: the global shape changed, so the trainer must "
            self._say("unknown", text + "change with it. If the config changed, give the trainer the same config", key)
        for text in texts:
            self._say("convert", text, key)
        requantized = self._quantize(key, was, now)
        differs = bool(texts) or requantized or other_shape
        if differs and now.scale_key:
            self._send_scales(now.scale_key)
        return differs

    def _quantize(self, key: str, was: KeyPlan | None, now: KeyPlan) -> bool:
        before, after = was and was.quantization, now.quantization
        if before != after and not now.unknown:
            text = f"quantize {{keys}} to {after}" + (f", and no longer to {before}" if before else "")
            self._say("quantize", text if after else "stop quantizing {keys}", key)
        return before != after

    # What holds for no one key

    def _review_settings(self) -> None:
        for rewrite in self.obsolete:
            mapping, trainer = (json.dumps(text, ensure_ascii=False) for text in (rewrite.mapping, rewrite.trainer))
            self._say("settings", f"drop the rewrite {{ mapping = {mapping}, trainer = {trainer} }}: it is obsolete")
        if self.settings.layout and not self.new.traces:
            from snapshot.compare.plan_changes import is_obsolete

            for layout in self.settings.layout:
                if is_obsolete(layout, self.old, self.new, self.settings):
                    self._say("settings", f"drop the [[tool.snapshot.layout]] entry for {layout.keys}: it is obsolete")

    def _add_notes(self) -> None:
        old, new = self.old.recipe, self.new.recipe
        if old and new and (len(self.old.views), len(self.new.views)) == (old.ranks, new.ranks) != (new.ranks,) * 2:
            self._say(
                "send", f"send to {new.ranks} {'ranks' if new.ranks > 1 else 'rank'}, and no longer to {old.ranks}"
            )
        if self.new.traces:
            if any(step.action in ("rename", "reorder", "convert", "cast") for step in self.steps_by_text.values()):
                self._say(
                    "note", "if your sync calls load_weights, send full tensors by name: the loader converts them"
                )
        elif self.changes_layout:
            form = self.settings.trainer.format
            form = "paddleformers" if form in (None, "auto") else form
            self._say("note", f"the conversions are for a {form} trainer; [tool.snapshot.trainer] sets the format")


def _is_of_layout(change: Change) -> bool:
    """Whether only the plans can explain it. A trace's slices can be reordered while its names are not."""
    if change.kind == "reordered":
        return change.new is None
    one_to_one = len(change.old_keys) == len(change.new_keys)
    return change.kind in ("reshaped", "resharded") and one_to_one and not _moves_between_ranks(change)


def _moves_between_ranks(change: Change) -> bool:
    return change.kind == "resharded" and isinstance(change.new, tuple)


def _obsolete_rewrites(rewrites: Sequence[Rewrite], old: Manifest, new: Manifest) -> Iterator[Rewrite]:
    """Those that changed an old name, and now change none, or only names that are already what they made."""
    before, after = (_training_names(side) if rewrites else set() for side in (old, new))
    for rewrite in rewrites:
        made = {result for name in before if (result := rewrite.apply(name)) != name}
        matched = {name for name in after if rewrite.apply(name) != name}
        if made and matched.isdisjoint(before) and (not matched or not matched.isdisjoint(made)):
            yield rewrite
        else:
            after = set(map(rewrite.apply, after))
        before = set(map(rewrite.apply, before))


def _training_names(manifest: Manifest) -> set[str]:
    lists: Iterable[TrainingNames] = (names for view in manifest.distinct_views for names in view.mapping.values())
    return {name for names in lists for name in names_in(names)}
