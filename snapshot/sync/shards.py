"""A live trainer whose ranks each hold boxes of its tensors, and the parts into which those boxes cut a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from snapshot.core.copies import Box, Copy, box_shape, common_box, overlap, show_box, uncovered, whole_box
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter, Shape
from snapshot.engines.live import capture_model, tensors_of
from snapshot.sync.adapters import is_adapter_name, live_adapters
from snapshot.sync.trainer import Header, LiveScalings, Trainer, framework_of, is_split, live_config, live_origin

_NOT_WHOLE = "the trainer is not whole"


class Share(NamedTuple):
    """What one rank holds of a tensor."""

    box: Box | None  # None for a part that does not say where it lies
    whole_shape: Shape
    dtype: str | None


class TrainerRank(NamedTuple):
    """What a rank tells the others of its trainer."""

    shares: dict[str, Share]
    ties: dict[str, tuple[str, ...]]
    scalings: LiveScalings  # of its LoRA layers
    framework: str | None
    config: dict[str, Any]


class Held(NamedTuple):
    """A box of a tensor. Several holders are replicas."""

    box: Box
    holders: tuple[int, ...]


def read_trainer(trainer: Any) -> tuple[TrainerRank, dict[str, Any]]:
    """This rank's part of a model, of its `sharded_state_dict()` or of its `state_dict()`, and the local tensors."""
    model = _unwrapped(trainer)
    sharded = getattr(model, "sharded_state_dict", None)
    weights = tensors_of(SimpleNamespace(state_dict=sharded) if callable(sharded) else model)
    tensors = {name: getattr(weight, "local_tensor", weight) for name, weight in weights.items()}
    view = capture_model(tensors).union
    shares = {name: _share(name, weights[name], parameter) for name, parameter in view.parameters.items()}
    ties = {name: tuple(sorted(names)) for name, names in sorted(view.ties().items())}
    scalings = live_adapters(model) if any(map(is_adapter_name, shares)) else {}
    return TrainerRank(shares, ties, scalings, framework_of(next(iter(tensors.values()))), live_config(model)), tensors


def _unwrapped(model: Any) -> Any:
    """Fleet's wrappers hide themselves from `state_dict()`, but not from `sharded_state_dict()`."""
    while type(model).__module__.startswith("paddle.distributed."):
        inner = getattr(model, "_sub_layers", {})
        if list(inner) not in (["_layers"], ["_layer"]):
            break
        [model] = inner.values()
    return model


def _share(name: str, weight: Any, parameter: Parameter) -> Share:
    shape = parameter.shape or ()
    if getattr(weight, "is_flattened", False):
        raise SnapshotError(f"the trainer's {name} is a flattened shard, as an optimizer holds them; give the model's")
    if not hasattr(weight, "local_tensor"):
        is_whole = parameter.global_shape == shape or not (parameter.global_shape or is_split(parameter))
        return Share(whole_box(shape) if is_whole else None, shape, parameter.dtype)
    whole, offset = (tuple(map(int, sides)) for sides in (weight.global_shape, weight.global_offset))
    if not len(shape) == len(offset) == len(whole) or any(
        not 0 <= start <= full - length for start, length, full in zip(offset, shape, whole, strict=True)
    ):
        raise SnapshotError(
            f"the trainer's {name} is {list(shape)} at {list(offset)}, which does not lie in its whole, {list(whole)}"
        )
    box = tuple((start, start + length) for start, length in zip(offset, shape, strict=True))
    # A layer that splits its weight and has no `sharded_state_dict()` of its own calls each part the whole.
    return Share(None if whole == shape and is_split(parameter) else box, whole, parameter.dtype)


