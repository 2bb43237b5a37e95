"""Real gloo ranks that hold a trainer as torch shards it. Usage: sharded_ranks.py FOLDER

Each rank writes how every case ended to FOLDER/WORLD_SIZE.RANK.json. The ranks are forked, so torch is imported once.
"""

import dataclasses
import json
import multiprocessing
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

sys.path.insert(0, str(Path(__file__).parent.parent))
from rules.values.reference_sync import sync
from sync.tiny_moe import TinyMoe

import snapshot
from snapshot.distributed import transfer

FOLDER = Path(sys.argv[1])
MOE = TinyMoe(FOLDER)
ONE, TWO = MOE.predict(1), MOE.predict(2)
TIED = snapshot.load(Path(__file__).parent.parent / "project" / "format_2" / "qwen2.json")
NORM, ROUTER = "model.norm.weight", "model.layers.1.mlp.gate.weight"
RESULTS = {}


def case(name, action):
    try:
        RESULTS[name] = "returned", action()
    except (snapshot.SnapshotError, snapshot.MismatchError) as error:
        RESULTS[name] = type(error).__name__, " ".join(str(error).split())
    except Exception:
        RESULTS[name] = "crashed", traceback.format_exc()


def on_torch(arrays):
    return {
        name: torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
        for name, array in arrays.items()
    }


class Module(nn.Module):
    def forward(self):
        raise NotImplementedError


def build(tensors):
    """A model with these names. Its float32 tensors are buffers, since FSDP wants parameters of one dtype."""
    model = Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Linear(1, 1, bias=False) if part.endswith("_proj") else Module())
            module = getattr(module, part)
        if "correction_bias" in name:
            module.register_buffer(last, tensor.clone())
        else:
            setattr(module, last, nn.Parameter(tensor.clone()))
    return model


def fsdp2(model, mesh):
    for layer in model.model.layers.children():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            is_row = name.endswith(("o_proj", "down_proj"))
            parallelize_module(module, mesh, RowwiseParallel() if is_row else ColwiseParallel())
    return model


def stale(baseline, rank):
    """A rollout rank whose every element is 7, its padding too."""
    tensors = {}
    for key, one in baseline.rank(rank).parameters.items():
        tensors[key] = (
            tensors[one.same_as] if one.same_as else torch.full(one.shape, 7, dtype=getattr(torch, one.dtype))
        )
    return tensors


def wrong_keys(got, expected):
    return [key for key in expected if got[key].dtype != expected[key].dtype or not got[key].equal(expected[key])]


def synced(trainer, baseline=TWO, expected=None, **options):
    """The keys that `apply` and `load` get wrong, against a sync in plain numpy. Then the guard must pass."""
    size, group = len(baseline.views), dist.group.WORLD
    rank = dist.get_rank() - (dist.get_world_size() - size)  # the last processes fill the rollout ranks
    rank = rank if rank >= 0 else None
    plan = snapshot.plan(baseline, trainer, group, **options)
    applied = on_torch(dict(plan.apply(trainer, rank, group)))
    rollout = None if rank is None else stale(baseline, rank)
    addresses = [tensor.data_ptr() for tensor in (rollout or {}).values()]
    plan.load(rollout, trainer, rank, group)
    assert addresses == [tensor.data_ptr() for tensor in (rollout or {}).values()]
    by_rank = None if rank is None else [rollout if one == rank else None for one in range(size)]
    snapshot.assert_synced(by_rank, trainer, baseline, group, **options)
    right = {} if rank is None else (expected or [on_torch(one) for one in sync(MOE, size)])[rank]
    return wrong_keys(applied, right) + wrong_keys(rollout, right)


def load_into_two(plan, trainer, rollout):
    rank = dist.get_rank()
    return plan.load(rollout if rank < 2 else None, trainer, rank if rank < 2 else None, dist.group.WORLD)


