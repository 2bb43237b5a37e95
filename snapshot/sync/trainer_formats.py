"""How a trainer names and lays out its tensors. Each format is one row of FORMATS."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from snapshot.core.manifest import TrainingNames, names_in
from snapshot.core.roles import QKV, Role
from snapshot.core.settings import Conventions, Rewrite
from snapshot.sync.trainer import Header

# For each kind of matrix that a trainer may hold either way round, the setting that declares which.
ORIENTATION_SETTINGS = {"linear": "orientation", "head": "head_orientation", "router": "router_orientation"}

# Where trainers spell a name otherwise than FastDeploy's mappings do.
_ROOTS = {"qwen2": ("model",), "ernie": ("model",)}
_RESPELLINGS = (Rewrite("qk_norm", ""), Rewrite("gate_up_fused_proj", "up_gate_proj"))
_SEPARATE = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
_HEAD = re.compile(r"(^|\.)lm_head\.weight$")
_EMBEDDING = re.compile(r"(^|\.)embed_tokens\.weight$")


class Holding(NamedTuple):
    """How the trainer holds one rollout parameter."""

    # A row for each name of the mapping. A row has one name, or one for each section: q, k and v, or gate and up.
    names: tuple[tuple[str, ...], ...]
    out_in: bool = False  # its matrices lie the other way round than the role's whole shape
    grouped: bool = False  # its qkv is grouped by KV head
    slots: tuple[int, ...] | None = None  # where one tensor stacks the experts: each expert's place in it

    def all_names(self) -> list[str]:
        return [name for row in self.names for name in row]


@dataclass(frozen=True)
class TrainerFormat:
    name: str
    out_in: Callable[[Role, bool], bool]  # given a matrix's role and whether it is held fused
    grouped_qkv: bool
    translates: bool = True  # False takes the mapping's names at their word


def _as_paddleformers(role: Role, fused: bool) -> bool:
    return role.kind == "head" or role.trainer_out_in


LITERAL = TrainerFormat("literal", _as_paddleformers, grouped_qkv=True, translates=False)
FORMATS = {
    one.name: one
    for one in (
        TrainerFormat("paddleformers", _as_paddleformers, grouped_qkv=True),
        TrainerFormat("huggingface", lambda role, fused: True, grouped_qkv=False),
    )
}


@dataclass
class Finder:
    """Finds the tensors behind training names in one trainer. What the user declares overrides the format."""

    format: TrainerFormat
    declared: Conventions
    headers: Mapping[str, Header]
    tied_head: bool = False  # the config ties the head to the embedding
    _embeddings: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self._embeddings = [name for name in self.headers if _EMBEDDING.search(name)] if self.tied_head else []

    def holding(self, names: TrainingNames, role: Role | None) -> Holding:
        """Where the trainer lacks the tensors, the result has the names that were looked for."""
        own = [self.declared.trainer_name(name) for name in names_in(names)]
        rows = self._rows(own)
        if len(self._embeddings) == 1 and _HEAD.search(own[0]) and rows[0][0] not in self.headers:
            return Holding(((self._embeddings[0],),), out_in=True)  # a tie is stored once
        if role is None:
            return Holding(rows)
        fused = role.fused is not None and len(rows[0]) == 1
        grouped = self.groups_qkv and fused and isinstance(role.fused, QKV) and not role.tower
        slots = tuple(range(role.experts)) if role.experts and isinstance(names, str) else None
        return Holding(rows, self.holds_out_in(role, fused), grouped, slots)

    @property
    def groups_qkv(self) -> bool:
        order = self.declared.qkv_order
        return self.format.grouped_qkv if order is None else order == "grouped"

    def holds_out_in(self, role: Role, fused: bool) -> bool:
        if role.kind not in ORIENTATION_SETTINGS or len(role.whole_shape) != 2:
            return False
        declared: str | None = getattr(self.declared, ORIENTATION_SETTINGS[role.kind])
        return self.format.out_in(role, fused) if declared is None else declared == "out_in"

    def _rows(self, names: list[str]) -> tuple[tuple[str, ...], ...]:
        if self.format.translates:
            for spell in _spellings(names[0]):
                if any(name in self.headers for name in (*spell(names[0]), *spell(names[-1]))):
                    return tuple(map(spell, names))
        return tuple((name,) for name in names)


def _spellings(sample: str) -> Iterator[Callable[[str], tuple[str, ...]]]:
    """The ways in which a trainer may spell names like `sample`, the mapping's own first."""
    root = sample.partition(".")[0]
    roots = [[], *([Rewrite(root, other)] for other in _ROOTS.get(root, ()))]
    respellings = [rewrite for rewrite in _RESPELLINGS if rewrite.apply(sample) != sample]
    for moved, respelled in product(roots, [[], respellings] if respellings else [[]]):
        rename = Conventions(rewrites=(*moved, *respelled)).trainer_name
        yield _parts_of(rename, "", ())
        for fused, parts in _SEPARATE.items():
            if f".{fused}." in rename(sample):
                yield _parts_of(rename, fused, parts)


def _parts_of(rename: Callable[[str], str], fused: str, parts: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    def spell(name: str) -> tuple[str, ...]:
        name = rename(name)
        return tuple(name.replace(f".{fused}.", f".{part}.") for part in parts) or (name,)

    return spell
