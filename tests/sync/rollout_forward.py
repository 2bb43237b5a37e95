"""What FastDeploy's Qwen2 and GLM layers compute from each rank's tensors, in numpy.

It knows nothing of how the tensors were cut, and uses nothing of the package under test. A sum over ranks is an
all-reduce, and a concatenation is an all-gather.
"""

import numpy as np


def logits(config, ranks, tokens):
    ranks = [{key: np.asarray(array).astype(np.float64) for key, array in rank.items()} for rank in ranks]
    root = "qwen2" if config["model_type"] == "qwen2" else "model"
    embedded = sum(
        _embed(rank[f"{root}.embed_tokens.embeddings.weight"], index, tokens) for index, rank in enumerate(ranks)
    )
    hidden = embedded
    for index in range(config["num_hidden_layers"]):
        layers = [_under(f"{root}.layers.{index}.", rank) for rank in ranks]
        hidden = hidden + sum(
            _attention(config, len(ranks), layer, _norm(config, hidden, layer["input_layernorm.weight"]))
            for layer in layers
        )
        hidden = hidden + sum(
            _feed_forward(
                config, _under("mlp.", layer), _norm(config, hidden, layer["post_attention_layernorm.weight"])
            )
            for layer in layers
        )
    parts = [_norm(config, hidden, rank[f"{root}.norm.weight"]) @ rank["lm_head.linear.weight"] for rank in ranks]
    return np.concatenate(parts, axis=1)[:, : config["vocab_size"]]


def _under(prefix, tensors):
    return {key.removeprefix(prefix): array for key, array in tensors.items() if key.startswith(prefix)}


def _embed(rows, rank, tokens):
    """A rank answers for its own run of the padded vocabulary, and gives zeros for other tokens."""
    own = tokens // len(rows) == rank
    return rows[tokens % len(rows)] * own[:, None]


def _norm(config, hidden, weight):
    return hidden / np.sqrt((hidden**2).mean(axis=-1, keepdims=True) + config["rms_norm_eps"]) * weight


def _attention(config, size, layer, hidden):
    """The kernel takes a rank's q heads, then its k heads, then its v heads. A rank has at least one KV head."""
    heads, kv_heads = config["num_attention_heads"] // size, max(1, config["num_key_value_heads"] // size)
    fused = hidden @ layer["self_attn.qkv_proj.weight"] + layer["self_attn.qkv_proj.bias"]
    by_head = fused.reshape(len(hidden), heads + 2 * kv_heads, -1).swapaxes(0, 1)
    q, k, v = np.split(by_head, [heads, heads + kv_heads])
    k, v = (part.repeat(heads // kv_heads, axis=0) for part in (k, v))
    scores = _rotate(config, q) @ _rotate(config, k).swapaxes(1, 2) / np.sqrt(q.shape[-1])
    weights = np.tril(np.exp(scores - scores.max(axis=-1, keepdims=True)))
    mixed = weights / weights.sum(axis=-1, keepdims=True) @ v
    return mixed.swapaxes(0, 1).reshape(len(hidden), -1) @ layer["self_attn.o_proj.weight"]


def _rotate(config, heads):
    """The NeoX style, which pairs the two halves. GLM turns only the first part of each head."""
    half = int(heads.shape[-1] * config.get("partial_rotary_factor", 1)) // 2
    angles = np.outer(np.arange(heads.shape[1]), config["rope_theta"] ** (-np.arange(half) / half))
    first, second, rest = np.split(heads, [half, 2 * half], axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _feed_forward(config, mlp, hidden):
    if "gate.weight" not in mlp:
        return _gated(hidden, mlp["up_gate_proj.weight"], mlp["down_proj.weight"])
    # The bias takes part in choosing experts, but not in weighing them.
    scores = _sigmoid(hidden @ mlp["gate.weight"])
    ranking = np.argsort(-(scores + mlp["experts.gate_correction_bias"])).argsort()
    weights = scores * (ranking < config["num_experts_per_tok"])
    weights *= config["routed_scaling_factor"] / weights.sum(axis=1, keepdims=True)
    experts = _gated(hidden, mlp["experts.up_gate_proj_weight"], mlp["experts.down_proj_weight"])
    return np.einsum("te,eth->th", weights, experts) + _feed_forward(config, _under("shared_experts.", mlp), hidden)


def _gated(hidden, up_gate, down):
    """Despite its name, `up_gate_proj` has the gate first: the activation goes over the first half."""
    gate, up = np.split(hidden @ up_gate, 2, axis=-1)
    return (gate * _sigmoid(gate) * up) @ down


def _sigmoid(values):
    return 1 / (1 + np.exp(-values))
