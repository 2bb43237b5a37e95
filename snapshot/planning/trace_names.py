"""A trace in the names of a trainer that holds the same tensors: under a wrapper, stacked, or with a tied head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from snapshot.core.manifest import Manifest, Parameter, View, names_in
from snapshot.core.settings import Conventions
from snapshot.core.trace import Trace
from snapshot.planning.trace_locations import relocated
from snapshot.trainers.locations import Location, Locations
from snapshot.trainers.naming import without_wrappers
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.transformers_moe import live_name, stacked_experts
from snapshot.trainers.transformers_vision import other_names


def in_trainers_names(
    manifest: Manifest, trainer: Trainer, declared: Conventions, *, unwraps: bool
) -> tuple[Manifest, list[str]]:
    """The manifest, and what a report must say of it."""
    heads, stored = _tied_heads(manifest), trainer.tensors.keys()
    fed = {**manifest.traces[0].fed, **{head: manifest.traces[0].fed[name] for head, (_, name) in heads.items()}}
    spare = {without_wrappers(name) if unwraps else name: name for name in sorted(stored - fed.keys())}
    converts = not trainer.origin.for_loader

    @cache
    def find(name: str) -> str | None:
        name = declared.trainer_name(name)
        others = [live_name(name), *(other_names(name) if unwraps else ())] if converts else []
        return next((spare.pop(candidate) for candidate in (name, *others) if candidate in spare), None)

    lacking = {name: fed[name] for name in sorted(fed.keys() - stored)}
    names = {name: trainers_name for name in lacking if (trainers_name := find(name))}
    stacks = stacked_experts({name: one for name, one in lacking.items() if converts and name not in names}, find)
    heads = {head: embedding for head, embedding in heads.items() if head in stored or head in names}
    if not (names or heads or stacks.by_name):
        return manifest, []
    traces = [_with_heads(trace, view, heads) for trace, view in zip(manifest.traces, manifest.views, strict=True)]
    for locations in (_renaming(names, fed), stacks):
        traces = relocated(traces, locations) if locations.by_name else traces
    views = [View(view.parameters, one.mapping(), one) for view, one in zip(manifest.views, traces, strict=True)]
    notices = [
        f"the loader knows {len(names)} of the trainer's tensors by other names, so a sync must rename them, "
        f"such as {trainers_name} to {name}"
        for name, trainers_name in list(names.items())[:1]
    ]
    notices += [
        f"the trainer stacks its experts, such as in {trainers_name}, and the loader was traced with one tensor for "
        "each. So a sync must split the stacks, as the plan does. Whether load_weights takes them stacked is not "
        "known until it is traced with this trainer"
        for trainers_name in list(stacks.shapes)[:1]
    ]
    return Manifest(views, manifest.holds, manifest.provenance, manifest.recipe), notices


def _tied_heads(manifest: Manifest) -> dict[str, tuple[str, str]]:
    """Each head that the loader fills only through the embedding, with the embedding's key and training name."""
    rejected = {name for trace in manifest.traces for name in trace.rejected}
    return {
        head: (embedding, names_in(view.mapping[embedding])[0])
        for view in manifest.views
        for head, aliases in view.ties().items()
        if head.endswith("lm_head.weight") and head not in view.mapping and head not in rejected
        for embedding in sorted(aliases & view.mapping.keys())
    }


def _with_heads(trace: Trace, view: View, heads: Mapping[str, tuple[str, str]]) -> Trace:
    """The head is sharded as the embedding is. So a trainer's own head is compared with it."""
    fed, writes, zeroed = dict(trace.fed), dict(trace.writes), dict(trace.zeroed)
    for head, (embedding, name) in heads.items():
        fed[head] = fed[name]
        if head in view.parameters and embedding in writes:
            writes[head] = tuple(write._replace(names=(head,)) for write in writes[embedding])
            zeroed |= {head: zeroed[embedding]} if embedding in zeroed else {}
    return replace(trace, fed=fed, writes=writes, zeroed=zeroed)


def _renaming(names: Mapping[str, str], fed: Mapping[str, Parameter]) -> Locations:
    shapes = {own: fed[name].shape or () for name, own in names.items()}
    return Locations({name: Location(own) for name, own in names.items()}, shapes)
