"""Which modules a LoRA config targets. Each must have an adapter, or a part of the trained model would be frozen."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.shards import Metadata
from snapshot.trainers.naming import SEPARATE, plain_name, split_root
from snapshot.trainers.saved_modules import HEAD, PEFT_ROOT
from snapshot.trainers.trainer import Adapter, Trainer
from snapshot.trainers.transformers_moe import live_name
from snapshot.trainers.tuners import STACKS, listed

_ONE_EXPERT = re.compile(r"\.experts\.[0-9]+\.")
_LAYER = re.compile(r"\blayers\.[0-9]+\.")
_FUSED_OF = {part: fused for fused, parts in SEPARATE.items() for part in parts}


def require_targets(config: Mapping[str, Any], path: str, adapters: Sequence[Adapter], trainer: Trainer) -> list[str]:
    """Returns notices. `path` is the config's file, whose name tells peft's rules from PaddleFormers'."""
    is_pefts = path.endswith("adapter_config.json")
    is_target = partial(_peft_targets if is_pefts else _paddleformers_targets, config)
    # Checkpoints hold draft (MTP) layers that the training libraries do not build.
    drafts = ("mtp", *(plain_name(name).removesuffix("enorm.weight") for name in trainer.tensors if ".enorm." in name))
    base = {name: meta for name, meta in trainer.tensors.items() if not plain_name(name).startswith(drafts)}
    adapted = {plain_name(adapter.module) for adapter in adapters}
    try:
        lacking = [names[0] for names in _modules_without_adapter(adapters, base) if all(map(is_target, names))]
        frozen = []
        if not any(_ONE_EXPERT.search(module) for module in adapted):
            # The trained model may have stacked its experts, and a target such as `up_proj` then meets none of them.
            experts = filter(_ONE_EXPERT.search, lacking)
            frozen = [name for name in experts if is_target(_ONE_EXPERT.sub(".any_module.", name))]
            lacking = sorted(set(lacking) - set(frozen))
        unadapted = [name for plain, name in _parameters(base).items() if plain not in adapted]
        lacking += [name for name in unadapted if targets_parameter(config, name)]
        if not is_pefts and (stack := next((adapter.module for adapter in adapters if adapter.experts), None)):
            # PaddleFormers targets both stacks by their module, which need not be called as the base's is.
            layers = {layer[0] for name in unadapted if name.endswith(STACKS) and (layer := _LAYER.search(name))}
            lacking += filter(is_target, (_LAYER.sub(layer, stack.rpartition(".")[0]) for layer in sorted(layers)))
    except (re.error, TypeError) as error:
        raise SnapshotError(f"{path}: cannot tell which modules it targets: {error}") from error
    if lacking:
        raise SnapshotError(
            f"{path} targets {len(lacking)} module(s) that have no adapter, such as {lacking[0]}. Is a pipeline "
            "stage's file missing? If the trained model lacks these modules, take them out of the config's targets"
        )
    if trainer.origin.adapter_apart or adapters[0].name is None:  # a whole model's state dict has its own copies
        _require_saved_modules(config, path, base, trainer.replaced)
    return [
        f"{path} targets {len(frozen)} matrices of experts that have no adapter, such as {name}. They are assumed to "
        "be frozen, as they are where the trained model stacks its experts"
        for name in frozen[:1]
    ]


def targets_parameter(config: Mapping[str, Any], name: str) -> bool:
    return _peft_matches(listed(config.get("target_parameters")), name)


def _require_saved_modules(config: Mapping[str, Any], path: str, base: Metadata, replaced: Sequence[str]) -> None:
    frozen = {*base, *([] if HEAD in map(plain_name, base) else [HEAD])} - set(replaced)  # a tied head is not stored
    for module in listed(config.get("modules_to_save")):
        if lacking := [name for name in frozen if f".{module}." in f".{name}"]:
            raise SnapshotError(
                f"{path} has {module} in modules_to_save, but the adapter does not contain {min(lacking)}"
            )


