"""A Llama-like model of no known family. Only the keys of a real capture can say which modules it has."""

from __future__ import annotations

from functools import partial

from snapshot.core.manifest import Recipe
from snapshot.core.specs import ParameterSpec
from snapshot.engines.fastdeploy.predictor.layout import Captured, Family, Layout
from snapshot.engines.fastdeploy.predictor.options import refuse_other_layouts

_HEAD = "lm_head.linear.weight"


def describe_usual(recipe: Recipe, keys: Captured) -> dict[str, ParameterSpec]:
    """What those of a real capture's keys are that have the usual module names. The others get no description."""
    root = _root(keys)
    if root is None:
        return {}
    is_ernie = (recipe.architecture or "").startswith("Ernie")  # FastDeploy goes by the name, for any model
    specs = Layout(recipe, Family(partial(_usual, root=root), wint4_experts_only=is_ernie), keys).described()
    # The head stands beside the root, or beside a module that holds it.
    parents = root.split(".")
    specs |= {".".join([*parents[:depth], _HEAD]): specs[_HEAD] for depth in range(1, len(parents) + 1)}
    specs = {key: spec for key, spec in specs.items() if key in keys and _scales_agree(key, spec, keys)}
    refuse_other_layouts(recipe.environment, specs.values())
    return specs


def _root(keys: Captured) -> str | None:
    """The config's fields speak of one language model. A tower with the same module names has no embedding."""
    for module in (".embed_tokens.embeddings.weight", ".layers.0.self_attn.qkv_proj.weight"):
        if roots := [key.removesuffix(module) for key in keys if key.endswith(module)]:
            return roots[0] if len(roots) == 1 else None
    return None


def _usual(layout: Layout, root: str) -> None:
    """Everything that such a model may have."""
    for _, layer in layout.decoder(root):
        layout.attention(layer, bias=True, qk_norm=True)
        if f"{layer}.mlp.up_gate_proj.weight" in layout.captured:
            layout.mlp(f"{layer}.mlp")


def _scales_agree(key: str, spec: ParameterSpec, keys: Captured) -> bool:
    """A model may quantize other modules than FastDeploy's own models do, which its scales show."""
    if other := spec.scale_key or spec.weight_key:
        return other in keys
    return f"{key}_scale" not in keys and f"{key}_scale_inv" not in keys
