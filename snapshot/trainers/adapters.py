"""A trainer's LoRA adapters, Paddle's and peft's: which tensors they are, and the scaling of each."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.settings import Conventions
from snapshot.trainers.adapter_targets import targets_parameter
from snapshot.trainers.naming import plain_name
from snapshot.trainers.saved_modules import PEFT_ROOT, several_adapters
from snapshot.trainers.trainer import Adapter, LiveScalings, Trainer
from snapshot.trainers.transformers_moe import by_trained_name
from snapshot.trainers.tuners import STACKS, not_modelled, peft_version, require_plain_settings, require_plain_tensors
from snapshot.weights.live import inner_attribute

_PADDLES_STACKS = (*STACKS, "weight1", "weight2")
# Paddle has `X.lora_A`, and `X_lora_A` for a stack of experts. peft has `X.lora_A.weight` and `X.lora_embedding_A`,
# and in a live model the adapter's name follows the A.
_HALF = re.compile(
    rf"(?P<module>.+)(?:\.|(?P<stack>{'|'.join(f'(?<={name})' for name in _PADDLES_STACKS)})_)"
    r"lora_(?P<embedding>embedding_)?(?P<half>[AB])"
    r"(?P<peft>(?:\.(?P<adapter>[^.]+))?(?(embedding)|\.weight))?"
)
_KEEPS_PATTERN_ORDER = (0, 22)  # the earliest peft that is known not to sort rank_pattern and alpha_pattern

# Given an adapter's module as the trainer names it, its name in peft, and its rank. None is for unknown.
ScalingOf = Callable[[str, str | None, int], float | None]


def is_adapter_name(name: str) -> bool:
    return "lora_" in name and _HALF.fullmatch(name) is not None


def is_in_pefts_file(name: str) -> bool:
    """No model's state dict has these names, which lack the adapter's own."""
    return is_adapter_name(name) and name.endswith(("_A.weight", "_B.weight", "embedding_A", "embedding_B"))


def with_adapter_name(name: str, adapter: str) -> str:
    """A name of peft's file, as it is in a live model."""
    return re.sub(r"(?<=\.lora_[AB])(?=\.weight$)|(?<=\.lora_embedding_[AB])$", f".{adapter}", name)


def pair_halves(names: Iterable[str]) -> tuple[list[Adapter], list[str]]:
    """The adapters, as yet without rank and scaling, and the halves that lack their other one."""
    halves: dict[tuple[str, str | None, bool], dict[str, str]] = {}
    for name in names:
        if "lora_" in name and (match := _HALF.fullmatch(name)):
            is_pefts = match["peft"] is not None
            halves.setdefault((match["module"], match["adapter"], is_pefts), {})[match["half"]] = name
    pairs = [
        Adapter(module, pair["A"], pair["B"], 0, 0.0, is_pefts, name)
        for (module, name, is_pefts), pair in halves.items()
        if len(pair) == 2
    ]
    return pairs, [name for pair in halves.values() if len(pair) == 1 for name in pair.values()]


def set_aside_adapters(trainer: Trainer, known: LiveScalings | ScalingOf | None, declared: Conventions) -> Trainer:
    """The trainer with its adapters taken out of its tensors. The plan merges each into its base tensor."""
    require_plain_tensors(trainer.tensors)
    pairs, lone = pair_halves(trainer.tensors)  # a lone half stays, to be reported as left behind
    if not pairs and not lone:
        return trainer
    says_which_are_active = trainer.origin.adapter_apart or (known and not callable(known))
    if len(names := {pair.name for pair in pairs}) > 1 and not says_which_are_active:
        raise several_adapters(len(names))
    tensors, ingredients = dict(trainer.tensors), dict(trainer.ingredients)
    bases = cache(lambda: by_trained_name(trainer.tensors))
    adapters = []
    for pair in pairs:
        adapter = _measured(pair, trainer, bases)
        module = adapter.module
        if callable(known):
            scaling = known(module, adapter.name, adapter.rank)
        else:
            scaling = (known or {}).get((plain_name(module), adapter.name))
        is_live = scaling is not None and not callable(known)
        if declared.lora_merged and not is_live:
            scaling = 0.0
        if scaling is None and declared.lora_scaling is None:
            raise SnapshotError(
                f"the scaling of the LoRA adapter on {module} is unknown, so the merged weight is too. Give the live "
                "model, or keep lora_config.json or adapter_config.json beside the adapter, or "
                "declare lora_scaling in [tool.snapshot.trainer]"
            )
        if declared.lora_merged is None and not is_live and not is_in_pefts_file(adapter.a):
            raise SnapshotError(
                f"the trainer's tensors do not show whether the LoRA adapter on {module} is already merged into its "
                "base. Give the live model, or declare lora_merged = false (or true) in [tool.snapshot.trainer]"
            )
        ingredients |= {name: tensors.pop(name) for name in (adapter.a, adapter.b)}
        adapters.append(adapter._replace(scaling=(declared.lora_scaling if scaling is None else scaling) or 0.0))
    undecided = tuple(
        f"{len(lone)} LoRA tensor(s) have only one of lora_A and lora_B, such as {name}" for name in lone[:1]
    )
    return replace(trainer, tensors=tensors, ingredients=ingredients, adapters=tuple(adapters), undecided=undecided)


