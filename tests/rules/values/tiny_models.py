"""Tiny PaddleFormers models with random weights: as the trainer holds them, and as its own code exports them."""

import json
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

import snapshot

BFLOAT16 = ml_dtypes.bfloat16

# 100 words are no multiple of 64, so the embedding is padded, and at 8 ranks the head is too.
_COMMON = {
    "torch_dtype": "bfloat16",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "tie_word_embeddings": False,
}
_MOE = {**_COMMON, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
CONFIGS = {
    "glm": {
        **_MOE,
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "num_key_value_heads": 4,
        "head_dim": 4,
        "attention_bias": True,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_shared_experts": 1,
    },
    "qwen2": {**_COMMON, "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "qwen3": {**_COMMON, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 8},
    "qwen3_moe": {
        **_MOE,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": 8,
        "num_experts": 12,
        "decoder_sparse_step": 1,
    },
    "ernie": {
        **_MOE,
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "head_dim": 4,
        "moe_num_experts": 12,
        "moe_num_shared_experts": 2,
        "moe_k": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": 1,
        "moe_layer_interval": 1,
        "moe_use_aux_free": True,
        "num_nextn_predict_layers": 0,
    },
}
# What FastDeploy's mappings ask for, and what PaddleFormers has.
REWRITES = [
    {"mapping": "qwen2", "trainer": "model"},
    {"mapping": "ernie", "trainer": "model"},
    {"mapping": "gate_up_fused_proj", "trainer": "up_gate_proj"},
    {"mapping": "qk_norm", "trainer": ""},
]


class TinyModel(NamedTuple):
    folder: Path
    config: dict
    trainer: dict  # the state dict: fused, and [in, out]
    export: dict  # Hugging Face's form: separate q, k, v, gate and up, each [out, in]

    def predict(self, size=1, **settings):
        return snapshot.capture_path(self.folder, "predict", size, **settings)

    def with_config(self, folder, **fields):
        config = {**self.config, **fields}
        (folder / "config.json").write_text(json.dumps(config))
        return self._replace(folder=folder, config=config)


def settings_with(**conventions):
    return {"trainer": {"rewrites": REWRITES, **conventions}}


def rules_and_keys(report):
    """Each rule that a report holds, with all of its keys."""
    found = {}
    for finding in report.findings:
        found.setdefault(finding.rule, set()).update(finding.keys)
    return found


def tiny_model(tmp_path_factory, name):
    """Each call gives tensors of its own, which a test may change."""
    folder = _built(tmp_path_factory.getbasetemp()) / name
    saved = pickle.loads((folder / "trainer.pdparams").read_bytes())
    trainer = {
        key: array.view(BFLOAT16) if array.dtype == np.uint16 else array
        for key, array in saved.items()
        if isinstance(array, np.ndarray)
    }
    export = {key: array for file in folder.glob("export/*.safetensors") for key, array in load_file(file).items()}
    return TinyModel(folder, CONFIGS[name], trainer, export)


@cache
def _built(base):
    root = base / "tiny-models"
    for name, config in CONFIGS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "config.json").write_text(json.dumps(config))
    command = [sys.executable, Path(__file__).with_name("export_worker.py"), *(root / name for name in CONFIGS)]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return root


def check_values(manifest, trainer, sent, **conventions):
    return snapshot.check(manifest, trainer, sent, values=True, settings=settings_with(**conventions))


def only_finding(report):
    """The report's one finding. It fails the test when there are more, or when the report passes."""
    assert len(report.findings) == 1, str(report)
    assert report.exit_code == 1
    return report.findings[0]


def compared(report, stage="values"):
    return report.outcomes[stage].compared
