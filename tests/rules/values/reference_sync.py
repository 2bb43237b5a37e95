"""A correct sync in plain numpy, from separate q, k, v, gate and up. It uses nothing of the package under test."""

import ml_dtypes
import numpy as np
from rules.values.tiny_models import BFLOAT16

FLOAT8 = ml_dtypes.float8_e4m3fn
ROUTER = "mlp.gate.weight"
QUANTIZED = ("proj.weight", "proj_weight")


def sync(model, size, *, expert_ranks=1, root=None):
    """Each rank's state dict, as FastDeploy holds it."""
    root = root or ("qwen2" if model.config["model_type"] == "qwen2" else "model")
    return [_Rank(model, size, rank, expert_ranks).tensors(root) for rank in range(max(size, expert_ranks))]


class _Rank:
    def __init__(self, model, size, rank, expert_ranks):
        self.export, self.config = model.export, model.config
        self.size, self.rank, self.expert_ranks = size, rank, expert_ranks

    def tensors(self, root):
        embedding, head = self.export["model.embed_tokens.weight"], self.export["lm_head.weight"]
        tensors = {
            f"{root}.embed_tokens.embeddings.weight": self.share(_padded(embedding)),
            f"{root}.norm.weight": self.export["model.norm.weight"],
            "lm_head.linear.weight": self.share(_padded(head) if len(head) % self.size else head).T,
        }
        for index in range(self.config["num_hidden_layers"]):
            prefix = f"model.layers.{index}."
            layer = {name.removeprefix(prefix): array for name, array in self.export.items() if name.startswith(prefix)}
            for key, array in (self.attention(layer) | self.feed_forward(layer)).items():
                tensors[f"{root}.layers.{index}.{key}"] = array
        return {key: array.copy() for key, array in tensors.items()}

    def share(self, array):
        return np.split(array, self.size)[self.rank % self.size]

    def kv_share(self, array):
        heads = self.config["num_key_value_heads"]
        if heads >= self.size:
            return self.share(array)
        return np.split(array, heads)[self.rank % self.size // (self.size // heads)]

    def attention(self, layer):
        tensors = {name: layer[name] for name in ("input_layernorm.weight", "post_attention_layernorm.weight")}
        for kind in ("weight", "bias"):
            q, k, v = (layer[f"self_attn.{name}_proj.{kind}"] for name in "qkv")
            tensors[f"self_attn.qkv_proj.{kind}"] = np.concatenate([self.share(q), *map(self.kv_share, (k, v))]).T
        tensors["self_attn.o_proj.weight"] = self.share(layer["self_attn.o_proj.weight"].T)
        return tensors

    def feed_forward(self, layer):
        dense = "mlp.shared_experts" if ROUTER in layer else "mlp"
        up_gate, down = _mlp(layer, dense, self.share)
        tensors = {f"{dense}.up_gate_proj.weight": up_gate, f"{dense}.down_proj.weight": down}
        if ROUTER not in layer:
            return tensors
        ids = np.split(np.arange(self.config["n_routed_experts"]), self.expert_ranks)[self.rank % self.expert_ranks]
        share = self.share if self.expert_ranks == 1 else np.asarray
        up_gates, downs = zip(*(_mlp(layer, f"mlp.experts.{expert}", share) for expert in ids), strict=True)
        return tensors | {
            "mlp.experts.up_gate_proj_weight": np.stack(up_gates),
            "mlp.experts.down_proj_weight": np.stack(downs),
            ROUTER: layer[ROUTER].T.astype(np.float32),
            "mlp.gate.e_score_correction_bias": layer["mlp.gate.e_score_correction_bias"][None],
            "mlp.experts.gate_correction_bias": layer["mlp.gate.e_score_correction_bias"][None],
        }


def _mlp(layer, prefix, share):
    gate, up, down = (layer[f"{prefix}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return np.concatenate([share(gate), share(up)]).T, share(down.T)


def _padded(words):
    return np.concatenate([words, np.zeros((-len(words) % 64, words.shape[1]), words.dtype)])


def in_torch_format(tensors):
    """As FastDeploy's older loader holds a Hugging Face model: linears, experts and routers are [out, in]."""
    return {key: _out_in(array) if key.endswith((*QUANTIZED, ROUTER)) else array for key, array in tensors.items()}


def in_fp8(tensors, block, *, powers_of_two=False):
    """Each block is divided by a scale that takes its largest magnitude to 448, the largest of FP8."""
    quantized = dict(tensors)
    for key in [key for key in tensors if key.endswith(QUANTIZED)]:
        weight = _out_in(tensors[key]).astype(np.float32)
        counts = [-(-length // side) for length, side in zip(weight.shape[-2:], block, strict=True)]
        scales = np.empty((*weight.shape[:-2], *counts), np.float32)
        for place in np.ndindex(scales.shape):
            window = (slice(n * side, (n + 1) * side) for n, side in zip(place[-2:], block, strict=True))
            values = weight[(*place[:-2], *window)]
            scale = max(np.abs(values).max(), 1e-4) / 448
            scales[place] = 2 ** np.ceil(np.log2(scale)) if powers_of_two else scale
            values /= scales[place]
        quantized |= {key: weight.astype(FLOAT8), f"{key}_scale_inv": scales}
    return quantized


def in_integers(tensors, method):
    """FastDeploy calls Paddle's quantizer on each rank's own [in, out] matrix, and on each expert by itself."""
    quantized = dict(tensors)
    for key in [key for key in tensors if key.endswith(QUANTIZED)]:
        if tensors[key].ndim == 2:
            codes, scales = paddle_quantized(tensors[key], method)
        else:
            codes, scales = map(np.stack, zip(*(paddle_quantized(one, method) for one in tensors[key]), strict=True))
        quantized |= {key: codes, f"{key}_scale": scales}
    return quantized


def paddle_quantized(matrix, method, arch=80):
    import paddle
    from paddle.nn.quant import weight_quantize

    assert len(matrix) % 64 == 0, "Paddle would write past the end of its buffer"
    weight = paddle.to_tensor(as_bits({"": np.ascontiguousarray(matrix)})[""])
    codes, scales = weight_quantize(weight, algo=method.replace("wint", "weight_only_int"), arch=arch)
    return codes.numpy(), scales.numpy().view(matrix.dtype)


def as_bits(tensors):
    """As Paddle hands them to numpy, and as its files store them."""
    carriers = {np.dtype(BFLOAT16): np.uint16, np.dtype(FLOAT8): np.int8}
    return {key: array.view(carriers.get(array.dtype, array.dtype)) for key, array in tensors.items()}


def _out_in(array):
    return array.swapaxes(-1, -2).copy()
