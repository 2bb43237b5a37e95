"""A recipe in, a manifest or a description of each parameter out."""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.manifest import Manifest, Parameter, Provenance, Recipe, View
from snapshot.core.roles import Role, placement, rank_shape
from snapshot.engines.fastdeploy.predictor.families import FAMILIES
from snapshot.engines.fastdeploy.predictor.layout import Layout, Names
from snapshot.engines.fastdeploy.predictor.options import refuse_other_layouts, refuse_unmodelled
from snapshot.engines.fastdeploy.predictor.parallelism import check_even_shares, check_parallelism, no_rl_class
from snapshot.version import __version__

MODELLED_COMMIT = "1feff6e37c503330d6a59accdc51ed3ac9945bc5"


def predict(recipe: Recipe) -> Manifest:
    """The manifest of the rollout model that FastDeploy would build."""
    refuse_unmodelled(recipe)
    layout = _lay_out(recipe)
    parameters = {
        key: Parameter(rank_shape(role, layout.size), role.dtype, placement(role, layout.size), same_as=role.same_as)
        for key, role in layout.roles.items()
    }
    view = View(parameters, layout.family.mapping(layout))
    versions = {"snapshot": __version__, "fastdeploy_modelled": MODELLED_COMMIT}
    provenance = Provenance("predict", versions, notes=tuple(_notes(recipe, layout)))
    # Ranks differ in values only: under expert parallelism, too, each has the same keys and names every expert.
    return Manifest([view] * recipe.ranks, ("shapes", "mapping", "ties"), provenance, recipe)


def describe(recipe: Recipe) -> dict[str, Role]:
    """What each parameter is. A real capture may be of an older FastDeploy, so older names are described too."""
    layout = _lay_out(recipe)
    return layout.roles | {older: layout.roles[key] for older, key in layout.older_keys.items()}


def training_names(recipe: Recipe) -> Names:
    """The family's own mapping, by which a description is found after its key was renamed."""
    layout = _lay_out(recipe)
    return layout.family.mapping(layout)


def _lay_out(recipe: Recipe) -> Layout:
    family = FAMILIES.get(recipe.architecture or "")
    if family is None:
        raise no_rl_class(recipe.architecture)
    check_parallelism(recipe)
    layout = Layout(recipe, family)
    family.tensors(layout)
    check_even_shares(layout.roles, layout.size)
    refuse_other_layouts(recipe.environment, layout.roles.values())
    return layout


def _notes(recipe: Recipe, layout: Layout) -> Iterator[str]:
    """What a reader must know about one prediction: what is unconfirmed, and which settings did nothing."""
    what = "Shapes and dtypes" if layout.family.has_baseline else "Names, shapes and dtypes"
    yield f"{what} follow FastDeploy's source for CUDA, and are unconfirmed by a real capture."
    if any(role.block for role in layout.roles.values()):
        yield "The FP8 layout is read from an earlier FastDeploy; newer ones may pack scales, as on Blackwell GPUs."
    size = layout.expert_parallel_size
    if size > 1 and layout.size > 1:
        yield (
            "Sequence-parallel MoE is taken to be off, as it is with CUDA graphs, the default. "
            "Where it is on, o_proj and GLM's shared experts are not split."
        )
    yield from dict.fromkeys(layout.notes)
    if recipe.settings.get("expert_parallel_size", size) != size:
        yield (
            f"expert_parallel_size has no effect: FastDeploy sets it to {size}, from enable_expert_parallel, "
            "data_parallel_size and tensor_parallel_size."
        )
    if layout.options.mtp and not layout.family.draft_modules:
        yield "Speculative decoding adds no parameters: this family's RL class builds no draft layer."
