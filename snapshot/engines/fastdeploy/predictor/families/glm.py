"""GLM-4.5, and its draft layer for multi-token prediction (MTP)."""

from __future__ import annotations

from dataclasses import replace

from snapshot.core.errors import SnapshotError
from snapshot.core.specs import ParameterSpec
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS
from snapshot.engines.fastdeploy.predictor.layout import Family, Layout, Loader, Names, complete, moe_names, unchanged

_BIAS = "gate.e_score_correction_bias"
_BIAS_ALIAS = "experts.gate_correction_bias"
_DRAFT_MODULES = ("eh_proj", "enorm", "hnorm", "shared_head", "mtp_block")
_DRAFT_NAMES = ("eh_proj.weight", "enorm.weight", "hnorm.weight", "shared_head.head.weight", "shared_head.norm.weight")


def _tensors(layout: Layout) -> None:
    moe_layers = _moe_layers(layout)
    for index, layer in layout.decoder("model"):
        _layer(layout, layer, moe=index in moe_layers)
    if layout.options.mtp:
        _draft(layout, "model.layers.0")  # the draft model's keys are merged in with no prefix


def _mapping(layout: Layout) -> Names:
    renamed = _moe_names(layout, _moe_layers(layout))
    if layout.options.mtp:
        # The draft's rules are written for layer 1, whatever the model's depth, though its tensors are in layer 0.
        renamed |= _moe_names(layout, range(1, 2)) | unchanged("model.layers.1", *_DRAFT_NAMES)
    return complete((key for key in layout.specs if not key.endswith(_BIAS_ALIAS)), "model", renamed)


def _layer(layout: Layout, layer: str, *, moe: bool) -> None:
    config, mlp = layout.config, f"{layer}.mlp"
    layout.attention(layer, bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))
    if not moe:
        layout.mlp(mlp)
        return
    experts, width = _experts(layout), config.integer("moe_intermediate_size")
    layout.add_matrix(f"{mlp}.gate.weight", replace(layout.router(experts), trainer_out_in=True))
    layout.correction_bias(f"{mlp}.{_BIAS_ALIAS}", experts)
    layout.correction_bias(f"{mlp}.{_BIAS}", experts, same_as=f"{mlp}.{_BIAS_ALIAS}")
    layout.routed_experts(mlp, experts, width)
    layout.shared_experts(mlp, config.integer("n_shared_experts", least=0, most=MAX_EXPERTS), width)


def _draft(layout: Layout, layer: str) -> None:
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
    _layer(layout, f"{layer}.mtp_block", moe=True)


def _moe_names(layout: Layout, layers: range) -> Names:
    names = moe_names("model", layers, _experts(layout))
    for index in layers:
        names |= unchanged(f"model.layers.{index}.mlp", _BIAS)
    return names


def _experts(layout: Layout) -> int:
    return layout.config.integer("n_routed_experts", most=MAX_EXPERTS)


def _moe_layers(layout: Layout) -> range:
    return range(layout.config.integer("first_k_dense_replace", least=0), layout.layers)


_GLM = Family(
    _tensors,
    _mapping,
    has_baseline=True,
    twins=((_BIAS_ALIAS, _BIAS),),
    draft_modules=_DRAFT_MODULES,
    loader=Loader(copies_tied_head=False),
    run_fields=("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor"),
    first_moe_layer="first_k_dense_replace",
    whole_shared_experts=True,
)
FAMILIES = {"Glm4MoeForCausalLM": _GLM}
