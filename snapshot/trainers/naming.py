"""What a trainer calls the tensors that a mapping names. All formats share these conventions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from snapshot.core.edits import common_ends
from snapshot.trainers import ernie

# What data parallelism, torch.compile, FSDP, activation checkpointing and peft put before a name, or inside it.
_OUTER_WRAPPERS = ("module", "_layers", "base_model")
_INNER_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer")
WRAPPERS = (*_OUTER_WRAPPERS, *_INNER_WRAPPERS)
_WRAPPER = re.compile(rf"^(?:(?:base_model\.model|{'|'.join(WRAPPERS)})\.)+|\b(?:{'|'.join(_INNER_WRAPPERS)})\.")
# The wrappers, and each library's own name for the language model or for what holds it.
ROOT = re.compile(rf"(?:(?:model|language_model|ernie|qwen2|{'|'.join(WRAPPERS)})\.)*")
_RENAMES = {
    **{f"{wrapper}.": "" for wrapper in _INNER_WRAPPERS},
    "qk_norm.": "",
    "gate_up_fused_proj": "up_gate_proj",
    "gate_up_proj": "up_gate_proj",
    "up_gate_proj_weight": "up_gate_proj",
    "down_proj_weight": "down_proj",
    "grouped_gemm_experts.weight1": "experts.up_gate_proj",
    "grouped_gemm_experts.weight2": "experts.down_proj",
    "gate.moe_statics.": "moe_statics.",
    "eh_proj.linear.": "eh_proj.",
    **ernie.RENAMES,
}
_RENAMED = re.compile(r"\b(?:" + "|".join(map(re.escape, _RENAMES)) + r")(?:(?<=\.)|\b)")
SEPARATE = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
_EXPERT = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<id>[0-9]+)\.(?P<module>[^.]+)\.weight")
_STACK = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<module>up_gate_proj|down_proj)")
# FastDeploy puts GLM's draft into layer 0. A checkpoint has it as the layer after the last.
_DRAFT = re.compile(r"^layers\.0\.(?:mtp_block\.|(?=(?:eh_proj|enorm|hnorm|shared_head)\.))")
_LAYER_NUMBER = re.compile(r"(?<=\blayers\.)[0-9]+(?=\.)")
_DRAFT_NORM = re.compile(r"layers\.([0-9]+)\.enorm\.weight")

Rows = tuple[tuple[str, ...], ...]


class Found(NamedTuple):
    # A row for each name of the mapping. A row has one name, or one for each section: q, k and v, or gate and up.
    rows: Rows
    slots: tuple[int, ...] | None = None  # where one tensor stacks the experts: each expert's place in it


def plain_name(name: str) -> str:
    """The same for every trainer's name of one tensor."""
    return _RENAMED.sub(lambda match: _RENAMES[match[0]], split_root(name)[1])


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def split_root(name: str) -> tuple[str, str]:
    """The wrappers and the model's own prefix, such as `model.`, and the rest."""
    end = root.end() if (root := ROOT.match(name)) else 0
    return name[:end], name[end:]


def own_names(names: Collection[str]) -> dict[str, str]:
    """By plain name. Two that are alike are both left out, since either may be meant."""
    by_plain_name: dict[str, str] = {}
    twice = set()
    for name in names:
        if by_plain_name.setdefault(plain := plain_name(name), name) != name:
            twice.add(plain)
    return {plain: name for plain, name in by_plain_name.items() if plain not in twice} if twice else by_plain_name


def as_given(names: tuple[str, ...], stack: int | None) -> Found:
    return Found(tuple((name,) for name in names), tuple(range(stack)) if stack else None)


class TrainerNames:
    def __init__(self, held: Collection[str], first_layer: int = 0) -> None:
        self.held, self.first_layer = held, first_layer
        self.expert_ids: Mapping[int, int] = {}  # where the trainer numbers its experts otherwise than the mapping

    @cached_property
    def own(self) -> dict[str, str]:
        return own_names(self.held)

    @cached_property
    def _draft_layer(self) -> int:
        layers = [int(match[1]) for name in self.own if (match := _DRAFT_NORM.fullmatch(name))]
        return min(layers, default=0)

    def in_own_layer(self, name: str) -> str:
        """With the number that the trainer gives the layer. A draft is found by its names, whatever its number."""
        if not self.first_layer or _DRAFT.match(plain_name(name)):
            return name
        return _LAYER_NUMBER.sub(lambda number: str(int(number[0]) + self.first_layer), name, count=1)

    def find(self, names: tuple[str, ...], stack: int | None, *, has_spec: bool = True) -> Found:
        """`stack` counts the experts where the mapping gives one name for them all.

        Where the trainer lacks tensors, the result has the names that were looked for.
        """
        if names[0] in self.held and not (self.expert_ids and _EXPERT.fullmatch(names[0])):
            return as_given(names, stack)
        plain = [self._renumbered(plain_name(name)) for name in names]
        if _DRAFT.match(plain[0]) and plain[0] not in self.own and self._draft_layer:
            plain = [_DRAFT.sub(f"layers.{self._draft_layer}.", name) for name in plain]
        for rows, slots in _arrangements(plain, stack) if has_spec else [as_given(tuple(plain), None)]:
            if example := next((name for row in rows for name in row if name in self.own), None):
                own = self.own
                return Found(tuple(tuple(own.get(n) or self._like(n, example) for n in row) for row in rows), slots)
        return as_given(names, stack)

    def _renumbered(self, name: str) -> str:
        if self.expert_ids and (match := _EXPERT.fullmatch(name)):
            return f"{match['experts']}.{self.expert_ids.get(int(match['id']), match['id'])}.{match['module']}.weight"
        return name

    def _like(self, lacking: str, example: str) -> str:
        """What the trainer would call a tensor that it lacks, going by one that it has."""
        ours, theirs = tuple(lacking.split(".")), tuple(example.split("."))
        shared = common_ends(ours, theirs)[0]
        own = self.own[example].replace(".base_layer.", ".").split(".")
        return ".".join([*own[: shared - len(theirs)], *ours[shared:]])


def _arrangements(names: list[str], stack: int | None) -> Iterator[Found]:
    """The ways to hold the same values: as named, with the sections apart, and with experts stacked or not."""
    yield as_given(tuple(names), stack)
    if stack and (match := _STACK.fullmatch(names[0])):
        names = [f"{match['experts']}.{expert}.{match['module']}.weight" for expert in range(stack)]
        yield as_given(tuple(names), None)
    for fused, parts in SEPARATE.items():
        if all(f".{fused}." in f".{name}" for name in names):
            yield Found(tuple(tuple(part.join(name.rsplit(fused, 1)) for part in parts) for name in names))
    experts = [match for match in map(_EXPERT.fullmatch, names) if match]
    stacks = {f"{match['experts']}.{match['module']}" for match in experts}
    if len(stacks) == 1 and len(experts) == len(names):
        name, ids = stacks.pop(), tuple(int(match["id"]) for match in experts)
        yield Found(((name,),), ids)
        name = name.replace(".experts.", f".{ernie.MODALITIES[min(ids) > 0]}.experts.")
        yield Found(((name,),), tuple(expert - min(ids) for expert in ids))
    if len(names) == 1 and ".moe_statics." in names[0]:  # a row of the correction bias for each modality
        yield Found(tuple((names[0].replace(".moe_statics.", f".{one}.moe_statics."),) for one in ernie.MODALITIES))
