"""Saves FOLDER/safetensors in every way that torch's trainers do, on four ranks: `checkpoint_ranks.py FOLDER`."""

import shutil
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

RANKS = 4


def build(weights):
    model = torch.nn.Module()
    for name, value in weights.items():
        *path, leaf = name.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        if leaf == "e_score_correction_bias":
            module.register_buffer(leaf, value.clone())
        else:
            module.register_parameter(leaf, torch.nn.Parameter(value.clone()))
    return model


def main(rank, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=300), world_size=RANKS, rank=rank)
    weights = load_file(folder / "safetensors" / "model.safetensors")
    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def save_as_verl(name, state):
        (folder / name / "huggingface").mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / name / f"model_world_size_{RANKS}_rank_{rank}.pt")
        torch.save({"state": {}}, folder / name / f"optim_world_size_{RANKS}_rank_{rank}.pt")
        if rank == 0:
            shutil.copy(folder / "config.json", folder / name / "huggingface")

    fsdp2 = fully_shard(build(weights), mesh=line)
    save_as_verl("verl-fsdp2", fsdp2.state_dict())
    dcp.save(fsdp2.state_dict(), checkpoint_id=folder / "dcp")
    for name, consolidate in [("dcp-hf", False), ("dcp-hf-consolidated", True)]:
        files = {key: 1 + number % 2 for number, key in enumerate(weights)}
        writer = dcp.HuggingFaceStorageWriter(
            str(folder / name), files, save_distributed=True, enable_consolidation=consolidate
        )
        dcp.save(fsdp2.state_dict(), storage_writer=writer)
    model_state, optimizer_state = get_state_dict(fsdp2, torch.optim.AdamW(fsdp2.parameters()))
    dcp.save({"app": {"model": model_state, "optim": optimizer_state}}, checkpoint_id=folder / "dcp-app")
    dcp.save({"model": model_state, "optimizer": optimizer_state, "step": 3}, checkpoint_id=folder / "dcp-nested")
    dcp.save({**model_state, "optimizer": optimizer_state}, checkpoint_id=folder / "dcp-beside")

    save_as_verl("verl-hsdp", fully_shard(build(weights), mesh=square).state_dict())

    # FSDP2 over tensor parallelism, which gives _StridedShard where both split the rows.
    model = build(weights)
    for name, module in model.named_modules():
        for leaf, value in list(module.named_parameters(recurse=False)):
            split = Shard(1) if name.endswith(("o_proj", "down_proj")) else Shard(0)
            placement = split if name.endswith("_proj") else Replicate()
            module.register_parameter(leaf, torch.nn.Parameter(distribute_tensor(value, square["tp"], [placement])))
    state = fully_shard(model, mesh=square["dp"]).state_dict()
    save_as_verl("verl-fsdp2-tp", state)
    dcp.save(state, checkpoint_id=folder / "dcp-fsdp2-tp")

    for name, mesh in [("verl-fsdp1", None), ("verl-fsdp1-mesh", line)]:  # ShardedTensors, and DTensors
        fsdp1 = FullyShardedDataParallel(build(weights), device_id=torch.device("cpu"), device_mesh=mesh)
        with FullyShardedDataParallel.state_dict_type(fsdp1, StateDictType.SHARDED_STATE_DICT):
            save_as_verl(name, fsdp1.state_dict())

    tied = build({"embed.weight": weights["lm_head.weight"], "head.weight": weights["lm_head.weight"]})
    tied.head.weight = tied.embed.weight
    save_as_verl("tied", fully_shard(tied, mesh=line).state_dict())
    save_as_verl("partial", {"w": DTensor.from_local(torch.ones(2), line, [Partial()])})
    save_as_verl("drifted", {"w": torch.full((2,), float(rank))})
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), RANKS, start_method="fork")
