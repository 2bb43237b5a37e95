"""Four CPU ranks of the real Megatron-Core. For each folder, they build its model, run it, save it and sync it.

Each rank takes its slices of the folder's Hugging Face weights by hand, without the package under test and without
`sharded_state_dict()`. The forward pass then shows that those were the right slices.
"""

import contextlib
import json
import pickle
import re
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from safetensors.torch import load_file

import snapshot

RANKS = 4
# Megatron's module, and the one in a Hugging Face checkpoint.
MODULES = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention": "self_attn",
    "linear_proj": "o_proj",
    "linear_fc2": "down_proj",
    "router.expert_bias": "gate.e_score_correction_bias",
    "router": "gate",
    "local_experts.": "",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
    "kv_layernorm": "kv_a_layernorm",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
}


class PlainAttention(torch.nn.Module):
    """Megatron's own cannot have narrower values than keys, as latent attention does. It has no weights."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, **__):
        heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        return output.permute(2, 0, 1, 3).flatten(2)


def build(config, case, chunk):
    settings = {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config["head_dim"],
        "normalization": "RMSNorm",
        "layernorm_epsilon": config["rms_norm_eps"],
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "pipeline_dtype": torch.float32,
    }
    is_latent = "kv_lora_rank" in case["model"]
    settings = (MLATransformerConfig if is_latent else TransformerConfig)(**settings | case["ranks"] | case["model"])
    place = {"ignore_virtual": False, "vp_stage": chunk}
    multiple = 128 * settings.tensor_model_parallel_size
    block = get_gpt_decoder_block_spec(settings, use_transformer_engine=False, normalization="RMSNorm", vp_stage=chunk)
    for layer in block.layer_specs if is_latent else ():
        layer.submodules.self_attention.submodules.core_attention = PlainAttention
    return GPTModel(
        settings,
        block,
        vocab_size=config["vocab_size"] + -config["vocab_size"] % multiple,
        max_sequence_length=16,
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        parallel_output=False,
        share_embeddings_and_output_weights=config["tie_word_embeddings"],
        position_embedding_type="rope",
        rotary_percent=config.get("partial_rotary_factor", 1.0),
        vp_stage=chunk,
    ).eval()


def fill(model, weights, config, renames):
    def published(name):
        for old, new in renames.items():
            name = name.replace(old, new)
        return weights.get(name, weights["model.embed_tokens.weight"] if name == "lm_head.weight" else None)

    for name, tensor in model.state_dict().items():
        if name.endswith("_extra_state") or tensor is None:
            continue
        group = parallel_state.get_tensor_model_parallel_group()
        if layer := re.match(r"decoder\.layers\.([0-9]+)", name):
            name = name.replace(layer[0], f"model.layers.{model.decoder.layers[int(layer[1])].layer_number - 1}")
        if expert := re.search(r"local_experts\.([0-9]+)", name):
            first = model.decoder.layers[int(layer[1])].mlp.local_expert_indices[0]
            name = name.replace(expert[0], f"local_experts.{first + int(expert[1])}")
            group = parallel_state.get_expert_tensor_parallel_group()
        for old, new in MODULES.items():
            name = name.replace(old, new)
        if "linear_qkv" in name:
            fused, kv_heads = published(name.replace("linear_qkv", "qkv_proj")), config["num_key_value_heads"]
            sizes = [heads * config["head_dim"] for heads in (config["num_attention_heads"], kv_heads, kv_heads)]
            parts = [published(name.replace("linear_qkv", f"{part}_proj")) for part in "qkv"]
            by_head = zip(
                *(part.chunk(kv_heads) for part in (parts if fused is None else fused.split(sizes))), strict=True
            )
            full = torch.cat([part for head in by_head for part in head])
        elif "linear_fc1" in name:
            fused = published(name.replace("linear_fc1", "gate_up_proj"))
            parts = [published(name.replace("linear_fc1", f"{part}_proj")) for part in ("gate", "up")]
            by_rank = zip(
                *(part.chunk(group.size()) for part in (parts if fused is None else fused.chunk(2))), strict=True
            )
            full = torch.cat([part for rank in by_rank for part in rank])
        else:
            full = published(name)
        if "embed_tokens" in name or "lm_head" in name:  # Megatron's padding is not zero
            full = torch.cat([full, torch.ones(model.vocab_size - len(full), full.shape[1])])
        for axis, length in enumerate(tensor.shape):
            full = full if full.shape[axis] == length else full.chunk(group.size(), axis)[group.rank()]
        tensor.copy_(full)


def forward(chunks, tokens):
    """The logits on the last stage, and None on the others."""
    for model in chunks:
        if not model.pre_process:
            hidden = torch.empty(tokens.shape[1], 1, model.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        future = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        output = model(tokens, torch.arange(tokens.shape[1])[None], future)
        if model.post_process:
            return output
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def verdict(call):
    try:
        return call()
    except snapshot.MismatchError as error:
        return error.report
    except snapshot.SnapshotError as error:
        return str(error)


def sync(trainer, manifest, expected, wrong_tensor):
    """The first processes are the rollout model's ranks too."""
    world, rank = dist.group.WORLD, dist.get_rank() if dist.get_rank() < len(expected) else None
    plan = snapshot.plan(manifest, trainer, group=world)
    rollout = None if rank is None else {key: array.copy() for key, array in expected[rank].items()}
    applied = dict(plan.apply(trainer, rank, group=world))
    for key in applied:
        rollout[key][...] = 5
    plan.load(rollout, trainer, rank, group=world)
    results = {"applied": applied, "loaded": rollout, "copies": plan.copies(rank or 0)}
    results["alone"] = verdict(lambda: list(plan.apply(trainer, 0)))
    rollout = None if rank is None else expected[rank]
    results["right"] = verdict(lambda: snapshot.assert_synced(rollout, trainer, manifest, group=world))
    results["checksums"] = snapshot.checksums(trainer, manifest, side="trainer")
    wrong_tensor[-1, -1] += 1
    results["wrong checksums"] = snapshot.checksums(trainer, manifest, side="trainer")
    results["wrong"] = verdict(lambda: snapshot.assert_synced(rollout, trainer, manifest, group=world))
    wrong_tensor[-1, -1] -= 1
    for name in ("right", "wrong"):
        report = results[name]
        results[name] = report if isinstance(report, str) else (report.exit_code, report.findings, str(report))
    return results


