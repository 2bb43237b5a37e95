"""Opening what a user gives as the trainer and as its adapter, and making the plan for it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from snapshot.checkpoints import Checkpoint, manifest_of, read_checkpoint
from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text, user_path
from snapshot.core.manifest import Manifest, names_in
from snapshot.core.settings import Conventions, Settings
from snapshot.engines.live import capture_model, tensors_of
from snapshot.sync.adapter_targets import require_targets
from snapshot.sync.adapters import (
    configured_scaling,
    is_adapter_name,
    kept_scalings,
    live_adapters,
    set_aside_adapters,
)
from snapshot.sync.assembling import require_equal_replicas
from snapshot.sync.format_choice import check_format_name
from snapshot.sync.merging import merge_adapters
from snapshot.sync.plan import Plan, make_plan
from snapshot.sync.spellings import plain_name
from snapshot.sync.traced import traced_plan
from snapshot.sync.trainer import Trainer, framework_of, live_config, live_origin, trainer_of
from snapshot.workflows.sources import checkpoint_path, open_source

_LORA_CONFIGS = ("lora_config.json", "adapter_config.json")
_ADAPTER_FILES = ("lora_model_state*.pdparams", "peft_model*.safetensors", "adapter_model*")


def plan_for(
    manifest: Manifest, trainer: Any, settings: Settings, trainer_format: str | None, adapter: Any = None
) -> Plan:
    check_format_name(trainer_format)
    # A rollout model that holds adapters of its own is sent them as they are.
    merges = not any(is_adapter_name(name) for names in manifest.mapping.values() for name in names_in(names)[:1])
    opened = open_trainer(trainer, settings, adapter) if merges or adapter is not None else _open(trainer, settings)
    return _plan(manifest, opened, settings, trainer_format)


def plan_as_loaded(manifest: Manifest, sent: Any, settings: Settings) -> Plan:
    """For a checkpoint that goes to the engine's own loader, which merges no adapters and knows no wrappers."""
    return _plan(manifest, replace(_open(sent, settings), for_loader=True), settings, "huggingface")


def _plan(manifest: Manifest, opened: Trainer, settings: Settings, trainer_format: str | None) -> Plan:
    if manifest.traces:
        if trainer_format not in (None, "auto", "huggingface"):
            raise SnapshotError(f"vLLM's loader takes Hugging Face's names and layouts, not those of {trainer_format}")
        merged = merge_adapters(replace(opened, framework="torch"), {})
        translates = trainer_format is not None and not opened.for_loader
        return traced_plan(manifest, merged, settings.trainer, translates=translates)
    return make_plan(manifest, opened, settings, trainer_format)


def open_trainer(given: Any, settings: Settings, adapter: Any = None) -> Trainer:
    """`given` is a checkpoint, any other source, a manifest, or a live model. `adapter` is a checkpoint or tensors."""
    trainer, declared = _open(given, settings), settings.trainer
    holds_adapters = any(map(is_adapter_name, trainer.headers))
    if holds_adapters and all(map(is_adapter_name, trainer.headers)):
        raise SnapshotError("the trainer holds only LoRA adapters: give it as --adapter, and its base as --trainer")
    if adapter is None:
        if not holds_adapters and trainer.folder and os.path.isdir(user_path(given, "the trainer")):
            _require_no_adapter_files(trainer.folder)
        return _with_scalings(trainer, declared) if holds_adapters else set_aside_adapters(trainer, None, declared)
    if holds_adapters:
        raise SnapshotError("the trainer holds LoRA adapters of its own, so --adapter cannot go over it")
    if declared.lora_merged:
        raise SnapshotError("lora_merged = true says that the trainer is already merged, so it takes no --adapter")
    base = set_aside_adapters(trainer, None, declared)
    if _is_path(adapter):
        found = _from_files(read_checkpoint(user_path(adapter, "--adapter")))
    else:
        found = live_trainer(adapter)
    own = _with_scalings(found, structs.replace(declared, lora_merged=False), base)
    if not own.adapters:
        raise SnapshotError("--adapter holds no LoRA adapter: no tensors are called lora_A and lora_B")
    if own.headers:
        raise SnapshotError(
            f"--adapter holds {len(own.headers)} tensor(s) that are no whole LoRA adapter, such as {min(own.headers)}. "
            "They would have to replace the base's: merge it with its own library, and give the merged weights"
        )
    return replace(
        base,
        adapters=own.adapters,
        ingredients=own.ingredients,
        parts={**base.parts, **own.parts},
        beside=own.tensors or dict(own.parts),
        notices=base.notices + own.notices,
    )


