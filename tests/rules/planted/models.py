"""Every family as a tiny model with random weights: what a trainer holds, and what a right sync sends to each rank.

It is written from the configs in plain numpy, and reads neither the manifest nor the plan.
"""

import json
import re
from typing import NamedTuple

import numpy as np
from rules.values.reference_sync import in_fp8, in_integers
from rules.values.tiny_models import BFLOAT16

import snapshot

BLOCK = (8, 16)
LAYERS, HEADS, KV_HEADS, EXPERTS, WORDS, TOWER = 3, 8, 2, 4, 100, 16


class Variant(NamedTuple):
    family: str
    quantization: str | None = None
    size: int = 2
    expert_parallel: bool = False
    mtp: bool = False

    def __str__(self):
        words = [self.family, self.quantization, f"tp{self.size}", self.expert_parallel and "ep", self.mtp and "mtp"]
        return "-".join(filter(None, words))


ARCHITECTURES = {
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "glm4_moe": "Glm4MoeForCausalLM",
    "ernie4_5_moe": "Ernie4_5_MoeForCausalLM",
    "ernie4_5_moe_vl": "Ernie4_5_VLMoeForConditionalGeneration",
}
VARIANTS = [
    *(Variant(family, size=4 if family == "qwen3" else 2) for family in ARCHITECTURES),  # 4 ranks share 2 KV heads
    *(Variant(family, "fp8") for family in ("qwen2", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "ernie4_5_moe_vl")),
    Variant("qwen3", "wint8"),
    Variant("ernie4_5_moe", "wint4"),
    Variant("qwen3_moe", "fp8", expert_parallel=True),
    Variant("glm4_moe", "fp8", mtp=True),
    Variant("glm4_moe", expert_parallel=True, mtp=True),
]


def config_of(variant):
    family = variant.family
    hidden = 128 if variant.quantization in ("wint8", "wint4") else 32  # Paddle packs 64 inputs at a time
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": hidden // HEADS,
        "vocab_size": WORDS,
    }
    if variant.quantization == "fp8":
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": list(BLOCK)}
    if "moe" in family:
        config |= {"moe_intermediate_size": hidden, "num_experts_per_tok": 2}
    if "vl" in family:
        tower = {"depth": 2, "hidden_size": TOWER, "num_heads": 4, "patch_size": 2, "spatial_merge_size": 2}
        config["vision_config"] = tower | {"in_channels": 3}
    if family.startswith("qwen"):
        config |= {"num_experts": EXPERTS, "decoder_sparse_step": 1} if "moe" in family else {}
        config.get("vision_config", {}).update(
            intermediate_size=32,
            out_hidden_size=hidden,
            temporal_patch_size=2,
            in_chans=3,
            num_position_embeddings=9,
            deepstack_visual_indexes=[0],
        )
    elif family == "glm4_moe":
        config |= {"attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 1}
        config |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1}
    else:
        config |= {"moe_num_experts": EXPERTS, "moe_num_shared_experts": 1, "moe_k": 2, "moe_use_aux_free": True}
        config |= {"moe_layer_start_index": 1, "moe_layer_end_index": LAYERS}
    if family == "ernie4_5_moe_vl":
        config |= {"moe_num_experts": [EXPERTS] * 2, "moe_intermediate_size": [hidden] * 2}
        config |= {"spatial_conv_size": 2, "temporal_conv_size": 2}
        config["vision_config"] |= {"embed_dim": TOWER, "mlp_ratio": 2}
    return config


def predict(variant, folder):
    (folder / "config.json").write_text(json.dumps(config_of(variant)))
    settings = {"enable_expert_parallel": variant.expert_parallel, "enable_speculative_decoding": variant.mtp}
    if variant.quantization in ("wint8", "wint4"):
        settings["quantization"] = variant.quantization
    return snapshot.capture_path(folder, "predict", variant.size, trainer_degree=2, **settings)


