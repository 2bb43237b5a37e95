"""GLM-4.5, and its draft layer for multi-token prediction (MTP)."""

from __future__ import annotations

from dataclasses import replace

from snapshot.core.errors import SnapshotError
from snapshot.core.specs import ParameterSpec
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS
from snapshot.engines.fastdeploy.predictor.layout import Family, Layout, Loader

_BIAS = "gate.e_score_correction_bias"
_BIAS_ALIAS = "experts.gate_correction_bias"
_DRAFT_MODULES = ("eh_proj", "enorm", "hnorm", "shared_head", "mtp_block")
_DRAFT_NAMES = ("eh_proj.weight", "enorm.weight", "hnorm.weight", "shared_head.head.weight", "shared_head.norm.weight")


def _glm(layout: Layout) -> None:
    experts = layout.config.integer("n_routed_experts", most=MAX_EXPERTS)
    first_moe_layer = layout.config.integer("first_k_dense_replace", least=0)
    for index, layer in layout.decoder("model"):
        _layer(layout, layer, experts, moe=index >= first_moe_layer)
        if index >= first_moe_layer:
            _map_moe(layout, layer, experts)
    if layout.options.mtp:
        _draft(layout, "model.layers.0", experts)  # the draft model's keys are merged in with no prefix


def _layer(layout: Layout, layer: str, experts: int, *, moe: bool) -> None:
    config, mlp = layout.config, f"{layer}.mlp"
    layout.attention(layer, bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))
    if not moe:
        layout.mlp(mlp)
        return
    width = config.integer("moe_intermediate_size")
    layout.add_matrix(f"{mlp}.gate.weight", replace(layout.router(experts), trainer_out_in=True))
    layout.correction_bias(f"{mlp}.{_BIAS_ALIAS}", experts)
    layout.correction_bias(f"{mlp}.{_BIAS}", experts, same_as=f"{mlp}.{_BIAS_ALIAS}")
    layout.routed_experts(mlp, experts, width)
    layout.shared_experts(mlp, config.integer("n_shared_experts", least=0, most=MAX_EXPERTS), width)


def _draft(layout: Layout, layer: str, experts: int) -> None:
    field, options = "num_nextn_predict_layers", layout.options
    asked = options.num_nextn_predict_layers
    default = int(options.enable_speculative_decoding) if asked is None else asked
    count = layout.config.integer(field, default, least=0)  # the config overrides the setting
    if count != 1:
        source = "config.json" if field in layout.config else "settings"
        raise SnapshotError(f'{source}: "{field}" is {count}, but FastDeploy builds an MTP draft only when it is 1')
    layout.notes.append(
        "The MTP draft follows upstream's baseline; some FastDeploy versions add a shared_head.head to it."
    )
    for name in ("enorm", "hnorm", "shared_head.norm"):
        layout.norm(f"{layer}.{name}")
    # This is one of Paddle's parallel layers, so it is split over fleet's group, which is every rank.
    projection = ParameterSpec(
        "linear", (2 * layout.hidden, layout.hidden), split_axis=1, split_replicas=layout.replicas
    )
    layout.add(f"{layer}.eh_proj.linear.weight", projection)
    layout.layer_names[".mtp_block."] = "."
    _layer(layout, f"{layer}.mtp_block", experts, moe=True)
    # The draft's rules are written for layer 1, whatever the model's depth, though its tensors are in layer 0.
    _map_moe(layout, "model.layers.1", experts)
    layout.map_unchanged("model.layers.1", *_DRAFT_NAMES)


def _map_moe(layout: Layout, layer: str, experts: int) -> None:
    layout.map_moe(f"{layer}.mlp", experts)
    layout.map_unchanged(f"{layer}.mlp", _BIAS)


_GLM = Family(
    _glm,
    has_baseline=True,
    aliases=((_BIAS_ALIAS, _BIAS),),
    draft_modules=_DRAFT_MODULES,
    loader=Loader(copies_tied_head=False),
    run_fields=("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor"),
    first_moe_layer="first_k_dense_replace",
    whole_shared_experts=True,
)
FAMILIES = {"Glm4MoeForCausalLM": _GLM}
