"""Which base tensor each LoRA adapter belongs to, and where in it each of the adapter's outputs lands.

An adapter need not be laid out as its base: one that PaddleFormers trained on a fused qkv goes over Hugging Face's
separate q, k and v, which also lie the other way round.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.roles import QKV, Role, section_spans, sections
from snapshot.sync.assembling import joined
from snapshot.sync.derived import ROUNDING, Derivation, Merge, Run
from snapshot.sync.places import Place
from snapshot.sync.spellings import SEPARATE, has_ernie_root, own_names, plain_name
from snapshot.sync.trainer import Adapter, Header, Trainer
from snapshot.tensors.metadata import number_name

_SECTION_OF = {part: (fused, section) for fused, parts in SEPARATE.items() for section, part in enumerate(parts)}


class _BaseUnclear(Exception):
    """The fault is the base tensor's, which a rule may report in better words."""


def merge_adapters(trainer: Trainer, places: Mapping[str, Place], qkv_order: str | None = None) -> Trainer:
    """The trainer with a derivation for each tensor that has an adapter. `places` are of those that are described."""
    if not trainer.adapters:
        return trainer
    merger = _Merger(trainer, places, qkv_order)
    merges: dict[str, list[Merge]] = {}
    doubts: list[str] = []
    for adapter in trainer.adapters:
        try:
            for name, merge in merger.merges(adapter):
                if adapter.scaling:
                    merges.setdefault(name, []).append(merge)
        except _BaseUnclear as reason:
            doubts = doubts or [f"the LoRA adapter on {adapter.module} cannot be merged: {reason}"]
    derived = dict(trainer.derived)
    for name, found in merges.items():
        if len(trainer.ties.get(name, ())) > 1 or (name in places and places[name].role.kind == "embedding"):
            raise SnapshotError(f"{name} has a LoRA adapter and is an embedding or tied to one, which is not modelled")
        derived[name] = replace(derived.get(name, Derivation(name)), merges=tuple(found))
    notices = []
    if scalings := sorted({adapter.scaling for adapter in trainer.adapters} - {0}):
        shown = ", ".join(f"{scaling:g}" for scaling in scalings)
        notices.append(f"{len(merges)} tensor(s) are taken with their LoRA adapters merged, at a scaling of {shown}")
    if idle := sum(not adapter.scaling for adapter in trainer.adapters):
        notices.append(f"{idle} LoRA adapter(s) add nothing, because they are already merged or are switched off")
    return replace(
        trainer,
        derived=derived,
        ingredients=merger.ingredients,
        beside=merger.beside,
        notices=trainer.notices + notices,
        doubts=trainer.doubts + doubts,
    )