def tensors_of_trainer(plan: Plan, needed_by: str, *, allow_zeros: bool = False) -> Any:
    if plan.trainer.tensors is None:
        raise SnapshotError(
            f"{needed_by} needs the trainer's tensors, and a manifest has none: give a checkpoint or the model"
        )
    require_equal_replicas(plan.trainer)
    if not allow_zeros:
        from snapshot.sync.zeros import require_nonzero_weights  # it needs numpy

        require_nonzero_weights(plan, plan.trainer.tensors)
    return plan.trainer.tensors


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _open(given: Any, settings: Settings) -> Trainer:
    if isinstance(given, Trainer):
        return given
    if isinstance(given, Manifest):
        return trainer_of(given)
    if not _is_path(given):
        return live_trainer(given)
    if (path := checkpoint_path(given, settings.baselines_dir)) is None:
        return trainer_of(open_source(given, settings.baselines_dir).manifest)
    return _from_files(read_checkpoint(path))


def live_trainer(model: Any, planned: Trainer | None = None) -> Trainer:
    """What bare tensors cannot tell is as it was `planned`: their framework, config and adapters' scalings."""
    tensors = tensors_of(model)
    trainer = trainer_of(capture_model(tensors), tensors)
    trainer.config = live_config(model) or (planned.config if planned else {})
    if framework := framework_of(next(iter(tensors.values()))):
        trainer.framework, trainer.origin = framework, live_origin(framework)
    elif planned:
        shapes = {name: header.shape for name, header in trainer.headers.items()}
        # Under other names or shapes, they may well be another framework's.
        if all(shapes.get(name) == header.shape for name, header in planned.headers.items()):
            trainer.framework, trainer.origin = planned.framework, planned.origin
    if any(map(is_adapter_name, tensors)):
        trainer.scalings = live_adapters(model) or kept_scalings(planned.adapters if planned else [])
    return trainer


def _from_files(checkpoint: Checkpoint) -> Trainer:
    trainer = trainer_of(manifest_of(checkpoint), checkpoint.tensors or None)
    trainer = replace(trainer, parts=checkpoint.parts, folder=checkpoint.folder)
    config = _json_beside(checkpoint.folder, "config.json") or _json_beside(_config_folder(trainer), "config.json")
    trainer.config = config if isinstance(config, dict) else {}
    if checkpoint.format in ("pt", "np"):
        framework = "torch" if checkpoint.format == "pt" else "paddle"
        return replace(trainer, framework=framework, origin=f"its files' metadata says '{checkpoint.format}'")
    if "pickle" in checkpoint.containers:
        return replace(trainer, framework="paddle", origin="its files are Paddle's")
    return trainer


def _json_beside(folder: Path | None, name: str) -> Any:
    path = folder and folder / name
    return parse_json(read_text(path), path) if path and os.path.isfile(path) else None


def _config_folder(trainer: Trainer) -> Path | None:
    """PaddleFormers' checkpoint-N keeps its configs one level above the tensors in model_state/."""
    folder = trainer.folder
    return folder.parent if folder and folder.name == "model_state" else folder


def _with_scalings(trainer: Trainer, declared: Conventions, base: Trainer | None = None) -> Trainer:
    """`base` is given for adapters that come apart from it."""
    known, folder = trainer.scalings, _config_folder(trainer)
    configs = {name: config for name in _LORA_CONFIGS if (config := _json_beside(folder, name)) is not None}
    if len(configs) > 1:
        raise SnapshotError(f"{folder} holds both {' and '.join(configs)}, and only one can be the adapter's")
    for name, config in configs.items():
        known = configured_scaling(config, f"{folder}/{name}")
    trainer = set_aside_adapters(trainer, known, declared)
    if trainer.adapters and not trainer.doubts:
        for name, config in configs.items():
            require_targets(config, f"{folder}/{name}", trainer.adapters, (base or trainer).headers)
    if configs.get("lora_config.json"):
        _require_known_order(trainer, configs["lora_config.json"])
    return trainer


def _require_known_order(trainer: Trainer, config: Mapping[str, Any]) -> None:
    """PaddleFormers joins its ranks' parts of an adapter end to end, though each has its own gate and up."""
    degrees = (config.get(name) for name in ("tensor_model_parallel_size", "tensor_parallel_degree"))
    if any(type(degree) is int and degree > 1 for degree in degrees):
        for adapter in trainer.adapters:
            is_joined = adapter.b not in trainer.parts and not trainer.stored(adapter.b).shards
            if is_joined and plain_name(adapter.module).endswith("up_gate_proj"):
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
