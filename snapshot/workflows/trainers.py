"""Opening what a user gives as the trainer and as its adapter, and making the plan for it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from snapshot.checkpoints import read_checkpoint
from snapshot.checkpoints.configs import config_beside, folders_of, json_in
from snapshot.core.errors import SnapshotError
from snapshot.core.files import user_path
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
from snapshot.trainers.detection import in_own_format
from snapshot.trainers.naming import plain_name
from snapshot.trainers.saved_modules import PEFT_ROOT, copies_in_use, replacements, several_adapters
from snapshot.trainers.trainer import Adapter, Trainer, from_checkpoint, from_live, from_manifest, merge_trainers
from snapshot.trainers.tuners import listed, require_plain_tensors
from snapshot.weights.live import EmptyModelError, unwrapped, weights_of
from snapshot.weights.tensor import Weights
from snapshot.workflows.adapter_files import adapter_at, require_no_adapter_in
from snapshot.workflows.sources import checkpoint_path, open_source

_LORA_CONFIGS = ("lora_config.json", "adapter_config.json")
_Opened = tuple[Trainer, Weights | None]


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
    """`given` is a source, a manifest, a live model, or None. `adapter` is a checkpoint, tensors, or a list of them."""
    if given is None:
        return OpenTrainer()
    try:
        opened = _as_trained(given, *_open(given, settings))
    except EmptyModelError:
        return OpenTrainer()
    base, weights = opened
    halves = list(filter(adapters.is_adapter_name, base.tensors))
    if halves and len(halves) == len(base.tensors):
        raise SnapshotError(
            "the trainer has only LoRA adapters: give it as --adapter, and its base as --trainer "
            "(adapter= and trainer= in Python)"
        )
    if adapter is None:
        has_pefts_file = any(map(adapters.is_in_pefts_file, halves))
        if base.origin.in_files and (has_pefts_file or not halves):
            require_no_adapter_in(user_path(given, "the trainer"), reads_own=has_pefts_file)
        # The adapter's file may have been joined with its base, and its full tensors then lie beside the frozen ones.
        of_adapter = {name for name in base.tensors if name.startswith(PEFT_ROOT)} if has_pefts_file else set()
        if of_adapter and (others := base.tensors.keys() - of_adapter):
            opened = _over(_only(opened, others), _only(opened, of_adapter))
        return OpenTrainer(*opened)
    if halves:
        raise SnapshotError("the trainer has LoRA adapters of its own, so --adapter cannot be added")
    if settings.trainer.lora_merged:
        raise SnapshotError("lora_merged = true says that the trainer is already merged, so it takes no --adapter")
    if not (several := listed(adapter)):
        raise SnapshotError("the list of adapters is empty; give None for the base alone")
    distinct = {os.path.realpath(user_path(one, "--adapter")) if _is_path(one) else id(one) for one in several}
    if len(distinct) < len(several):
        raise SnapshotError("one adapter is given twice, and would be merged twice")
    opened = replace(base, origin=base.origin._replace(adapter_apart=True)), weights
    for number, one in enumerate(several, 1):
        opened = _over(opened, _open_adapter(one, f"adapter{number}" if len(several) > 1 else None))
    return OpenTrainer(*opened)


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
    # First, since an adapter is matched with the base by the names of its views.
    trainer, trainer_format = in_own_format(manifest, merge_trainers(list(of_ranks)), settings.trainer, trainer_format)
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


def _open(given: Any, settings: Settings) -> _Opened:
    if isinstance(given, Manifest):
        return from_manifest(given), None
    if not _is_path(given):
        return _open_live(given)
    if (path := checkpoint_path(given, settings.baselines_dir)) is None:
        return from_manifest(open_source(given, settings.baselines_dir).manifest), None
    return _open_files(path)


def _open_live(model: Any) -> tuple[Trainer, Weights]:
    weights = weights_of(model, "the trainer", sharded=True)
    return from_live(model, weights, under_tensor_parallelism=tensor_parallel_size() > 1), weights


def _open_files(path: Path) -> tuple[Trainer, Weights]:
    checkpoint = read_checkpoint(path)
    trainer = from_checkpoint(checkpoint, config_beside(path))
    if any(map(adapters.is_adapter_name, trainer.tensors)):
        trainer = replace(trainer, lora_configs=_lora_configs(path))
    return trainer, checkpoint.tensors


def _lora_configs(path: Path) -> dict[str | None, tuple[str, Any]]:
    folder = folders_of(path)[1]
    folder = folder / "lora_adapter" if os.path.isdir(folder / "lora_adapter") else folder  # where verl keeps it
    configs = {name: found for name in _LORA_CONFIGS if (found := json_in(folder, name)) is not None}
    if len(configs) > 1:
        raise SnapshotError(
            f"{folder} contains both {' and '.join(configs)}, and it is not known which is the adapter's config"
        )
    return next(({None: (f"{folder}/{name}", config)} for name, config in configs.items()), {})


def _as_trained(given: Any, trainer: Trainer, weights: Weights | None) -> _Opened:
    """With what a live model's layers say of their adapters, and without the tensors that it does not compute with."""
    live = adapters.live_adapters(unwrapped(given), trainer.tensors)
    opened = replace(trainer, scalings=live.scalings), weights
    names = copies_in_use(trainer.tensors, live.active_copies)
    return opened if names is None else _renamed(opened, names)