class Model:
    def __init__(self, variant, seed):
        self.variant, self.family, self.size = variant, variant.family, variant.size
        self.hidden = config_of(variant)["hidden_size"]
        self.trainer = {}  # under the names that FastDeploy asks for: fused, and [in, out]
        self.export = {}  # as Hugging Face has it: apart, and [out, in]
        self.parts = {}  # for each key, each rank's tensor before it is quantized
        self.quantized = set()
        self._random = np.random.default_rng(seed)
        self._language_model()
        if "vl" in self.family:
            {"qwen2_5_vl": self._qwen2_5_tower, "ernie4_5_moe_vl": self._ernie_tower}.get(
                self.family, self._qwen3_tower
            )()

    def sync(self):
        sent = [{} for _ in range(self.size)]
        for key, parts in self.parts.items():
            for tensors, part in zip(sent, parts, strict=True):
                tensors |= self.stored(key, part)
        return sent

    def stored(self, key, part):
        """What the rank holds for this key: the tensor itself, or its codes and scales."""
        method, part = self.variant.quantization, np.ascontiguousarray(part)
        if method is None or key not in self.quantized:
            return {key: part}
        if method == "fp8":
            return in_fp8({key: part}, BLOCK)
        return in_integers({key: part}, "wint8" if part.ndim == 2 and "ernie" in self.family else method)

    def _values(self, *shape, dtype=BFLOAT16):
        return self._random.standard_normal(shape, np.float32).astype(dtype)

    def _hold(self, name, own, exported=None):
        self.trainer[name] = np.ascontiguousarray(own)
        for other, array in (exported or {name: own}).items():
            self._export(other, array)

    def _export(self, name, array):
        name = re.sub(r"^(qwen2|ernie)\.", "model.", name).replace("qk_norm.", "").replace("eh_proj.linear", "eh_proj")
        name = re.sub(r"\.0\.(mtp_block\.|(?=enorm|hnorm|shared_head|eh_proj))", f".{LAYERS}.", name)
        self.export[name] = np.ascontiguousarray(array)

    def _whole(self, key, *shape):
        self._hold(key, values := self._values(*shape))
        self.parts[key] = [values] * self.size

    def _norm(self, module, width, bias=False):
        for kind in ("weight", "bias")[: 1 + bias]:
            self._whole(f"{module}.{kind}", width)

    def _linear(self, module, inputs, outputs, axis=None, bias=False):
        key, weight = f"{module}.weight", self._values(inputs, outputs)
        self._hold(key, weight, {key: weight.T})
        self.parts[key] = [weight] * self.size if axis is None else np.split(weight, self.size, axis)
        if bias:
            self._whole(key := f"{module}.bias", outputs)
            if axis == 1:
                self.parts[key] = np.split(self.trainer[key], self.size)

    def _side_by_side(self, sections, size):
        return [
            np.concatenate(shares, -1) for shares in zip(*(np.split(one, size, -1) for one in sections), strict=True)
        ]

    def _language_model(self):
        root = "qwen2" if self.family == "qwen2" else "ernie" if "ernie" in self.family else "model"
        embedding, head = self._values(WORDS, self.hidden), self._values(WORDS, self.hidden)
        self._hold(f"{root}.embed_tokens.weight", embedding)
        self._hold("lm_head.weight", head)
        padded = np.concatenate([embedding, np.zeros((-WORDS % 64, self.hidden), BFLOAT16)])
        self.parts[f"{root}.embed_tokens.embeddings.weight"] = np.split(padded, self.size)
        self.parts["lm_head.linear.weight"] = np.split(head.T, self.size, 1)
        self._norm(f"{root}.norm", self.hidden)
        for index in range(LAYERS):
            self._attention(layer := f"{root}.layers.{index}")
            if "moe" in self.family and (index or "qwen" in self.family):
                self._moe(f"{layer}.mlp")
            else:
                fused = "gate_up_fused_proj" if "qwen" in self.family else "up_gate_proj"
                self._mlp(f"{layer}.mlp", self.hidden, 3 * self.hidden, fused)
        if self.variant.mtp:
            for name in ("enorm", "hnorm", "shared_head.norm"):
                self._norm(f"model.layers.0.{name}", self.hidden)
            self._linear("model.layers.0.eh_proj.linear", 2 * self.hidden, self.hidden, axis=1)
            self._attention("model.layers.0.mtp_block")
            self._moe("model.layers.0.mtp_block.mlp")

    def _attention(self, layer):
        width, module = self.hidden // HEADS, f"{layer}.self_attn"
        has_bias = self.family.startswith(("qwen2", "glm"))
        for kind, rows in [("weight", (self.hidden,)), ("bias", ())][: 1 + has_bias]:
            q, k, v = (self._values(*rows, heads * width) for heads in (HEADS, KV_HEADS, KV_HEADS))
            grouped = np.concatenate(self._side_by_side((q, k, v), KV_HEADS), -1)
            apart = {f"{module}.{name}_proj.{kind}": one.T for name, one in zip("qkv", (q, k, v), strict=True)}
            self._hold(key := f"{module}.qkv_proj.{kind}", grouped, apart)
            copies = max(self.size // KV_HEADS, 1)
            k, v = (np.concatenate(np.repeat(np.split(one, KV_HEADS, -1), copies, 0), -1) for one in (k, v))
            self.parts[key] = self._side_by_side((q, k, v), self.size)
        self._linear(f"{module}.o_proj", self.hidden, self.hidden, axis=0)
        self.quantized |= {f"{module}.qkv_proj.weight", f"{module}.o_proj.weight"}
        for name in ("q_norm", "k_norm") if self.family.startswith(("qwen3", "glm")) else ():
            self._norm(f"{module}.qk_norm.{name}", width)
        for name in ("input_layernorm", "post_attention_layernorm"):
            self._norm(f"{layer}.{name}", self.hidden)

    def _mlp(self, module, hidden, width, fused="up_gate_proj", bias=False):
        for kind, rows in [("weight", (hidden,)), ("bias", ())][: 1 + bias]:
            gate, up = self._values(*rows, width), self._values(*rows, width)
            apart = {f"{module}.gate_proj.{kind}": gate.T, f"{module}.up_proj.{kind}": up.T}
            self._hold(f"{module}.{fused}.{kind}", np.concatenate([gate, up], -1), apart)
            self.parts[f"{module}.up_gate_proj.{kind}"] = self._side_by_side((gate, up), self.size)
        self._linear(f"{module}.down_proj", width, hidden, axis=0, bias=bias)
        if bias:  # every rank adds it
            key = f"{module}.down_proj.bias"
            self.parts[key] = [(self.trainer[key] / self.size).astype(BFLOAT16)] * self.size
        self.quantized |= {f"{module}.up_gate_proj.weight", f"{module}.down_proj.weight"}

    def _moe(self, mlp):
        if self.family == "ernie4_5_moe_vl":  # each rank of the trainer has two text experts, then two image experts
            self._experts(f"{mlp}.text_fused_moe", mlp, "gate.weight", [0, 1, 4, 5])
            self._experts(f"{mlp}.image_fused_moe", mlp, "gate.weight_1", [2, 3, 6, 7])
        else:
            self._experts(mlp, mlp, "gate.weight", range(EXPERTS))
        if "qwen" in self.family:
            return
        self._mlp(f"{mlp}.shared_experts", self.hidden, self.hidden)
        bias = self._values(1 + ("vl" in self.family), EXPERTS, dtype=np.float32)
        if self.family == "glm4_moe":
            self._hold(f"{mlp}.gate.e_score_correction_bias", bias[0])
            keys = ["gate.e_score_correction_bias", "experts.gate_correction_bias"]
        else:
            self._hold(f"{mlp}.moe_statics.e_score_correction_bias", bias)
            keys = ["gate_correction_bias" if "vl" in self.family else "experts.gate_correction_bias"]
        self.parts |= {f"{mlp}.{key}": [bias] * self.size for key in keys}

    def _experts(self, module, mlp, router_name, ids):
        router, name = self._values(self.hidden, EXPERTS, dtype=np.float32), f"{mlp}.{router_name}"
        exported = router if self.family == "ernie4_5_moe_vl" else router.T
        self._hold(name, router.T if self.family == "glm4_moe" else router, {name: exported})
        self.parts[f"{module}.gate.weight"] = [router] * self.size
        up_gate, down = (f"{module}.experts.{name}_proj_weight" for name in ("up_gate", "down"))
        gates, ups, downs = (self._values(EXPERTS, self.hidden, self.hidden) for _ in range(3))
        for key, stack in ((up_gate, np.concatenate([gates, ups], -1)), (down, downs)):
            if "mtp_block" in mlp:  # FastDeploy asks for the draft's experts as stacks
                self.trainer[key] = stack
            else:
                name = key.rpartition(".")[2].replace("_weight", ".weight")
                self.trainer |= {f"{mlp}.experts.{expert}.{name}": one for expert, one in zip(ids, stack, strict=True)}
        for part, stack in (("gate", gates), ("up", ups), ("down", downs)):
            for expert, weight in enumerate(stack, EXPERTS * ("image" in module)):
                self._export(f"{mlp}.experts.{expert}.{part}_proj.weight", weight.T)
        if self.variant.expert_parallel:
            self.parts[up_gate] = np.split(np.concatenate([gates, ups], -1), self.size)
        else:
            self.parts[up_gate] = self._side_by_side((gates, ups), self.size)
        self.parts[down] = np.split(downs, self.size, 0 if self.variant.expert_parallel else 1)
        self.quantized |= {up_gate, down}

    def _blocks(self, root, norm_bias):
        for block in (f"{root}.blocks.0", f"{root}.blocks.1"):
            self._norm(f"{block}.norm1", TOWER, norm_bias)
            self._norm(f"{block}.norm2", TOWER, norm_bias)
            self._linear(f"{block}.attn.qkv", TOWER, 3 * TOWER, bias=True)
            for key in (f"{block}.attn.qkv.weight", f"{block}.attn.qkv.bias"):
                self.parts[key] = self._side_by_side(np.split(self.trainer[key], 3, -1), self.size)
            self._linear(f"{block}.attn.proj", TOWER, TOWER, axis=0, bias=True)
            yield f"{block}.mlp"

    def _two_linears(self, stem, inputs, width, outputs):
        self._linear(f"{stem}1", inputs, width, axis=1, bias=True)
        self._linear(f"{stem}2", width, outputs, axis=0, bias=True)

    def _qwen2_5_tower(self):
        self._whole("visual.patch_embed.proj.weight", TOWER, 3, 2, 2, 2)
        for mlp in self._blocks("visual", norm_bias=False):
            self._mlp(mlp, TOWER, 32, bias=True)
        self._norm("visual.merger.ln_q", TOWER)
        self._linear("visual.merger.mlp.0", 4 * TOWER, 4 * TOWER, bias=True)
        self._linear("visual.merger.mlp.2", 4 * TOWER, self.hidden, bias=True)

    def _qwen3_tower(self):
        self._whole("visual.patch_embed.proj.weight", TOWER, 3, 2, 2, 2)
        self._whole("visual.patch_embed.proj.bias", TOWER)
        self._whole("visual.pos_embed.weight", 9, TOWER)
        for mlp in self._blocks("visual", norm_bias=True):
            self._two_linears(f"{mlp}.linear_fc", TOWER, 32, TOWER)
        for merger, width in (("visual.merger", TOWER), ("visual.deepstack_merger_list.0", 4 * TOWER)):
            self._norm(f"{merger}.norm", width, bias=True)
            self._two_linears(f"{merger}.linear_fc", 4 * TOWER, 4 * TOWER, self.hidden)

    def _ernie_tower(self):
        self._linear("vision_model.patch_embed.proj", 12, TOWER)
        for mlp in self._blocks("vision_model", norm_bias=True):
            self._two_linears(f"{mlp}.fc", TOWER, 2 * TOWER, TOWER)
        self._norm("vision_model.ln", TOWER, bias=True)
        width = 4 * TOWER
        self._linear("resampler_model.spatial_linear.0", width, width, axis=0, bias=True)
        self._linear("resampler_model.temporal_linear.0", 2 * width, width, bias=True)
        for stage in ("spatial_linear", "temporal_linear"):
            self._linear(f"resampler_model.{stage}.2", width, width, bias=True)
            self._norm(f"resampler_model.{stage}.3", width, bias=True)
        self._linear("resampler_model.mlp", width, self.hidden, bias=True)
        self._norm("resampler_model.after_norm", self.hidden)
