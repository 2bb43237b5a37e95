"""Qwen2, Qwen3 and Qwen3-MoE."""

from __future__ import annotations

from snapshot.engines.fastdeploy.predictor import blocks
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.fastdeploy.predictor.names import Names, complete, moe_names


def qwen2(layout: Layout, root: str = "qwen2") -> None:
    for _, layer in blocks.decoder(layout, root):
        blocks.attention(layout, layer, bias=True, square=True)
        blocks.mlp(layout, f"{layer}.mlp")


def qwen3(layout: Layout) -> None:
    for _, layer in blocks.decoder(layout, "model"):
        blocks.attention(layout, layer, qk_norm=True)
        blocks.mlp(layout, f"{layer}.mlp")


def qwen3_moe(layout: Layout) -> None:
    config = layout.config
    experts, step = _experts(layout), config.integer("decoder_sparse_step")
    dense = set(config.integers("mlp_only_layers") if "mlp_only_layers" in config else ())
    for index, layer in blocks.decoder(layout, "model"):
        blocks.attention(layout, layer, qk_norm=True)
        if experts and index not in dense and (index + 1) % step == 0:
            layout.add_matrix(f"{layer}.mlp.gate.weight", blocks.router(layout, experts))
            blocks.routed_experts(layout, f"{layer}.mlp", experts, config.integer("moe_intermediate_size"))
        else:
            blocks.mlp(layout, f"{layer}.mlp")


def dense_mapping(layout: Layout, root: str = "model") -> Names:
    mlps = (f"{root}.layers.{index}.mlp" for index in range(layout.layers))
    renamed: Names = {f"{mlp}.up_gate_proj.weight": f"{mlp}.gate_up_fused_proj.weight" for mlp in mlps}
    return complete(layout.roles, root, renamed)


def qwen2_mapping(layout: Layout) -> Names:
    return dense_mapping(layout, "qwen2")


def moe_mapping(layout: Layout) -> Names:
    # Dense layers get these entries too, and the model has no correction bias: neither has a tensor behind it.
    aux_free = layout.config.flag("moe_use_aux_free", False)
    renamed = moe_names("model", range(layout.layers), _experts(layout), moe_statics=aux_free)
    return complete(layout.roles, "model", renamed)


def _experts(layout: Layout) -> int:
    return layout.config.integer("num_experts", least=0, most=MAX_EXPERTS)