def run_case(folder):
    config, case = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "case"))
    parallel_state.initialize_model_parallel(**case["ranks"], distributed_timeout_minutes=5)
    count = case["ranks"].get("virtual_pipeline_model_parallel_size")
    chunks = [build(config, case, chunk) for chunk in (range(count) if count else [None])]
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    for model in chunks:
        fill(model, weights, config, case["renames"])
    results = {"logits": forward(chunks, torch.tensor([case["tokens"]]))}

    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True), **case["saving"]}
    sharded = {f"model{n}": model.sharded_state_dict(metadata=dict(metadata)) for n, model in enumerate(chunks)}
    trainer = sharded if case["saving"] else [_BaseDataParallel(model.config, model) for model in chunks]
    # Only the last process's copy of it goes wrong.
    down = [tensor for name, tensor in chunks[-1].state_dict().items() if name.endswith("linear_fc2.weight")][-1]
    for path in sorted(folder.glob("*.expected")):
        expected = pickle.loads(path.read_bytes())
        wrong_tensor = down if dist.get_rank() == RANKS - 1 else down.clone()
        results[path.stem] = sync(trainer, snapshot.load(path.with_suffix(".manifest")), expected, wrong_tensor)
    dist_checkpointing.save(sharded, str(folder / "checkpoint"))
    (folder / f"rank{dist.get_rank()}.results").write_bytes(pickle.dumps(results))
    parallel_state.destroy_model_parallel()


def run_rank(rank, folders):
    # Megatron asks for its GPU, and for that GPU's random numbers, even where it needs neither.
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda: None
    torch.Tensor.cuda = lambda tensor: tensor
    # It uses these names even without Transformer Engine.
    moe_utils.te_general_gemm, multi_latent_attention.TELinear = None, Mock
    tensor_parallel.get_cuda_rng_tracker = lambda: Mock(fork=contextlib.nullcontext)
    # Its own queue starts a process that imports everything again.
    filesystem_async._results_queue = torch.multiprocessing.get_context("fork").Manager().Queue()
    torch.set_num_threads(1)
    store = f"file://{folders[0].parent}/store"
    dist.init_process_group("gloo", store, timedelta(minutes=5), world_size=RANKS, rank=rank)
    with torch.no_grad():
        for folder in folders:
            run_case(folder)


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    torch.multiprocessing.start_processes(run_rank, (folders,), RANKS, start_method="fork")