def join_trainer(ranks: Sequence[TrainerRank | None]) -> tuple[Trainer, dict[str, list[Held]]]:
    """The whole tensors' headers, and who holds which box of each."""
    holders: dict[str, dict[Share, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, part in enumerate(ranks):
        if part is not None:
            for name, share in part.shares.items():
                holders[name][share].append(rank)
    if not holders:
        raise SnapshotError("no rank was given a trainer")
    headers, held = {}, {}
    header_of = cache(_header)  # every layer asks the same
    for name in sorted(holders):
        try:
            headers[name] = header_of(tuple(holders[name]))
        except SnapshotError as error:
            raise SnapshotError(str(error).replace("{}", name)) from None
        held[name] = [Held(share.box or (), tuple(where)) for share, where in holders[name].items()]
    parts = [part for part in ranks if part is not None]
    ties = {name: frozenset(names) for part in parts for name, names in part.ties.items()}
    for part in parts:  # a name's tie must hold on every rank that has the name
        for name in ties.keys() & part.shares.keys():
            ties[name] = ties[name].intersection(part.ties.get(name, (name,)))
    scalings = {layer: scaling for part in parts for layer, scaling in part.scalings.items()}
    if unlike := [layer[0] for part in parts for layer, own in part.scalings.items() if own != scalings[layer]]:
        raise SnapshotError(f"the trainer's ranks disagree on the scaling of {unlike[0]}, or on whether it is merged")
    framework = parts[0].framework
    trainer = Trainer(headers, ties, framework=framework, origin=live_origin(framework), scalings=scalings)
    trainer.config = next((part.config for part in parts if part.config), {})
    return trainer, held


def _header(shares: tuple[Share, ...]) -> Header:
    """In an error, {} stands for the tensor's name."""
    boxes = tuple(share.box for share in shares if share.box is not None)
    if len(boxes) < len(shares):
        raise SnapshotError(
            f"{_NOT_WHOLE}: {{}} is one rank's part, and does not say which. Give the model or its "
            "sharded_state_dict(), and the group of all its ranks"
        )
    if len(forms := dict.fromkeys(f"{share.dtype} {list(share.whole_shape)}" for share in shares)) > 1:
        raise SnapshotError(f"the trainer's ranks disagree on what {{}} is: {' and '.join(forms)}")
    _, shape, dtype = shares[0]
    if absent := uncovered(shape, boxes):
        raise SnapshotError(
            f"{_NOT_WHOLE}: no rank in this call holds {{}}[{show_box(absent[0])}]. Give the group of all its ranks"
        )
    boxes = tuple(box for box in boxes if 0 not in box_shape(box))
    if overlap(boxes):
        raise SnapshotError("the trainer's ranks divide {} in different ways, so that their parts overlap")
    counts = tuple(len(set(sides)) for sides in zip(*boxes, strict=True))
    return Header(shape, dtype, counts if len(boxes) > 1 else ())


def inside(box: Box, around: Box) -> Box:
    """The box, counted from the corner of one around it."""
    return tuple((start - corner, stop - corner) for (start, stop), (corner, _) in zip(box, around, strict=True))


def paired_axes(copy: Copy) -> list[tuple[int, int]] | None:
    """Each axis of the source that is longer than 1 with the target's, in the target's order.

    None for a copy that really reshapes, which cannot be cut.
    """
    source, target = box_shape(copy.source), box_shape(copy.target)
    order = list(range(len(source)))
    if copy.transpose:
        order[-2:] = order[-2:][::-1]
    ours, theirs = [axis for axis in order if source[axis] != 1], [axis for axis, n in enumerate(target) if n != 1]
    if [source[axis] for axis in ours] != [target[axis] for axis in theirs]:
        return None
    return list(zip(ours, theirs, strict=True))


def part_of(copy: Copy, source: Box) -> Copy:
    """The copy of a box within its source. It must have paired axes."""
    target = list(copy.target)
    for ours, theirs in paired_axes(copy) or ():
        shift = copy.target[theirs][0] - copy.source[ours][0]
        target[theirs] = source[ours][0] + shift, source[ours][1] + shift
    return copy._replace(source=source, target=tuple(target))


def held_parts(copy: Copy, held: Mapping[str, Sequence[Held]]) -> Iterator[tuple[Copy, Held]]:
    """The copy, cut so that each part lies in one held box."""
    for one in held[copy.name]:
        if (source := common_box(copy.source, one.box)) is not None:
            yield copy if source == copy.source else part_of(copy, source), one
