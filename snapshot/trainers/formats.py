"""How a trainer lays out its tensors. Each format is one row of FORMATS."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from snapshot.core.manifest import Manifest, TrainingNames, names_in
from snapshot.core.settings import Conventions
from snapshot.core.shards import Metadata
from snapshot.core.specs import ParameterSpec, section_specs, sections
from snapshot.trainers import megatron, paddlefleet
from snapshot.trainers.naming import Found, Rows, TrainerNames, as_given
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.views import Viewed

# For each kind of matrix that a trainer may hold in either orientation, the setting that declares which.
ORIENTATION_SETTINGS = {"linear": "orientation", "head": "head_orientation", "router": "router_orientation"}

HEAD = re.compile(r"(^|\.)lm_head\.weight$")
_EMBEDDING = re.compile(r"(^|\.)embed_tokens\.weight$")
_MODULE = re.compile(r"[^.]+(?=\.(?:weight|bias)$)|[^.]+$")
PADDLES_FUSED = re.compile(r"(^|\.)(qkv_proj|up_gate_proj|gate_up_fused_proj)\.")


class SourceLayout(NamedTuple):
    """How the trainer holds one rollout parameter."""

    # A row for each name of the mapping. A row has one name, or one for each section: q, k and v, or gate and up.
    names: Rows
    out_in: bool = False  # its matrices are transposed from the spec's full shape
    grouped: bool = False  # its qkv is grouped by KV head
    slots: tuple[int, ...] | None = None  # where one tensor stacks the experts: each expert's place in it
    spec: ParameterSpec | None = None  # where the key must be seen otherwise than its own spec has it

    def all_names(self) -> list[str]:
        return [name for row in self.names for name in row]


class FormatHints(NamedTuple):
    """What a trainer's names, files and shapes show, from which its format is detected."""

    tied: bool = False  # the config ties the head to the embedding
    framework: str | None = None
    fused: bool = False  # it has names that Paddle gives to fused tensors
    ernie_root: bool = False  # its names start with `ernie.`
    ernie_vl: bool = False  # the rollout model is an ERNIE-VL
    # These differ between versions of one library, so the shapes decide.
    stacks_in_out: bool = False
    head_in_out: bool = False


class Matrix(NamedTuple):
    spec: ParameterSpec
    name: str  # the trainer's
    stacked: bool


def _paddleformers(matrix: Matrix, hints: FormatHints) -> bool:
    return not hints.head_in_out if matrix.spec.kind == "head" else matrix.spec.trainer_out_in


def _huggingface(matrix: Matrix, hints: FormatHints) -> bool:
    if matrix.stacked:
        return not hints.stacks_in_out
    if matrix.spec.kind == "router" and hints.ernie_vl:  # files have them as Paddle does, and transformers transposes
        return "_moe.gate." in matrix.name
    return not (matrix.spec.kind == "head" and hints.head_in_out)


def _mixed(matrix: Matrix, hints: FormatHints) -> bool:
    return not (PADDLES_FUSED.search(matrix.name) or matrix.stacked) and _huggingface(matrix, hints)


def _ernie(matrix: Matrix, hints: FormatHints) -> bool:
    return matrix.spec.kind == "head" and hints.tied and not hints.head_in_out


@dataclass(frozen=True)
class TrainerFormat:
    name: str
    summary: str
    out_in: Callable[[Matrix, FormatHints], bool]
    grouped_qkv: bool
    frameworks: tuple[str | None, ...] = ()  # that hold or write it; None is for tensors that do not tell
    has_names: Callable[[FormatHints], bool] = lambda hints: True
    text_experts_first: bool = False  # whatever the degree that ERNIE-VL's mapping was made for
    translates: bool = True  # False takes the mapping's names literally
    grouped_tower_qkv: bool = False
    suits_loader: bool = False  # its tensors, or its views, are those of a Hugging Face checkpoint
    # Finds a name that only this format has. Without it, `auto` weighs the format's shapes against the others'.
    telltale: Callable[[Trainer], str | None] | None = None
    views: Callable[[Trainer, Manifest, Conventions], Viewed] | None = None  # for names and stacks of its own
    first_layer: Callable[[Trainer, Manifest], int] = lambda trainer, manifest: 0  # its number for the model's layer 0


