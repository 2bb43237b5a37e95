"""Tiny models of every family under the names that Hugging Face publishes, and a correct sync from them.

Only the rollout keys come from the package under test. o_proj, the towers' proj and the mergers are square, so no
shape shows which way round they lie.
"""

import json
import re

import numpy as np
from rules.values.reference_sync import FLOAT8
from rules.values.tiny_models import BFLOAT16
from safetensors.numpy import save_file

import snapshot

HIDDEN, INNER, HEADS, KV_HEADS, WORDS, EXPERTS, WIDTH, TOWER = 32, 48, 8, 4, 128, 4, 24, 16
_TEXT = {
    "torch_dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": WORDS,
}
_QWEN_MOE = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "decoder_sparse_step": 1}
_ERNIE = {"moe_num_shared_experts": 1, "moe_layer_start_index": 1, "moe_use_aux_free": True}
_GLM = {"attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 1, "n_shared_experts": 1}
_TOWER = {"depth": 1, "hidden_size": TOWER, "num_heads": 4, "patch_size": 2, "spatial_merge_size": 2, "in_channels": 3}
_QWEN_TOWER = _TOWER | {"intermediate_size": 24, "out_hidden_size": HIDDEN, "temporal_patch_size": 2, "in_chans": 3}
_QWEN3_TOWER = {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}}
FAMILIES = {
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _QWEN_MOE),
    "glm": ("Glm4MoeForCausalLM", _GLM | {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH}),
    "ernie": ("Ernie4_5_MoeForCausalLM", _ERNIE | {"moe_num_experts": EXPERTS, "moe_intermediate_size": WIDTH}),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", {"vision_config": _QWEN_TOWER}),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", _QWEN3_TOWER),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", _QWEN_MOE | _QWEN3_TOWER),
    "ernie_vl": (
        "Ernie4_5_VLMoeForConditionalGeneration",
        _ERNIE
        | {"moe_num_experts": [EXPERTS] * 2, "moe_intermediate_size": [WIDTH, 8], "moe_layer_end_index": 2}
        | {"spatial_conv_size": 2, "temporal_conv_size": 2}
        | {"vision_config": _TOWER | {"embed_dim": TOWER, "mlp_ratio": 2}},
    ),
}


