"""A trace in the names of a trainer that holds the same tensors: under a wrapper, or with a tied head as well."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.manifest import Manifest, View, names_in
from snapshot.core.settings import Conventions
from snapshot.core.trace import Trace
from snapshot.trainers.trainer import Trainer

_WRAPPERS = re.compile(
    r"^(?:(?:module|_orig_mod|base_model\.model)\.)+|\b(?:base_layer|_orig_mod|_\w+_wrapped_module)\."
)


def in_trainers_names(
    manifest: Manifest, trainer: Trainer, declared: Conventions, *, unwraps: bool
) -> tuple[Manifest, list[str]]:
    """The manifest, and what a report must say of it."""
    heads = _tied_heads(manifest)
    fed, held = {*manifest.traces[0].fed, *heads}, trainer.tensors.keys()
    spare = {_WRAPPERS.sub("", name) if unwraps else name: name for name in sorted(held - fed)}
    names = {name: own for name in sorted(fed - held) if (own := spare.pop(declared.trainer_name(name), None))}
    heads = {head: embedding for head, embedding in heads.items() if head in held or head in names}
    if not (names or heads):
        return manifest, []
    traces = [
        _renamed(_with_heads(trace, view, heads), names)
        for trace, view in zip(manifest.traces, manifest.views, strict=True)
    ]
    views = [View(view.parameters, one.mapping(), one) for view, one in zip(manifest.views, traces, strict=True)]
    notices = [
        f"the loader knows {len(names)} of the trainer's tensors by other names, so a sync must rename them, "
        f"such as {own} to {name}"
        for name, own in list(names.items())[:1]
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


def _renamed(trace: Trace, names: Mapping[str, str]) -> Trace:
    def own(name: str) -> str:
        return names.get(name, name)

    return replace(
        trace,
        fed={own(name): parameter for name, parameter in trace.fed.items()},
        writes={
            key: tuple(write._replace(names=tuple(map(own, write.names))) for write in writes)
            for key, writes in trace.writes.items()
        },
        rejected={own(name): error for name, error in trace.rejected.items()},
        unclear_names={own(name): operation for name, operation in trace.unclear_names.items()},
    )
