"""Which base tensor each LoRA adapter belongs to, and where in it each of the adapter's outputs lands.

An adapter need not be laid out as its base: one that PaddleFormers trained on a fused qkv goes over Hugging Face's
separate q, k and v, which are also transposed. One on a stack of experts goes over a tensor for each expert.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from snapshot.core.dtypes import number_name
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.settings import Conventions
from snapshot.core.shards import TensorMeta
from snapshot.core.specs import ParameterSpec, section_spans, sections, sharded_axis
from snapshot.trainers.derived import ROUNDING, Derivation, Merge, Run
from snapshot.trainers.ernie import has_ernie_root
from snapshot.trainers.formats import ORIENTATION_SETTINGS
from snapshot.trainers.naming import SEPARATE, plain_name
from snapshot.trainers.saved_modules import EMBEDDING, HEAD, tied_adapter
from snapshot.trainers.trainer import Adapter, Trainer
from snapshot.trainers.transformers_moe import by_trained_name
from snapshot.trainers.usage import Usage

_EXPERT = re.compile(r"(?P<experts>.*\.experts\.)(?P<id>[0-9]+)\.")
_SECTION_OF = {part: (fused, section) for fused, parts in SEPARATE.items() for section, part in enumerate(parts)}


class _Base(NamedTuple):
    """A side that holds only q, k or v, or only gate or up, has the number of that section."""

    name: str
    is_stack: bool
    own_section: int | None = None  # the adapter's
    base_section: int | None = None


class _BaseUnclear(Exception):
    """The fault is the base tensor's, which a rule may report in better words."""


def merge_adapters(
    trainer: Trainer, derived: Mapping[str, Derivation], usages: Mapping[str, Usage], declared: Conventions
) -> tuple[Trainer, Mapping[str, Derivation]]:
    """Adds a derivation for each tensor that has an adapter. `usages` are of the tensors that have a spec."""
    if not trainer.adapters:
        return trainer, derived
    for name in filter(usages.__contains__, trainer.replaced):
        if usages[name].spec.kind in ORIENTATION_SETTINGS and not usages[name].layout.out_in:
            raise SnapshotError(
                f"the adapter has a full copy of {name} as [out, in], but the base is laid out as [in, out]. Give the "
                "base in the layout that was trained"
            )
    merger = _Merger(trainer, usages, declared)
    merges: dict[str, list[Merge]] = {}
    undecided: list[str] = []
    for adapter in trainer.adapters:
        try:
            for name, merge in merger.merges(adapter):
                if adapter.scaling:
                    merges.setdefault(name, []).append(merge)
        except _BaseUnclear as reason:
            undecided = undecided or [f"the LoRA adapter on {adapter.module} cannot be merged: {reason}"]
    derived = dict(derived)
    for name, of_base in merges.items():
        if merger.is_tied(name):
            raise tied_adapter(name)
        derived[name] = replace(derived.get(name, Derivation(name)), merges=tuple(of_base))
    notices = []
    if scalings := sorted({adapter.scaling for adapter in trainer.adapters} - {0}):
        shown = ", ".join(f"{scaling:g}" for scaling in scalings)
        notices.append(f"{len(merges)} tensor(s) are used with their LoRA adapters merged, at a scaling of {shown}")
    if replaced := trainer.replaced:
        notices.append(f"{len(replaced)} tensor(s), such as {replaced[0]}, come from the adapter instead of the base")
    if idle := sum(not adapter.scaling for adapter in trainer.adapters):
        notices.append(f"{idle} LoRA adapter(s) add nothing, because they are already merged or are switched off")
    all_notices, all_undecided = (*trainer.notices, *notices), (*trainer.undecided, *undecided)
    return replace(trainer, ingredients=merger.ingredients, notices=all_notices, undecided=all_undecided), derived