class Published:
    """`tensors` has separate q, k, v, gate, up and experts, each [out, in], under `model.layers` and `visual`."""

    def __init__(self, family, folder, **fields):
        architecture, own = FAMILIES[family]
        self.family, self.folder = family, folder
        self.config = {"architectures": [architecture], **_TEXT, **own, **fields}
        (folder / "config.json").write_text(json.dumps(self.config))
        random = np.random.default_rng(0)
        self.tensors = {name: random.normal(0, 0.02, shape).astype(BFLOAT16) for name, shape in self._shapes().items()}

    def manifest(self, size=2, **settings):
        return snapshot.capture_path(self.folder, "predict", size, **settings)

    def save(self, tensors, name="checkpoint", metadata="pt", **files):
        """With the real safetensors. `files` are JSON files to put beside it."""
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        arrays = {key: np.array(array, order="C") for key, array in tensors.items()}
        save_file(arrays, folder / "model.safetensors", metadata and {"format": metadata})
        for stem, content in files.items():
            (folder / f"{stem}.json").write_text(json.dumps(content))
        return folder

    def _shapes(self):
        shapes = {"model.embed_tokens.weight": (WORDS, HIDDEN), "model.norm.weight": (HIDDEN,)}
        if not self.config.get("tie_word_embeddings"):
            shapes["lm_head.weight"] = (WORDS, HIDDEN)
        for index in range(2 + self.config.get("num_nextn_predict_layers", 0)):
            shapes |= _under(f"model.layers.{index}", self._layer(index))
        if self.config.get("num_nextn_predict_layers"):
            draft = _norms(HIDDEN, "enorm", "hnorm", "shared_head.norm") | {"eh_proj.weight": (HIDDEN, 2 * HIDDEN)}
            draft |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), (WORDS, HIDDEN))
            shapes |= _under("model.layers.2", draft)
        return shapes | (self._towers() if "vision_config" in self.config else {})

    def _layer(self, index):
        family, head = self.family, HIDDEN // HEADS
        shapes = _norms(HIDDEN, "input_layernorm", "post_attention_layernorm")
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            shapes |= _linear(f"self_attn.{name}_proj", HIDDEN, heads * head, family.startswith(("qwen2", "glm")))
        shapes |= _linear("self_attn.o_proj", HIDDEN, HIDDEN, False)
        if family.startswith(("qwen3", "glm")):
            shapes |= _norms(head, "self_attn.q_norm", "self_attn.k_norm")
        if not (family.endswith("moe") or (index and family.startswith(("glm", "ernie")))):
            return shapes | _mlp("mlp", HIDDEN, INNER)
        widths = self.config["moe_intermediate_size"] if family == "ernie_vl" else [WIDTH]
        for expert, width in enumerate(np.repeat(widths, EXPERTS)):
            shapes |= _mlp(f"mlp.experts.{expert}", HIDDEN, width)
        if family == "ernie_vl":
            shapes |= dict.fromkeys(("mlp.gate.weight", "mlp.gate.weight_1"), (HIDDEN, EXPERTS))
        else:
            shapes["mlp.gate.weight"] = (EXPERTS, HIDDEN)
        if family == "glm":
            shapes["mlp.gate.e_score_correction_bias"] = (EXPERTS,)
        elif family.startswith("ernie"):
            shapes["mlp.moe_statics.e_score_correction_bias"] = (len(widths), EXPERTS)
        return shapes | ({} if family.startswith("qwen") else _mlp("mlp.shared_experts", HIDDEN, WIDTH))

    def _towers(self):
        merged, biased = 4 * TOWER, self.family != "qwen2_5_vl"
        block = _linear("attn.qkv", TOWER, 3 * TOWER) | _linear("attn.proj", TOWER, TOWER)
        block |= _norms(TOWER, "norm1", "norm2", bias=biased)
        if self.family == "ernie_vl":
            tower = _under("blocks.0", block | _linear("mlp.fc1", TOWER, 32) | _linear("mlp.fc2", 32, TOWER))
            tower |= _norms(TOWER, "ln", bias=True) | _linear("patch_embed.proj", 12, TOWER, False)
            resampler = _linear("mlp", merged, HIDDEN) | _norms(HIDDEN, "after_norm")
            for stage, inputs in (("spatial_linear", merged), ("temporal_linear", 2 * merged)):
                resampler |= _linear(f"{stage}.0", inputs, merged) | _linear(f"{stage}.2", merged, merged)
                resampler |= _norms(merged, f"{stage}.3", bias=True)
            return _under("vision_model", tower) | _under("model.resampler_model", resampler)
        tower = {"patch_embed.proj.weight": (TOWER, 3, 2, 2, 2)}
        if self.family == "qwen2_5_vl":
            block |= _mlp("mlp", TOWER, 24, bias=True)
            tower |= _linear("merger.mlp.0", merged, merged) | _linear("merger.mlp.2", merged, HIDDEN)
            tower |= _norms(TOWER, "merger.ln_q")
        else:
            block |= _linear("mlp.linear_fc1", TOWER, 24) | _linear("mlp.linear_fc2", 24, TOWER)
            tower |= {"patch_embed.proj.bias": (TOWER,), "pos_embed.weight": (16, TOWER)}
            for merger, width in (("merger", TOWER), ("deepstack_merger_list.0", merged)):
                parts = _linear("linear_fc1", merged, merged) | _linear("linear_fc2", merged, HIDDEN)
                tower |= _under(merger, parts | _norms(width, "norm", bias=True))
        return _under("visual", tower | _under("blocks.0", block))

    def sync(self, manifest, tensors=None):
        return synced(manifest, tensors or self.tensors)


def synced(manifest, tensors):
    """Each rank's state dict. The manifest gives only the keys, and the dtypes to cast to."""
    size = len(manifest.views)
    return [
        {
            key: np.ascontiguousarray(_Sender(tensors, size, rank).fill(key)).astype(
                BFLOAT16 if parameter.dtype == "bfloat16" else parameter.dtype
            )
            for key, parameter in manifest.parameters.items()
        }
        for rank in range(size)
    ]


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _norms(width, *names, bias=False):
    return {f"{name}.{kind}": (width,) for name in names for kind in ("weight", "bias")[: 1 + bias]}


def _linear(name, inputs, outputs, bias=True):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _mlp(name, hidden, width, bias=False):
    shapes = _linear("gate_proj", hidden, width, bias) | _linear("up_proj", hidden, width, bias)
    return _under(name, shapes | _linear("down_proj", width, hidden, bias))


