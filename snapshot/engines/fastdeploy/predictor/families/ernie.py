"""ERNIE-4.5-MoE, and ERNIE-4.5-VL: text experts and image experts side by side, a vision tower and a resampler."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS, MAX_LAYERS, Config
from snapshot.engines.fastdeploy.predictor.layout import (
    Family,
    Layout,
    Loader,
    Names,
    Tower,
    complete,
    expert_lists,
    limit_experts,
    moe_names,
)

# FastDeploy serves these, but has no RL class for them.
WITHOUT_RL_CLASS = ("Ernie4_5_ForCausalLM", "Ernie4_5ForCausalLM")


def _tensors(layout: Layout) -> None:
    config = layout.config
    experts, moe_layers = _experts(config), _moe_layers(layout)
    _note_lost_biases(layout)
    for index, layer in layout.decoder("ernie"):
        layout.attention(layer)
        mlp = f"{layer}.mlp"
        if index not in moe_layers:
            layout.mlp(mlp)
            continue
        width = config.integer("moe_intermediate_size")
        layout.add_matrix(f"{mlp}.gate.weight", layout.router(experts, always_float32=True))
        layout.routed_experts(mlp, experts, width)
        layout.shared_experts(mlp, _shared_expert_count(config), width)
        if config.flag("moe_use_aux_free", False):
            layout.correction_bias(f"{mlp}.experts.gate_correction_bias", experts)


def _mapping(layout: Layout) -> Names:
    aux_free = layout.config.flag("moe_use_aux_free", False)
    renamed = moe_names("ernie", _moe_layers(layout), _experts(layout.config), moe_statics=aux_free)
    return complete(layout.specs, "ernie", renamed)


def _note_lost_biases(layout: Layout) -> None:
    if "moe_use_aux_free" not in layout.config:
        layout.notes.append(
            'config.json has no "moe_use_aux_free", so FastDeploy builds the routers without their correction biases. '
            "PaddleFormers drops this field when it saves a config. If the trainer holds "
            'moe_statics.e_score_correction_bias, as the published models do, add "moe_use_aux_free": true.'
        )


def _shared_expert_count(config: Config) -> int:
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


class _Modality(NamedTuple):
    name: str
    experts: int
    width: int
    start: int
    end: int  # the model includes this layer, the mapping does not


def _vl_tensors(layout: Layout) -> None:
    text, image = _modalities(layout)
    _note_lost_biases(layout)
    layout.layer_names |= {f".{modality.name}.": "." for modality in (text, image)}
    for index, layer in layout.decoder("ernie"):
        layout.attention(layer)
        if min(text.start, image.start) <= index <= max(text.end, image.end):
            _moe(layout, f"{layer}.mlp", index, text, image)
        else:
            layout.mlp(f"{layer}.mlp")
    _tower(Tower(layout, "vision_model"))
    _resampler(Tower(layout, "resampler_model"), layout)


def _vl_mapping(layout: Layout) -> Names:
    text, image = _modalities(layout)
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
    renamed: Names = {}
    for turn, (modality, router) in enumerate(((text, "gate.weight"), (image, "gate.weight_1"))):
        ids = [expert for expert in range(text.experts + image.experts) if expert // run % 2 == turn]
        for index in range(modality.start, modality.end):  # even past the last layer
            mlp = f"ernie.layers.{index}.mlp"
            renamed[f"{mlp}.{modality.name}.gate.weight"] = f"{mlp}.{router}"
            renamed |= expert_lists(f"{mlp}.{modality.name}", mlp, ids)
            if layout.config.flag("moe_use_aux_free", False):
                renamed[f"{mlp}.gate_correction_bias"] = f"{mlp}.moe_statics.e_score_correction_bias"
    return complete(layout.specs, "ernie", renamed)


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
    if layout.config.flag("moe_use_aux_free", False):
        layout.correction_bias(f"{mlp}.gate_correction_bias", text.experts, rows=2)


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


def is_ernie(architecture: str) -> bool:
    """FastDeploy goes by the name, for a model of your own too."""
    return architecture.startswith("Ernie")


_LOADER = Loader(r"(model|ernie)\.", r"(ernie\.|model\.(?=resampler_model))?", fused_experts=True)
_family = partial(Family, wint4_experts_only=True, loader=_LOADER, run_fields=("moe_k",))
FAMILIES = {
    "Ernie4_5_MoeForCausalLM": _family(_tensors, _mapping),
    "Ernie4_5_VLMoeForConditionalGeneration": _family(_vl_tensors, _vl_mapping, has_baseline=True),
}
