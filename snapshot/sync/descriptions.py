"""The rollout's side of a plan: which role each key of a manifest has.

A role comes from the model's family, by key or else by training name, and then from what the user declares.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Shape, names_in
from snapshot.core.roles import QKV, GateUp, Role, rank_shape
from snapshot.core.settings import KeyLayout, Settings
from snapshot.engines.fastdeploy import predictor


class Description(NamedTuple):
    roles: dict[str, Role]  # of the manifest's keys that are described
    size: int  # the tensor-parallel size
    notices: list[str]


def describe_keys(manifest: Manifest, settings: Settings) -> Description:
    recipe = manifest.recipe
    size = (recipe.settings.get("tensor_parallel_size") if recipe else None) or len(manifest.views)
    roles: dict[str, Role] = {}
    notices = []
    predictor.check_families(settings.families)
    if recipe is not None:
        keys = manifest.parameters
        try:
            if predictor.has_family(recipe, settings.families):
                known = predictor.describe(recipe, settings.families, keys)
                roles = _from_family(
                    manifest, known, predictor.training_names(recipe, settings.families, keys), settings
                )
            else:
                roles = _where_they_fit(manifest, predictor.describe_usual(recipe, keys), size)
                notices.append(
                    f"{recipe.architecture} is of no known family: {len(roles)} of its {len(keys)} keys have the "
                    "usual names, and are taken to be laid out as usual"
                )
        except SnapshotError as error:
            notices.append(f"there is no description of this model's parameters: {error}")
    if flipped := _flipped_keys(manifest, roles, size):
        roles |= {key: replace(roles[key], transposed=not roles[key].transposed) for key in flipped}
        notices.append(
            f"the rollout model stores {len(flipped)} matrices the other way round than the newest FastDeploy does; "
            "the check follows the manifest"
        )
    for layout in settings.layout:
        declared = [key for key in filter(layout.matches, manifest.mapping) if key in manifest.parameters]
        if overruled := len(roles.keys() & declared):  # shapes cannot show that it is wrong
            notices.append(f"the layout declared for `{layout.keys}` is taken on trust for {overruled} known key(s)")
        for key in declared:
            roles |= _with_scale(key, _declared_role(manifest, key, roles.get(key), layout, size))
    return Description(roles, size, notices)


def swap_last_axes(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1])


def model_field(manifest: Manifest, name: str) -> Any:
    """A field of the model's config, or None."""
    config = manifest.recipe.config if manifest.recipe else {}
    text = config.get("text_config")
    return config.get(name, text.get(name) if isinstance(text, Mapping) else None)


def ties_head(manifest: Manifest) -> bool:
    """True when the config ties the head to the embedding."""
    return model_field(manifest, "tie_word_embeddings") is True


def _from_family(
    manifest: Manifest, known: Mapping[str, Role], known_names: Mapping[str, Any], settings: Settings
) -> dict[str, Role]:
    roles = {key: known[key] for key in manifest.parameters if key in known}
    # A key that has gone leaves its role to the key that has its training name now.
    own_name = settings.trainer.trainer_name
    gone = {
        own_name(name): known[key]
        for key, names in known_names.items()
        if key in known and key not in roles
        for name in names_in(names)
    }
    for key, names in manifest.mapping.items() if gone else ():
        role = gone.get(own_name(names_in(names)[0])) if names else None
        if role and key in manifest.parameters and key not in roles:
            roles |= _with_scale(key, role)
    return roles


def _where_they_fit(manifest: Manifest, roles: Mapping[str, Role], size: int) -> dict[str, Role]:
    """A usual name on a tensor of an unusual shape is no fault of an unknown family: it has no description."""
    shapes = {key: rank_shape(role, size) for key, role in roles.items()}
    return {
        key: role
        for key, role in roles.items()
        if manifest.parameters[key].shape in (shapes[key], swap_last_axes(shapes[key]))
    }


def _with_scale(key: str, role: Role) -> dict[str, Role]:
    if role.quantization is None:
        return {key: role}
    scale_key = f"{key}_scale_inv" if role.block else f"{key}_scale"
    return {key: replace(role, scale_key=scale_key), scale_key: replace(role, kind="scale", weight_key=key)}


