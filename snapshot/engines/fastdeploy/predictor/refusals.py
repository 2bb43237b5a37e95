"""Would FastDeploy build this config, and on this many ranks? If not: why, and what fixes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import MAX_RANKS, Recipe
from snapshot.core.specs import ParameterSpec, rank_shape, sections, shard_count
from snapshot.core.validation import checked
from snapshot.engines.fastdeploy.predictor.config import EXPERT_COUNT_FIELDS, Config, is_torch_format, shown
from snapshot.engines.fastdeploy.predictor.families import FAMILIES, WITHOUT_RL_CLASS, family_of
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.recipes import Count

_KV_HEADS = "num_key_value_heads"


def check_buildable(recipe: Recipe, families: Mapping[str, str] | None = None) -> None:
    """Refuse what any FastDeploy would, before a model is built. What is uncertain is left to FastDeploy."""
    check_parallelism(recipe, families)
    family, config = family_of(recipe, families), Config.of_model(recipe.config)
    if family is None:
        return
    if "head_dim" in config and config.get("head_dim") is None:
        raise config.error(
            "head_dim",
            'is null, on which FastDeploy fails. Delete the field: only then does it take "hidden_size" divided by '
            '"num_attention_heads"',
        )
    for field, other in family.spellings:
        section, _, name = field.rpartition(".")
        table = config.section(section) if section else config
        if name not in table and other in table:
            raise table.error(
                other,
                f'is how transformers saves "{name}", but FastDeploy reads only "{name}" and fails without it. '
                f'Add "{name}": {shown(table.get(other))} beside it',
            )
    quantized = config.get("quantization_config")
    hugging_faces = isinstance(quantized, Mapping) and "quant_method" in quantized and "quantization" not in quantized
    if hugging_faces and "dtype" in config and "torch_dtype" not in config and not is_torch_format(config):
        raise config.error(
            "dtype",
            'without a "transformers_version" above 4.56.0, as PaddleFormers saves it, marks a Paddle checkpoint, but '
            '"quantization_config" is Hugging Face\'s, and FastDeploy fails on that. Rename "dtype" to "torch_dtype"; '
            'or, for a rollout model that is not quantized, delete "quantization_config"',
        )


def check_format(recipe: Recipe) -> None:
    """Refuse a config that does not name its format. Early releases of FastDeploy do not ask for it."""
    is_torch_format(Config.of_model(recipe.config))


def check_expert_parallelism(layout: Layout) -> None:
    if layout.expert_parallel_size > 1 and all(layout.config.get(name) is None for name in EXPERT_COUNT_FIELDS):
        raise SnapshotError(
            "FastDeploy fails on enable_expert_parallel for a model without experts; remove the setting"
        )


def missing_run_fields(layout: Layout) -> str | None:
    """Refuse a saved config that lacks a field which changes no shape, but without which FastDeploy fails.

    A config that no library saved may list only a model's dimensions. It has a layout, so this returns a note for it.
    """
    config = layout.config
    missing = [name for name in ("hidden_act", *layout.family.run_fields) if name not in config]
    if not missing:
        return None
    message = f"config.json lacks {', '.join(map(shown, missing))}, without which FastDeploy cannot build the model"
    if "transformers_version" in config or "paddleformers_version" in config:
        raise SnapshotError(f"{message}. Copy what it lacks from the model's published config")
    return f"{message}. The layout is that of the complete config."


def check_parallelism(recipe: Recipe, families: Mapping[str, str] | None = None) -> None:
    family = family_of(recipe, families)
    if family is None and recipe.architecture in WITHOUT_RL_CLASS:
        raise no_rl_class(recipe.architecture)
    size = checked(recipe.settings.get("tensor_parallel_size", 1), Count, "settings: tensor_parallel_size")
    config = Config.of_model(recipe.config)
    shared = {"num_attention_heads": config.get("num_attention_heads")}
    if family is not None:
        shared[_KV_HEADS] = config.get(_KV_HEADS)
        if isinstance(vision := config.get("vision_config"), Mapping):
            shared["vision_config.num_heads"] = vision.get("num_heads")
    for name, heads in shared.items():
        if not _fits(name, heads, size):
            sizes = [n for n in range(1, MAX_RANKS + 1) if all(_fits(*field, n) for field in shared.items())]
            fault = "neither divides nor is a multiple of" if name == _KV_HEADS else "does not divide"
            raise SnapshotError(
                f'config.json: tensor-parallel size {size} {fault} the {heads} heads of "{name}". '
                f"The heads allow these sizes: {', '.join(map(str, sizes))}"
            )


def no_rl_class(architecture: str | None) -> SnapshotError:
    return SnapshotError(
        f"config.json: FastDeploy has no RL class for the architecture {architecture}, as far as this release knows. "
        f"It has one for {', '.join(FAMILIES)}. If yours is laid out as one of these, a prediction needs "
        f'families = {{ {architecture} = "..." }} in [tool.snapshot]'
    )


def check_even_shares(specs: Mapping[str, ParameterSpec], size: int) -> None:
    """Refuse a tensor that does not divide. FastDeploy fails on most, and silently drops the rest of an expert."""
    for key, spec in specs.items():
        if spec.experts is not None and spec.experts % spec.expert_parallel_size:
            raise SnapshotError(
                f"config.json: expert-parallel size {spec.expert_parallel_size} (data_parallel_size times "
                f"tensor_parallel_size) does not divide the {spec.experts} experts of {key}"
            )
        if spec.quantization == "wint4" and spec.kind == "scale" and rank_shape(spec, size)[-1] % 2:
            raise SnapshotError(f"config.json: wint4 packs outputs in pairs, but {spec.weight_key} has an odd number")
        heads = spec.fused.parts[0].heads if spec.fused else None
        if spec.split_axis is None or (heads and spec.split_replicas == 1):
            continue
        if heads:
            length, what = heads, "number of heads"
        elif spec.padded_to:
            length, what = spec.padded_to, "padded vocabulary"
        else:
            length, what = sections(spec)[0], "width"
        if length % (shards := shard_count(spec, size)):
            divisor = "tensor-parallel size" if shards == size else "world size"
            raise SnapshotError(f"config.json: {divisor} {shards} does not divide {length}, the {what} of {key}")


def _fits(name: str, heads: Any, size: int) -> bool:
    if type(heads) is not int or heads < 1:
        return True
    return heads % size == 0 or (name == _KV_HEADS and size % heads == 0)  # then they are replicated
