"""Faults to plant in a right sync of the example MoE model at size 2, and a trainer's shards. Plain numpy."""

import numpy as np

QKV = "model.layers.1.self_attn.qkv_proj.weight"
OUTPUT = "model.layers.0.self_attn.o_proj.weight"
UP_GATE = "model.layers.0.mlp.up_gate_proj.weight"
UP_GATES = "model.layers.1.mlp.experts.up_gate_proj_weight"
DOWNS = "model.layers.1.mlp.experts.down_proj_weight"
EMBEDDING = "model.embed_tokens.embeddings.weight"
HEAD = "lm_head.linear.weight"
NORM = "model.norm.weight"


def _grouped(qkv):
    q, k, v = (np.split(block, 2, axis=1) for block in np.split(qkv, [64, 96], axis=1))
    return np.hstack([q[0], k[0], v[0], q[1], k[1], v[1]])


def _changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


# The rule, the key, and rank 1's tensor from its right one and rank 0's.
FAULTS = {
    "halves swapped": ("halves-swapped", UP_GATE, lambda own, other: np.roll(own, 128, axis=1)),
    "qkv grouped": ("qkv-order", QKV, lambda own, other: _grouped(own)),
    "experts exchanged": ("experts-permuted", DOWNS, lambda own, other: own[[0, 1, 3, 2]]),
    "transposed": ("transposed", OUTPUT, lambda own, other: own.T),
    "another rank's head": ("wrong-shard", HEAD, lambda own, other: other),
    "another rank's experts": ("wrong-shard", UP_GATES, lambda own, other: other),
    "never written": ("values-differ", NORM, lambda own, other: np.zeros_like(own)),
    "cut short": ("values-differ", EMBEDDING, lambda own, other: _changed(own, slice(300, None), 0)),
    "padding": ("values-differ", EMBEDDING, lambda own, other: _changed(own, (-1, -1), 1)),
}


def plant(sent, fault):
    _, key, spoil = FAULTS[fault]
    return [sent[0], sent[1] | {key: np.ascontiguousarray(spoil(sent[1][key], sent[0][key]))}]


def trainer_rank(export, size, rank):
    """A tensor-parallel rank of fused PaddleFormers, from Hugging Face's form: each name's array and split axis."""

    def share(array):
        return np.split(array, size)[rank]

    tensors = {}
    for name, array in export.items():
        if ".q_proj." in name:
            heads = (np.split(export[name.replace(".q_proj.", f".{part}_proj.")], 4) for part in "qkv")
            grouped = np.concatenate([head for group in zip(*heads, strict=True) for head in group])
            tensors[name.replace("q_proj", "qkv_proj")] = share(grouped).T, array.ndim - 1
        elif ".gate_proj." in name:
            fused = np.concatenate([share(array), share(export[name.replace("gate_proj", "up_proj")])])
            tensors[name.replace("gate_proj", "up_gate_proj")] = fused.T, 1
        elif ".o_proj." in name or ".down_proj." in name:
            tensors[name] = share(array.T), 0
        elif "embed_tokens" in name or "lm_head" in name:
            tensors[name] = share(array), 0
        elif "_proj." not in name:
            tensors[name] = array, None
    return {name: (np.ascontiguousarray(array), axis) for name, (array, axis) in tensors.items()}
