"""ERNIE-4.5-MoE, and ERNIE-4.5-VL: text experts and image experts side by side, a vision tower and a resampler."""

from __future__ import annotations

from functools import partial
from typing import Annotated, NamedTuple

from msgspec import Meta

from snapshot.core.errors import SnapshotError
from snapshot.engines.fastdeploy.predictor.config import (
    EXPERT_COUNT_FIELDS,
    MAX_EXPERTS,
    MAX_LAYERS,
    MAX_LENGTH,
    Config,
)
from snapshot.engines.fastdeploy.predictor.layout import Family, Layout, Loader, Tower, limit_experts

# FastDeploy serves these, but has no RL class for them.
WITHOUT_RL_CLASS = ("Ernie4_5_ForCausalLM", "Ernie4_5ForCausalLM")


def _ernie(layout: Layout) -> None:
    config = layout.config
    count_field = next((name for name in EXPERT_COUNT_FIELDS if config.get(name) is not None), "moe_num_experts")
    experts, aux_free = config.integer(count_field, most=MAX_EXPERTS), _has_correction_biases(layout)
    # FastDeploy reads neither moe_layer_end_index nor moe_layer_interval for this family.
    first_moe_layer = config.integer("moe_layer_start_index", 0, least=0)
    for index, layer in layout.decoder("ernie"):
        layout.attention(layer)
        mlp = f"{layer}.mlp"
        if index < first_moe_layer:
            layout.mlp(mlp)
            continue
        width = config.integer("moe_intermediate_size")
        layout.add_matrix(f"{mlp}.gate.weight", layout.router(experts, always_float32=True))
        layout.routed_experts(mlp, experts, width)
        layout.shared_experts(mlp, _shared_expert_count(config), width)
        if aux_free:
            layout.correction_bias(f"{mlp}.experts.gate_correction_bias", experts)
        layout.map_moe(mlp, experts, moe_statics=aux_free)


def _has_correction_biases(layout: Layout) -> bool:
    if "moe_use_aux_free" not in layout.config:
        layout.notes.append(
            'config.json has no "moe_use_aux_free", so FastDeploy builds the routers without their correction biases. '
            "PaddleFormers drops this field when it saves a config. If the trainer holds "
            'moe_statics.e_score_correction_bias, as the published models do, add "moe_use_aux_free": true.'
        )
    return layout.config.flag("moe_use_aux_free", False)


def _shared_expert_count(config: Config) -> int:
    """FastDeploy falls back on the other spelling only for an explicit null."""
    if "moe_num_shared_experts" in config and config.get("moe_num_shared_experts") is None:
        return config.integer("n_shared_experts", least=0, most=MAX_EXPERTS)
    return config.integer("moe_num_shared_experts", 0, least=0, most=MAX_EXPERTS)


class _Modality(NamedTuple):
    name: str
    experts: int
    width: int
    start: int
    end: int  # the model includes this layer, the mapping does not


def _ernie_vl(layout: Layout) -> None:
    text, image = _modalities(layout)
    aux_free = _has_correction_biases(layout)
    layout.layer_names |= {f".{modality.name}.": "." for modality in (text, image)}
    for index, layer in layout.decoder("ernie"):
        layout.attention(layer)
        if min(text.start, image.start) <= index <= max(text.end, image.end):
            _moe(layout, f"{layer}.mlp", index, text, image)
            if aux_free:
                layout.correction_bias(f"{layer}.mlp.gate_correction_bias", text.experts, rows=2)
        else:
            layout.mlp(f"{layer}.mlp")
    _tower(Tower(layout, "vision_model"))
    _resampler(Tower(layout, "resampler_model"), layout)
    _map_modalities(layout, text, image, aux_free)


def _map_modalities(layout: Layout, text: _Modality, image: _Modality, aux_free: bool) -> None:
    # The trainer numbers its experts rank by rank: a run of text experts, then a run of image experts.
    degree = layout.options.trainer_degree or layout.size
    run = text.experts // degree
    if run == 0:
        raise SnapshotError(f"trainer_degree is {degree}, but there are only {text.experts} text experts to share")
    if text.experts % degree or text.experts != image.experts:
        layout.notes.append(
            "FastDeploy's expert lists may not fit the stacks: they are meant for as many text as image experts, "
            f"in a number that trainer_degree ({degree}) divides."
        )
    limit_experts(max(text.end, image.end), text.experts + image.experts)
    for turn, (modality, router) in enumerate(((text, "gate.weight"), (image, "gate.weight_1"))):
        ids = [expert for expert in range(text.experts + image.experts) if expert // run % 2 == turn]
        for index in range(modality.start, modality.end):  # even past the last layer
            mlp = f"ernie.layers.{index}.mlp"
            layout.rules[f"{mlp}.{modality.name}.gate.weight"] = f"{mlp}.{router}"
            layout.map_experts(f"{mlp}.{modality.name}", mlp, ids)
            if aux_free:
                layout.rules[f"{mlp}.gate_correction_bias"] = f"{mlp}.moe_statics.e_score_correction_bias"


def _modalities(layout: Layout) -> list[_Modality]:
    config = layout.config
    names = ("text_fused_moe", "image_fused_moe")
    experts, widths = config.pair("moe_num_experts", most=MAX_EXPERTS), config.pair("moe_intermediate_size")
    starts = _layer_indices(config, "moe_layer_start_index", 0)
    open_ended = config.get("moe_layer_end_index") is None
    ends = (layout.layers,) * 2 if open_ended else _layer_indices(config, "moe_layer_end_index")
    if any(start > end for start, end in zip(starts, ends, strict=True)):
        raise config.wrong("moe_layer_start_index", 'at most "moe_layer_end_index"')
    in_pairs = isinstance(config.get("moe_layer_start_index"), list | tuple)
    if not open_ended and in_pairs != isinstance(config.get("moe_layer_end_index"), list | tuple):
        raise config.error(
            "moe_layer_end_index",
            'and "moe_layer_start_index" are a number and a pair, on which FastDeploy fails. '
            f'Write "moe_layer_start_index": {list(starts)} and "moe_layer_end_index": {list(ends)}',
        )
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
            router = layout.router(modality.experts, always_float32=True)
            layout.add(f"{prefix}.gate.weight", router)  # [in, out] in any format
            layout.routed_experts(prefix, modality.experts, modality.width)
        else:
            layout.mlp(prefix)
    layout.shared_experts(mlp, _shared_expert_count(layout.config), text.width)


def _tower(tower: Tower) -> None:
    config = tower.config
    width = config.integer("embed_dim")
    if config.integer("hidden_size") != width:
        raise config.wrong("hidden_size", f'the same as "embed_dim", {width}')
    inner = int(width * config.read("mlp_ratio", Annotated[float, Meta(gt=0, le=MAX_LENGTH)], "a positive number"))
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


_LOADER = Loader(r"(model|ernie)\.", r"(ernie\.|model\.(?=resampler_model))?", fused_experts=True)
_family = partial(Family, wint4_experts_only=True, loader=_LOADER, run_fields=("moe_k",))
FAMILIES = {
    "Ernie4_5_MoeForCausalLM": _family(_ernie),
    "Ernie4_5_VLMoeForConditionalGeneration": _family(_ernie_vl, has_baseline=True),
}