def _flipped_keys(manifest: Manifest, roles: Mapping[str, Role], size: int) -> list[str]:
    """The keys that this FastDeploy stores the other way round, as older ones do for torch-format configs.

    A version flips whole classes of layers, so one odd tensor or class stays a fault. A square one follows its class,
    unless the matrices of its own module say otherwise.
    """
    votes: Counter[tuple[str, str, bool]] = Counter()
    members: dict[str, tuple[str, str, bool]] = {}
    unturned = set()  # the modules, such as a layer's attention, that hold a matrix as described
    for key, role in roles.items():
        if role.kind not in ("linear", "router") or role.quantization or len(role.whole_shape) != 2:
            continue
        layers = (key.partition(".")[0], role.kind, role.experts is not None)
        shape, described = manifest.parameters[key].shape, rank_shape(role, size)
        flipped = shape == swap_last_axes(described)
        votes[layers] += flipped - (shape == described)
        if flipped:
            members[key] = layers
        elif shape == described:
            unturned.add((key.rsplit(".", 2)[0], layers))
    roots = Counter(root for root, _, _ in (+votes).elements())
    return [
        key
        for key, layers in members.items()
        if votes[layers] > 0 and roots[layers[0]] > 1 and (key.rsplit(".", 2)[0], layers) not in unturned
    ]


def _declared_role(manifest: Manifest, key: str, role: Role | None, layout: KeyLayout, size: int) -> Role:
    if role is None or layout.kind is not None:
        return _new_role(manifest, key, layout, size)
    if layout.fused is not None or layout.quantization is not None:
        raise _unusable(layout, key, "`fused` and `quantization` describe a tensor anew, so give its `kind` too")
    if layout.split is not None:
        role = replace(role, split_axis=_split_axis(layout, role.whole_shape))
    return role if layout.orientation is None else replace(role, transposed=_is_transposed(layout, role.kind))


def _new_role(manifest: Manifest, key: str, layout: KeyLayout, size: int) -> Role:
    """The whole shape is worked out from the rank's."""
    stored, names = manifest.parameters[key].shape, manifest.mapping[key]
    if layout.kind is None or (layout.split is None and size > 1):
        raise _unusable(layout, key, "no family describes it, so give its `kind` and its `split`")
    experts = None if isinstance(names, str) else len(names)
    shape = list(stored or ())[experts is not None :]
    if (layout.kind != "plain" and len(shape) != 2) or not shape or not stored or not stored[0]:
        raise _unusable(layout, key, f"it is not a {layout.kind} tensor: its shape is {stored and list(stored)}")
    if layout.kind == "plain" and (layout.orientation or layout.quantization):
        raise _unusable(layout, key, "only a matrix has an `orientation` or a `quantization`")
    transposed = layout.quantization is not None or _is_transposed(layout, layout.kind)
    shape[0] *= 2 if layout.quantization == "wint4" else 1
    shape = shape[::-1] if transposed else shape
    axis = _split_axis(layout, tuple(shape))
    if axis is not None:
        shape[axis] *= size
    if layout.fused in ("qkv", "gate_up") and axis not in (None, len(shape) - 1):
        raise _unusable(layout, key, 'a fused tensor is split by its "outputs", or not at all')
    fused: QKV | GateUp | None = GateUp() if layout.fused == "gate_up" else None
    if layout.fused == "qkv":
        fused = _heads(manifest, layout, key)
        shape[-1] = (fused.heads + 2 * fused.kv_heads) * fused.head_dim
    padded_to = None
    if layout.kind in ("embedding", "head") and type(words := model_field(manifest, "vocab_size")) is int:
        words_axis = int(layout.kind == "head")
        if axis in (None, words_axis) and shape[words_axis] > words:
            padded_to, shape[words_axis] = shape[words_axis], words
    return Role(
        layout.kind,
        tuple(shape),
        axis,
        fused,
        padded_to,
        transposed,
        experts,
        expert_parallel_size=max(1, (experts or 0) // stored[0]),
        quantization=layout.quantization,
        block=(128, 128) if layout.quantization == "block_wise_fp8" else None,
    )


def _split_axis(layout: KeyLayout, shape: Shape) -> int | None:
    return {"inputs": 0, "outputs": len(shape) - 1}.get(layout.split or "none")


def _is_transposed(layout: KeyLayout, kind: str) -> bool:
    return layout.orientation == "out_in" and kind != "plain"


def _heads(manifest: Manifest, layout: KeyLayout, key: str) -> QKV:
    hidden, heads, kv_heads, width = (
        model_field(manifest, name)
        for name in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    )
    if not all(type(number) is int and number > 0 for number in (hidden, heads, kv_heads or heads, width or hidden)):
        raise _unusable(layout, key, "a fused qkv needs the numbers of heads, and the manifest's config lacks them")
    return QKV(heads, kv_heads or heads, width or hidden // heads)


def _unusable(layout: KeyLayout, key: str, cause: str) -> SnapshotError:
    return SnapshotError(f"[[tool.snapshot.layout]] for {layout.keys!r} matches {key}, but {cause}")
