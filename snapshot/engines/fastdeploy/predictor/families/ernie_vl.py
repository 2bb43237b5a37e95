"""ERNIE-4.5-VL: text experts and image experts side by side, a vision tower, and a resampler."""

from __future__ import annotations

from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.engines.fastdeploy.predictor import blocks
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS, MAX_LAYERS, Config
from snapshot.engines.fastdeploy.predictor.families.ernie import shared_expert_count
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.fastdeploy.predictor.names import Names, complete, expert_lists, limit_experts
from snapshot.engines.fastdeploy.predictor.vision import Tower


class _Modality(NamedTuple):
    name: str
    experts: int
    width: int
    start: int
    end: int  # the model includes this layer, the mapping does not


def tensors(layout: Layout) -> None:
    text, image = _modalities(layout)
    for index, layer in blocks.decoder(layout, "ernie"):
        blocks.attention(layout, layer)
        if min(text.start, image.start) <= index <= max(text.end, image.end):
            _moe(layout, f"{layer}.mlp", index, text, image)
        else:
            blocks.mlp(layout, f"{layer}.mlp")
    _tower(Tower(layout, "vision_model"))
    _resampler(Tower(layout, "resampler_model"), layout)


def mapping(layout: Layout) -> Names:
    text, image = _modalities(layout)
    # The trainer numbers its experts rank by rank: a run of text experts, then a run of image experts.
    degree = layout.options.trainer_degree or layout.size
    run = text.experts // degree
    if run == 0:
        raise SnapshotError(f"trainer_degree is {degree}, but there are only {text.experts} text experts to share")
    if text.experts % degree or text.experts != image.experts:
        layout.note(
            "FastDeploy's expert lists may not fit the stacks: they are meant for as many text as image experts, "
            f"in a number that trainer_degree ({degree}) divides."
        )
    limit_experts(max(text.end, image.end), text.experts + image.experts)
    renamed: Names = {}
    for turn, (modality, router) in enumerate(((text, "gate.weight"), (image, "gate.weight_1"))):
        ids = [expert for expert in range(text.experts + image.experts) if expert // run % 2 == turn]
        for index in range(modality.start, modality.end):  # even past the last layer
            mlp = f"ernie.layers.{index}.mlp"
            renamed[f"{mlp}.{modality.name}.gate.weight"] = f"{mlp}.{router}"
            renamed |= expert_lists(f"{mlp}.{modality.name}", mlp, ids)
            if layout.config.flag("moe_use_aux_free", False):
                renamed[f"{mlp}.gate_correction_bias"] = f"{mlp}.moe_statics.e_score_correction_bias"
    return complete(layout.roles, "ernie", renamed)


def _modalities(layout: Layout) -> list[_Modality]:
    config = layout.config
    names = ("text_fused_moe", "image_fused_moe")
    experts, widths = config.pair("moe_num_experts", most=MAX_EXPERTS), config.pair("moe_intermediate_size")
    starts = _layer_indices(config, "moe_layer_start_index", 0)
    open_ended = config.get("moe_layer_end_index") is None
    ends = (layout.layers,) * 2 if open_ended else _layer_indices(config, "moe_layer_end_index")
    if any(start > end for start, end in zip(starts, ends, strict=True)):
        raise config.wrong("moe_layer_start_index", 'at most "moe_layer_end_index"')
    return [_Modality(*fields) for fields in zip(names, experts, widths, starts, ends, strict=True)]


def _layer_indices(config: Config, name: str, default: int | None = None) -> tuple[int, int]:
    if isinstance(config.get(name), list | tuple):
        return config.pair(name, least=0, most=MAX_LAYERS)
    both = config.integer(name, default, least=0, most=MAX_LAYERS)
    return both, both


def _moe(layout: Layout, mlp: str, index: int, text: _Modality, image: _Modality) -> None:
    for modality in (text, image):
        prefix = f"{mlp}.{modality.name}"
        if modality.start <= index <= modality.end:
            layout.add(f"{prefix}.gate.weight", blocks.router(layout, modality.experts))  # [in, out] in any format
            blocks.routed_experts(layout, prefix, modality.experts, modality.width)
        else:
            blocks.mlp(layout, prefix)
    blocks.shared_experts(layout, mlp, shared_expert_count(layout.config), text.width)
    if layout.config.flag("moe_use_aux_free", False):
        layout.add(f"{mlp}.gate_correction_bias", blocks.correction_bias(text.experts, rows=2))


def _tower(tower: Tower) -> None:
    config = tower.config
    width = config.integer("embed_dim")
    if config.integer("hidden_size") != width:
        raise config.wrong("hidden_size", f'the same as "embed_dim", {width}')
    inner = int(width * config.number("mlp_ratio"))
    pixels = config.integer("in_channels") * config.integer("patch_size") ** 2
    tower.linear("patch_embed.proj", pixels, width, bias=False)
    for mlp in tower.blocks(width, tower.layer_norm):
        tower.column(f"{mlp}.fc1", width, inner)
        tower.row(f"{mlp}.fc2", inner, width)
    tower.layer_norm("ln", width)


def _resampler(resampler: Tower, layout: Layout) -> None:
    width = resampler.config.integer("hidden_size") * layout.config.integer("spatial_conv_size") ** 2
    resampler.row("spatial_linear.0", width, width)
    resampler.linear("temporal_linear.0", width * layout.config.integer("temporal_conv_size"), width)
    for stage in ("spatial_linear", "temporal_linear"):
        resampler.linear(f"{stage}.2", width, width)
        resampler.layer_norm(f"{stage}.3", width)
    resampler.linear("mlp", width, layout.hidden)
    resampler.rms_norm("after_norm", layout.hidden)