def guard_two(rollout, trainer, baseline):
    by_rank = [rollout if one == dist.get_rank() else None for one in range(2)] if dist.get_rank() < 2 else None
    return snapshot.assert_synced(by_rank, trainer, baseline, dist.group.WORLD).ok


def three_ranks(rank):
    mesh, group = dist.init_device_mesh("cpu", (3,)), dist.group.WORLD
    model = fsdp2(build(on_torch(MOE.export)), mesh)
    case("rows of the router", lambda: len(model.state_dict()[ROUTER].to_local()))
    case("fsdp2 to 2", lambda: synced(model))
    case("fsdp2 to 1", lambda: synced(model, ONE))
    case("fsdp2's state dict", lambda: synced(model.state_dict()))
    in_float32 = {name: tensor.float() for name, tensor in on_torch(MOE.export).items()}
    case("fsdp2 in float32", lambda: synced(fsdp2(build(in_float32), mesh)))
    usual, transfer.BUCKET_BYTES = transfer.BUCKET_BYTES, 30_000
    case("fsdp2 in small buckets", lambda: synced(model))
    transfer.BUCKET_BYTES = usual

    right = on_torch(sync(MOE, 2)[rank % 2])
    case("check", lambda: snapshot.check(TWO, model, trainer_format="auto").exit_code)
    case("check of values", lambda: snapshot.check(TWO, model, sync(MOE, 2), True, allow_partial=True).exit_code)
    case("apply without the group", lambda: len(dict(snapshot.plan(TWO, model).apply(model, 0))))
    case("load without the group", lambda: snapshot.plan(TWO, model).load(stale(TWO, 0), model, 0))
    case("guard without the group", lambda: snapshot.assert_synced(sync(MOE, 2), model, TWO, allow_partial=True).ok)
    case("capture", lambda: captured(model))
    right[NORM][-1] += rank
    case("guard, one wrong element", lambda: guard_two(right, model, TWO))

    plan, rollout = snapshot.plan(TWO, model, group), stale(TWO, rank % 2)
    case("expanded", lambda: load_into_two(plan, model, rollout | {NORM: rollout[NORM][:1].expand(64)}))
    drifted = {name: buffer + (rank == 1) for name, buffer in model.named_buffers()}
    case("drifted, load", lambda: load_into_two(plan, model.state_dict() | drifted, rollout))
    case("drifted, apply", lambda: len(dict(plan.apply(model.state_dict() | drifted, rank % 2, group))))
    if rank == 2:
        model.state_dict()[NORM].to_local()[-1] = torch.nan
    case("NaN in the last shard", lambda: load_into_two(plan, model, rollout))
    case("written despite NaN", lambda: wrong_keys(rollout, stale(TWO, rank % 2)))

    partial = on_torch(MOE.export) | {NORM: DTensor.from_local(torch.ones(64).bfloat16(), mesh, [Partial()])}
    case("Partial, plan", lambda: snapshot.plan(TWO, partial, group).ok)
    case("Partial, check", lambda: snapshot.check(TWO, partial).ok)
    case("Partial, capture", lambda: bool(snapshot.capture(partial, group=group)))
    case("Partial, guard", lambda: guard_two(right, partial, TWO))

    fsdp1 = FullyShardedDataParallel(build(on_torch(MOE.export)), device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(fsdp1, StateDictType.SHARDED_STATE_DICT)
    case("fsdp1", lambda: synced(fsdp1))
    case("fsdp1's state dict", lambda: synced(fsdp1.state_dict()))
    case("fsdp1, no baseline on a rank", lambda: snapshot.plan(TWO if rank else "absent.json", fsdp1, group).ok)
    plan = snapshot.plan(TWO, fsdp1, group)
    case("fsdp1, no rank on a rank", lambda: plan.load(rollout, fsdp1, rank % 2 if rank else None, group))
    tied_head(rank, mesh)


def captured(model):
    manifest = snapshot.capture(model, group=dist.group.WORLD)
    manifest.save(path := FOLDER / f"trainer.{dist.get_rank()}.json")
    shards = [snapshot.load(path).rank(rank).parameters[ROUTER] for rank in range(3)]
    same_copies = snapshot.plan(TWO, path).copies(1) == snapshot.plan(TWO, on_torch(MOE.export)).copies(1)
    return [[one.shape, one.global_shape] for one in shards], same_copies


def tied_head(rank, mesh):
    """vLLM's Qwen2 at size 2, whose head is its embedding."""
    random = np.random.default_rng(0)
    arrays = {name: random.normal(size=one.shape) for name, one in TIED.traces[0].fed.items()}
    tensors = on_torch({name: array.astype(ml_dtypes.bfloat16) for name, array in arrays.items()})
    words = torch.cat([tensors["model.embed_tokens.weight"], torch.zeros(56, 128).bfloat16()])
    expected = [{"model.embed_tokens.weight": half, "lm_head.weight": half} for half in words.chunk(2)]

    def tied():
        model = build(tensors | {"lm_head.weight": words[:200]})
        model.lm_head.weight = model.model.embed_tokens.weight
        return model

    case("tied", lambda: synced(fsdp2(tied(), mesh), TIED, expected))
    model = tied()
    fully_shard(model.model.embed_tokens, mesh=mesh)
    fully_shard(model.lm_head, mesh=mesh)
    fsdp2(model, mesh)
    case("untied, but still equal", lambda: synced(model, TIED, expected))
    plan, rollout = snapshot.plan(TIED, model, dist.group.WORLD), stale(TIED, rank % 2)
    load_into_two(plan, model, rollout)
    before = {key: tensor.clone() for key, tensor in rollout.items()}
    model.state_dict()[NORM].to_local().add_(1)
    if rank == 2:
        model.state_dict()["lm_head.weight"].to_local()[-1, -1] += 1
    case("untied, plan", lambda: snapshot.plan(TIED, model, dist.group.WORLD).copies(0))
    case("untied, load", lambda: load_into_two(plan, model, rollout))
    case("written despite the untied head", lambda: wrong_keys(rollout, before))
    model.state_dict()[NORM].to_local().copy_(tensors[NORM].chunk(3)[rank])
    case("untied, guard", lambda: guard_two(rollout, model, TIED))


def fused(size, *, stacked=False):
    """As transformers fuses gate and up. Each of `size` runs of rows has its own."""
    tensors = on_torch(MOE.export)
    for name in [name for name in tensors if "gate_proj" in name and (".experts." in name) == stacked]:
        gate, up = tensors.pop(name).chunk(size), tensors.pop(name.replace("gate_proj", "up_proj")).chunk(size)
        rows = [half for pair in zip(gate, up, strict=True) for half in pair]
        tensors[name.replace("gate_proj", "gate_up_proj")] = torch.cat(rows)
    for module in ("gate_up_proj", "down_proj") if stacked else ():
        experts = [tensors.pop(f"model.layers.1.mlp.experts.{expert}.{module}.weight") for expert in range(4)]
        tensors[f"model.layers.1.mlp.experts.{module}"] = torch.stack(experts)
    return tensors


def with_placements(tensors, mesh, axes):
    def placement(name):
        return next((Shard(axis) for end, axis in axes.items() if name.endswith(end)), Replicate())

    return {name: distribute_tensor(tensor, mesh, [placement(name)]) for name, tensor in tensors.items()}


def like_full_tensor(tensor):
    """Whether a plain copy of the tensor gets what torch's own gather does."""

    class Rollout:
        def state_dict(self):
            return {"x": torch.empty(tensor.shape)}

        def get_name_mappings_to_training(self, trainer_degree=None):
            return {"x": "x"}

    trainer, group, full = {"x": tensor}, dist.group.WORLD, tensor.full_tensor()
    rollout = Rollout().state_dict()
    snapshot.plan(snapshot.capture(Rollout()), trainer, group).load(rollout, trainer, 0, group)
    return rollout["x"].equal(full)


def four_ranks(rank):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    case("hsdp", lambda: synced(fsdp2(build(on_torch(MOE.export)), mesh)))
    case("tensor parallel", lambda: synced(tensor_parallel(build(on_torch(MOE.export)), mesh["tp"])))
    both = fsdp2(tensor_parallel(build(on_torch(MOE.export)), mesh["tp"]), mesh["dp"])
    case("strided", lambda: type(both.state_dict()["model.layers.0.mlp.up_proj.weight"].placements[0]).__name__)
    case("fsdp2 over tensor parallel", lambda: synced(both))

    def strided(rows):
        model = build({"x_proj.weight": torch.arange(1.0, rows * 5 + 1).reshape(rows, 5)})
        return fully_shard(tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"]).state_dict()["x_proj.weight"]

    for rows in (8, 6, 2, 7):
        case(f"strided, {rows} rows", lambda rows=rows: like_full_tensor(strided(rows)))
    values = torch.arange(1.0, 36).reshape(5, 7)
    for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(-1)]):
        tensor = distribute_tensor(values, mesh, placements)
        case(
            f"placements {[getattr(one, 'dim', None) for one in placements]}", lambda one=tensor: like_full_tensor(one)
        )

    spec = distribute_tensor(torch.ones(8), mesh, [Shard(0), Shard(0)])._spec
    spec = dataclasses.replace(spec, shard_order=(spec.shard_order[0]._replace(mesh_dims=(1, 0)),))
    case("shard_order", lambda: like_full_tensor(DTensor(torch.full([2], rank + 1.0), spec, requires_grad=False)))
    tensor = distribute_tensor(values, mesh["tp"], [Shard(0)]).redistribute(placements=[Replicate()], async_op=True)
    case("gathered asynchronously", lambda: like_full_tensor(tensor))

    declared = {"settings": {"trainer": {"fused_shards": 2}}}
    case("fused, fsdp2", lambda: synced(fsdp2(build(fused(1)), mesh)))
    case("stacked, fsdp2", lambda: synced(fsdp2(build(fused(1, stacked=True)), mesh)))
    packed = tensor_parallel(build(fused(2)), mesh["tp"])
    gathered = {name: one.full_tensor() if "gate_up" in name else one for name, one in packed.state_dict().items()}
    stacks = {"experts.gate_up_proj": 1, "experts.down_proj": 2}
    trainers = {
        "tensor parallel": packed,
        "under fsdp2": fsdp2(tensor_parallel(build(fused(2)), mesh["tp"]), mesh["dp"]),
        "only by columns": with_placements(fused(2), mesh["tp"], {"gate_up_proj.weight": 0}),
        "stacked": with_placements(fused(2, stacked=True), mesh["tp"], stacks),
        "gathered": gathered,
    }
    for name, trainer in trainers.items():
        case(f"packed, {name}", lambda trainer=trainer: synced(trainer))
        case(f"packed, {name}, guard", lambda trainer=trainer: guard_two(sync(MOE, 2)[rank % 2], trainer, TWO))
        case(f"packed, {name}, declared", lambda trainer=trainer: synced(trainer, **declared))
    case("packed, no spec", lambda: fused_without_a_spec(packed.state_dict()))


def fused_without_a_spec(state):
    trainer = {name: one for name, one in state.items() if name.startswith("model.layers.0.mlp.")}

    class Rollout:
        def state_dict(self):
            return {name: torch.empty(one.shape, dtype=one.dtype) for name, one in trainer.items()}

        def get_name_mappings_to_training(self, trainer_degree=None):
            return {name: name for name in trainer}

    return len(snapshot.plan(snapshot.capture(Rollout()), trainer, dist.group.WORLD).copies(0))


def run(cases, rank, size):
    torch.set_num_threads(1)
    store = f"file://{FOLDER}/store.{size}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    cases(rank)
    (FOLDER / f"{size}.{rank}.json").write_text(json.dumps(RESULTS))
    dist.barrier()


for cases, size in ((three_ranks, 3), (four_ranks, 4)):
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(cases, n, size)) for n in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