class _Merger:
    def __init__(self, trainer: Trainer, usages: Mapping[str, Usage], declared: Conventions) -> None:
        self.trainer, self.usages, self.declared = trainer, usages, declared
        self.own = by_trained_name(trainer.tensors)
        self.ingredients = dict(trainer.ingredients)

    def is_tied(self, name: str) -> bool:
        head = self.own.get(HEAD)  # a checkpoint of a tied model has none
        is_end = name in (head, self.own.get(EMBEDDING))
        is_stated = head is None or self.trainer.config.get("tie_word_embeddings")
        return len(self.trainer.ties.get(name, ())) > 1 or bool(is_end and is_stated)

    def merges(self, adapter: Adapter) -> Iterator[tuple[str, Merge]]:
        parent, dot, module = plain_name(adapter.module).rpartition(".")
        parent += dot
        matches: list[tuple[int | None, _Base]] = []  # each with the expert, if only one side is a stack
        if adapter.experts is None:
            matches = [(None, base) for base in self._bases(parent, module, ".weight")]
            if not matches and (match := _EXPERT.fullmatch(parent)):
                matches = [(int(match["id"]), base) for base in self._bases(match["experts"], module, "")]
        elif stacks := self._bases(parent, module, ""):
            matches = [(None, base) for base in stacks]
        else:
            each = [self._bases(f"{parent}{expert}.", module, ".weight") for expert in range(adapter.experts + 1)]
            if each[0] and (each[-1] or not all(each[:-1])):
                raise _fits_nothing(adapter, f"it has {adapter.experts} experts, and the base has a different number")
            matches = [(expert, base) for expert, bases in enumerate(each) for base in bases]
        if not matches:
            raise _fits_nothing(adapter, "there is no matrix of that name")
        for expert, base in matches:
            yield base.name, self._merge(adapter, expert, *base)

    def _bases(self, parent: str, module: str, suffix: str) -> list[_Base]:
        """The module's own tensor, or the fused one that contains it, or the parts that it fuses."""
        fused, section = _SECTION_OF.get(module, (None, None))
        if name := self.own.get(f"{parent}{module}{suffix}"):
            return [_Base(name, not suffix)]
        if name := self.own.get(f"{parent}{fused}{suffix}"):
            return [_Base(name, not suffix, own_section=section)]
        names = [self.own.get(f"{parent}{part}{suffix}", "") for part in SEPARATE.get(module, ())]
        return [_Base(name, not suffix, base_section=n) for n, name in enumerate(names)] if all(names) else []

    def _merge(
        self,
        adapter: Adapter,
        expert: int | None,
        base: str,
        is_stack: bool,
        own_section: int | None,
        base_section: int | None,
    ) -> Merge:
        meta, usage = self.trainer.tensors[base], self.usages.get(base)
        if meta.shape is None or len(meta.shape) != 2 + is_stack:
            raise _BaseUnclear(f"{base} is not a full {'stack of matrices' if is_stack else 'matrix'}")
        if is_stack and not (adapter.experts == meta.shape[0] if expert is None else expert < meta.shape[0]):
            raise _fits_nothing(adapter, f"{base} stacks {meta.shape[0]} experts")
        if usage and not usage.fits(meta.shape, usage.layout.out_in):
            raise _BaseUnclear(f"{base} has the wrong shape")
        if meta.dtype is not None and number_name(meta.dtype) not in ROUNDING:
            raise _fits_nothing(adapter, f"{base} is quantized ({meta.dtype})")
        out_in = usage.layout.out_in if usage else self._is_out_in(adapter, base, meta.shape)
        inputs, outputs = meta.shape[:-3:-1] if out_in else meta.shape[-2:]
        base_shards, only = self._output_shards(meta, out_in), own_section if base_section is None else base_section
        spec = usage and (usage.part if base_section is None else usage.spec)
        if usage is None and only is not None and _is_gate_or_up(adapter) and (adapter.experts or is_stack):
            # A stack is all of gate and then all of up, which needs no spec.
            half = outputs // 2 if base_section is None else outputs
            shards = self._require_shapes(adapter, base, inputs, half if base_section is None else 2 * half)
            if (base_shards if base_section is None else shards) != 1:
                raise _BaseUnclear(f"it or {base} is split over ranks, and the layout is unknown")
            runs = [Run((own_section or 0) * half, (base_section or 0) * half, half)]
        elif not (usage and spec and spec.fused) or sharded_axis(spec) == 0:  # its outputs are not fused
            if only is not None:
                raise _BaseUnclear(f"only one of it and {base} is fused, and the layout is unknown")
            shards = self._require_shapes(adapter, base, inputs, outputs)
            if shards != base_shards and plain_name(adapter.module).endswith(tuple(SEPARATE)):
                raise _BaseUnclear(f"it and {base} are split differently, and the layout is unknown")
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
        factors = adapter.a, adapter.b, adapter.rank, adapter.scaling, adapter.out_in
        return Merge(*factors, out_in, _longest(runs), adapter.experts, expert)

    def _is_grouped(self, adapter: Adapter, base: str, usage: Usage) -> bool:
        """A fused adapter has the order of the layer that it was trained on. Where that is not the base's layer, it
        is grouped in PaddleFormers, and three blocks in torch and under ERNIE's published names."""
        if usage.spec.tower or (usage.part.fused and has_ernie_root(adapter.module) == has_ernie_root(base)):
            return usage.layout.grouped
        if self.declared.qkv_order is not None:
            return self.declared.qkv_order == "grouped"
        return not (adapter.out_in or has_ernie_root(adapter.module))

    def _is_out_in(self, adapter: Adapter, base: str, shape: Shape) -> bool:
        """Without a spec the shapes tell, unless they are square. Then the framework does."""
        if ".lora_embedding_" in adapter.a:
            return False
        if len(shape) == 3:  # gate_up_proj has twice the outputs that down_proj has inputs
            parent = plain_name(base).rpartition(".")[0]
            names = (self.own.get(f"{parent}.{stack}") for stack in ("up_gate_proj", "down_proj"))
            gate_up, down = (self.trainer.tensors[name].shape if name else None for name in names)
            if not gate_up or not down:
                raise _BaseUnclear(f"nothing shows whether {base} is transposed")
            return gate_up[1] == 2 * down[-1]
        # The shapes of a stack's adapter must not decide: one version of peft had its inputs and outputs exchanged.
        if shape[0] != shape[1] and not adapter.experts:
            a, b = (self.trainer.stored(name).possible_shapes[0] for name in (adapter.a, adapter.b))
            inputs, outputs = (a[1], b[0]) if adapter.out_in else (a[0], b[1])
            return (inputs < outputs) != (shape[0] < shape[1])
        if self.trainer.origin.framework is not None:
            return self.trainer.origin.framework == "torch"
        if self.trainer.origin.adapter_apart:
            raise _BaseUnclear(f"nothing shows whether {base} is transposed")
        return adapter.out_in

    def _require_shapes(self, adapter: Adapter, base: str, inputs: int, outputs: int) -> int:
        """Joins an adapter's parts, and tells into how many runs the trainer's ranks divide its outputs."""
        if adapter.out_in:
            rank = adapter.rank * (adapter.experts or 1)
            shapes: tuple[Shape, Shape] = (rank, inputs), (outputs, rank)
        else:
            stack = (adapter.experts,) if adapter.experts else ()
            shapes = (*stack, inputs, adapter.rank), (*stack, adapter.rank, outputs)
        for name, wanted in zip((adapter.a, adapter.b), shapes, strict=True):
            possible = self.trainer.stored(name).possible_shapes
            if adapter.experts and len(possible) > 1:
                raise _fits_nothing(adapter, "it is sharded over several ranks' files, along an unknown axis")
            if wanted not in possible:
                raise _fits_nothing(adapter, f"{base} needs {name} to be {list(wanted)}, but it is {list(possible[0])}")
            if self.ingredients[name].candidate_shapes:
                self.ingredients[name] = self.ingredients[name].joined(wanted)
            if number_name(dtype := self.ingredients[name].dtype or "") not in ROUNDING:
                raise _fits_nothing(adapter, f"{name} is {dtype}")
        return self._output_shards(self.ingredients[adapter.b], adapter.out_in)

    def _output_shards(self, meta: TensorMeta, out_in: bool) -> int:
        """Where nothing tells, a fused base is itself unresolved, so the count is never used."""
        return self.trainer.fused_shards(meta, -2 if out_in else -1, self.declared.fused_shards) or 1