def _parameters(base: Metadata) -> dict[str, str]:
    """The matrices and stacks that transformers' live model has for the base, by the plain name of an adapter."""
    names: set[str] = set()
    for name, meta in base.items():
        name = live_name(name).replace(".base_layer", "")
        if expert := _ONE_EXPERT.search(name):
            names.update(f"{name[: expert.start()]}.experts.{stack}" for stack in STACKS)
        elif len(meta.shape or ()) >= 2:
            names.add(name)
    return {plain_name(name).removesuffix(".weight"): name.removeprefix(PEFT_ROOT) for name in sorted(names)}


def _modules_without_adapter(adapters: Sequence[Adapter], base: Metadata) -> list[list[str]]:
    """For each, the names that it may have had in the trained model, which need not be laid out as the base is."""
    adapted = {plain_name(adapter.module) for adapter in adapters}
    trained_names = {
        plain_name(adapter.module).rpartition(".")[2]: adapter.module.rpartition(".")[2] for adapter in adapters
    }
    roots = defaultdict(set)  # by the first segment after the root, such as `layers` or `visual`
    for adapter in adapters:
        root, _ = split_root(adapter.module.removeprefix(PEFT_ROOT))
        roots[plain_name(adapter.module).partition(".")[0]].add(root)
    modules = []
    for name, meta in base.items():
        plain = plain_name(name).removesuffix(".weight")
        if not name.endswith(".weight") or len(meta.shape or ()) != 2:
            continue
        own_root, own = split_root(name.removesuffix(".weight").removesuffix(".base_layer"))
        kind = plain.rpartition(".")[2]
        parent, own_parent = plain.removesuffix(kind), own[: own.rfind(".") + 1]
        kinds = [kind]
        if kind not in trained_names and _FUSED_OF.get(kind) in trained_names:
            kinds = [_FUSED_OF[kind]]
        elif kind not in trained_names and trained_names.keys() & SEPARATE.get(kind, ()):
            kinds = list(SEPARATE[kind])
        elif kind not in trained_names and adapters[0].out_in:  # peft's models may well hold the parts separately
            kinds += SEPARATE.get(kind, ())
        parents = parent, _ONE_EXPERT.sub(".experts.", parent)  # an adapter on a stack is one on each expert
        for trained in kinds:
            if not any(one + other in adapted for one in parents for other in _overlapping(trained)):
                module = own if trained == kind else own_parent + trained_names.get(trained, trained)
                possible = roots.get(plain.partition(".")[0]) or {own_root.removeprefix(PEFT_ROOT), "model."}
                modules.append([root + module for root in sorted(possible)] if "." in module else [module])
    return modules


def _overlapping(kind: str) -> tuple[str, ...]:
    """The module itself, and the fused module that contains it or the parts that it fuses."""
    return kind, _FUSED_OF.get(kind, kind), *SEPARATE.get(kind, ())


def _paddleformers_targets(config: Mapping[str, Any], module: str) -> bool:
    """As in `LoRAModel.get_lora_model`."""
    return any(re.fullmatch(pattern, module) for pattern in listed(config.get("target_modules")))


def _peft_targets(config: Mapping[str, Any], module: str) -> bool:
    """As in peft's `check_target_module_exists`."""
    targets = config.get("target_modules")
    if _peft_matches(config.get("exclude_modules"), module):
        return False
    if not _peft_matches(".*_proj" if targets == "all-linear" else targets, module):
        return False
    layers = listed(config.get("layers_to_transform"))
    if not layers or isinstance(targets, str) or module in listed(targets):
        return True
    for stack in listed(config.get("layers_pattern") or r"[^.]*"):
        if match := re.match(rf"(?:^|.*?\.){stack}\.(?P<layer>\d+)\.", module):
            return int(match["layer"]) in layers
    return False


def _peft_matches(patterns: Any, module: str) -> bool:
    """A string is a regular expression, and a list holds the ends of names."""
    if isinstance(patterns, str):
        return re.fullmatch(patterns, module) is not None
    return any(f".{module}".endswith(f".{end}") for end in listed(patterns))
