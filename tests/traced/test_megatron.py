"""The real Megatron-Core on four CPU ranks, as the trainer of vLLM's and of FastDeploy's models.

Megatron's forward pass must give transformers' logits, so it holds the same model as the Hugging Face weights. What a
rollout rank must then hold comes from those weights: through vLLM's own loader, or through a sender of the tests' own.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from traced import tiny_configs as tiny
from traced.real_load import as_numpy, as_torch, random_weights, really_loaded
from trainers.published import exactly, synced

import snapshot
from snapshot.core.copies import box_shape, slices
from support import run

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.one_call  # the ranks call the guard, and these tests call `check`

TOKENS = [3, 199, 17, 42, 5, 120, 64, 9]
TP, PP, VPP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "virtual_pipeline"))
EP, EXPERT_TP = "expert_model_parallel_size", "expert_tensor_parallel_size"
MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 48, "moe_router_topk": 2}
BIASED_MOE = MOE | {
    "moe_layer_freq": [0, 1],
    "moe_shared_expert_intermediate_size": 48,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}
QWEN_MOE = tiny.QWEN3_MOE | {"norm_topk_prob": True}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 512, "qk_head_dim": 16, "qk_pos_emb_head_dim": 64, "v_head_dim": 16}


class Case(NamedTuple):
    config: dict
    ranks: dict
    model: dict  # Megatron's settings
    saving: dict = {}  # noqa: RUF012 - the metadata of `sharded_state_dict()`
    renames: dict = {}  # noqa: RUF012 - where the family's names are not the usual ones


CASES = {
    # Tied over two stages, and with one KV head, which tensor parallelism cuts through.
    "qwen2": Case(tiny.QWEN2, {TP: 2, PP: 2}, {"add_qkv_bias": True}),
    "qwen3": Case(tiny.QWEN3 | {"num_hidden_layers": 4}, {TP: 2, PP: 2, VPP: 2}, {"qk_layernorm": True}),
    "qwen3_moe": Case(QWEN_MOE, {TP: 2, EP: 2}, MOE | {"qk_layernorm": True}),
    "qwen3_moe, a key for each expert": Case(
        QWEN_MOE, {PP: 2, EP: 2}, MOE | {"qk_layernorm": True}, {"singleton_local_shards": True}
    ),
    "glm": Case(
        tiny.GLM | {"num_nextn_predict_layers": 0, "partial_rotary_factor": 0.5},
        {TP: 2, PP: 2, EP: 2, EXPERT_TP: 1},
        BIASED_MOE | {"add_qkv_bias": True},
    ),
    "phi3": Case(tiny.PHI3, {TP: 2}, {}),
    "mixtral": Case(
        tiny.LLAMA
        | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "intermediate_size": 48}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
        {EP: 4},
        MOE,
        renames={".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    ),
    "qwen2_moe": Case(
        QWEN_MOE
        | {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe", "shared_expert_intermediate_size": 64},
        {TP: 2, EP: 2},
        MOE | {"add_qkv_bias": True, "moe_shared_expert_intermediate_size": 64, "moe_shared_expert_gate": True},
        renames={"shared_experts.gate_weight": "shared_expert_gate.weight", "shared_experts": "shared_expert"},
    ),
    "deepseek": Case(
        tiny.DEEPSEEK,
        {TP: 2, EP: 2},
        BIASED_MOE | LATENT | {"qk_layernorm": True, "rope_type": "rope"},
        renames={"q_norm": "q_a_layernorm"},
    ),
}
# These are also synced from the live ranks, and to FastDeploy. The others differ only in their names.
LIVE = ["qwen2", "qwen3", "qwen3_moe", "qwen3_moe, a key for each expert", "glm"]
SYNCS = [(name, engine) for name in LIVE for engine in ("vllm", "fastdeploy")]
each_sync = pytest.mark.parametrize(("name", "engine"), SYNCS)


class Job(NamedTuple):
    folder: Path
    logits: object
    expected: dict  # by engine, each rollout rank's tensors
    ranks: list  # what each of Megatron's ranks found

    def manifest(self, engine):
        return self.folder / f"{engine}.manifest"


def prepare(name, folder, trace):
    from safetensors.torch import save_file

    case = CASES[name]
    config = case.config | {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
    (tiny.model_folder(folder, config) / "checkpoint").mkdir()
    (folder / "case.json").write_text(json.dumps(case._asdict() | {"tokens": TOKENS}))
    manifests = {"vllm": trace(config)}
    weights = random_weights(manifests["vllm"].traces[0].fed)
    weights = {key: array if array.ndim == 1 else array / array.dtype.type(4) for key, array in weights.items()}
    save_file({key: as_torch(array) for key, array in weights.items()}, folder / "model.safetensors")
    expected = {"vllm": really_loaded(manifests["vllm"].recipe, weights)}
    if name in LIVE:
        manifests["fastdeploy"] = snapshot.capture_path(folder, "predict", config["num_key_value_heads"])
        embedding = weights["model.embed_tokens.weight"]  # FastDeploy pads it to 256 rows, and not the head
        padded = {
            "lm_head.weight": embedding,
            **weights,
            "model.embed_tokens.weight": np.pad(embedding, ((0, 56), (0, 0))),
        }
        expected["fastdeploy"] = synced(manifests["fastdeploy"], padded)
    for engine, manifest in manifests.items():
        manifest.save(folder / f"{engine}.manifest")
        if name in LIVE:
            (folder / f"{engine}.expected").write_bytes(pickle.dumps(expected[engine]))
    return expected


@pytest.fixture(scope="module")
def jobs(trace, real_vllm, tmp_path_factory):
    pytest.importorskip("megatron")
    if real_vllm < (0, 35):
        pytest.skip("this release cannot build all of the models on its CPU platform")
    root = tmp_path_factory.mktemp("megatron")
    folders = {name: root / str(number) for number, name in enumerate(CASES)}
    expected = {name: prepare(name, folder, trace) for name, folder in folders.items()}
    command = [sys.executable, Path(__file__).with_name("megatron_ranks.py"), *folders.values()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    found = {}
    for name, folder in folders.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        ranks = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.results"))]
        found[name] = Job(folder, model(torch.tensor([TOKENS])).logits.detach(), expected[name], ranks)
    return found


def filled(expected, like):
    """Without what the engine fills itself, such as attention scales."""
    assert all(
        key.endswith("_scale") for ours, theirs in zip(like, expected, strict=True) for key in theirs.keys() - ours
    )
    return exactly([{key: theirs[key] for key in ours} for ours, theirs in zip(like, expected, strict=True)])


@pytest.mark.parametrize("name", CASES)
def test_megatron_computes_what_transformers_does(jobs, name):
    torch.testing.assert_close(jobs[name].ranks[-1]["logits"][..., :200], jobs[name].logits, atol=1e-3, rtol=0)


@each_sync
def test_apply_and_load_fill_each_rollout_rank_from_the_live_ranks(jobs, name, engine):
    expected = jobs[name].expected[engine]
    results = [rank[engine] for rank in jobs[name].ranks[: len(expected)]]
    applied = [result["applied"] for result in results]
    assert exactly(applied) == filled(expected, applied)
    assert exactly([result["loaded"] for result in results]) == exactly(expected)


@each_sync
def test_the_guard_passes_the_right_sync_and_sees_one_element_on_one_rank(jobs, name, engine):
    for rank in jobs[name].ranks:
        (code, findings, text), (wrong_code, wrong_findings, wrong_text) = rank[engine]["right"], rank[engine]["wrong"]
        assert (code, list(findings)) == (0, []), text
        assert "format was detected as megatron" in text
        keys = {key for finding in wrong_findings for key in finding.keys if "._shared_experts." not in key}  # an alias
        assert wrong_code == 1 and len(keys) == 1 and ("down_proj" in min(keys) or "w2" in min(keys)), wrong_text


@each_sync
def test_each_rank_takes_its_checksums_alone(jobs, name, engine):
    job = jobs[name]
    right, wrong = ([rank[engine][kind] for rank in job.ranks] for kind in ("checksums", "wrong checksums"))
    assert snapshot.assert_synced(job.expected[engine], right, job.manifest(engine)).ok
    with pytest.raises(snapshot.MismatchError):
        snapshot.assert_synced(job.expected[engine], wrong, job.manifest(engine))


@each_sync
def test_one_rank_alone_is_not_taken_for_the_trainer(jobs, name, engine):
    for rank in jobs[name].ranks:
        assert isinstance(rank[engine]["alone"], str)


@each_sync
def test_the_copies_name_megatrons_own_tensors_live_and_saved(jobs, name, engine):
    """The full tensors are those that torch's own reader joins from Megatron's checkpoint."""
    from torch.distributed import checkpoint

    job = jobs[name]
    reader = checkpoint.FileSystemReader(job.folder / "checkpoint")
    stored = reader.read_metadata().state_dict_metadata
    tensors = {key: torch.empty(one.size) for key, one in stored.items() if hasattr(one, "size")}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    plan = snapshot.plan(job.manifest(engine), job.folder / "checkpoint")
    for rank, expected in enumerate(job.expected[engine]):
        assert plan.copies(rank) == job.ranks[rank][engine]["copies"]
        made = {copy.key: np.zeros_like(expected[copy.key]) for copy in plan.copies(rank)}
        for copy in plan.copies(rank):
            piece = tensors[copy.name][slices(copy.source)]
            piece = piece.mT if copy.transpose else piece
            made[copy.key][slices(copy.target)] = as_numpy(piece.reshape(box_shape(copy.target)).contiguous())
        assert made.keys() == job.ranks[rank][engine]["applied"].keys()
        assert exactly([made]) == filled([expected], [made])


@pytest.mark.parametrize(("name", "engine"), [*SYNCS, *((name, "vllm") for name in CASES if name not in LIVE)])
def test_the_checkpoint_passes_a_check_of_values(jobs, name, engine):
    job = jobs[name]
    report = snapshot.check(job.manifest(engine), job.folder / "checkpoint", job.expected[engine], values=True)
    assert report.ok, str(report)


def test_convert_writes_the_rollout_ranks_from_the_checkpoint(jobs, tmp_path):
    from safetensors.torch import load_file

    job = jobs["qwen3_moe"]
    done = run("convert", job.manifest("fastdeploy"), "--trainer", job.folder / "checkpoint", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    files = [load_file(tmp_path / f"model_state.tp{rank}.{rank}.pdparams") for rank in range(2)]
    written = [{key: as_numpy(tensor) for key, tensor in file.items()} for file in files]
    assert exactly(written) == exactly(job.expected["fastdeploy"])


def test_a_literal_check_says_how_to_translate(jobs):
    report = snapshot.check(jobs["qwen3"].manifest("vllm"), jobs["qwen3"].folder / "checkpoint")
    assert report.exit_code == 1 and "--trainer_format auto" in report.findings[0].message