def _renamed(opened: _Opened, names: Mapping[str, str]) -> _Opened:
    trainer, weights = opened
    return trainer.renamed(names), None if weights is None else {new: weights[old] for old, new in names.items()}


def _only(opened: _Opened, names: Iterable[str]) -> _Opened:
    return _renamed(opened, {name: name for name in sorted(names)})


def _open_adapter(given: Any, name: str | None) -> _Opened:
    """One of several gets a `name`, as in a live model."""
    if _is_path(given):
        given = adapter_at(user_path(given, "--adapter"))
        for where, config in _lora_configs(given).values():  # another tuner's tensors need not look like an adapter
            adapters.require_plain_config(config, where)
    opened = _as_trained(given, *(_open_files(given) if _is_path(given) else _open_live(given)))
    adapter = opened[0]
    require_plain_tensors(adapter.tensors)
    pairs, lone = adapters.pair_halves(adapter.tensors)
    if not pairs:
        raise SnapshotError("--adapter contains no LoRA adapter: no tensors are called lora_A and lora_B")
    # peft's full tensors replace the base's. Paddle's may be laid out in any way.
    if others := lone or [one for one in adapter.tensors if not (pairs[0].out_in or adapters.is_adapter_name(one))]:
        raise SnapshotError(
            f"--adapter contains {len(others)} tensor(s) that are not part of a complete LoRA adapter, such as "
            f"{min(others)}. Merge it with its own library, and give the merged weights"
        )
    if len(names := {pair.name for pair in pairs}) > 1 and not adapter.scalings:
        raise several_adapters(len(names))
    if name is None:
        return opened
    if not adapters.is_in_pefts_file(pairs[0].a):
        raise SnapshotError("only adapters that peft has saved can be given several at a time")
    adapter = replace(adapter, lora_configs={name: adapter.lora_configs[None]} if adapter.lora_configs else {})
    return _renamed((adapter, opened[1]), {one: adapters.with_adapter_name(one, name) for one in adapter.tensors})


def _over(frozen: _Opened, adapter: _Opened) -> _Opened:
    """The base with an adapter's halves added, and with its full tensors in place of the frozen ones."""
    halves = {name: name for name in adapter[0].tensors if adapters.is_adapter_name(name)}
    kept, places = replacements(frozen[0], [name for name in adapter[0].tensors if name not in halves])
    base, weights = _renamed(frozen, kept)
    added, added_weights = _renamed(adapter, halves | places)
    both = replace(
        base,
        tensors={**base.tensors, **added.tensors},
        scalings=added.scalings,
        lora_configs={**base.lora_configs, **added.lora_configs},
        replaced=(*base.replaced, *places.values()),
        notices=tuple(dict.fromkeys(base.notices + added.notices)),
    )
    return both, None if weights is None else {**weights, **(added_weights or {})}


def _with_adapters(trainer: Trainer, declared: Conventions, planned: Iterable[Adapter] = ()) -> Trainer:
    if not trainer.lora_configs:
        kept = adapters.kept_scalings(planned) if planned else None
        return adapters.set_aside_adapters(trainer, trainer.scalings or kept, declared)
    for path, config in trainer.lora_configs.values():
        adapters.require_plain_config(config, path)
    trainer = adapters.set_aside_adapters(trainer, adapters.configured_scaling(trainer.lora_configs), declared)
    for name, (path, config) in trainer.lora_configs.items():
        if not trainer.undecided and (own := [adapter for adapter in trainer.adapters if name in (None, adapter.name)]):
            trainer = replace(trainer, notices=(*trainer.notices, *require_targets(config, path, own, trainer)))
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
                    f"{adapter.b} was gathered from tensor-parallel ranks, so the order of gate and up in it is not "
                    "known. Give the adapter as a file for each rank"
                )
