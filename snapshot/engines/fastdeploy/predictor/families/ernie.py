"""ERNIE-4.5-MoE."""

from __future__ import annotations

from snapshot.engines.fastdeploy.predictor import blocks
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS, Config
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.fastdeploy.predictor.names import Names, complete, moe_names


def tensors(layout: Layout) -> None:
    config = layout.config
    experts, moe_layers = _experts(config), _moe_layers(layout)
    for index, layer in blocks.decoder(layout, "ernie"):
        blocks.attention(layout, layer)
        mlp = f"{layer}.mlp"
        if index not in moe_layers:
            blocks.mlp(layout, mlp)
            continue
        width = config.integer("moe_intermediate_size")
        layout.add_matrix(f"{mlp}.gate.weight", blocks.router(layout, experts))
        blocks.routed_experts(layout, mlp, experts, width)
        blocks.shared_experts(layout, mlp, shared_expert_count(config), width)
        if config.flag("moe_use_aux_free", False):
            layout.add(f"{mlp}.experts.gate_correction_bias", blocks.correction_bias(experts))


def mapping(layout: Layout) -> Names:
    aux_free = layout.config.flag("moe_use_aux_free", False)
    renamed = moe_names("ernie", _moe_layers(layout), _experts(layout.config), moe_statics=aux_free)
    return complete(layout.roles, "ernie", renamed)


def shared_expert_count(config: Config) -> int:
    """FastDeploy falls back on the other spelling only for an explicit null."""
    if "moe_num_shared_experts" in config and config.get("moe_num_shared_experts") is None:
        return config.integer("n_shared_experts", least=0, most=MAX_EXPERTS)
    return config.integer("moe_num_shared_experts", 0, least=0, most=MAX_EXPERTS)


def _experts(config: Config) -> int:
    spellings = ("moe_num_experts", "num_experts", "n_routed_experts")
    name = next((name for name in spellings if config.get(name) is not None), spellings[0])
    return config.integer(name, most=MAX_EXPERTS)


def _moe_layers(layout: Layout) -> range:
    """FastDeploy reads neither moe_layer_end_index nor moe_layer_interval for this family."""
    return range(layout.config.integer("moe_layer_start_index", 0, least=0), layout.layers)
