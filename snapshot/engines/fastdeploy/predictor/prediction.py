"""A recipe in, a manifest or a description of each parameter out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from snapshot.core.manifest import UNCONFIRMED, Manifest, Parameter, Provenance, Recipe, View
from snapshot.core.specs import placement, rank_shape
from snapshot.engines.fastdeploy.predictor.config import Config, shown
from snapshot.engines.fastdeploy.predictor.families import family_of
from snapshot.engines.fastdeploy.predictor.layout import Captured, Layout
from snapshot.engines.fastdeploy.predictor.options import refuse_other_layouts, refuse_unmodelled
from snapshot.engines.fastdeploy.predictor.refusals import (
    check_buildable,
    check_even_shares,
    check_expert_parallelism,
    check_format,
    check_parallelism,
    missing_run_fields,
    no_rl_class,
)
from snapshot.version import __version__

MODELLED_COMMIT = "1feff6e37c503330d6a59accdc51ed3ac9945bc5"


def predict(recipe: Recipe, families: Mapping[str, str] | None = None) -> Manifest:
    """The manifest of the rollout model that FastDeploy would build."""
    refuse_unmodelled(recipe)
    check_buildable(recipe, families)
    layout = lay_out(recipe, families)
    check_format(recipe)
    check_expert_parallelism(layout)
    parameters = {
        key: Parameter(rank_shape(spec, layout.size), spec.dtype, placement(spec, layout.size), same_as=spec.same_as)
        for key, spec in layout.specs.items()
    }
    view = View(parameters, layout.mapping())
    versions = {"snapshot": __version__, "fastdeploy_modelled": MODELLED_COMMIT}
    provenance = Provenance(
        "predict", versions, notes=tuple(_notes(recipe, layout, (families or {}).get(recipe.architecture or "")))
    )
    # Ranks differ in values only: under expert parallelism, too, each has the same keys and names every expert.
    return Manifest([view] * recipe.ranks, ("shapes", "mapping", "ties"), provenance, recipe)


def lay_out(recipe: Recipe, families: Mapping[str, str] | None = None, keys: Captured | None = None) -> Layout:
    """Each parameter's spec and training names. A manifest's `keys` show where it is of an older FastDeploy."""
    family = family_of(recipe, families)
    if family is None:
        raise no_rl_class(recipe.architecture)
    check_parallelism(recipe, families)
    layout = Layout(recipe, family, keys)
    check_even_shares(layout.specs, layout.size)
    refuse_other_layouts(recipe.environment, layout.specs.values())
    return layout


def _notes(recipe: Recipe, layout: Layout, declared_as: str | None) -> Iterator[str]:
    """What a reader must know about one prediction: what is unconfirmed, and which settings did nothing."""
    what = "Shapes and dtypes" if layout.family.has_baseline and not declared_as else "Names, shapes and dtypes"
    yield f"{what} {UNCONFIRMED}"
    if declared_as:
        yield f"{recipe.architecture} is laid out as {declared_as} only because `families` declares it so."
    if any(spec.block for spec in layout.specs.values()):
        yield (
            "The FP8 layout is that of GPUs before SM100. From SM100 (Blackwell) on, FastDeploy packs the scales, "
            "four to an int32, so capture on such a GPU with --engine fastdeploy."
        )
    size = layout.expert_parallel_size
    if size > 1 and layout.size > 1 and not layout.options.sequence_parallel_moe:
        yield (
            "Sequence-parallel MoE is taken to be off, as it is with CUDA graphs, the default. If the server has it "
            "on, give its splitwise_role or graph_optimization_config, since o_proj is then not split."
        )
    if any(spec.tower and spec.split_replicas > 1 for spec in layout.specs.values()):
        yield (
            f"FastDeploy splits the vision tower over all {recipe.ranks} ranks, but its attention reshapes by the "
            "tensor-parallel size, so it may not run with data parallelism."
        )
    if missing := missing_run_fields(layout):
        yield missing
    yield from dict.fromkeys(layout.notes)
    yield from _lost_in_saving(layout.config)
    if recipe.settings.get("expert_parallel_size", size) != size:
        yield (
            f"expert_parallel_size has no effect: FastDeploy sets it to {size}, from enable_expert_parallel, "
            "data_parallel_size and tensor_parallel_size."
        )
    if layout.options.mtp and not layout.family.draft_modules:
        yield "Speculative decoding adds no parameters: this family's RL class builds no draft layer."


def _lost_in_saving(config: Config) -> Iterator[str]:
    """Fields that change no shape, but with which FastDeploy would run another model than the one that was saved."""
    if "paddleformers_version" in config and "tie_word_embeddings" not in config:
        yield (
            'config.json has no "tie_word_embeddings", which PaddleFormers takes as true and FastDeploy as false. '
            'If the head is tied to the embedding, add "tie_word_embeddings": true.'
        )
    rope = config.get("rope_parameters")
    if isinstance(rope, Mapping) and "rope_theta" in rope and "rope_theta" not in config:
        yield (
            'FastDeploy does not read "rope_parameters", which transformers 5 saves, and would run with its own '
            f'defaults. Add "rope_theta": {shown(rope["rope_theta"])} beside it, and any scaling as "rope_scaling".'
        )
