"""A recipe in, a manifest or a description of each parameter out."""

from __future__ import annotations

from snapshot.core.manifest import Manifest, Parameter, Provenance, Recipe, TrainingNames, View
from snapshot.core.roles import Role, placement, rank_shape
from snapshot.engines.fastdeploy.predictor.families import FAMILIES, Family
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.fastdeploy.predictor.notes import notes_on
from snapshot.engines.fastdeploy.predictor.options import refuse_other_settings
from snapshot.engines.fastdeploy.predictor.parallelism import check_even_shares, check_parallelism, no_rl_class
from snapshot.engines.fastdeploy.predictor.variables import refuse_other_layouts, refuse_unknown_variables
from snapshot.version import __version__

MODELLED_COMMIT = "1feff6e37c503330d6a59accdc51ed3ac9945bc5"


def predict(recipe: Recipe) -> Manifest:
    """The manifest of the rollout model that FastDeploy would build."""
    refuse_other_settings(recipe.settings)
    refuse_unknown_variables(recipe.environment)
    family, layout = _lay_out(recipe)
    mapping = family.mapping(layout)
    parameters = {
        key: Parameter(rank_shape(role, layout.size), role.dtype, placement(role, layout.size), same_as=role.same_as)
        for key, role in layout.roles.items()
    }
    versions = {"snapshot": __version__, "fastdeploy_modelled": MODELLED_COMMIT}
    provenance = Provenance("predict", versions, recipe, notes_on(recipe, family, layout))
    # Ranks differ in values only: under expert parallelism, too, each has the same keys and names every expert.
    return Manifest([View(parameters, mapping)] * layout.options.ranks, ("shapes", "mapping", "ties"), provenance)


def describe(recipe: Recipe) -> dict[str, Role]:
    """What each parameter is. A real capture may be of an older FastDeploy, so older names are described too."""
    roles = _lay_out(recipe)[1].roles
    return roles | {key.replace(".qk_norm.", "."): role for key, role in roles.items() if ".qk_norm." in key}


def training_names(recipe: Recipe) -> dict[str, TrainingNames]:
    """The family's own mapping, by which a description is found after its key was renamed."""
    family, layout = _lay_out(recipe)
    return family.mapping(layout)


def _lay_out(recipe: Recipe) -> tuple[Family, Layout]:
    family = FAMILIES.get(recipe.architecture or "")
    if family is None:
        raise no_rl_class(recipe.architecture)
    check_parallelism(recipe)
    layout = Layout(recipe)
    family.tensors(layout)
    check_even_shares(layout.roles, layout.size)
    refuse_other_layouts(recipe.environment, layout.roles.values())
    return family, layout
