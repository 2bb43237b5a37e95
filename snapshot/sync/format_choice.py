"""Which format a trainer has. Names, metadata, the config and shapes decide, and values never do.

A wrong choice would turn square matrices and reorder heads without a sign. So shapes overrule names and metadata only
where several kinds of matrix agree, and a choice never rests on one tensor: that one is reported as damaged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.core.patterns import split_indices
from snapshot.core.roles import QKV, Role
from snapshot.core.settings import Conventions
from snapshot.sync.descriptions import ties_head
from snapshot.sync.places import Place, places_of
from snapshot.sync.spellings import WRAPPED, Spellings, has_ernie_root, is_ernie_vl, text_experts_first
from snapshot.sync.trainer import Trainer
from snapshot.sync.trainer_formats import FORMATS, LITERAL, PADDLES_FUSED, Finder, Signs, TrainerFormat


class Choice(NamedTuple):
    finder: Finder
    notices: list[str]


def check_format_name(name: str | None) -> None:
    if name not in (None, "auto", *FORMATS):
        raise SnapshotError(f"unknown trainer format {name!r}; choose from auto, {', '.join(FORMATS)}")


def choose_format(
    manifest: Manifest, roles: Mapping[str, Role], trainer: Trainer, declared: Conventions, name: str | None
) -> Choice:
    """Without a `name`, the mapping's names are held against the trainer literally."""
    check_format_name(name)
    signs = Signs(tied=ties_head(manifest), framework=trainer.framework)
    held = {name for name in trainer.headers if not WRAPPED.search(name)} if trainer.for_loader else trainer.headers
    finder = Finder(LITERAL, declared, trainer.headers, Spellings(held), signs)
    if name is None:
        return Choice(finder, [])
    sample = _Sample(manifest, roles, trainer, replace(finder, format=FORMATS["paddleformers"]))
    form, notices = sample.choose() if name == "auto" else (FORMATS[name], [])
    finder = replace(sample.finder, format=form)
    return Choice(finder, notices + sample.number_experts(finder))


@dataclass
class _Fit:
    format: TrainerFormat
    layout: dict[str, tuple[bool, bool]]  # of each sampled tensor: whether it is [out, in], and whether grouped
    against: set[str]  # the matrices whose shapes say that they lie the other way round
    kinds_against: int  # the patterns of names of which most do


