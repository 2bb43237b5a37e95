"""PaddleFleet's models, which PaddleFormers 1.2 builds by default.

This follows the source of both libraries: each family's `_gen_aoa_config`, and PaddleFleet's `GroupedMLPExpert`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Conventions
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.views import View, Viewed

_TELLTALE = re.compile(
    r"\.(embedding\.embed_tokens|self_attn\.q_layernorm|grouped_gemm_experts|vision_model\.decoder"
    r"|layers\.[0-9]+\.transformer_layer)\."
)
_LAYER = re.compile(r"(?<!decoder\.)\blayers\.([0-9]+)\.(?:self_attn|input_layernorm)\.")
_GROUPED_EXPERTS = re.compile(r"(?P<mlp>.*)\.grouped_gemm_experts\.weight(?P<which>[12])")
_TOWER = r"(?:model\.)?vision_model\."
_BLOCK = _TOWER + r"decoder\.layers\.([0-9]+)\."
# The first that matches applies.
_RENAMES = [
    (re.compile(old), new)
    for old, new in {
        r"\bembedding\.embed_tokens\.": "embed_tokens.",
        r"\.(?:transformer_layer\.)?self_attn\.([qk])_layernorm\.": r".self_attn.\1_norm.",
        r"\.transformer_layer\.": ".",  # the block of a draft (MTP) layer
        r"(\blayers\.[0-9]+)\.norm\.": r"\1.shared_head.norm.",
        _BLOCK + r"input_layernorm\.": r"visual.blocks.\1.norm1.",
        _BLOCK + r"post_attention_layernorm\.": r"visual.blocks.\1.norm2.",
        _BLOCK + r"self_attn\.qkv_proj\.": r"visual.blocks.\1.attn.qkv.",
        _BLOCK + r"self_attn\.o_proj\.": r"visual.blocks.\1.attn.proj.",
        _BLOCK + r"mlp\.up_gate_proj\.": r"visual.blocks.\1.mlp.linear_fc1.",
        _BLOCK + r"mlp\.down_proj\.": r"visual.blocks.\1.mlp.linear_fc2.",
        _TOWER + r"(?:decoder\.(?=merger|deepstack)|(?=patch_embed|pos_embed))": "visual.",
    }.items()
]


def telltale(trainer: Trainer) -> str | None:
    """A stage in the middle of a pipeline may have none. It is then laid out as PaddleFormers' own models are."""
    if trainer.origin.framework == "torch":
        return None
    name = next(filter(_TELLTALE.search, trainer.tensors), None)
    if name is None and _stated_first_layer(trainer):
        return next(filter(_LAYER.search, trainer.tensors))
    return name


def first_layer(trainer: Trainer, manifest: Manifest) -> int:
    """Empty layers at the head of the pipeline take the first numbers. Without a config, all layers must show it."""
    layers = _layers(trainer)
    if "num_empty_layers_add_in_head" not in trainer.config and len(layers) == manifest.config_field(
        "num_hidden_layers"
    ):
        return min(layers) if max(layers) - min(layers) + 1 == len(layers) else 0
    return _stated_first_layer(trainer)


def _stated_first_layer(trainer: Trainer) -> int:
    """PaddleFormers' own models have the setting too, and ignore it."""
    count = trainer.config.get("num_empty_layers_add_in_head")
    return count if type(count) is int and 0 < count <= min(_layers(trainer), default=0) else 0


def _layers(trainer: Trainer) -> set[int]:
    """Without a draft's."""
    drafts = {name.rpartition(".enorm.")[0] for name in trainer.tensors if ".enorm." in name}
    matches = filter(None, map(_LAYER.search, trainer.tensors))
    return {int(match[1]) for match in matches if match.string[: match.end(1)] not in drafts}


def views(trainer: Trainer, manifest: Manifest, declared: Conventions) -> Viewed:
    by_name: dict[str, View] = {}
    for stored in trainer.tensors:
        name = next((old.sub(new, stored) for old, new in _RENAMES if old.search(stored)), stored)
        experts = _GROUPED_EXPERTS.fullmatch(name)
        if experts and (each := dict(_flattened_experts(trainer, manifest, stored, experts))):
            by_name |= each
        elif name != stored:
            by_name[name] = View(stored)
    return Viewed(by_name)


def _flattened_experts(
    trainer: Trainer, manifest: Manifest, stored: str, match: re.Match[str]
) -> Iterator[tuple[str, View]]:
    """`sharded_state_dict()` lays the experts' matrices one below the other. A model's stack needs no view."""
    hidden, width = (manifest.config_field(field) for field in ("hidden_size", "moe_intermediate_size"))
    shape = trainer.tensors[stored].shape or ()
    first, second = (trainer.tensors.get(f"{stored[:-1]}{which}") for which in "12")
    if first and second and ((first.shape or ())[-1:], (second.shape or ())[-1:]) == ((hidden,), (width,)):
        raise SnapshotError(
            f"the trainer's {stored} is [out, in], as under using_sonic_moe. Some versions of PaddleFleet interleave "
            "gate and up there and some do not, and the tensor does not show which. Give the experts as [in, out]"
        )
    if len(shape) == 4:
        raise SnapshotError(
            f"the trainer's {stored} is {list(shape)}, as under the allgather token dispatcher, which is not supported"
        )
    module, rows = ("up_gate_proj", hidden) if match["which"] == "1" else ("down_proj", width)
    if len(shape) == 2 and type(rows) is int and rows > 0 and shape[0] % rows == 0:
        for expert, start in enumerate(range(0, shape[0], rows)):
            yield f"{match['mlp']}.experts.{expert}.{module}.weight", View(stored, rows=((start, start + rows),))