class _Sender:
    def __init__(self, tensors, size, rank):
        self.tensors, self.size, self.rank = tensors, size, rank

    def share(self, array):
        return np.split(array, self.size)[self.rank]

    def fill(self, key):
        name = re.sub(r"^(qwen2|ernie)\.", "model.", key).replace("qk_norm.", "").replace("embeddings.", "")
        name = re.sub(r"layers\.0\.(mtp_block\.|(?=eh_proj|[eh]norm|shared_head))", "layers.2.", name)
        name = name.replace(".linear.", ".").replace("resampler_model", "model.resampler_model")
        mlp, image = name.partition(".mlp.")[0] + ".mlp", "image_fused_moe" in name
        if match := re.search(r"experts\.(\w+)_weight", name):
            ids = range(image * EXPERTS, (image + 1) * EXPERTS)
            return np.stack([self.cut(f"{mlp}.experts.{expert}.{match[1]}.weight") for expert in ids])
        if "correction_bias" in name:
            names = (f"{mlp}.{module}.e_score_correction_bias" for module in ("gate", "moe_statics"))
            return next(self.tensors[name] for name in names if name in self.tensors).reshape(-1, EXPERTS)
        if "fused_moe.gate" in name:
            return self.tensors[f"{mlp}.gate.weight{'_1' * image}"]
        return (
            self.cut("model.embed_tokens.weight", head=True)
            if name not in self.tensors and "lm_head" in name
            else self.cut(name)
        )

    def cut(self, name, head=False):
        for fused, parts in (("qkv_proj", ("q", "k", "v")), ("up_gate_proj", ("gate", "up"))):
            if fused in name:
                return np.concatenate([self.share(self.tensors[name.replace(fused, f"{p}_proj")]) for p in parts]).T
        array = self.tensors[name]
        if ".attn.qkv." in name:
            return np.concatenate([self.share(block) for block in np.split(array, 3)]).T
        if "_embed" in name and "vision_model" not in name:  # a convolution, and the positions
            return array
        if "embed_tokens" in name and not head:
            return self.share(array)
        if head or re.search(r"lm_head|eh_proj|fc1\.", name):
            return self.share(array).T
        if re.search(r"(o_proj|down_proj|attn\.proj|fc2|spatial_linear\.0)\.weight", name):
            return self.share(array.T)
        return array / self.size if name.endswith("down_proj.bias") else array.T


def renamed(tensors, *rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): array for name, array in tensors.items()}
    return tensors


def nested(tensors):
    """The names of transformers since 4.52, for a model with a tower."""
    return renamed(tensors, (r"^model\.(?!resampler)", "model.language_model."), (r"^visual\.", "model.visual."))


def stacked(tensors, *, in_out=False, experts="experts", ids=range(EXPERTS)):
    """As transformers 5 holds experts; or [in, out], as Qwen3-VL-MoE is published and PaddleFormers stacks them."""
    tensors = dict(tensors)
    for mlp in {name.partition(".experts.")[0] for name in tensors if f".experts.{ids[0]}." in name}:
        for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            rows = [np.concatenate([tensors.pop(f"{mlp}.experts.{n}.{p}_proj.weight") for p in parts]) for n in ids]
            tensors[f"{mlp}.{experts}.{stack}"] = np.stack([row.T if in_out else row for row in rows])
    return tensors


def in_out(tensors, *, routers=True):
    """Paddle's linears."""
    kept = r"embed_tokens|pos_embed|lm_head|e_score|experts\.\w+_proj$" + ("" if routers else r"|mlp\.gate\.")
    return {name: array if array.ndim != 2 or re.search(kept, name) else array.T for name, array in tensors.items()}


def fused(tensors, groups):
    """Of [in, out] linears. qkv falls into `groups`, each with its q, k and v."""
    tensors = dict(tensors)
    for first, name, parts, count in (("q", "qkv", "qkv", groups), ("gate", "up_gate", ("gate", "up"), 1)):
        for key in [key for key in tensors if f".{first}_proj." in key]:
            split = [np.split(tensors.pop(key.replace(f".{first}_", f".{part}_")), count, -1) for part in parts]
            pieces = [piece for group in zip(*split, strict=True) for piece in group]
            tensors[key.replace(f".{first}_", f".{name}_")] = np.concatenate(pieces, -1)
    return tensors


def in_fp8(tensors, block, suffix="_scale_inv"):
    """What the checkpoint holds, and the values that it stands for. No quantizer would choose these scales."""
    random = np.random.default_rng(1)
    stored, values = dict(tensors), dict(tensors)
    for name, array in tensors.items():
        if name.endswith(("_proj.weight", "_proj")):
            sides = (*(1,) * (array.ndim - 2), *block)
            scales = random.uniform(1e-3, 2e-3, [-(-n // side) for n, side in zip(array.shape, sides, strict=True)])
            spread = np.kron(scales, np.ones(sides))[tuple(map(slice, array.shape))].astype("float32")
            stored[name], stored[name + suffix] = (array / spread).astype(FLOAT8), scales.astype("float32")
            values[name] = stored[name].astype("float32") * spread
    return stored, values


def make_plan(manifest, trainer, **options):
    """A plan that remembers its trainer, for `converted`."""
    plan = snapshot.plan(manifest, trainer, **options)
    plan.given = trainer
    return plan


def converted(plan, tensors=None):
    assert plan.ok, str(plan)
    tensors = tensors or plan.given
    return [dict(plan.apply(tensors, rank)) for rank in range(len(plan.plan.manifest.views))]


def exactly(ranks):
    return [{key: (array.shape, array.tobytes()) for key, array in tensors.items()} for tensors in ranks]
