"""Evidence that does not rest on the plan: the ranks' tensors compute what the trainer's model computes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import CONFIGS, TinyModel
from safetensors.numpy import load_file
from sync.rollout_forward import logits
from sync.tiny_moe import command, paddle_loaded

# Two KV heads, so that at size 4 each is held by two ranks.
_BOTH = {"num_key_value_heads": 2, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_GLM = {"head_dim": 8, "partial_rotary_factor": 0.5, "routed_scaling_factor": 1.5, "norm_topk_prob": True}
FAMILIES = {"qwen2": CONFIGS["qwen2"] | _BOTH, "glm": CONFIGS["glm"] | _BOTH | _GLM | {"n_group": 1, "topk_group": 1}}
ROUNDING = 1e-4  # of float32, on logits of about 1

families = pytest.mark.parametrize("family", FAMILIES)
sizes = pytest.mark.parametrize("size", [1, 2, 4])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("logits")
    for name, config in FAMILIES.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
    worker = [sys.executable, Path(__file__).with_name("logits_worker.py"), *(root / name for name in FAMILIES)]
    result = subprocess.run(worker, cwd=root, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return {name: TinyModel(root / name, config, {}, exported(root / name)) for name, config in FAMILIES.items()}


def exported(folder):
    return {key: array for file in folder.glob("export/*.safetensors") for key, array in load_file(file).items()}


def error(model, ranks):
    """The largest distance from the logits of PaddleFormers' model, over a text that has every token."""
    with np.load(model.folder / "run.npz") as run:
        return np.abs(logits(model.config, ranks, run["tokens"]) - run["logits"]).max()


@families
@sizes
def test_the_independent_sender_gives_the_trainers_logits(models, family, size):
    assert error(models[family], sync(models[family], size)) < ROUNDING


@families
@sizes
@pytest.mark.parametrize("trainer", ["trainer.pdparams", "export"])
def test_converted_files_give_the_trainers_logits(models, family, size, trainer, tmp_path, monkeypatch, capsys):
    model = models[family]
    model.predict(size).save(tmp_path / "rollout.json")
    arguments = ("convert", tmp_path / "rollout.json", "--trainer", model.folder / trainer, "-o", tmp_path)
    code, output, _ = command(monkeypatch, capsys, *arguments)
    assert code == 0, output
    ranks = [paddle_loaded(tmp_path / f"model_state.tp{rank}.{rank}.pdparams") for rank in range(size)]
    assert error(model, ranks) < ROUNDING


def halves_swapped(array):
    return np.roll(array, array.shape[-1] // 2, axis=-1)


def grouped_by_kv_head(array):
    heads = np.split(array, 12, axis=-1)
    return np.concatenate([heads[head] for head in (0, 1, 2, 3, 8, 10, 4, 5, 6, 7, 9, 11)], axis=-1)


@pytest.mark.parametrize(
    ("family", "size", "part", "spoil"),
    [
        ("qwen2", 2, "layers.1.mlp.up_gate_proj", halves_swapped),
        ("glm", 4, "experts.up_gate_proj_weight", halves_swapped),
        ("qwen2", 1, "layers.1.self_attn.qkv_proj", grouped_by_kv_head),
        ("glm", 1, "layers.1.self_attn.qkv_proj", grouped_by_kv_head),
        ("glm", 2, "experts.down_proj_weight", lambda stack: stack[::-1]),
        ("glm", 2, "gate_correction_bias", np.zeros_like),
        ("qwen2", 1, "layers.1.self_attn.o_proj", np.transpose),
    ],
)
def test_a_planted_fault_changes_the_logits(models, family, size, part, spoil):
    ranks = sync(models[family], size)
    ranks[-1] = {key: spoil(array) if part in key else array for key, array in ranks[-1].items()}
    assert error(models[family], ranks) > 100 * ROUNDING
