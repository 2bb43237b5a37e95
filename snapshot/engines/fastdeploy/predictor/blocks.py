"""The building blocks of a language model. Each adds its tensors under a prefix."""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.roles import QKV, GateUp, Role, padded_vocabulary
from snapshot.engines.fastdeploy.predictor.layout import Layout


def decoder(layout: Layout, root: str) -> Iterator[tuple[int, str]]:
    """Add what surrounds the layers, and give each layer's index and prefix."""
    vocabulary = layout.config.integer("vocab_size")
    padded = padded_vocabulary(vocabulary)
    embedding = Role("embedding", (vocabulary, layout.hidden), split_axis=0, padded_to=padded)
    layout.add(f"{root}.embed_tokens.embeddings.weight", embedding)
    for index in range(layout.layers):
        yield index, f"{root}.layers.{index}"
    norm(layout, f"{root}.norm")
    # Tying copies the embedding while a checkpoint loads, so a tied head is still a tensor of its own.
    head = Role(
        "head",
        (layout.hidden, vocabulary),
        split_axis=1,
        padded_to=padded if vocabulary % layout.size else None,
        dtype="float32" if layout.config.flag("lm_head_fp32", layout.options.lm_head_fp32) else None,
    )
    layout.add("lm_head.linear.weight", head)


def norm(layout: Layout, prefix: str, width: int | None = None) -> None:
    layout.add(f"{prefix}.weight", Role("plain", (width or layout.hidden,)))


def attention(layout: Layout, layer: str, *, bias: bool = False, qk_norm: bool = False, square: bool = False) -> None:
    """A layer's attention and its two norms. A `square` output projection ignores `head_dim`, as Qwen2's does."""
    config, hidden = layout.config, layout.hidden
    heads = config.integer("num_attention_heads")
    qkv = QKV(heads, config.integer("num_key_value_heads"), config.integer("head_dim", hidden // heads or None))
    width = (heads + 2 * qkv.kv_heads) * qkv.head_dim
    layout.add_matrix(f"{layer}.self_attn.qkv_proj.weight", Role("linear", (hidden, width), split_axis=1, fused=qkv))
    if bias:
        layout.add(f"{layer}.self_attn.qkv_proj.bias", Role("plain", (width,), split_axis=0, fused=qkv))
    inputs = hidden if square else heads * qkv.head_dim
    layout.add_matrix(f"{layer}.self_attn.o_proj.weight", Role("linear", (inputs, hidden), split_axis=0))
    if qk_norm:
        norm(layout, f"{layer}.self_attn.qk_norm.q_norm", qkv.head_dim)
        norm(layout, f"{layer}.self_attn.qk_norm.k_norm", qkv.head_dim)
    norm(layout, f"{layer}.input_layernorm")
    norm(layout, f"{layer}.post_attention_layernorm")


def mlp(layout: Layout, prefix: str, width: int | None = None) -> None:
    hidden, width = layout.hidden, width or layout.config.integer("intermediate_size")
    up_gate = Role("linear", (hidden, 2 * width), split_axis=1, fused=GateUp())
    layout.add_matrix(f"{prefix}.up_gate_proj.weight", up_gate)
    layout.add_matrix(f"{prefix}.down_proj.weight", Role("linear", (width, hidden), split_axis=0))


def shared_experts(layout: Layout, prefix: str, count: int, width: int) -> None:
    if count:
        mlp(layout, f"{prefix}.shared_experts", count * width)


def router(layout: Layout, count: int) -> Role:
    return Role("router", (layout.hidden, count), dtype="float32")


def routed_experts(layout: Layout, prefix: str, count: int, width: int) -> None:
    """Two stacks. Expert parallelism gives each rank whole experts; otherwise each rank has a slice of all."""
    hidden, groups = layout.hidden, layout.options.expert_parallel_size
    for name, shape, axis, fused in (
        ("up_gate_proj", (hidden, 2 * width), 1, GateUp()),
        ("down_proj", (width, hidden), 0, None),
    ):
        role = Role("linear", shape, axis if groups == 1 else None, fused, experts=count, expert_parallel_size=groups)
        layout.add_matrix(f"{prefix}.experts.{name}_weight", role)


def correction_bias(count: int, rows: int = 1, same_as: str | None = None) -> Role:
    return Role("plain", (rows, count), dtype="float32", same_as=same_as)
