"""A trainer's LoRA adapters, Paddle's and peft's: which tensors they are, and the scaling of each.

Only plain LoRA is modelled. Whatever else may change a weight is refused, so that a frozen base never stands for it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.settings import Conventions
from snapshot.trainers.naming import plain_name
from snapshot.trainers.trainer import Adapter, LiveScalings, Trainer

# Paddle's `X.lora_A`; peft's `X.lora_A.weight`, which in a live model has the adapter's name in between.
_HALF = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])(?P<peft>(?:\.(?P<adapter>[^.]+))?\.weight)?")
_VARIANTS = {
    r"\.lora_magnitude_vector\b": "DoRA",
    r"\.lora_embedding_[AB]\b": "LoRA on an embedding",
    r"\.lora_AB$": "MoSLoRA",
    r"\.lora_E\b": "AdaLoRA",
    r"\.lora_B\.([^.]+\.)?bias$": "LoRA with a bias",
    r"\.(modules_to_save|original_module)\.": "peft's modules_to_save",
    r"(^|\.)(prefix|prompt)_encoder\.": "prefix or prompt tuning",
    r"\.(ia3_l|hada_\w+|lokr_\w+|vera_\w+|oft_\w+|trainable_tokens_delta)\b": "an adapter that is no LoRA",
}
_ANY_VARIANT = re.compile("|".join(_VARIANTS))

# In either library's config, and on Paddle's layers: what must be off.
_SWITCHES = (
    *("pissa", "loraga", "use_mora", "lora_use_mixer", "do_qat"),
    *("use_dora", "use_qalora", "fan_in_fan_out", "lora_bias", "modules_to_save", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others take their start out of the base

# Given an adapter's module as the trainer names it, its name in peft, and its rank. None is for unknown.
ScalingOf = Callable[[str, str | None, int], float | None]


def is_adapter_name(name: str) -> bool:
    return ".lora_" in name and _HALF.fullmatch(name) is not None


def set_aside_adapters(trainer: Trainer, known: LiveScalings | ScalingOf | None, declared: Conventions) -> Trainer:
    """The trainer with its adapters taken out of its tensors. The plan merges each into its base tensor."""
    halves: dict[tuple[str, str | None, bool], dict[str, str]] = {}
    for name in trainer.tensors:
        if _ANY_VARIANT.search(name):
            raise _not_modelled(next(what for mark, what in _VARIANTS.items() if re.search(mark, name)), name)
        if ".lora_" in name and (match := _HALF.fullmatch(name)):
            halves.setdefault((match["module"], match["adapter"], bool(match["peft"])), {})[match["half"]] = name
    if not halves:
        return trainer
    if (callable(known) or not known) and len(names := {adapter for _, adapter, _ in halves}) > 1:
        raise SnapshotError(f"the trainer holds {len(names)} adapters, and only a live model says which are active")
    tensors, ingredients = dict(trainer.tensors), dict(trainer.ingredients)
    adapters = []
    lone: list[str] = []
    for (module, adapter, out_in), pair in halves.items():
        if len(pair) == 1:  # it stays, to be reported as left behind
            lone += pair.values()
            continue
        rank = _rank(trainer, pair["A"], pair["B"], out_in)
        scaling = known(module, adapter, rank) if callable(known) else (known or {}).get((plain_name(module), adapter))
        is_live = scaling is not None and not callable(known)
        if declared.lora_merged and not is_live:
            scaling = 0.0
        if scaling is None and declared.lora_scaling is None:
            raise SnapshotError(
                f"the scaling of the LoRA adapter on {module} is unknown, so the merged weight is too. Give the live "
                "model, or keep lora_config.json or adapter_config.json beside the adapter, or "
                "declare lora_scaling in [tool.snapshot.trainer]"
            )
        # No model's state dict has the names of peft's adapter file, so the user has put that file over its base.
        is_adapter_file = out_in and adapter is None
        if declared.lora_merged is None and not is_live and not is_adapter_file:
            raise SnapshotError(
                f"the trainer's tensors do not show whether the LoRA adapter on {module} is already merged into its "
                "base. Give the live model, or declare lora_merged = false (or true) in [tool.snapshot.trainer]"
            )
        ingredients |= {name: tensors.pop(name) for name in pair.values()}
        scaling = declared.lora_scaling if scaling is None else scaling
        adapters.append(Adapter(module, pair["A"], pair["B"], rank, scaling or 0.0, out_in))
    doubts = tuple(f"{len(lone)} LoRA tensor(s) lack their other half, such as {name}" for name in lone[:1])
    return replace(trainer, tensors=tensors, ingredients=ingredients, adapters=tuple(adapters), doubts=doubts)


def _rank(trainer: Trainer, a: str, b: str, out_in: bool) -> int:
    """A tensor-parallel shard of an adapter has the full rank, too."""
    first, second = (next(iter(trainer.tensors[name].possible_shapes), None) for name in (a, b))
    if first is None or second is None:
        raise SnapshotError(f"the full shape of the LoRA adapter {a} is not known, so it cannot be merged")
    if len(first) != 2 or len(second) != 2:
        raise _not_modelled("LoRA on something other than a matrix", a)
    rank, other = (first[0], second[1]) if out_in else (first[1], second[0])
    if rank != other or not rank:
        raise SnapshotError(f"{a} is {list(first)} and {b} is {list(second)}: they are not the halves of one adapter")
    return rank


def _not_modelled(what: str, where: str) -> SnapshotError:
    return SnapshotError(
        f"the trainer uses {what} ({where}), and only plain LoRA can be merged here. "
        "Merge it with its own library, and give the merged weights"
    )


def _require_plain(setting: Callable[[str], Any], where: str) -> None:
    for switch in _SWITCHES:
        if setting(switch):
            raise _not_modelled(switch, where)
    if (start := setting("init_lora_weights")) not in _PLAIN_STARTS:
        raise _not_modelled(f"init_lora_weights = {start!r}, which changes the base weights", where)
    if (kind := setting("peft_type")) not in (None, "LORA"):
        raise _not_modelled(str(kind), where)


def configured_scaling(config: Any, where: str) -> ScalingOf:
    """From Paddle's lora_config.json or peft's adapter_config.json."""
    if not isinstance(config, dict):
        raise SnapshotError(f"{where}: not a LoRA config: it must be a JSON object")
    _require_plain(config.get, where)

    def scaling(module: str, adapter: str | None, rank: int) -> float | None:
        module = module.removeprefix("base_model.model.")
        stated = _of_module(config, "rank_pattern", "r", module, where)
        alpha = _of_module(config, "alpha_pattern", "lora_alpha", module, where)
        if stated not in (None, rank):
            raise SnapshotError(f"{where} gives {module} the rank {stated:g}, but its adapter has {rank}")
        if alpha is None:
            return _of_module(config, "", "scaling", module, where)
        return alpha / (math.sqrt(rank) if config.get("rslora") or config.get("use_rslora") else rank)

    return scaling


def _of_module(config: dict[str, Any], patterns: str, default: str, module: str, where: str) -> float | None:
    """The first pattern that matches the end of the module's name counts, as in peft."""
    try:
        table = (config.get(patterns) or {}).items()
        value = next((value for key, value in table if re.match(rf"(.*\.)?({key})$", module)), config.get(default))
    except (re.error, AttributeError) as error:
        raise SnapshotError(f"{where}: {patterns} must map regular expressions to numbers: {error}") from error
    if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
        raise SnapshotError(f"{where}: {default} of {module} must be a number, found {value!r}")
    return None if value is None else float(value)