class _Merger:
    def __init__(self, trainer: Trainer, places: Mapping[str, Place], qkv_order: str | None) -> None:
        self.trainer, self.places, self.qkv_order = trainer, places, qkv_order
        self.own = own_names(trainer.headers)
        self.ingredients, self.beside = dict(trainer.ingredients), dict(trainer.beside)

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
        header, place = self.trainer.headers[base], self.places.get(base)
        if header.shape is None or len(header.shape) != 2:
            raise _BaseUnclear(f"{base} is no whole matrix")
        if place and not place.fits(header.shape, place.holding.out_in):
            raise _BaseUnclear(f"{base} has the wrong shape")
        if header.dtype is not None and number_name(header.dtype) not in ROUNDING:
            raise _fits_nothing(adapter, f"{base} is quantized ({header.dtype})")
        out_in = place.holding.out_in if place else self._is_out_in(adapter, base, header.shape)
        inputs, outputs = header.shape[::-1] if out_in else header.shape
        base_shards, only = _output_shards(header, out_in), own_section if base_section is None else base_section
        if place is None or not (place.part.fused if only is None else place.role.fused):
            if only is not None:
                raise _BaseUnclear(f"only one of it and {base} is fused, and no description says how")
            shards = self._require_shapes(adapter, base, inputs, outputs)
            if shards != base_shards and plain_name(adapter.module).endswith(tuple(SEPARATE)):
                raise _BaseUnclear(f"it and {base} are split differently, and no description says how")
            runs = [Run(0, 0, outputs)]
        else:
            lengths, runs = sections(place.role), []
            wanted = sum(lengths) if own_section is None else lengths[own_section]
            shards = self._require_shapes(adapter, base, inputs, wanted)
            base_groups = _groups(place, place.holding.grouped, base_shards)
            own_groups = _groups(place, self._is_grouped(adapter, base, place), shards)
            for section in range(len(lengths)) if only is None else [only]:
                in_base = _spans(place.role, section, base_groups, base_section)
                runs += _paired(in_base, _spans(place.role, section, own_groups, own_section))
        return Merge(adapter.a, adapter.b, adapter.rank, adapter.scaling, adapter.out_in, out_in, _longest(runs))

    def _is_grouped(self, adapter: Adapter, base: str, place: Place) -> bool:
        """A fused adapter has the order of the layer that it was trained on. Where that is not the base's layer, it
        is grouped in PaddleFormers, and three blocks in torch and under ERNIE's published names."""
        if place.role.tower or (place.part.fused and has_ernie_root(adapter.module) == has_ernie_root(base)):
            return place.holding.grouped
        if self.qkv_order is not None:
            return self.qkv_order == "grouped"
        return not (adapter.out_in or has_ernie_root(adapter.module))

    def _is_out_in(self, adapter: Adapter, base: str, shape: Shape) -> bool:
        """Without a description the shapes tell, unless they are square. Then the framework does."""
        if shape[0] != shape[1]:
            a, b = (self.trainer.possible_shapes(name)[0] for name in (adapter.a, adapter.b))
            inputs, outputs = (a[1], b[0]) if adapter.out_in else (a[0], b[1])
            return (inputs < outputs) != (shape[0] < shape[1])
        if self.trainer.framework is not None:
            return self.trainer.framework == "torch"
        if adapter.a in self.trainer.beside:
            raise _BaseUnclear(f"{base} is square, and nothing tells which way round it lies")
        return adapter.out_in

    def _require_shapes(self, adapter: Adapter, base: str, inputs: int, outputs: int) -> int:
        """Joins an adapter's parts, and tells into how many runs the trainer's ranks divide its outputs."""
        for name, shape in ((adapter.a, (inputs, adapter.rank)), (adapter.b, (adapter.rank, outputs))):
            wanted, possible = shape[::-1] if adapter.out_in else shape, self.trainer.possible_shapes(name)
            if wanted not in possible:
                raise _fits_nothing(adapter, f"{base} needs {name} to be {list(wanted)}, but it is {list(possible[0])}")
            if name in self.trainer.parts:
                self.ingredients[name], self.beside[name] = joined(self.trainer.parts[name], wanted)
            if number_name(dtype := self.ingredients[name].dtype or "") not in ROUNDING:
                raise _fits_nothing(adapter, f"{name} is {dtype}")
        return _output_shards(self.ingredients[adapter.b], adapter.out_in)


def _fits_nothing(adapter: Adapter, why: str) -> SnapshotError:
    return SnapshotError(f"the LoRA adapter on {adapter.module} fits no base tensor of the trainer: {why}")


def _output_shards(header: Header, out_in: bool) -> int:
    return header.shards[0 if out_in else 1] if header.shards else 1


def _groups(place: Place, grouped: bool, shards: int) -> int:
    return place.role.fused.kv_heads if grouped and isinstance(place.role.fused, QKV) else shards


def _spans(role: Role, section: int, groups: int, only: int | None) -> list[range]:
    """Where a tensor holds one section."""
    if only is not None:
        return [range(sections(role)[section])]
    if any(length % groups for length in sections(role)):
        raise SnapshotError(f"the trainer's {groups} ranks divide a fused tensor with a LoRA adapter unevenly")
    return section_spans(role, section, groups)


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