class _Sample:
    """The trainer's matrices, but only two experts of each list, and which way round their shapes say they lie."""

    def __init__(self, manifest: Manifest, roles: Mapping[str, Role], trainer: Trainer, finder: Finder) -> None:
        self.manifest, self.roles, self.trainer = manifest, roles, trainer
        places = places_of(finder, manifest, roles, sample=True)
        ways = {name: self._ways(name, place) for name, place in places.items() if place.role.kind != "embedding"}
        # What fits neither way is an error in every format, and tells nothing.
        self.places = {name: places[name] for name, found in ways.items() if found}
        self.out_in = {name: found[0] for name, found in ways.items() if len(found) == 1}
        self.finder = replace(finder, signs=self._signs(finder.signs, places))

    def _ways(self, name: str, place: Place) -> list[bool]:
        shapes = self.trainer.possible_shapes(name)
        return [out_in for out_in in (False, True) if any(place.fits(shape, out_in) for shape in shapes)]

    def _signs(self, signs: Signs, places: Mapping[str, Place]) -> Signs:
        ernie_vl = is_ernie_vl(self.manifest.parameters)
        stacks: dict[bool, list[bool]] = {}
        for name, out_in in self.out_in.items():
            if places[name].holding.slots is not None:
                stacks.setdefault(places[name].role.fused is None, []).append(out_in)
        turned = [2 * sum(votes) < len(votes) for votes in stacks.values()]
        has_tower = any(role.tower for role in self.roles.values())  # Qwen3-VL-MoE is published that way round
        heads = [out_in for name, out_in in self.out_in.items() if places[name].role.kind == "head"]
        return signs._replace(
            fused=any(map(PADDLES_FUSED.search, places)),
            ernie_root=any(map(has_ernie_root, places)),
            ernie_vl=ernie_vl,
            stacks_in_out=all(turned) and len(turned) >= (1 if has_tower else 2),
            head_in_out=ernie_vl and heads == [False],
        )

    def choose(self) -> tuple[TrainerFormat, list[str]]:
        signs = self.finder.signs
        fits = [self._fit(form) for form in FORMATS.values()]
        fewest = min(fit.kinds_against for fit in fits)
        near = [fit for fit in fits if fit.kinds_against <= fewest + 1]
        named = [fit for fit in near if fit.format.has_names(signs)]
        likely = [fit for fit in named if signs.framework in fit.format.frameworks] or named or near
        best, *others = sorted(likely, key=lambda fit: len(fit.against))
        for rival in others:
            if len(rival.against) <= len(best.against) + 1 and rival.layout != best.layout:
                raise SnapshotError(
                    f"the trainer's names and shapes fit both {best.format.name} and {rival.format.name}, which lay "
                    "values out differently. Say which it is with --trainer_format"
                )
        if signs.framework is not None and signs.framework not in best.format.frameworks:
            self._require_clear_shapes(best, fits)
        if not named and self.finder.declared.qkv_order is None and (qkv := self._fused_qkv()):
            raise SnapshotError(
                f"the trainer's shapes fit {best.format.name}, but its names do not, and nothing tells the order of "
                f"the heads in {qkv}. Declare qkv_order in [tool.snapshot.trainer], or give --trainer_format"
            )
        notices = [f"the trainer's format is taken to be {best.format.name} ({best.format.summary}): {self._why(best)}"]
        if best.against and (clean := [fit.format for fit in fits if not fit.against]):
            notices.append(
                f"its shapes alone would fit {clean[0].name} ({clean[0].summary}), but so would damage. "
                f"If you know it to be that, give --trainer_format {clean[0].name}"
            )
        return best.format, notices

    def _require_clear_shapes(self, best: _Fit, fits: list[_Fit]) -> None:
        """Against the metadata, two kinds of matrix are too few to turn the square ones: both may be damaged."""
        signs = self.finder.signs
        for rival in fits:
            is_stated = signs.framework in rival.format.frameworks and rival.format.has_names(signs)
            if is_stated and rival.kinds_against <= best.kinds_against + 2:
                for name in sorted(self.places.keys() - self.out_in.keys()):
                    if rival.layout[name][0] != best.layout[name][0]:
                        raise SnapshotError(
                            f"the trainer's shapes fit {best.format.name}, but {self.trainer.origin}, as in "
                            f"{rival.format.name}, and nothing tells which way round {name} lies. "
                            "Say which it is with --trainer_format"
                        )

    def _fit(self, form: TrainerFormat) -> _Fit:
        finder = replace(self.finder, format=form)
        layout = {
            name: (
                finder.holds_out_in(place.role, name, place.holding.slots is not None),
                finder.groups_qkv and _is_fused_qkv(place),
            )
            for name, place in self.places.items()
        }
        against = {name for name, out_in in self.out_in.items() if layout[name][0] != out_in}
        kinds: Counter[tuple[str, ...]] = Counter()
        for name in self.out_in:
            kinds[_kind(name)] += 1 if name in against else -1
        return _Fit(form, layout, against, len(+kinds))

    def _fused_qkv(self) -> str | None:
        return next((name for name, place in self.places.items() if _is_fused_qkv(place)), None)

    def _why(self, fit: _Fit) -> str:
        signs, agreeing = self.finder.signs, len(self.out_in) - len(fit.against)
        reasons = (
            [f"{agreeing} of {len(self.out_in)} matrices that were looked at have its shapes"] if self.out_in else []
        )
        if fit.format.has_names(signs):
            reasons += ["its names start with `ernie.`"] * signs.ernie_root + ["it has fused tensors"] * signs.fused
        if self.trainer.origin and signs.framework in fit.format.frameworks:
            reasons.append(self.trainer.origin)
        return "; ".join(reasons) or "nothing speaks against it"

    def number_experts(self, finder: Finder) -> list[str]:
        """Sets how ERNIE-VL's experts are numbered. A degree that the user gave is the word of who knows."""
        ids = text_experts_first(self.manifest) if finder.signs.ernie_vl else {}
        recipe = self.manifest.recipe
        if not ids or (not finder.format.text_experts_first and recipe and recipe.settings.get("trainer_degree")):
            return []
        as_mapped = self._experts_that_fit(finder)
        finder.spellings.expert_ids = ids
        gain = self._experts_that_fit(finder) - as_mapped
        if finder.format.text_experts_first or gain > 1:
            return ["the trainer has all text experts before the image experts, so the mapping's ids are translated"]
        finder.spellings.expert_ids = {}
        if as_mapped and gain >= -1:
            raise SnapshotError(
                "the trainer's shapes do not show which of its experts are for text and which for images. Capture "
                "with --trainer_degree: the trainer's number of ranks, or 1 if all text experts come first"
            )
        return []

    def _experts_that_fit(self, finder: Finder) -> int:
        places = places_of(finder, self.manifest, self.roles, sample=True)
        return sum(bool(self._ways(name, place)) for name, place in places.items() if place.role.experts)


def _is_fused_qkv(place: Place) -> bool:
    """With one KV head, both orders are the same."""
    qkv = place.part.fused
    return isinstance(qkv, QKV) and qkv.kv_heads > 1 and not place.role.tower


def _kind(name: str) -> tuple[str, ...]:
    """Its module's own name. A fault of one writer, such as a list of names to transpose, goes by that."""
    return tuple(split_indices(name)[0][-1].replace(".base_layer", "").split(".")[-2:])
