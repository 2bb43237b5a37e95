"""Which format a trainer has. Names, metadata, the config and shapes decide, and values never do.

A wrong choice would silently transpose square matrices and reorder heads. So shapes overrule names and metadata only
where several kinds of matrix agree, and a choice never rests on one tensor: that one is reported as damaged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, names_in
from snapshot.core.patterns import split_indices
from snapshot.core.settings import Conventions
from snapshot.core.specs import ParameterSpec
from snapshot.trainers.adapters import is_adapter_name
from snapshot.trainers.ernie import has_ernie_root, is_ernie_vl, text_experts_first
from snapshot.trainers.formats import FORMATS, LITERAL, PADDLES_FUSED, FormatHints, Locator, TrainerFormat
from snapshot.trainers.naming import TrainerNames, without_wrappers
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.usage import Usage, usages_of


def check_format_name(name: str | None) -> None:
    if name not in (None, "auto", *FORMATS):
        raise SnapshotError(f"unknown trainer format {name!r}; choose from auto, {', '.join(FORMATS)}")


def in_own_format(
    manifest: Manifest, trainer: Trainer, declared: Conventions, name: str | None
) -> tuple[Trainer, str | None]:
    """Settles `auto` where a name gives the format away, and puts that format's views in place of the tensors."""
    if name is None or trainer.origin.for_loader:
        return trainer, name
    weights = {stored: meta for stored, meta in trainer.tensors.items() if not is_adapter_name(stored)}
    base = replace(trainer, tensors=weights)
    if name == "auto" and (recognized := recognize(manifest, base)):
        form, telltale = recognized
        notice = f"the trainer's format was detected as {form.name} ({form.summary}): it has {telltale}"
        trainer, name = replace(trainer, notices=(*trainer.notices, notice)), form.name
    if name in FORMATS and (views := FORMATS[name].views):
        trainer = trainer.with_views(views(base, manifest, declared))
    return trainer, name


def recognize(manifest: Manifest, trainer: Trainer) -> tuple[TrainerFormat, str] | None:
    """A format with a name that only it has. A name that the rollout model asks for itself tells nothing."""
    for form in FORMATS.values():
        telltale = form.telltale(trainer) if form.telltale else None
        if telltale and not any(telltale in names_in(names) for names in manifest.mapping.values()):
            return form, telltale
    return None


def choose_format(
    manifest: Manifest, specs: Mapping[str, ParameterSpec], trainer: Trainer, declared: Conventions, name: str | None
) -> tuple[Locator, list[str]]:
    """The locator for the format, and notices. Without a `name`, the mapping's names are taken literally."""
    check_format_name(name)
    hints = FormatHints(tied=manifest.ties_head, framework=trainer.origin.framework)
    names = set(filter(_loader_may_know, trainer.tensors)) if trainer.origin.for_loader else trainer.tensors
    first_layer = FORMATS.get(name or "", LITERAL).first_layer(trainer, manifest)
    locator = Locator(LITERAL, declared, trainer.tensors, TrainerNames(names, first_layer), hints)
    if name is None:
        return locator, []
    sample = _Sample(manifest, specs, trainer, replace(locator, format=FORMATS["paddleformers"]))
    form, notices = sample.choose() if name == "auto" else (FORMATS[name], [])
    locator = replace(sample.locator, format=form)
    return locator, notices + sample.number_experts(locator)


def _loader_may_know(name: str) -> bool:
    """An engine's loader knows no wrappers, and not PaddleFleet's stacks."""
    is_wrapped = without_wrappers(name) != name or name.startswith("model.model.")
    return not is_wrapped and ".grouped_gemm_experts." not in name


@dataclass
class _Fit:
    format: TrainerFormat
    layout: dict[str, tuple[bool, bool]]  # of each sampled tensor: whether it is [out, in], and whether grouped
    against: set[str]  # the matrices whose shapes say that they are transposed from this format's
    kinds_against: int  # the patterns of names of which most do


