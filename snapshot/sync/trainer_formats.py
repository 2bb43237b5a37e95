"""How a trainer lays out its tensors. Each format is one row of FORMATS."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from snapshot.core.manifest import TrainingNames, names_in
from snapshot.core.roles import QKV, Role, sections
from snapshot.core.settings import Conventions
from snapshot.sync.spellings import Rows, Spellings, as_given
from snapshot.sync.trainer import Header

# For each kind of matrix that a trainer may hold either way round, the setting that declares which.
ORIENTATION_SETTINGS = {"linear": "orientation", "head": "head_orientation", "router": "router_orientation"}

HEAD = re.compile(r"(^|\.)lm_head\.weight$")
_EMBEDDING = re.compile(r"(^|\.)embed_tokens\.weight$")
PADDLES_FUSED = re.compile(r"(^|\.)(qkv_proj|up_gate_proj|gate_up_fused_proj)\.")


class Holding(NamedTuple):
    """How the trainer holds one rollout parameter."""

    # A row for each name of the mapping. A row has one name, or one for each section: q, k and v, or gate and up.
    names: Rows
    out_in: bool = False  # its matrices lie the other way round than the role's whole shape
    grouped: bool = False  # its qkv is grouped by KV head
    slots: tuple[int, ...] | None = None  # where one tensor stacks the experts: each expert's place in it
    role: Role | None = None  # where the key must be seen otherwise than its description has it

    def all_names(self) -> list[str]:
        return [name for row in self.names for name in row]


class Signs(NamedTuple):
    """What is known of a trainer before its format is."""

    tied: bool = False  # the config ties the head to the embedding
    framework: str | None = None
    fused: bool = False  # it has names that Paddle gives to fused tensors
    ernie_root: bool = False  # its names start with `ernie.`
    ernie_vl: bool = False  # the rollout model is an ERNIE-VL
    # Where the libraries themselves have changed their minds, and so the shapes decide.
    stacks_in_out: bool = False
    head_in_out: bool = False


class Matrix(NamedTuple):
    role: Role
    name: str  # the trainer's
    stacked: bool


def _paddleformers(matrix: Matrix, signs: Signs) -> bool:
    return not signs.head_in_out if matrix.role.kind == "head" else matrix.role.trainer_out_in


def _huggingface(matrix: Matrix, signs: Signs) -> bool:
    if matrix.stacked:
        return not signs.stacks_in_out
    if matrix.role.kind == "router" and signs.ernie_vl:  # files have them as Paddle does, and transformers turns them
        return "_moe.gate." in matrix.name
    return not (matrix.role.kind == "head" and signs.head_in_out)


def _mixed(matrix: Matrix, signs: Signs) -> bool:
    return not (PADDLES_FUSED.search(matrix.name) or matrix.stacked) and _huggingface(matrix, signs)


def _ernie(matrix: Matrix, signs: Signs) -> bool:
    return matrix.role.kind == "head" and signs.tied and not signs.head_in_out


@dataclass(frozen=True)
class TrainerFormat:
    name: str
    summary: str
    out_in: Callable[[Matrix, Signs], bool]
    grouped_qkv: bool
    frameworks: tuple[str | None, ...] = ()  # that hold or write it; None is for tensors that do not tell
    has_names: Callable[[Signs], bool] = lambda signs: True
    text_experts_first: bool = False  # whatever the degree that ERNIE-VL's mapping was made for
    translates: bool = True  # False takes the mapping's names at their word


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
            has_names=lambda signs: not signs.ernie_root,
        ),
        TrainerFormat(
            "huggingface",
            "linears [out, in]",
            _huggingface,
            grouped_qkv=False,
            frameworks=("torch", None),
            has_names=lambda signs: not signs.fused,
            text_experts_first=True,
        ),
        TrainerFormat(
            "paddleformers_mixed",
            "as save_to_hf leaves a fused model: fused linears [in, out] and grouped by KV head, the others [out, in]",
            _mixed,
            grouped_qkv=True,
            frameworks=("torch",),
            has_names=lambda signs: signs.fused and not signs.ernie_root,
        ),
        TrainerFormat(
            "ernie",
            "ERNIE's published Paddle layout: linears and the head [in, out], a fused qkv as three blocks",
            _ernie,
            grouped_qkv=False,
            frameworks=("paddle", None),
            has_names=lambda signs: signs.ernie_root,
        ),
    )
}


@dataclass
class Finder:
    """Finds the tensors behind training names in one trainer. What the user declares overrides the format."""

    format: TrainerFormat
    declared: Conventions
    headers: Mapping[str, Header]
    spellings: Spellings
    signs: Signs

    def holding(self, names: TrainingNames, role: Role | None) -> Holding:
        """Where the trainer lacks the tensors, the result has the names that were looked for."""
        own = tuple(map(self.declared.trainer_name, names_in(names)))
        stack = role.experts if role and isinstance(names, str) else None
        if self.format.translates:
            rows, slots = self.spellings.find(own, stack, described=role is not None)
        else:
            rows, slots = as_given(own, stack)
        if rows[0][0] not in self.headers and HEAD.search(own[0]) and len(self._embeddings) == 1:
            return Holding(((self._embeddings[0],),), out_in=True)  # a tie is stored once
        if role is None:
            return Holding(rows)
        if len(rows[0]) > 1 and len(rows[0]) != len(sections(role)):  # the layout that is declared has no such parts
            rows, slots = as_given(own, stack)
        if len(rows) > len(own) and role.experts is None:  # a tensor for each row, which stack as experts do
            return Holding(rows, role=replace(role, whole_shape=role.whole_shape[1:], experts=role.whole_shape[0]))
        grouped = self.groups_qkv and len(rows[0]) == 1 and isinstance(role.fused, QKV) and not role.tower
        out_in = self.holds_out_in(role, rows[0][0], slots is not None)
        return Holding(rows, out_in, grouped, slots)

    @cached_property
    def _embeddings(self) -> list[str]:
        return [name for name in self.headers if _EMBEDDING.search(name)] if self.signs.tied else []

    @property
    def groups_qkv(self) -> bool:
        order = self.declared.qkv_order
        return self.format.grouped_qkv if order is None else order == "grouped"

    def holds_out_in(self, role: Role, name: str, stacked: bool = False) -> bool:
        if role.kind not in ORIENTATION_SETTINGS or len(role.whole_shape) != 2:
            return False
        declared: str | None = getattr(self.declared, ORIENTATION_SETTINGS[role.kind])
        if declared is None:
            return self.format.out_in(Matrix(role, name, stacked), self.signs)
        return declared == "out_in"