def kept_scalings(planned: Iterable[Adapter]) -> ScalingOf:
    """The planned scaling, for an adapter of the same rank. That it was merged then says nothing about now."""
    scalings = {(plain_name(adapter.module), adapter.rank): adapter.scaling for adapter in planned if adapter.scaling}
    return lambda module, adapter, rank: scalings.get((plain_name(module), rank))


def live_adapters(model: Any) -> dict[tuple[str, str | None], float]:
    """What a live model's own LoRA layers say. A mapping of tensors has none."""
    walk = getattr(model, "named_sublayers", None) or getattr(model, "named_modules", None)
    layers = [(path, layer) for path, layer in (walk() if callable(walk) else ()) if hasattr(layer, "lora_A")]
    if not layers:
        return {}
    configs = getattr(model, "peft_config", None) or {"": getattr(model, "lora_config", None)}
    for config in configs.values():
        _require_plain(lambda name, config=config: getattr(config, name, None), "its LoRA config")  # type: ignore[misc]
    # A pipeline's layers have other names than its tensors.
    names = {id(tensor): name for name, tensor in model.state_dict().items()} if hasattr(model, "sublayers") else {}
    scalings: dict[tuple[str, str | None], float] = {}
    for path, layer in layers:
        scaling = getattr(layer, "scaling", None)
        module = plain_name(names.get(id(layer.lora_A), path).removesuffix(".lora_A"))
        if isinstance(scaling, Mapping):
            if getattr(layer, "fan_in_fan_out", False):
                raise _not_modelled("fan_in_fan_out", path)
            off = getattr(layer, "merged", False) or getattr(layer, "disable_adapters", False)
            active = () if off else getattr(layer, "active_adapters", scaling)
            scalings |= {(module, name): float(value) if name in active else 0.0 for name, value in scaling.items()}
        elif scaling is not None:
            _require_plain(lambda name, layer=layer: getattr(layer, name, None), path)  # type: ignore[misc]
            off = getattr(layer, "merged", False) or getattr(layer, "disable_lora", False) is True
            scalings[module, None] = 0.0 if off else float(scaling)
    return scalings
