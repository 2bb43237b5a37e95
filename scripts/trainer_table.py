"""Remakes the table of trainers against families in docs/reference/trainers.md, for the libraries that are named.

    .venv/bin/python scripts/trainer_table.py paddleformers
    .venv-vllm/bin/python scripts/trainer_table.py transformers megatron-core

Each library builds each example, cut to two layers. FastDeploy's predicted model is checked against it.
"""

import json
import re
import sys
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import snapshot

ROOT = Path(__file__).resolve().parent.parent
MANUAL = ROOT / "docs" / "reference" / "trainers.md"
FAMILIES = {
    "Qwen2": "qwen2.5-7b",
    "Qwen3": "qwen3-8b",
    "Qwen3-MoE": "qwen3-30b-a3b",
    "GLM": "glm-4.5-air",
    "ERNIE": "ernie-4.5-21b-a3b",
    "Qwen2.5-VL": "qwen2.5-vl-7b",
    "Qwen3-VL": "qwen3-vl-4b",
    "Qwen3-VL-MoE": "qwen3-vl-30b-a3b",
    "ERNIE-VL": "ernie-4.5-vl-28b-a3b",
}
HEADER = f"| Trainer | {' | '.join(FAMILIES)} |\n|{'---|' * (len(FAMILIES) + 1)}\n"
SMALLER = {"num_hidden_layers": 2, "num_experts": 8, "n_routed_experts": 8, "moe_layer_end_index": 1}


def smaller(config: dict) -> dict:
    return {
        name: smaller(value) if name == "text_config" else SMALLER.get(name, value) if type(value) is int else value
        for name, value in config.items()
    }


@contextmanager
def paddleformers():
    import paddle
    from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

    def build(folder: Path, fields: dict):
        if "vision_config" in fields:  # this release has none of them
            return None
        config = AutoConfig.from_pretrained(str(folder))
        config.fuse_attention_qkv = config.fuse_attention_ffn = True  # as the mappings expect; some families ignore it
        with paddle.LazyGuard():
            return AutoModelForCausalLM.from_config(config, dtype="bfloat16")

    yield build


@contextmanager
def transformers():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    def build(folder: Path, fields: dict):
        if fields["model_type"] == "ernie4_5_moe_vl":  # transformers has this model under a config of another form
            return None
        builder = AutoModelForImageTextToText if "vision_config" in fields else AutoModelForCausalLM
        with torch.device("meta"):
            return builder.from_config(AutoConfig.for_model(**fields), dtype=torch.bfloat16)

    yield build


@contextmanager
def megatron_core():
    import torch
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.transformer.transformer_config import TransformerConfig
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def build(folder: Path, fields: dict):
        if "vision_config" in fields:  # a GPTModel has no tower
            return None
        experts = fields.get("num_experts") or fields.get("n_routed_experts") or fields.get("moe_num_experts")
        shared = fields.get("n_shared_experts") or fields.get("moe_num_shared_experts")
        config = TransformerConfig(
            num_layers=2,
            hidden_size=fields["hidden_size"],
            ffn_hidden_size=fields["intermediate_size"],
            num_attention_heads=fields["num_attention_heads"],
            num_query_groups=fields["num_key_value_heads"],
            kv_channels=fields.get("head_dim"),
            add_qkv_bias=fields.get("attention_bias") or fields["model_type"] == "qwen2",
            qk_layernorm=fields["model_type"].startswith("qwen3"),
            num_moe_experts=experts,
            moe_ffn_hidden_size=fields.get("moe_intermediate_size"),
            # The two families with shared experts also start with a dense layer, and have a bias in the router.
            moe_shared_expert_intermediate_size=shared and shared * fields["moe_intermediate_size"],
            moe_layer_freq=[0, 1] if shared else 1,
            moe_router_enable_expert_bias=bool(shared),
            moe_router_score_function="sigmoid",
            normalization="RMSNorm",
            gated_linear_unit=True,
            add_bias_linear=False,
            perform_initialization=False,
            use_cpu_initialization=True,
        )
        layers = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
        with torch.device("meta"), mock.patch("torch.cuda.current_device", lambda: "meta"):
            return GPTModel(
                config,
                layers,
                fields["vocab_size"] + -fields["vocab_size"] % 1024,
                max_sequence_length=16,
                share_embeddings_and_output_weights=fields["tie_word_embeddings"],
                position_embedding_type="rope",
            )

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    try:
        yield build
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


LIBRARIES = {"paddleformers": paddleformers, "transformers": transformers, "megatron-core": megatron_core}


def cell(example: str, build) -> str:
    fields = smaller(json.loads((ROOT / "examples" / "models" / example / "config.json").read_text()))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        manifest, trainer = snapshot.capture_path(folder, "predict"), build(Path(folder), fields)
    if trainer is None:
        return "not built"
    if snapshot.check(manifest, trainer).ok:
        return "literal"
    return "`auto`" if snapshot.check(manifest, trainer, trainer_format="auto").ok else "**fails**"


def row(library: str) -> str:
    with LIBRARIES[library]() as build:
        return f"| {library} {version(library)} | {' | '.join(cell(one, build) for one in FAMILIES.values())} |\n"


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= LIBRARIES.keys():
        sys.exit(__doc__)
    for library in sys.argv[1:]:
        print(new := row(library), end="")
        MANUAL.write_text(re.sub(rf"(?m)^\| {library} .*\n", new, MANUAL.read_text()))
