"""How the trainer and the rollout model each store a described parameter. The shape and value checks share it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.manifest import Manifest, Shape
from snapshot.core.roles import Role, rank_shape
from snapshot.core.settings import Conventions

# For each kind of matrix that a trainer may hold either way round, the convention that says which.
ORIENTATION_SETTINGS = {"linear": "orientation", "head": "head_orientation", "router": "router_orientation"}


class Storage:
    """The roles of one manifest, with the orientations in which its two sides store them."""

    def __init__(self, manifest: Manifest, roles: Mapping[str, Role], conventions: Conventions) -> None:
        recipe = manifest.provenance.recipe
        settings = recipe.settings if recipe else {}
        self.size: int = settings.get("tensor_parallel_size") or len(manifest.views)
        self.conventions = conventions
        self._is_glm = recipe is not None and (recipe.architecture or "").startswith("Glm4")
        self.flipped = _flipped_keys(manifest, roles, self.size)
        self.roles = {key: _flip(role) if key in self.flipped else role for key, role in roles.items()}

    def notices(self) -> list[str]:
        if not self.flipped:
            return []
        return [
            f"the rollout model stores {len(self.flipped)} matrices the other way round than the newest FastDeploy "
            "does; the check follows the manifest"
        ]

    def ranks_sharing(self, role: Role) -> int:
        """Into how many parts tensor parallelism divides the tensor."""
        return 1 if role.split_axis is None else self.size

    def trainer_transposes(self, role: Role) -> bool:
        """True when the trainer holds the role's whole shape reversed."""
        if role.kind not in ORIENTATION_SETTINGS or len(role.whole_shape) != 2:
            return False
        declared: str | None = getattr(self.conventions, ORIENTATION_SETTINGS[role.kind])
        # Only routers have no default: PaddleFormers holds GLM's as [experts, hidden], and the others' as linears.
        return role.trainer_out_in or role.kind == "head" if declared is None else declared == "out_in"

    def trainer_shape(self, role: Role) -> Shape:
        return role.whole_shape[::-1] if self.trainer_transposes(role) else role.whole_shape

    def trainer_fits(self, role: Role, shape: Shape) -> bool:
        """True when a trainer's tensor, or one expert's, has the role's shape, give or take padding and unit axes."""
        if role.kind == "plain":
            return without_unit_axes(shape) == without_unit_axes(role.whole_shape)
        upright = shape[::-1] if self.trainer_transposes(role) else shape
        return upright in (role.whole_shape, padded_shape(role))

    def trainer_groups_qkv(self, key: str) -> bool:
        """Vision towers, whose layer is `attn.qkv`, hold three blocks whatever the language model does."""
        return self.conventions.qkv_order != "blocks" and ".attn.qkv." not in key


def vocabulary_axis(role: Role) -> int | None:
    return {"embedding": 0, "head": 1}.get(role.kind)


def padded_shape(role: Role) -> Shape:
    axis = vocabulary_axis(role)
    return tuple(role.padded_to or length if n == axis else length for n, length in enumerate(role.whole_shape))


def without_unit_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def swap_last_axes(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1])


def is_quantized(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("int8", "uint8", "float8"))


def _flip(role: Role) -> Role:
    return replace(role, transposed=not role.transposed)


def _flipped_keys(manifest: Manifest, roles: Mapping[str, Role], size: int) -> frozenset[str]:
    """The keys that this FastDeploy stores the other way round, as older ones do for torch-format configs.

    A version flips a whole class of layers, so one odd tensor stays a fault, and a square one follows its class.
    """
    votes: Counter[tuple[str, str, bool]] = Counter()
    members: dict[str, tuple[str, str, bool]] = {}
    for key, parameter in manifest.parameters.items():
        role = roles.get(key)
        if role is None or role.kind not in ("linear", "router") or role.quantization or len(role.whole_shape) != 2:
            continue
        layers = (key.partition(".")[0], role.kind, role.experts is not None)
        described = rank_shape(role, size)
        flipped = parameter.shape == swap_last_axes(described)
        votes[layers] += flipped - (parameter.shape == described)
        if flipped:
            members[key] = layers
    roots = Counter(root for root, _, _ in (+votes).elements())
    return frozenset(key for key, layers in members.items() if votes[layers] > 0 and roots[layers[0]] > 1)
