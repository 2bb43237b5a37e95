"""Qwen2, Qwen3 and Qwen3-MoE, each alone or with a vision tower."""

from __future__ import annotations

from functools import partial

from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS
from snapshot.engines.fastdeploy.predictor.layout import Family, Layout, Loader, Tower


def _qwen2(layout: Layout, root: str = "qwen2") -> None:
    for _, layer in layout.decoder(root):
        layout.attention(layer, bias=True, square=True)
        _dense_mlp(layout, f"{layer}.mlp")


def _qwen3(layout: Layout) -> None:
    for _, layer in layout.decoder("model"):
        layout.attention(layer, qk_norm=True)
        _dense_mlp(layout, f"{layer}.mlp")


def _dense_mlp(layout: Layout, mlp: str) -> None:
    layout.mlp(mlp)
    layout.rules[f"{mlp}.up_gate_proj.weight"] = f"{mlp}.gate_up_fused_proj.weight"


def _qwen3_moe(layout: Layout) -> None:
    config = layout.config
    experts, step = config.integer("num_experts", least=0, most=MAX_EXPERTS), config.integer("decoder_sparse_step")
    dense = set(config.layer_indices("mlp_only_layers") if "mlp_only_layers" in config else ())
    for index, layer in layout.decoder("model"):
        layout.attention(layer, qk_norm=True)
        mlp = f"{layer}.mlp"
        if experts and index not in dense and (index + 1) % step == 0:
            layout.add_matrix(f"{mlp}.gate.weight", layout.router(experts))
            layout.routed_experts(mlp, experts, config.integer("moe_intermediate_size"))
        else:
            layout.mlp(mlp)
        # Dense layers get these rules too, and the model has no correction bias: neither has a tensor behind it.
        layout.map_moe(mlp, experts, moe_statics=config.flag("moe_use_aux_free", False))


def _qwen2_5_vl(layout: Layout) -> None:
    _qwen2(layout, "model")
    tower = Tower(layout, "visual")
    width, inner = tower.config.integer("hidden_size"), tower.config.integer("intermediate_size")
    _patches(tower, width, tower.config.integer("in_chans"))
    layout.layer_names["visual.blocks."] = "visual.block."
    unfused = any(key.endswith(".mlp.gate_proj.bias") for key in layout.captured)  # FastDeploy before 2026
    for mlp in tower.blocks(width, tower.rms_norm):
        if unfused:
            tower.column(f"{mlp}.gate_proj", width, inner)
            tower.column(f"{mlp}.up_proj", width, inner)
            tower.row(f"{mlp}.down_proj", inner, width)
        else:
            tower.fused_mlp(mlp, width, inner)
    merged = 4 * width  # FastDeploy does not pass spatial_merge_size to this merger
    tower.rms_norm("merger.ln_q", width)
    tower.linear("merger.mlp.0", merged, merged)
    tower.linear("merger.mlp.2", merged, tower.config.integer("out_hidden_size"))


def _qwen3_vl(layout: Layout) -> None:
    _qwen3(layout)
    _qwen3_tower(Tower(layout, "visual"))


def _qwen3_vl_moe(layout: Layout) -> None:
    _qwen3_moe(layout)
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
    deepstack = len(config.layer_indices("deepstack_visual_indexes"))
    # A deepstack merger normalizes after it has merged patches, the last merger before.
    norm_widths = {"merger": width} | {f"deepstack_merger_list.{index}": merged for index in range(deepstack)}
    for merger, norm_width in norm_widths.items():
        tower.layer_norm(f"{merger}.norm", norm_width)
        tower.column(f"{merger}.linear_fc1", merged, merged)
        tower.row(f"{merger}.linear_fc2", merged, config.integer("out_hidden_size"))


def _patches(tower: Tower, width: int, channels: int) -> None:
    frames, side = tower.config.integer("temporal_patch_size"), tower.config.integer("patch_size")
    tower.tensor("patch_embed.proj.weight", width, channels, frames, side, side)


_EXPERTS = (("num_experts", "num_local_experts"),)
_CHANNELS = (("vision_config.in_chans", "in_channels"),)
_QWEN2 = Loader(r"(model|qwen2)\.", paddle_text_root=r"qwen2\.")
_QWEN3_VL = Loader(r"model\.(language_model\.)?", r"(model\.)?")
_moe_family = partial(Family, spellings=_EXPERTS, run_fields=("num_experts_per_tok",))
FAMILIES = {
    "Qwen2ForCausalLM": Family(_qwen2, loader=_QWEN2),
    "Qwen2_5_VLForConditionalGeneration": Family(_qwen2_5_vl, spellings=_CHANNELS),
    "Qwen3ForCausalLM": Family(_qwen3),
    "Qwen3MoeForCausalLM": _moe_family(_qwen3_moe, loader=Loader(copies_tied_head=False)),
    "Qwen3VLForConditionalGeneration": Family(_qwen3_vl, has_baseline=True, loader=_QWEN3_VL),
    "Qwen3VLMoeForConditionalGeneration": _moe_family(_qwen3_vl_moe, loader=_QWEN3_VL._replace(stacked_experts=True)),
}
