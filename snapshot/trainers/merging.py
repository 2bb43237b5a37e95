"""Which base tensor each LoRA adapter belongs to, and where in it each of the adapter's outputs lands.

An adapter need not be laid out as its base: one that PaddleFormers trained on a fused qkv goes over Hugging Face's
separate q, k and v, which also lie the other way round.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from snapshot.core.dtypes import number_name
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.settings import Conventions
from snapshot.core.shards import TensorMeta
from snapshot.core.specs import ParameterSpec, section_spans, sections, sharded_axis
from snapshot.trainers.derived import ROUNDING, Derivation, Merge, Run
from snapshot.trainers.ernie import has_ernie_root
from snapshot.trainers.naming import SEPARATE, own_names, plain_name
from snapshot.trainers.trainer import Adapter, Trainer
from snapshot.trainers.usage import Usage

_SECTION_OF = {part: (fused, section) for fused, parts in SEPARATE.items() for section, part in enumerate(parts)}


class _BaseUnclear(Exception):
    """The fault is the base tensor's, which a rule may report in better words."""


def merge_adapters(
    trainer: Trainer, derived: Mapping[str, Derivation], usages: Mapping[str, Usage], declared: Conventions
) -> tuple[Trainer, Mapping[str, Derivation]]:
    """Adds a derivation for each tensor that has an adapter. `usages` are of the tensors that have a spec."""
    if not trainer.adapters:
        return trainer, derived
    merger = _Merger(trainer, usages, declared)
    merges: dict[str, list[Merge]] = {}
    doubts: list[str] = []
    for adapter in trainer.adapters:
        try:
            for name, merge in merger.merges(adapter):
                if adapter.scaling:
                    merges.setdefault(name, []).append(merge)
        except _BaseUnclear as reason:
            doubts = doubts or [f"the LoRA adapter on {adapter.module} cannot be merged: {reason}"]
    derived = dict(derived)
    for name, found in merges.items():
        if len(trainer.ties.get(name, ())) > 1 or (name in usages and usages[name].spec.kind == "embedding"):
            raise SnapshotError(f"{name} has a LoRA adapter and is an embedding or tied to one, which is not modelled")
        derived[name] = replace(derived.get(name, Derivation(name)), merges=tuple(found))
    notices = []
    if scalings := sorted({adapter.scaling for adapter in trainer.adapters} - {0}):
        shown = ", ".join(f"{scaling:g}" for scaling in scalings)
        notices.append(f"{len(merges)} tensor(s) are taken with their LoRA adapters merged, at a scaling of {shown}")
    if idle := sum(not adapter.scaling for adapter in trainer.adapters):
        notices.append(f"{idle} LoRA adapter(s) add nothing, because they are already merged or are switched off")
    all_notices, all_doubts = (*trainer.notices, *notices), (*trainer.doubts, *doubts)
    return replace(trainer, ingredients=merger.ingredients, notices=all_notices, doubts=all_doubts), derived


