"""The tensors that peft trains in full beside a LoRA adapter, such as its `modules_to_save`.

Each takes the place and the name of the frozen tensor, as it does in `merge_and_unload()`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from snapshot.core.errors import SnapshotError
from snapshot.trainers.naming import plain_name
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.transformers_moe import by_trained_name

PEFT_ROOT = "base_model.model."
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"  # as plain names
_COPY = re.compile(r"(?P<module>.+?\.)(?:original_module|modules_to_save\.(?P<adapter>[^.]+))\.(?P<rest>.+)")

# For each tensor that stays, its new name by its old one.
Renames = dict[str, str]


def copies_in_use(names: Collection[str], active: Mapping[str, str | None]) -> Renames | None:
    """A peft model has each such module's frozen original, and a copy for each adapter. None if there are none.

    `active` is what a live model says: by a module's plain name and a dot, the adapter whose copy it computes with.
    """
    marked = (name for name in names if ".modules_to_save." in name or ".original_module." in name)
    copies = {name: match for name in marked if (match := _COPY.fullmatch(name))}
    if not copies:
        return None
    if not active:
        active = {plain_name(match["module"]): match["adapter"] for match in copies.values() if match["adapter"]}
        if len(adapters := {match["adapter"] for match in copies.values()} - {None}) > 1:
            raise several_adapters(len(adapters))
    return {name: name for name in names if name not in copies} | {
        name: match["module"] + match["rest"]
        for name, match in copies.items()
        if match["adapter"] == active.get(plain_name(match["module"]))
    }


def several_adapters(count: int) -> SnapshotError:
    return SnapshotError(f"the trainer has {count} adapters, and only a live model says which are active")


def tied_adapter(name: str) -> SnapshotError:
    return SnapshotError(
        f"{name} has a LoRA adapter, and the model ties its head to its embedding. The adapter was trained on one of "
        "the two and a merge changes both, so a tied rollout model cannot match the trained one. Untie them before "
        "training"
    )


def replacements(base: Trainer, saved: Collection[str]) -> tuple[Renames, Renames]:
    """The new names of the base's tensors, and of the full tensors that an adapter's file holds."""
    base_names = by_trained_name(base.tensors)
    places, taken = {}, set()
    for name in saved:
        plain = plain_name(name)
        if plain == HEAD and plain not in base_names and ".base_layer." in name:
            raise tied_adapter(HEAD)
        # A head may be new, but no part of a layer. A base with other names, such as Megatron's, may have it after all.
        if plain not in base_names and (EMBEDDING not in base_names or re.search(r"\.[0-9]+\.", plain)):
            raise SnapshotError(
                f"the adapter has a full copy of {name}, and the base has no such tensor for it to replace. Give the "
                "base in the layout that was trained, or the live model"
            )
        place = base_names.get(plain, name.removeprefix(PEFT_ROOT))
        if place in taken:
            raise SnapshotError(f"the adapter has {place} twice, so its folder may contain the base too. Name its file")
        if place not in base.replaced:
            taken.add(place)
            places[name] = place
        elif ".base_layer." not in name:
            raise SnapshotError(f"two of the adapters have a full copy of {place}, and only one copy can be in use")
    kept = {name: name for name in base.tensors if name not in taken}
    is_tied = HEAD not in base_names and base.config.get("tie_word_embeddings") is not False
    if is_tied and base_names.get(EMBEDDING) in taken and HEAD not in taken:
        kept[base_names[EMBEDDING]] = HEAD  # peft's copy unties the two, and the head goes on with the frozen values
    return kept, places
