"""The rollout's side of a plan: which spec each key of a manifest has.

A spec comes from the model's family, by key or else by training name, and then from what the user declares.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Shape, names_in, swap_last_axes
from snapshot.core.settings import KeyLayout, Settings
from snapshot.core.specs import Fused, ParameterSpec, Part, fused_gate_up, fused_qkv, rank_shape
from snapshot.engines.fastdeploy.predictor.families import check_families, family_of
from snapshot.engines.fastdeploy.predictor.families.usual import describe_usual
from snapshot.engines.fastdeploy.predictor.prediction import lay_out
from snapshot.planning.route import PADDING


class KeySpecs(NamedTuple):
    specs: dict[str, ParameterSpec]  # of the manifest's keys that have one
    size: int  # the tensor-parallel size
    notices: list[str]


def specs_of_keys(manifest: Manifest, settings: Settings) -> KeySpecs:
    recipe = manifest.recipe
    size = (recipe.settings.get("tensor_parallel_size") if recipe else None) or len(manifest.views)
    specs: dict[str, ParameterSpec] = {}
    notices = []
    check_families(settings.families)
    if recipe is not None:
        keys = manifest.parameters
        try:
            if family_of(recipe, settings.families):
                predicted = lay_out(recipe, settings.families, keys)
                specs = _from_family(manifest, predicted.described(), predicted.mapping(), settings)
            else:
                specs = _where_they_fit(manifest, describe_usual(recipe, keys), size)
                notices.append(
                    f"{recipe.architecture} is not a known architecture: {len(specs)} of its {len(keys)} keys have "
                    "the usual names, and are assumed to have the usual layout"
                )
        except SnapshotError as error:
            notices.append(f"the layout of this model's tensors is unknown: {error}")
    if transposed_keys := _transposed_keys(manifest, specs, size):
        specs |= {key: replace(specs[key], transposed=not specs[key].transposed) for key in transposed_keys}
        notices.append(
            f"the rollout model stores {len(transposed_keys)} matrices transposed, compared with the newest "
            "FastDeploy; the check follows the manifest"
        )
    for layout in settings.layout:
        declared = [key for key in filter(layout.matches, manifest.mapping) if key in manifest.parameters]
        if overruled := len(specs.keys() & declared):  # shapes cannot show that it is wrong
            notices.append(
                f"the layout declared for `{layout.keys}` overrides the built-in layout of {overruled} key(s), and is "
                "not verified"
            )
        for key in declared:
            specs |= _with_scale(key, _declared_spec(manifest, key, specs.get(key), layout, size))
    return KeySpecs(specs, size, notices)


def _from_family(
    manifest: Manifest, known: Mapping[str, ParameterSpec], known_names: Mapping[str, Any], settings: Settings
) -> dict[str, ParameterSpec]:
    specs = {key: known[key] for key in manifest.parameters if key in known}
    # A key that has gone leaves its spec to the key that has its training name now.
    own_name = settings.trainer.trainer_name
    gone = {
        own_name(name): known[key]
        for key, names in known_names.items()
        if key in known and key not in specs
        for name in names_in(names)
    }
    for key, names in manifest.mapping.items():
        is_new = names and key in manifest.parameters and key not in specs
        if is_new and (spec := gone.get(own_name(names_in(names)[0]))):
            specs |= _with_scale(key, spec)
    return specs


def _where_they_fit(manifest: Manifest, specs: Mapping[str, ParameterSpec], size: int) -> dict[str, ParameterSpec]:
    """A usual name on a tensor of an unusual shape is no fault of an unknown family: it has no spec."""
    shapes = {key: rank_shape(spec, size) for key, spec in specs.items()}
    return {
        key: spec
        for key, spec in specs.items()
        if manifest.parameters[key].shape in (shapes[key], swap_last_axes(shapes[key]))
    }


def _with_scale(key: str, spec: ParameterSpec) -> dict[str, ParameterSpec]:
    if spec.quantization is None:
        return {key: spec}
    scale_key = f"{key}_scale_inv" if spec.block else f"{key}_scale"
    return {key: replace(spec, scale_key=scale_key), scale_key: replace(spec, kind="scale", weight_key=key)}


def _transposed_keys(manifest: Manifest, specs: Mapping[str, ParameterSpec], size: int) -> list[str]:
    """The keys that this FastDeploy stores transposed, as older ones do for torch-format configs.

    A version transposes whole classes of layers, so one odd tensor or class stays a fault. A square one follows its
    class, unless the matrices of its own module say otherwise.
    """
    votes: Counter[tuple[str, str, bool]] = Counter()
    members: dict[str, tuple[str, str, bool]] = {}
    as_specified = set()  # the modules, such as a layer's attention, that hold a matrix as its spec says
    for key, spec in specs.items():
        if spec.kind not in ("linear", "router") or spec.quantization or len(spec.full_shape) != 2:
            continue
        layers = (key.partition(".")[0], spec.kind, spec.experts is not None)
        shape, expected = manifest.parameters[key].shape, rank_shape(spec, size)
        is_transposed = shape == swap_last_axes(expected)
        votes[layers] += is_transposed - (shape == expected)
        if is_transposed:
            members[key] = layers
        elif shape == expected:
            as_specified.add((key.rsplit(".", 2)[0], layers))
    roots = Counter(root for root, _, _ in (+votes).elements())
    return [
        key
        for key, layers in members.items()
        if votes[layers] > 0 and roots[layers[0]] > 1 and (key.rsplit(".", 2)[0], layers) not in as_specified
    ]


def _declared_spec(
    manifest: Manifest, key: str, spec: ParameterSpec | None, layout: KeyLayout, size: int
) -> ParameterSpec:
    if spec is None or layout.kind is not None:
        return _new_spec(manifest, key, layout, size)
    if layout.fused is not None or layout.quantization is not None:
        raise _unusable(
            layout, key, "`fused` and `quantization` replace a tensor's built-in layout, so give its `kind` too"
        )
    if layout.split is not None:
        spec = replace(spec, split_axis=_split_axis(layout, spec.full_shape))
    return spec if layout.orientation is None else replace(spec, transposed=_is_transposed(layout, spec.kind))


def _new_spec(manifest: Manifest, key: str, layout: KeyLayout, size: int) -> ParameterSpec:
    """The full shape is worked out from the rank's."""
    stored, names = manifest.parameters[key].shape, manifest.mapping[key]
    if layout.kind is None or (layout.split is None and layout.axis is None and size > 1):
        raise _unusable(layout, key, "it has no built-in layout, so give its `kind` and its `split` or `axis`")
    experts = None if isinstance(names, str) else len(names)
    shape = list(stored or ())[experts is not None :]
    if (layout.kind != "plain" and len(shape) != 2) or not shape or not stored or not stored[0]:
        raise _unusable(layout, key, f"it is not a {layout.kind} tensor: its shape is {stored and list(stored)}")
    if layout.kind == "plain" and (layout.orientation or layout.quantization):
        raise _unusable(layout, key, "only a matrix has an `orientation` or a `quantization`")
    transposed = layout.quantization is not None or _is_transposed(layout, layout.kind)
    shape[0] *= 2 if layout.quantization == "wint4" else 1
    shape = shape[::-1] if transposed else shape
    if not -len(shape) <= (layout.axis or 0) < len(shape):
        raise _unusable(layout, key, f"its shape, {shape}, has no axis {layout.axis}")
    axis = _split_axis(layout, tuple(shape))
    fused = _declared_parts(layout, key, tuple(shape), axis, size)
    if axis is not None:
        shape[axis] *= size
    if layout.fused in ("qkv", "gate_up") and axis not in (None, len(shape) - 1):
        raise _unusable(layout, key, 'a fused tensor is split by its "outputs", or not at all')
    if layout.fused in ("qkv", "gate_up"):
        fused = _heads(manifest, layout, key) if layout.fused == "qkv" else fused_gate_up(shape[-1] // 2)
    if fused:
        shape[fused.axis] = sum(part.size for part in fused.parts)
    padded_to = None
    if layout.kind in ("embedding", "head") and type(words := manifest.config_field("vocab_size")) is int:
        words_axis = int(layout.kind == "head")
        if axis in (None, words_axis) and shape[words_axis] > words:
            padded_to, shape[words_axis] = shape[words_axis], words
    return ParameterSpec(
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


def _declared_parts(layout: KeyLayout, key: str, shape: Shape, split_axis: int | None, size: int) -> Fused | None:
    """`shape` is one rank's, which the parts must fill exactly."""
    if layout.parts is None:
        return None
    names = [part.name for part in layout.parts]
    labels = (
        name if name and name != PADDING and names.count(name) == 1 else f"part {number}"
        for number, name in enumerate(names, 1)
    )
    parts = tuple(Part(label, one.size, one.heads, one.name) for label, one in zip(labels, layout.parts, strict=True))
    ranks = 1 if split_axis is None else size
    for part in parts:
        if not part.divides_over(ranks):
            amount = f"{part.heads} heads" if part.heads else f"a size of {part.size} and no `heads`"
            raise _unusable(layout, key, f"{part.label} has {amount}, which {ranks} ranks cannot split evenly")
    axis = next(one for one in (split_axis, layout.axis, -1) if one is not None) % len(shape) - len(shape)
    widths = [len(part.rank_slice(ranks, 0)) for part in parts]
    if sum(widths) != shape[axis]:
        full, shares = " + ".join(str(part.size) for part in parts), " + ".join(map(str, widths))
        on_a_rank = f"give each of {ranks} ranks {shares} = " if ranks > 1 else "add up to "
        along = f"along axis {axis % len(shape)}" if layout.kind == "plain" else ("inputs", "outputs")[axis]
        cause = f"its parts of {full} {on_a_rank}{sum(widths)}, and the rollout tensor has {shape[axis]} {along}"
        raise _unusable(layout, key, cause)
    return Fused(parts, axis)


def _split_axis(layout: KeyLayout, shape: Shape) -> int | None:
    if layout.axis is not None and layout.split is None:
        return layout.axis % len(shape)
    return {"inputs": 0, "outputs": len(shape) - 1}.get(layout.split or "none")


def _is_transposed(layout: KeyLayout, kind: str) -> bool:
    return layout.orientation == "out_in" and kind != "plain"


def _heads(manifest: Manifest, layout: KeyLayout, key: str) -> Fused:
    hidden, heads, kv_heads, width = (
        manifest.config_field(name)
        for name in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    )
    if not all(type(number) is int and number > 0 for number in (hidden, heads, kv_heads or heads, width or hidden)):
        raise _unusable(layout, key, "a fused qkv needs the numbers of heads, and the manifest's config lacks them")
    return fused_qkv(heads, kv_heads or heads, width or hidden // heads)


def _unusable(layout: KeyLayout, key: str, cause: str) -> SnapshotError:
    return SnapshotError(f"[[tool.snapshot.layout]] for {layout.keys!r} matches {key}, but {cause}")
