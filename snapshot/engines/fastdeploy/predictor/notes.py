"""What a reader must know about one prediction: what is unconfirmed, and which settings did nothing."""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor.families import Family
from snapshot.engines.fastdeploy.predictor.layout import Layout


def notes_on(recipe: Recipe, family: Family, layout: Layout) -> tuple[str, ...]:
    return (*_unconfirmed(family, layout), *layout.notes, *_without_effect(recipe, layout))


def _unconfirmed(family: Family, layout: Layout) -> Iterator[str]:
    roles, options = layout.roles.values(), layout.options
    what = "Shapes and dtypes" if family.has_baseline else "Names, shapes and dtypes"
    yield f"{what} follow FastDeploy's source for CUDA, and are unconfirmed by a real capture."
    if any(role.block for role in roles):
        yield "The FP8 layout is read from an earlier FastDeploy; newer ones may pack scales, as on Blackwell GPUs."
    if options.expert_parallel_size > 1 and layout.size > 1:
        yield (
            "Sequence-parallel MoE is taken to be off, as it is with CUDA graphs, the default. "
            "Where it is on, o_proj and GLM's shared experts are not split."
        )


def _without_effect(recipe: Recipe, layout: Layout) -> Iterator[str]:
    size = layout.options.expert_parallel_size
    if recipe.settings.get("expert_parallel_size", size) != size:
        yield (
            f"expert_parallel_size has no effect: FastDeploy sets it to {size}, from enable_expert_parallel, "
            "data_parallel_size and tensor_parallel_size."
        )
    if layout.options.mtp and not any(".mtp_block." in key for key in layout.roles):
        yield "Speculative decoding adds no parameters: of the RL classes, only GLM's builds a draft layer."
