"""Opening what a user gives as the trainer and as its adapter, and making the plan for it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from snapshot.checkpoints import read_checkpoint
from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text, user_path
from snapshot.core.manifest import Manifest, names_in
from snapshot.core.settings import Conventions, Settings
from snapshot.distributed.group import Group
from snapshot.launch.places import tensor_parallel_size
from snapshot.planning.plan import Plan
from snapshot.planning.planner import make_plan
from snapshot.planning.ties import Pair, undecided_pairs
from snapshot.rules.expert_lists import with_whole_lists
from snapshot.trainers import adapters
from snapshot.trainers.adapter_targets import require_targets
from snapshot.trainers.naming import plain_name
from snapshot.trainers.trainer import Adapter, Trainer, from_checkpoint, from_live, from_manifest, merge_trainers
from snapshot.weights.live import unwrapped, weights_of
from snapshot.weights.tensor import Weights
from snapshot.workflows.sources import checkpoint_path, open_source

_LORA_CONFIGS = ("lora_config.json", "adapter_config.json")
_ADAPTER_FILES = ("lora_model_state*.pdparams", "peft_model*.safetensors", "adapter_model*")


class OpenTrainer(NamedTuple):
    """What this process holds of the trainer."""

    trainer: Trainer | None = None
    weights: Weights | None = None  # a manifest has none

    def require_weights(self, needed_by: str) -> Weights:
        if self.trainer is not None and self.weights is None:
            raise SnapshotError(
                f"{needed_by} needs the trainer's tensors, and a manifest has none: give a checkpoint or the model"
            )
        return self.weights or {}


def open_trainer(given: Any, settings: Settings, adapter: Any = None) -> OpenTrainer:
    """`given` is a source, a manifest, a live model, or None. `adapter` is a checkpoint or tensors."""
    if given is None:
        return OpenTrainer()
    base, weights = _open(given, settings)
    holds_adapters = any(map(adapters.is_adapter_name, base.tensors))
    if holds_adapters and all(map(adapters.is_adapter_name, base.tensors)):
        raise SnapshotError("the trainer holds only LoRA adapters: give it as --adapter, and its base as --trainer")
    if adapter is None:
        if not holds_adapters and base.origin.in_files and os.path.isdir(folder := user_path(given, "the trainer")):
            _require_no_adapter_files(folder)
        return OpenTrainer(base, weights)
    if holds_adapters:
        raise SnapshotError("the trainer holds LoRA adapters of its own, so --adapter cannot go over it")
    if settings.trainer.lora_merged:
        raise SnapshotError("lora_merged = true says that the trainer is already merged, so it takes no --adapter")
    own, own_weights = _open_files(user_path(adapter, "--adapter")) if _is_path(adapter) else _open_live(adapter)
    alone = _with_adapters(own, structs.replace(settings.trainer, lora_merged=False))
    if not alone.adapters:
        raise SnapshotError("--adapter holds no LoRA adapter: no tensors are called lora_A and lora_B")
    if others := alone.tensors:
        raise SnapshotError(
            f"--adapter holds {len(others)} tensor(s) that are no whole LoRA adapter, such as {min(others)}. "
            "They would have to replace the base's: merge it with its own library, and give the merged weights"
        )
    both = replace(
        base,
        tensors={**base.tensors, **own.tensors},
        origin=base.origin._replace(adapter_apart=True),
        scalings=own.scalings,
        lora_config=own.lora_config,
        notices=base.notices + own.notices,
    )
    return OpenTrainer(both, weights and {**weights, **own_weights})


def open_for_loader(sent: Any, settings: Settings) -> OpenTrainer:
    """A checkpoint that goes to the engine's own loader, which merges no adapters and knows no wrappers."""
    trainer, weights = _open(sent, settings)
    return OpenTrainer(replace(trainer, origin=trainer.origin._replace(for_loader=True)), weights)


def plan_for(
    manifest: Manifest,
    of_ranks: Iterable[Trainer | None],
    settings: Settings,
    trainer_format: str | None,
    planned_adapters: Iterable[Adapter] = (),
) -> Plan:
    """`of_ranks` has what each process of the group holds. Bare tensors keep the scalings of `planned_adapters`."""
    trainer = merge_trainers(list(of_ranks))
    # A rollout model that holds adapters of its own is sent them as they are.
    keeps_adapters = any(adapters.is_adapter_name(names_in(names)[0]) for names in manifest.mapping.values() if names)
    if trainer.origin.adapter_apart:
        trainer = _with_adapters(trainer, structs.replace(settings.trainer, lora_merged=False))
    elif not (keeps_adapters or trainer.origin.for_loader):
        trainer = _with_adapters(trainer, settings.trainer, planned_adapters)
    return make_plan(with_whole_lists(manifest), trainer, settings, trainer_format)


