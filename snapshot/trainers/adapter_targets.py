"""Which modules a LoRA config targets. Each must have an adapter, or a part of the trained model would be frozen."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.shards import Metadata
from snapshot.trainers.naming import SEPARATE, plain_name, split_root
from snapshot.trainers.trainer import Adapter

_FUSED_OF = {part: fused for fused, parts in SEPARATE.items() for part in parts}


def require_targets(config: Mapping[str, Any], path: str, adapters: Sequence[Adapter], base: Metadata) -> None:
    """`path` is the config's file, whose name tells peft's rules from PaddleFormers'."""
    is_target = _peft_targets if path.endswith("adapter_config.json") else _paddleformers_targets
    modules = _modules_without_adapter(adapters, base)
    try:
        lacking = [names[0] for names in modules if all(is_target(config, name) for name in names)]
    except (re.error, TypeError) as error:
        raise SnapshotError(f"{path}: cannot tell which modules it targets: {error}") from error
    if lacking:
        raise SnapshotError(
            f"{path} targets {len(lacking)} module(s) that have no adapter, such as {lacking[0]}. Is a pipeline "
            "stage's file missing? If the trained model lacks these modules, take them out of the config's targets"
        )


def _modules_without_adapter(adapters: Sequence[Adapter], base: Metadata) -> list[list[str]]:
    """For each, the names that it may have had in the trained model, which need not be laid out as the base is."""
    adapted = {plain_name(adapter.module) for adapter in adapters}
    spelled = {plain_name(adapter.module).rpartition(".")[2]: adapter.module.rpartition(".")[2] for adapter in adapters}
    roots = defaultdict(set)  # by the first segment after the root, such as `layers` or `visual`
    for adapter in adapters:
        root, _ = split_root(adapter.module.removeprefix("base_model.model."))
        roots[plain_name(adapter.module).partition(".")[0]].add(root)
    # Checkpoints hold draft (MTP) layers that the training libraries do not build.
    drafts = ("mtp", *(plain_name(name).removesuffix("enorm.weight") for name in base if ".enorm.weight" in name))
    modules = []
    for name, meta in base.items():
        plain = plain_name(name).removesuffix(".weight")
        if not name.endswith(".weight") or len(meta.shape or ()) != 2 or plain.startswith(drafts):
            continue
        own_root, own = split_root(name.removesuffix(".weight").removesuffix(".base_layer"))
        kind = plain.rpartition(".")[2]
        parent, own_parent = plain.removesuffix(kind), own[: own.rfind(".") + 1]
        kinds = [kind]
        if kind not in spelled and _FUSED_OF.get(kind) in spelled:
            kinds = [_FUSED_OF[kind]]
        elif kind not in spelled and spelled.keys() & SEPARATE.get(kind, ()):
            kinds = list(SEPARATE[kind])
        elif kind not in spelled and adapters[0].out_in:  # peft's models may well hold the parts separately
            kinds += SEPARATE.get(kind, ())
        for trained in kinds:
            if not any(parent + other in adapted for other in _overlapping(trained)):
                module = own if trained == kind else own_parent + spelled.get(trained, trained)
                possible = roots.get(plain.partition(".")[0]) or {own_root.removeprefix("base_model.model."), "model."}
                modules.append([root + module for root in sorted(possible)] if "." in module else [module])
    return modules


def _overlapping(kind: str) -> tuple[str, ...]:
    """The module itself, and the fused module that contains it or the parts that it fuses."""
    return kind, _FUSED_OF.get(kind, kind), *SEPARATE.get(kind, ())


def _paddleformers_targets(config: Mapping[str, Any], module: str) -> bool:
    """As in `LoRAModel.get_lora_model`."""
    return any(re.fullmatch(pattern, module) for pattern in _listed(config.get("target_modules")))


def _peft_targets(config: Mapping[str, Any], module: str) -> bool:
    """As in peft's `check_target_module_exists`."""
    targets = config.get("target_modules")
    if _peft_matches(config.get("exclude_modules"), module):
        return False
    if not _peft_matches(".*_proj" if targets == "all-linear" else targets, module):
        return False
    layers = _listed(config.get("layers_to_transform"))
    if not layers or isinstance(targets, str) or module in _listed(targets):
        return True
    for stack in _listed(config.get("layers_pattern") or r"[^.]*"):
        if match := re.match(rf"(?:^|.*?\.){stack}\.(?P<layer>\d+)\.", module):
            return int(match["layer"]) in layers
    return False


def _peft_matches(patterns: Any, module: str) -> bool:
    """A string is a regular expression, and a list holds the ends of names."""
    if isinstance(patterns, str):
        return re.fullmatch(patterns, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in _listed(patterns))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