def _measured(pair: Adapter, trainer: Trainer, bases: Callable[[], Mapping[str, str]]) -> Adapter:
    """With its rank, and its number of experts. A tensor-parallel shard of an adapter has the full rank, too."""
    a, b = (next(iter(trainer.tensors[name].possible_shapes), None) for name in (pair.a, pair.b))
    if a is None or b is None:
        raise SnapshotError(f"the full shape of the LoRA adapter {pair.a} is not known, so it cannot be merged")
    is_paddles_stack = pair.a.endswith("_lora_A")
    if not len(a) == len(b) == 2 + is_paddles_stack:
        raise not_modelled("LoRA on something other than a matrix or a stack of matrices", pair.a)
    rank, other = (a[0], b[1]) if pair.out_in else (a[-1], b[-2])
    if rank != other or a[:-2] != b[:-2] or 0 in a:
        raise SnapshotError(f"{pair.a} is {list(a)} and {pair.b} is {list(b)}: they are not the A and B of one adapter")
    if is_paddles_stack:
        return pair._replace(rank=rank, experts=a[0])
    module = f"{pair.module}.".replace(".base_layer", "")
    if not (pair.out_in and plain_name(module).endswith(".experts.")):
        return pair._replace(rank=rank)
    # peft nests a wrapper for each parameter, and its names do not say which. gate_up_proj is twice as large.
    experts, down_shapes = _experts(plain_name(module), trainer, bases())
    if not experts or rank % experts:
        raise SnapshotError(
            f"the LoRA adapter on {pair.module} fits no base tensor of the trainer: {pair.a} has {rank} rows, and the "
            f"base has {experts} experts there"
        )
    is_down = a[1] * b[0] in map(math.prod, down_shapes)
    return pair._replace(module=module + STACKS[is_down], rank=rank // experts, experts=experts)


def _experts(module: str, trainer: Trainer, bases: Mapping[str, str]) -> tuple[int, list[Shape]]:
    """How many the base has in a module, and the shapes that the down_proj of one may have."""
    if stack := bases.get(f"{module}down_proj"):
        shapes = [shape for shape in trainer.tensors[stack].possible_shapes if len(shape) == 3]
        return shapes[0][0] if shapes else 0, [shape[1:] for shape in shapes]
    experts = next(expert for expert in count() if f"{module}{expert}.down_proj.weight" not in bases)
    return experts, list(trainer.tensors[bases[f"{module}0.down_proj.weight"]].possible_shapes) if experts else []


def require_plain_config(config: Any, where: str) -> None:
    if not isinstance(config, dict):
        raise SnapshotError(f"{where}: not a LoRA config: it must be a JSON object")
    require_plain_settings(config.get, where)


def configured_scaling(configs: Mapping[str | None, tuple[str, Any]]) -> ScalingOf:
    """From Paddle's lora_config.json or peft's adapter_config.json."""

    def scaling(module: str, adapter: str | None, rank: int) -> float | None:
        if (found := configs.get(adapter) or configs.get(None)) is None:
            return None
        (where, config), module = found, module.removeprefix(PEFT_ROOT)
        if targets_parameter(config, f"{module}.weight"):  # such as a router's. The patterns match the parameter's name
            module += ".weight"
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
        table = config.get(patterns) or {}
        values = [value for key, value in table.items() if re.match(rf"(.*\.)?({key})$", module)]
    except (re.error, AttributeError) as error:
        raise SnapshotError(f"{where}: {patterns} must map regular expressions to numbers: {error}") from error
    value = values[0] if values else config.get(default)
    may_be_reordered = peft_version(config.get) < _KEEPS_PATTERN_ORDER and list(table) == sorted(table)
    if may_be_reordered and any(other != value for other in values):
        raise SnapshotError(
            f"{where}: several entries of {patterns} match {module}. The first counted in training, but older versions "
            "of peft sort them when saving. Give the live model, or edit them so that only the right one matches"
        )
    if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
        raise SnapshotError(f"{where}: {default} of {module} must be a number, found {value!r}")
    return None if value is None else float(value)


def kept_scalings(planned: Iterable[Adapter]) -> ScalingOf:
    """The planned scaling, for an adapter of the same rank. That it was merged then says nothing about now."""
    scalings = {(plain_name(adapter.module), adapter.rank): adapter.scaling for adapter in planned if adapter.scaling}
    return lambda module, adapter, rank: scalings.get((plain_name(module), rank))


class LiveAdapters(NamedTuple):
    """What a live model's own layers say, and its tensors do not."""

    scalings: dict[tuple[str, str | None], float]
    active_copies: dict[str, str | None]  # of peft's `modules_to_save`


def live_adapters(model: Any, names: Iterable[str]) -> LiveAdapters:
    """`names` are those of its tensors. A mapping of tensors has no layers."""
    live, peft_configs = LiveAdapters({}, {}), inner_attribute(model, "peft_config")
    walk = getattr(model, "named_sublayers", None) or getattr(model, "named_modules", None)
    if not callable(walk) or not (peft_configs is not None or any(map(is_adapter_name, names))):
        return live
    layers = list(walk())
    configs = [inner_attribute(model, "lora_config")]
    if any(type(layer).__module__.startswith("peft.") for _, layer in layers):  # a merge may leave the config behind
        configs += (peft_configs or {}).values()
    for config in configs:
        require_plain_settings(_attributes(config), "its adapter's config")
    # A pipeline's layers have other names than its tensors.
    name_of_tensor = (
        {id(tensor): name for name, tensor in model.state_dict().items()} if hasattr(model, "sublayers") else {}
    )
    for path, layer in layers:
        scaling = getattr(layer, "scaling", None)
        if hasattr(layer, "original_module") and hasattr(layer, "active_adapters"):
            active = [] if layer.disable_adapters else layer.active_adapters
            live.active_copies[plain_name(f"{path}.")] = next(iter(active), None)
        elif isinstance(scaling, Mapping) and hasattr(layer, "lora_A"):
            live.scalings.update(_pefts_scalings(path, layer))
        elif scaling is not None:
            off = getattr(layer, "merged", False) or getattr(layer, "disable_lora", False) is True
            for half in ("lora_A", *(f"{stack}_lora_A" for stack in _PADDLES_STACKS)):
                if hasattr(layer, half):
                    require_plain_settings(_attributes(layer), path)
                    module = name_of_tensor.get(id(getattr(layer, half)), f"{path}.{half}")[: -len(".lora_A")]
                    live.scalings[plain_name(module), None] = 0.0 if off else float(scaling)
    return live


def _pefts_scalings(path: str, layer: Any) -> LiveScalings:
    if getattr(layer, "fan_in_fan_out", False):
        raise not_modelled("fan_in_fan_out", path)
    if variants := getattr(layer, "lora_variant", None):  # also those that are newer than this code
        raise not_modelled(type(next(iter(variants.values()))).__name__, path)
    module = plain_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}").removesuffix(".weight")
    off = getattr(layer, "merged", False) or getattr(layer, "disable_adapters", False)
    active = () if off else getattr(layer, "active_adapters", layer.scaling)
    return {(module, name): float(value) if name in active else 0.0 for name, value in layer.scaling.items()}


def _attributes(holder: Any) -> Callable[[str], Any]:
    return lambda name: getattr(holder, name, None)