class _Sample:
    """The trainer's matrices, but only two experts of each list, and the orientation that their shapes show."""

    def __init__(
        self, manifest: Manifest, specs: Mapping[str, ParameterSpec], trainer: Trainer, locator: Locator
    ) -> None:
        self.manifest, self.specs, self.trainer = manifest, specs, trainer
        usages = usages_of(locator, manifest, specs, sample=True)
        ways = {name: self._ways(name, usage) for name, usage in usages.items() if usage.spec.kind != "embedding"}
        # What fits neither way is an error in every format, and tells nothing.
        self.usages = {name: usages[name] for name, found in ways.items() if found}
        self.out_in = {name: found[0] for name, found in ways.items() if len(found) == 1}
        self.locator = replace(locator, hints=self._hints(locator.hints, usages))

    def _ways(self, name: str, usage: Usage) -> list[bool]:
        shapes = self.trainer.tensors[name].possible_shapes
        return [out_in for out_in in (False, True) if any(usage.fits(shape, out_in) for shape in shapes)]

    def _hints(self, hints: FormatHints, usages: Mapping[str, Usage]) -> FormatHints:
        ernie_vl = is_ernie_vl(self.manifest.parameters)
        stacks: dict[bool, list[bool]] = {}
        for name, out_in in self.out_in.items():
            if usages[name].layout.slots is not None:
                stacks.setdefault(usages[name].spec.fused is None, []).append(out_in)
        transposed = [2 * sum(votes) < len(votes) for votes in stacks.values()]
        has_tower = any(spec.tower for spec in self.specs.values())  # Qwen3-VL-MoE is published that way round
        heads = [out_in for name, out_in in self.out_in.items() if usages[name].spec.kind == "head"]
        return hints._replace(
            fused=any(map(PADDLES_FUSED.search, usages)),
            ernie_root=any(map(has_ernie_root, usages)),
            ernie_vl=ernie_vl,
            stacks_in_out=all(transposed) and len(transposed) >= (1 if has_tower else 2),
            head_in_out=ernie_vl and heads == [False],
        )

    def choose(self) -> tuple[TrainerFormat, list[str]]:
        hints = self.locator.hints
        fits = [self._fit(form) for form in FORMATS.values() if form.telltale is None]
        fewest = min(fit.kinds_against for fit in fits)
        near = [fit for fit in fits if fit.kinds_against <= fewest + 1]
        named = [fit for fit in near if fit.format.has_names(hints)]
        likely = [fit for fit in named if hints.framework in fit.format.frameworks] or named or near
        best, *others = sorted(likely, key=lambda fit: len(fit.against))
        for rival in others:
            if len(rival.against) <= len(best.against) + 1 and rival.layout != best.layout:
                raise SnapshotError(
                    f"the trainer's names and shapes fit both {best.format.name} and {rival.format.name}, which lay "
                    "values out differently. Say which it is with --trainer_format (trainer_format= in Python)"
                )
        if hints.framework is not None and hints.framework not in best.format.frameworks:
            self._require_clear_shapes(best, fits)
        if not named and self.locator.declared.qkv_order is None and (qkv := self._fused_qkv()):
            raise SnapshotError(
                f"the trainer's shapes fit {best.format.name}, but its names do not, and nothing shows the order of "
                f"the heads in {qkv}. Declare qkv_order in [tool.snapshot.trainer], or give --trainer_format "
                "(trainer_format= in Python)"
            )
        notices = [
            f"the trainer's format was detected as {best.format.name} ({best.format.summary}): {self._why(best)}"
        ]
        if best.against and (clean := [fit.format for fit in fits if not fit.against]):
            notices.append(
                f"its shapes alone would fit {clean[0].name} ({clean[0].summary}), but so would wrongly transposed "
                f"tensors. If it really has that format, give --trainer_format {clean[0].name} "
                f'(trainer_format="{clean[0].name}" in Python)'
            )
        return best.format, notices

    def _require_clear_shapes(self, best: _Fit, fits: list[_Fit]) -> None:
        """Against the metadata, two kinds of matrix are too few to transpose the square ones: both may be damaged."""
        hints = self.locator.hints
        for rival in fits:
            is_stated = hints.framework in rival.format.frameworks and rival.format.has_names(hints)
            if is_stated and rival.kinds_against <= best.kinds_against + 2:
                for name in sorted(self.usages.keys() - self.out_in.keys()):
                    if rival.layout[name][0] != best.layout[name][0]:
                        raise SnapshotError(
                            f"the trainer's shapes fit {best.format.name}, but {self.trainer.origin.evidence}, as in "
                            f"{rival.format.name}, and nothing shows whether {name} is transposed. Say which it is "
                            "with --trainer_format (trainer_format= in Python)"
                        )

    def _fit(self, form: TrainerFormat) -> _Fit:
        locator = replace(self.locator, format=form)
        layout = {
            name: (
                locator.holds_out_in(usage.spec, name, usage.layout.slots is not None),
                locator.groups_qkv and _is_fused_qkv(usage),
            )
            for name, usage in self.usages.items()
        }
        against = {name for name, out_in in self.out_in.items() if layout[name][0] != out_in}
        kinds: Counter[tuple[str, ...]] = Counter()
        for name in self.out_in:
            kinds[_kind(name)] += 1 if name in against else -1
        return _Fit(form, layout, against, len(+kinds))

    def _fused_qkv(self) -> str | None:
        return next((name for name, usage in self.usages.items() if _is_fused_qkv(usage)), None)

    def _why(self, fit: _Fit) -> str:
        hints, agreeing = self.locator.hints, len(self.out_in) - len(fit.against)
        reasons = [f"{agreeing} of {len(self.out_in)} inspected matrices have its shapes"] if self.out_in else []
        if fit.format.has_names(hints) and hints.ernie_root:
            reasons.append("its names start with `ernie.`")
        if fit.format.has_names(hints) and hints.fused:
            reasons.append("it has fused tensors")
        if self.trainer.origin.evidence and hints.framework in fit.format.frameworks:
            reasons.append(self.trainer.origin.evidence)
        return "; ".join(reasons) or "this is the default, and nothing contradicts it"

    def number_experts(self, locator: Locator) -> list[str]:
        """Detects how ERNIE-VL's experts are numbered. An explicit trainer_degree overrides detection."""
        ids = text_experts_first(self.manifest) if locator.hints.ernie_vl else {}
        recipe = self.manifest.recipe
        if not ids or (not locator.format.text_experts_first and recipe and recipe.settings.get("trainer_degree")):
            return []
        as_mapped = self._experts_that_fit(locator)
        locator.names.expert_ids = ids
        gain = self._experts_that_fit(locator) - as_mapped
        if locator.format.text_experts_first or gain > 1:
            return ["the trainer has all text experts before the image experts, so the mapping's ids are translated"]
        locator.names.expert_ids = {}
        if as_mapped and gain >= -1:
            raise SnapshotError(
                "the trainer's shapes do not show which of its experts are for text and which for images. Capture "
                "with --trainer_degree: the trainer's number of ranks, or 1 if all text experts come first"
            )
        return []

    def _experts_that_fit(self, locator: Locator) -> int:
        usages = usages_of(locator, self.manifest, self.specs, sample=True)
        return sum(bool(self._ways(name, usage)) for name, usage in usages.items() if usage.spec.experts)


def _is_fused_qkv(usage: Usage) -> bool:
    """With one KV head, both orders are the same."""
    qkv = usage.part.fused
    return qkv is not None and qkv.kv_heads > 1 and not usage.spec.tower


def _kind(name: str) -> tuple[str, ...]:
    """Its module's own name. A fault of one writer, such as a list of names to transpose, goes by that."""
    return tuple(split_indices(name)[0][-1].replace(".base_layer", "").split(".")[-2:])