def _is_gate_or_up(adapter: Adapter) -> bool:
    return plain_name(adapter.module).endswith(("gate_proj", "up_proj"))


def _fits_nothing(adapter: Adapter, why: str) -> SnapshotError:
    return SnapshotError(f"the LoRA adapter on {adapter.module} fits no base tensor of the trainer: {why}")


def _groups(spec: ParameterSpec, grouped: bool, shards: int) -> int:
    return spec.fused.kv_heads if grouped and spec.fused and spec.fused.kv_heads else shards


def _spans(spec: ParameterSpec, section: int, groups: int, only: int | None) -> list[range]:
    """Where a tensor holds one section."""
    if only is not None:
        return [range(sections(spec)[section])]
    if any(length % groups for length in sections(spec)):
        raise SnapshotError(f"the trainer's {groups} ranks shard a fused tensor with a LoRA adapter unevenly")
    return section_spans(spec, section, groups)


def _paired(in_base: list[range], in_adapter: list[range]) -> Iterator[Run]:
    while in_base:
        length = min(len(in_base[0]), len(in_adapter[0]))
        yield Run(in_base[0].start, in_adapter[0].start, length)
        in_base, in_adapter = ([*filter(None, [spans[0][length:]]), *spans[1:]] for spans in (in_base, in_adapter))


def _longest(runs: list[Run]) -> tuple[Run, ...]:
    joined: list[Run] = []
    for run in sorted(runs):
        last = joined[-1] if joined else None
        if last and (last.in_base + last.length, last.in_adapter + last.length) == run[:2]:
            joined[-1] = last._replace(length=last.length + run.length)
        else:
            joined.append(run)
    return tuple(joined)