class _Merger:
    def __init__(self, trainer: Trainer, usages: Mapping[str, Usage], declared: Conventions) -> None:
        self.trainer, self.usages, self.declared = trainer, usages, declared
        self.own = own_names(trainer.tensors)
        self.ingredients = dict(trainer.ingredients)

    def merges(self, adapter: Adapter) -> Iterator[tuple[str, Merge]]:
        parent, dot, module = plain_name(adapter.module).rpartition(".")
        fused, section = _SECTION_OF.get(module, (None, None))
        if base := self.own.get(f"{parent}{dot}{module}.weight"):
            yield base, self._merge(adapter, None, base, None)
        elif base := self.own.get(f"{parent}{dot}{fused}.weight"):
            yield base, self._merge(adapter, section, base, None)
        else:
            bases = [self.own.get(f"{parent}{dot}{part}.weight") for part in SEPARATE.get(module, ())]
            if not bases or None in bases:
                raise _fits_nothing(adapter, "there is no matrix of that name (a stack of experts takes no adapters)")
            for section, base in enumerate(filter(None, bases)):
                yield base, self._merge(adapter, None, base, section)

    def _merge(self, adapter: Adapter, own_section: int | None, base: str, base_section: int | None) -> Merge:
        """A side that holds only q, k or v, or only gate or up, has the number of that section."""
        meta, usage = self.trainer.tensors[base], self.usages.get(base)
        if meta.shape is None or len(meta.shape) != 2:
            raise _BaseUnclear(f"{base} is no full matrix")
        if usage and not usage.fits(meta.shape, usage.layout.out_in):
            raise _BaseUnclear(f"{base} has the wrong shape")
        if meta.dtype is not None and number_name(meta.dtype) not in ROUNDING:
            raise _fits_nothing(adapter, f"{base} is quantized ({meta.dtype})")
        out_in = usage.layout.out_in if usage else self._is_out_in(adapter, base, meta.shape)
        inputs, outputs = meta.shape[::-1] if out_in else meta.shape
        base_shards, only = self._output_shards(meta, out_in), own_section if base_section is None else base_section
        spec = usage and (usage.part if base_section is None else usage.spec)
        if usage is None or spec is None or spec.fused is None or sharded_axis(spec) == 0:  # its outputs are not fused
            if only is not None:
                raise _BaseUnclear(f"only one of it and {base} is fused, and no description says how")
            shards = self._require_shapes(adapter, base, inputs, outputs)
            if shards != base_shards and plain_name(adapter.module).endswith(tuple(SEPARATE)):
                raise _BaseUnclear(f"it and {base} are split differently, and no description says how")
            runs = [Run(0, 0, outputs)]
        else:
            lengths, runs = sections(spec), []
            wanted = sum(lengths) if own_section is None else lengths[own_section]
            shards = self._require_shapes(adapter, base, inputs, wanted)
            base_groups = _groups(spec, usage.layout.grouped, base_shards)
            own_groups = _groups(spec, self._is_grouped(adapter, base, usage), shards)
            for section in range(len(lengths)) if only is None else [only]:
                in_base = _spans(spec, section, base_groups, base_section)
                runs += _paired(in_base, _spans(spec, section, own_groups, own_section))
        return Merge(adapter.a, adapter.b, adapter.rank, adapter.scaling, adapter.out_in, out_in, _longest(runs))

    def _is_grouped(self, adapter: Adapter, base: str, usage: Usage) -> bool:
        """A fused adapter has the order of the layer that it was trained on. Where that is not the base's layer, it
        is grouped in PaddleFormers, and three blocks in torch and under ERNIE's published names."""
        if usage.spec.tower or (usage.part.fused and has_ernie_root(adapter.module) == has_ernie_root(base)):
            return usage.layout.grouped
        if self.declared.qkv_order is not None:
            return self.declared.qkv_order == "grouped"
        return not (adapter.out_in or has_ernie_root(adapter.module))

    def _is_out_in(self, adapter: Adapter, base: str, shape: Shape) -> bool:
        """Without a description the shapes tell, unless they are square. Then the framework does."""
        if shape[0] != shape[1]:
            a, b = (self.trainer.stored(name).possible_shapes[0] for name in (adapter.a, adapter.b))
            inputs, outputs = (a[1], b[0]) if adapter.out_in else (a[0], b[1])
            return (inputs < outputs) != (shape[0] < shape[1])
        if self.trainer.origin.framework is not None:
            return self.trainer.origin.framework == "torch"
        if self.trainer.origin.adapter_apart:
            raise _BaseUnclear(f"{base} is square, and nothing tells which way round it lies")
        return adapter.out_in

    def _require_shapes(self, adapter: Adapter, base: str, inputs: int, outputs: int) -> int:
        """Joins an adapter's parts, and tells into how many runs the trainer's ranks divide its outputs."""
        for name, shape in ((adapter.a, (inputs, adapter.rank)), (adapter.b, (adapter.rank, outputs))):
            wanted, possible = shape[::-1] if adapter.out_in else shape, self.trainer.stored(name).possible_shapes
            if wanted not in possible:
                raise _fits_nothing(adapter, f"{base} needs {name} to be {list(wanted)}, but it is {list(possible[0])}")
            if self.ingredients[name].candidate_shapes:
                self.ingredients[name] = self.ingredients[name].joined(wanted)
            if number_name(dtype := self.ingredients[name].dtype or "") not in ROUNDING:
                raise _fits_nothing(adapter, f"{name} is {dtype}")
        return self._output_shards(self.ingredients[adapter.b], adapter.out_in)

    def _output_shards(self, meta: TensorMeta, out_in: bool) -> int:
        """Where nothing tells, a fused base is itself unresolved, so the count is never used."""
        return self.trainer.fused_shards(meta, 0 if out_in else 1, self.declared.fused_shards) or 1


def _fits_nothing(adapter: Adapter, why: str) -> SnapshotError:
    return SnapshotError(f"the LoRA adapter on {adapter.module} fits no base tensor of the trainer: {why}")


def _groups(spec: ParameterSpec, grouped: bool, shards: int) -> int:
    return spec.fused.kv_heads if grouped and spec.fused and spec.fused.kv_heads else shards


def _spans(spec: ParameterSpec, section: int, groups: int, only: int | None) -> list[range]:
    """Where a tensor holds one section."""
    if only is not None:
        return [range(sections(spec)[section])]
    if any(length % groups for length in sections(spec)):
        raise SnapshotError(f"the trainer's {groups} ranks divide a fused tensor with a LoRA adapter unevenly")
    return section_spans(spec, section, groups)


def _paired(in_base: list[range], in_adapter: list[range]) -> Iterator[Run]:
    while in_base:
        length = min(len(in_base[0]), len(in_adapter[0]))
        yield Run(in_base[0].start, in_adapter[0].start, length)
        in_base, in_adapter = ([*filter(None, [spans[0][length:]]), *spans[1:]] for spans in (in_base, in_adapter))


def _longest(runs: list[Run]) -> tuple[Run, ...]:
    found: list[Run] = []
    for run in sorted(runs):
        last = found[-1] if found else None
        if last and (last.in_base + last.length, last.in_adapter + last.length) == run[:2]:
            found[-1] = last._replace(length=last.length + run.length)
        else:
            found.append(run)
    return tuple(found)