def ties_by_value(plan: Plan, weights: Weights | None, group: Group) -> Mapping[Pair, bool]:
    """A collective. It reads values only if the plan needs two tensors to be equal that the trainer stores apart."""
    if not (pairs := undecided_pairs(plan)):
        return {}
    from snapshot.verify.ties import equal_by_value, tie_sums  # it needs numpy

    return equal_by_value(plan, pairs, group.gather(tie_sums(plan, pairs, weights or {})))


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _open(given: Any, settings: Settings) -> tuple[Trainer, Weights | None]:
    if isinstance(given, Manifest):
        return from_manifest(given), None
    if not _is_path(given):
        return _open_live(given)
    if (path := checkpoint_path(given, settings.baselines_dir)) is None:
        return from_manifest(open_source(given, settings.baselines_dir).manifest), None
    return _open_files(path)


def _open_live(model: Any) -> tuple[Trainer, Weights]:
    weights = weights_of(model, "the trainer", sharded=True)
    scalings = adapters.live_adapters(unwrapped(model)) if any(map(adapters.is_adapter_name, weights)) else {}
    return from_live(model, weights, scalings, under_tensor_parallelism=tensor_parallel_size() > 1), weights


def _open_files(path: Path) -> tuple[Trainer, Weights]:
    checkpoint = read_checkpoint(path)
    folder = path if os.path.isdir(path) else path.parent
    # PaddleFormers' checkpoint-N keeps its configs one level above the tensors in model_state/.
    above = folder.parent if folder.name == "model_state" else folder
    config = _json_in(folder, "config.json") or _json_in(above, "config.json")
    config = config or _json_in(folder / "huggingface", "config.json")  # where verl keeps it
    trainer = from_checkpoint(checkpoint, config if isinstance(config, dict) else {})
    if any(map(adapters.is_adapter_name, trainer.tensors)):
        configs = {name: found for name in _LORA_CONFIGS if (found := _json_in(above, name)) is not None}
        if len(configs) > 1:
            raise SnapshotError(f"{above} holds both {' and '.join(configs)}, and only one can be the adapter's")
        trainer = replace(trainer, lora_config=next(((f"{above}/{name}", one) for name, one in configs.items()), None))
    return trainer, checkpoint.tensors


def _json_in(folder: Path, name: str) -> Any:
    path = folder / name
    return parse_json(read_text(path), path) if os.path.isfile(path) else None


def _with_adapters(trainer: Trainer, declared: Conventions, planned: Iterable[Adapter] = ()) -> Trainer:
    if trainer.lora_config is None:
        kept = adapters.kept_scalings(planned) if planned else None
        return adapters.set_aside_adapters(trainer, trainer.scalings or kept, declared)
    path, config = trainer.lora_config
    trainer = adapters.set_aside_adapters(trainer, adapters.configured_scaling(config, path), declared)
    if trainer.adapters and not trainer.doubts:
        require_targets(config, path, trainer.adapters, trainer.tensors)
    if path.endswith("lora_config.json"):
        _require_known_order(trainer, config)
    return trainer


def _require_known_order(trainer: Trainer, config: Mapping[str, Any]) -> None:
    """PaddleFormers joins its ranks' shards of an adapter end to end, though each has its own gate and up."""
    degrees = (config.get(name) for name in ("tensor_model_parallel_size", "tensor_parallel_degree"))
    if any(type(degree) is int and degree > 1 for degree in degrees):
        for adapter in trainer.adapters:
            if len(trainer.stored(adapter.b).shards) == 1 and plain_name(adapter.module).endswith("up_gate_proj"):
                raise SnapshotError(
                    f"{adapter.b} was joined from tensor-parallel ranks, so the order of gate and up in it is not "
                    "known. Give the adapter as a file for each rank"
                )


def _require_no_adapter_files(folder: Path) -> None:
    """An index names the base's files alone, and the frozen base must not pass for the trained model."""
    if files := sorted(path.name for pattern in _ADAPTER_FILES for path in folder.glob(pattern)):
        raise SnapshotError(
            f"{folder} also holds the adapter {files[0]}. Give it with --adapter, or, for the base alone, "
            "name the base's own file or index"
        )