LITERAL = TrainerFormat("literal", "", _paddleformers, grouped_qkv=True, translates=False)
FORMATS = {
    one.name: one
    for one in (
        TrainerFormat(
            "paddleformers",
            "linears [in, out], a fused qkv grouped by KV head",
            _paddleformers,
            grouped_qkv=True,
            frameworks=("paddle", None),
            has_names=lambda hints: not hints.ernie_root,
        ),
        TrainerFormat(
            "huggingface",
            "linears [out, in]",
            _huggingface,
            grouped_qkv=False,
            frameworks=("torch", None),
            has_names=lambda hints: not hints.fused,
            text_experts_first=True,
            suits_loader=True,
        ),
        TrainerFormat(
            "paddleformers_mixed",
            "as save_to_hf leaves a fused model: fused linears [in, out] and grouped by KV head, the others [out, in]",
            _mixed,
            grouped_qkv=True,
            frameworks=("torch",),
            has_names=lambda hints: hints.fused and not hints.ernie_root,
        ),
        TrainerFormat(
            "ernie",
            "ERNIE's published Paddle layout: linears and the head [in, out], a fused qkv as three blocks",
            _ernie,
            grouped_qkv=False,
            frameworks=("paddle", None),
            has_names=lambda hints: hints.ernie_root,
        ),
        TrainerFormat(
            "megatron",
            "linears [out, in], a fused qkv grouped by KV head",
            lambda matrix, hints: True,
            grouped_qkv=True,
            suits_loader=True,
            telltale=megatron.telltale,
            views=megatron.views,
        ),
        # After Megatron, from which it has some of its names.
        TrainerFormat(
            "paddlefleet",
            "linears [in, out], routers [out, in], a fused qkv grouped by KV head",
            lambda matrix, hints: matrix.spec.kind in ("router", "head"),
            grouped_qkv=True,
            grouped_tower_qkv=True,
            telltale=paddlefleet.telltale,
            views=paddlefleet.views,
            first_layer=paddlefleet.first_layer,
        ),
    )
}


def _with_module(name: str, module: str) -> str:
    """`x.qkv_proj.weight` with `k_proj` is `x.k_proj.weight`."""
    return _MODULE.sub(lambda _: module, name, count=1)


@dataclass
class Locator:
    """Finds the tensors behind training names in one trainer. What the user declares overrides the format."""

    format: TrainerFormat
    declared: Conventions
    tensors: Metadata
    names: TrainerNames
    hints: FormatHints

    def layout_of(self, names: TrainingNames, spec: ParameterSpec | None) -> SourceLayout:
        """Where the trainer lacks the tensors, the result has the names that were looked for."""
        rewritten = tuple(map(self.declared.trainer_name, names_in(names)))
        if self.names.first_layer:
            rewritten = tuple(map(self.names.in_own_layer, rewritten))
        stack = spec.experts if spec and isinstance(names, str) else None
        if self.format.translates:
            rows, slots = self.names.find(rewritten, stack, has_spec=spec is not None)
        else:
            rows, slots = as_given(rewritten, stack)
        if rows[0][0] not in self.tensors and HEAD.search(rewritten[0]) and len(self._embeddings) == 1:
            return SourceLayout(((self._embeddings[0],),), out_in=True)  # a tie is stored once
        if spec is None:
            return SourceLayout(rows)
        modules = list(dict.fromkeys(part.module for part in spec.fused.parts)) if spec.fused else []
        if len(rows[0]) > 1 and (any(modules) or len(rows[0]) != len(sections(spec))):  # other parts are declared
            rows, slots = as_given(rewritten, stack)
        if any(modules) and self.format.translates:
            rows, slots = self._declared_modules(rewritten, stack, modules) or (rows, slots)
        if len(rows) > len(rewritten) and spec.experts is None:  # a tensor for each row, which stack as experts do
            return SourceLayout(rows, spec=replace(spec, full_shape=spec.full_shape[1:], experts=spec.full_shape[0]))
        has_heads = any(one.fused and one.fused.kv_heads for one in section_specs(spec, len(rows[0])))
        grouped = self.groups_qkv and has_heads and (self.format.grouped_tower_qkv or not spec.tower)
        out_in = self.holds_out_in(spec, rows[0][0], slots is not None)
        return SourceLayout(rows, out_in, grouped, slots)

    def _declared_modules(self, names: tuple[str, ...], stack: int | None, modules: list[str | None]) -> Found | None:
        """The tensors of the modules that a layout's parts name, unless the trainer has none of them.

        A module of None stands for the mapping's own, which holds the parts that have no name.
        """
        columns, is_separate = [], False
        for module in modules:
            renamed = tuple(_with_module(name, module) if module else name for name in names)
            rows, _ = self.names.find(renamed, None, has_spec=False)
            columns.append([name for (name,) in rows])
            is_separate |= renamed != names and any(name in self.tensors for name in columns[-1])
        return Found(tuple(zip(*columns, strict=True)), as_given(names, stack).slots) if is_separate else None

    @cached_property
    def _embeddings(self) -> list[str]:
        return [name for name in self.tensors if _EMBEDDING.search(name)] if self.hints.tied else []

    @property
    def groups_qkv(self) -> bool:
        order = self.declared.qkv_order
        return self.format.grouped_qkv if order is None else order == "grouped"

    def holds_out_in(self, spec: ParameterSpec, name: str, stacked: bool = False) -> bool:
        if spec.kind not in ORIENTATION_SETTINGS or len(spec.full_shape) != 2:
            return False
        declared: str | None = getattr(self.declared, ORIENTATION_SETTINGS[spec.kind])
        if declared is None:
            return self.format.out_in(Matrix(spec, name, stacked), self.hints)
        return declared == "out_in"
