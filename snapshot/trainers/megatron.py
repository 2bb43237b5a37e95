"""Megatron-Core's GPTModel, as views under Hugging Face's names.

The names are those of `sharded_state_dict()` and the distributed checkpoint, whose leading axes may be the layer and
the expert, or those of a plain `state_dict()`. Either may have the local layers' names or Transformer Engine's.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, product

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Shape, names_in
from snapshot.core.settings import Conventions
from snapshot.trainers.naming import ROOT
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.views import Rows, View, Viewed

_TELLTALE = re.compile(
    ROOT.pattern + r"(?:embedding\.word_embeddings\.weight|output_layer\.weight"
    r"|(?:decoder|mtp)\.layers\.(?:.*\.)?self_attention\.linear_proj\.weight)"
)
_OWN = re.compile(ROOT.pattern + r"(?P<path>(?:embedding|decoder|mtp|output_layer)\..*)")
_LAYER = re.compile(r"(?P<stack>decoder|mtp)\.layers\.(?:(?P<id>[0-9]+)\.)?(?:transformer_layer\.)?(?P<rest>.*)")
# Stacked or numbered in a sharded state dict; SequentialMLP's and TEGroupedMLP's own names in a plain one.
_EXPERT = re.compile(
    r"mlp\.experts\.(?:experts\.|local_experts\.)?(?:(?P<id>[0-9]+)\.)?(?P<rest>linear_fc[12]\.(?:weight|bias)(?:_[wv])?)"
    r"(?P<last_id>[0-9]+)?"
)
_MLP_INPUT = re.compile(r"(?P<mlp>.*)\.linear_fc1\.(?P<kind>weight|bias)(?P<half>_[wv])?")
_QKV = re.compile(r"(?P<attention>.*)\.linear_qkv\.(?P<kind>weight|bias)")

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.": "model.embed_tokens.",
    "decoder.final_layernorm.": "model.norm.",
    "output_layer.": "lm_head.",
}
# In this order. Transformer Engine fuses a norm into the linear that follows it.
_IN_LAYERS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "self_attention.": "self_attn.",
    "linear_proj.": "o_proj.",
    "q_layernorm.": "q_norm.",
    "k_layernorm.": "k_norm.",
    "linear_fc2.": "down_proj.",
    "router.expert_bias": "gate.e_score_correction_bias",
    "router.": "gate.",
    "final_layernorm.": "shared_head.norm.",  # of a draft (MTP) layer
    # Multi-latent attention
    "linear_q_up_proj.layer_norm_": "q_a_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_a_layernorm.",
    "kv_layernorm.": "kv_a_layernorm.",
    "linear_q_proj.": "q_proj.",
    "linear_q_down_proj.": "q_a_proj.",
    "linear_q_up_proj.": "q_b_proj.",
    "linear_kv_down_proj.": "kv_a_proj_with_mqa.",
    "linear_kv_up_proj.": "kv_b_proj.",
}
# Where the rollout model's names have the module on the left, its family calls these tensors otherwise.
_FAMILY_NAMES = {
    "q_a_layernorm": {".q_norm.": ".q_a_layernorm."},
    "moe_statics": {".gate.e_score_": ".moe_statics.e_score_"},
    "shared_expert_gate": {
        ".shared_experts.gate_weight": ".shared_expert_gate.weight",
        ".shared_experts.": ".shared_expert.",
    },
    "block_sparse_moe": {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".up_proj.": ".w3.",
        ".down_proj.": ".w2.",
    },
}
# Settings that change what the tensors mean, and that no name or shape shows.
_NOT_MODELLED = {
    "layernorm_zero_centered_gamma": "each norm stores its weight minus 1",
    "apply_layernorm_1p": "each norm stores its weight minus 1",  # the same, among Megatron-LM's arguments
    "moe_mlp_glu_interleave_size": "gate and up alternate in blocks",
}
_LARGEST_VOCABULARY_MULTIPLE = 11  # as a power of two: Megatron's default of 128, times 16 ranks


def telltale(trainer: Trainer) -> str | None:
    """Every pipeline stage has one."""
    return next(filter(_TELLTALE.fullmatch, trainer.tensors), None)


def views(trainer: Trainer, manifest: Manifest, declared: Conventions) -> Viewed:
    for setting, effect in _NOT_MODELLED.items():
        if trainer.config.get(setting) or setting in trainer.origin.settings_on:
            raise SnapshotError(
                f"the trainer uses Megatron's {setting}, which is not supported: with it, {effect}. "
                "Export the weights to Hugging Face's layout, and give those"
            )
    viewer, by_name = _Viewer(trainer, manifest, declared), dict[str, View]()
    for stored in trainer.tensors:
        if (match := _OWN.fullmatch(stored)) and not stored.endswith("_extra_state"):
            for name, view in viewer.views_of(stored, match["path"]):
                if (other := by_name.setdefault(name, view)) != view:
                    raise SnapshotError(f"the trainer has {name} twice: as {other} and as {view}")
    return Viewed(by_name, tuple(viewer.notices.values()))


class _Viewer:
    def __init__(self, trainer: Trainer, manifest: Manifest, declared: Conventions) -> None:
        self.trainer, self.manifest, self.declared = trainer, manifest, declared
        self.notices: dict[str, str] = {}  # one of each kind
        asked = (
            manifest.traces[0].fed
            if manifest.traces
            else (names_in(one)[0] for one in manifest.mapping.values() if one)
        )
        self.modules = {module for name in asked for module in declared.trainer_name(name).split(".")}
        self.renames = {
            old: new for key in _FAMILY_NAMES.keys() & self.modules for old, new in _FAMILY_NAMES[key].items()
        }

    def views_of(self, stored: str, path: str) -> Iterator[tuple[str, View]]:
        if (shape := self.trainer.tensors[stored].shape) is None:
            raise SnapshotError(
                f"the full shape of the trainer's {stored} is not known. Give Megatron's model, its "
                "sharded_state_dict() or its distributed checkpoint"
            )
        template, axes = self._template(stored, path)
        if len(shape) <= axes:
            raise SnapshotError(f"the trainer's {stored} is {list(shape)}, which has too few axes")
        for name, rows in self._parts(stored, template, shape[axes:]):
            name = _replaced(name, self.renames)
            for index in product(*map(range, shape[:axes])):
                yield name.replace("\0", "%d") % index if index else name, View(stored, index, rows)

    def _template(self, stored: str, path: str) -> tuple[str, int]:
        """The name, with a null character for each index that is a leading axis; and the number of those."""
        if not (layer := _LAYER.fullmatch(path)):
            name = _replaced(path, _OUTSIDE_LAYERS)
            return (f"model.{path}" if name == path else name), 0
        number, rest = layer["id"] or "\0", layer["rest"]
        if layer["stack"] == "mtp":  # a checkpoint has the draft as the layers after the last
            number = str(self._count("num_hidden_layers") + int(layer["id"] or 0))
        if expert := _EXPERT.fullmatch(rest):
            expert_number = expert["id"] or expert["last_id"] or "\0"
            rest = f"mlp.experts.{expert_number}.{expert['rest']}"
        elif rest in ("mlp.experts.weight1", "mlp.experts.weight2"):
            raise SnapshotError(f"{stored} stores its experts flattened. Give the model, or its sharded_state_dict()")
        name = f"model.layers.{number}.{_replaced(rest, _IN_LAYERS)}"
        return name, name.count("\0")

    def _parts(self, stored: str, name: str, shape: Shape) -> Sequence[tuple[str, Rows | None]]:
        """The tensors that one layer's or one expert's tensor holds, with their rows."""
        if qkv := _QKV.fullmatch(name):
            fused = f"{qkv['attention']}.qkv_proj.{qkv['kind']}"
            if not self.manifest.traces:  # a parameter spec regroups it
                return [(fused, None)]
            return self._sections(fused, ("q_proj", "k_proj", "v_proj"), self._qkv_rows(stored, shape))
        if mlp := _MLP_INPUT.fullmatch(name):
            is_gated = "gate_proj" in self.modules or "up_proj" not in self.modules
            if mlp["half"] or not is_gated:
                return [(f"{mlp['mlp']}.{'gate' if mlp['half'] == '_w' else 'up'}_proj.{mlp['kind']}", None)]
            rows = _section_rows(stored, shape, (1, 1), self._gate_up_shards(stored, ".layers.\0" in name))
            return self._sections(f"{mlp['mlp']}.gate_up_proj.{mlp['kind']}", ("gate_proj", "up_proj"), rows)
        if name.startswith(("model.embed_tokens.", "lm_head.")):
            return [(name, self._vocabulary_rows(stored, shape))]
        return [(name, None)]

    def _sections(self, fused: str, modules: Sequence[str], rows: list[Rows]) -> Sequence[tuple[str, Rows]]:
        parent, module, kind = fused.rsplit(".", 2)
        if self.manifest.traces and module in self.modules:  # as in Phi-3's checkpoint
            return [(fused, sum(rows, ()))]
        return [(f"{parent}.{module}.{kind}", own) for module, own in zip(modules, rows, strict=True)]

    def _qkv_rows(self, stored: str, shape: Shape) -> list[Rows]:
        heads = self._count("num_attention_heads")
        kv_heads = self.manifest.config_field("num_key_value_heads") or heads
        groups = 1 if self.declared.qkv_order == "blocks" else kv_heads
        return _section_rows(stored, shape, (heads // kv_heads, 1, 1), groups)

    def _gate_up_shards(self, stored: str, is_stacked: bool) -> int:
        """Each rank holds its own gate and up. Only a sharded state dict puts all of gate first, or stacks layers."""
        if self.trainer.origin.placed_by_megatron:
            return 1
        if self.declared.fused_shards is None and not is_stacked:
            raise SnapshotError(
                f"the order of gate and up in the trainer's {stored} is unknown: if it was concatenated from "
                "tensor-parallel ranks, they alternate rank by rank. Give Megatron's model, its sharded_state_dict() "
                "or its distributed checkpoint. Or declare fused_shards in [tool.snapshot.trainer]: the number of "
                "ranks that were concatenated, or 1 if all of gate comes first. It applies to every linear_fc1, so "
                "it does not suit a model whose experts were split over fewer ranks than its other MLPs"
            )
        return self.declared.fused_shards or 1

    def _vocabulary_rows(self, stored: str, shape: Shape) -> Rows | None:
        """Without Megatron's padding. Rows that no such padding explains are kept, and show as a shape mismatch."""
        size, ranks = self.manifest.config_field("vocab_size"), self.trainer.tensors[stored].shard_count(0)
        if type(size) is not int or not shape or shape[0] <= size:
            return None
        multiples = (count << power for count in (1, ranks) for power in range(_LARGEST_VOCABULARY_MULTIPLE + 1))
        if not any(shape[0] == size + -size % multiple for multiple in multiples):
            return None
        self.notices["padding"] = f"the trainer's vocabulary of {shape[0]} was assumed to be padded from {size}"
        return ((0, size),)

    def _count(self, field: str) -> int:
        count = self.manifest.config_field(field)
        if type(count) is not int or count < 1:
            raise SnapshotError(f"to read Megatron's tensors, the rollout model's config must state {field}")
        return count


def _section_rows(stored: str, shape: Shape, shares: Sequence[int], groups: int) -> list[Rows]:
    """The rows of each section of a fused tensor, each of whose groups has its share of every section."""
    unit, remainder = divmod(shape[0] if shape else 0, groups * sum(shares))
    if remainder or not unit:
        raise SnapshotError(
            f"the trainer's {stored} has {list(shape)} for each layer, whose rows do not make {groups} group(s) of "
            f"{' : '.join(map(str, shares))}. The two sides may have different configs, or it is one rank's shard"
        )
    starts = range(0, shape[0], unit * sum(shares))
    return [
        tuple((start + (end - share) * unit, start + end * unit) for start in starts)
        for share, end in zip(shares, accumulate(shares), strict=True)
    ]


def _replaced(name: str, renames: dict[str, str]) -> str:
    for old, new in renames.items():
        name = name.replace(old, new)
    return name
