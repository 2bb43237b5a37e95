"""Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE: a Qwen language model and a vision tower."""

from __future__ import annotations

from snapshot.engines.fastdeploy.predictor.config import MAX_LAYERS
from snapshot.engines.fastdeploy.predictor.families import qwen
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.fastdeploy.predictor.vision import Tower


def qwen2_5_vl(layout: Layout) -> None:
    qwen.qwen2(layout, "model")
    tower = Tower(layout, "visual")
    width, inner = tower.config.integer("hidden_size"), tower.config.integer("intermediate_size")
    _patches(tower, width, tower.config.integer("in_chans"))
    for mlp in tower.blocks(width, tower.rms_norm):
        tower.column(f"{mlp}.gate_proj", width, inner)
        tower.column(f"{mlp}.up_proj", width, inner)
        tower.row(f"{mlp}.down_proj", inner, width)
    merged = 4 * width  # FastDeploy does not pass spatial_merge_size to this merger
    tower.rms_norm("merger.ln_q", width)
    tower.linear("merger.mlp.0", merged, merged)
    tower.linear("merger.mlp.2", merged, tower.config.integer("out_hidden_size"))


def qwen3_vl(layout: Layout) -> None:
    qwen.qwen3(layout)
    _qwen3_tower(Tower(layout, "visual"))


def qwen3_vl_moe(layout: Layout) -> None:
    qwen.qwen3_moe(layout)
    _qwen3_tower(Tower(layout, "visual"))


def _qwen3_tower(tower: Tower) -> None:
    config = tower.config
    width, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    _patches(tower, width, config.integer("in_channels"))
    tower.tensor("patch_embed.proj.bias", width)
    tower.tensor("pos_embed.weight", config.integer("num_position_embeddings"), width)
    for mlp in tower.blocks(width, tower.layer_norm):
        tower.column(f"{mlp}.linear_fc1", width, inner)
        tower.row(f"{mlp}.linear_fc2", inner, width)
    merged = width * config.integer("spatial_merge_size") ** 2
    deepstack = len(config.integers("deepstack_visual_indexes"))
    if deepstack > MAX_LAYERS:
        raise config.wrong("deepstack_visual_indexes", f"a list of at most {MAX_LAYERS:,} blocks")
    # A deepstack merger normalizes after it has merged patches, the last merger before.
    norm_widths = {"merger": width} | {f"deepstack_merger_list.{index}": merged for index in range(deepstack)}
    for merger, norm_width in norm_widths.items():
        tower.layer_norm(f"{merger}.norm", norm_width)
        tower.column(f"{merger}.linear_fc1", merged, merged)
        tower.row(f"{merger}.linear_fc2", merged, config.integer("out_hidden_size"))


def _patches(tower: Tower, width: int, channels: int) -> None:
    frames, side = tower.config.integer("temporal_patch_size"), tower.config.integer("patch_size")
    tower.tensor("patch_embed.proj.weight", width, channels, frames, side, side)
