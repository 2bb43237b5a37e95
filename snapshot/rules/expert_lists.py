"""The rules about stacked experts: each expert once, in order, none skipped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from snapshot.core.findings import Causes, Finding
from snapshot.core.manifest import Manifest, Parameter, View, split_on
from snapshot.core.patterns import Template, split_indices

ListFault = tuple[str, str, str]  # rule, message, key


class NameList(NamedTuple):
    key: str
    names: tuple[str, ...]
    parameter: Parameter
    ranks: int  # how many ranks have this very list
    ids: dict[Template, list[int]]  # the expert ids in order, for each pattern of name; empty for other lists


LayerId = tuple[Template, tuple[int, ...]]  # the names up to the expert's id, and the key's indices
Layer = dict[str, list[tuple[NameList, list[int]]]]  # for each ending of a name, the lists that have it, with their ids


def check_expert_lists(manifest: Manifest) -> list[Finding]:
    lists, causes = _lists(manifest), Causes()
    for faults in (
        _unexpanded(manifest, lists),
        _duplicates(manifest, lists),
        _out_of_order(lists),
        _unstacked(manifest),
        _gaps(manifest, lists),
        _mixed(lists),
    ):
        for rule, message, key in faults:
            causes.add(rule, message, key)
    return causes.findings()


def with_whole_lists(manifest: Manifest) -> Manifest:
    """Where each rank lists its own run of a stack's experts, every rank gets the whole list, as in FastDeploy.

    That says the same, and is checked once and not for each rank. Lists with any fault stay as they are.
    """
    views, recipe = manifest.views, manifest.recipe
    if manifest.uniform or manifest.traces or (recipe and recipe.replicas > 1):
        return manifest
    whole = {key: names for key in views[0].mapping if (names := _whole_list(key, views))}
    if not whole:
        return manifest
    joined = [View(view.parameters, {**view.mapping, **whole}) for view in views]
    return Manifest(joined, manifest.holds, manifest.provenance, recipe)


def _whole_list(key: str, views: tuple[View, ...]) -> tuple[str, ...] | None:
    own, stack = views[0].mapping[key], views[0].parameters.get(key)
    if isinstance(own, str) or not stack or stack.placement != split_on(0) or len(stack.shape or ()) != 3:
        return None
    lists = [view.mapping.get(key, ()) for view in views]
    shapes = {(part := view.parameters.get(key)) and part.shape for view in views}
    if not stack.shape or shapes != {stack.shape} or set(map(len, lists)) != {stack.shape[0]} or not _ids(key, own):
        return None
    start, _, end = own[0].rpartition(".0.")
    names = tuple(chain.from_iterable(lists))
    return names if names == tuple(f"{start}.{expert}.{end}" for expert in range(len(names))) else None


def _lists(manifest: Manifest) -> list[NameList]:
    """The lists that have a tensor behind them. The others are `dangling-mapping`, and feed nothing."""
    ranks: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for key, variants in manifest.variants.items():
        for variant in variants:
            if isinstance(variant.names, tuple):
                ranks[key, variant.names] += len(variant.ranks)
    parameters = manifest.parameters
    return [NameList(key, names, parameters[key], count, _ids(key, names)) for (key, names), count in ranks.items()]


def _ids(key: str, names: tuple[str, ...]) -> dict[Template, list[int]]:
    own_indices = len(split_indices(key)[1])
    ids: dict[Template, list[int]] = defaultdict(list)
    for name in dict.fromkeys(names):
        template, indices = split_indices(name)
        if len(indices) > own_indices or (indices and template[-2].endswith("experts.")):
            ids[template].append(indices[-1])
    return ids


def _unexpanded(manifest: Manifest, lists: list[NameList]) -> Iterator[ListFault]:
    stacks = [item.key.split(".") for item in lists if item.ids]
    tails = {tuple(segments[-2:]) for segments in stacks}
    parents = {tuple(segments[:-1]) for segments in stacks if segments[-2:-1] == ["experts"]}
    parameters = manifest.parameters
    for key, names in manifest.mapping.items():
        if isinstance(names, str) and key in parameters:
            segments = key.split(".")
            shape = parameters[key].shape
            beside_a_stack = tuple(segments[:-1]) in parents and (len(shape) == 3 if shape else key.endswith("_weight"))
            if beside_a_stack or (tuple(segments[-2:]) in tails and "shared_experts" not in segments):
                yield (
                    "unexpanded-stack",
                    "a tensor of stacked experts is mapped to one name, while similar tensors have a name for each "
                    "expert",
                    key,
                )


def _duplicates(manifest: Manifest, lists: list[NameList]) -> Iterator[ListFault]:
    first_user: dict[str, NameList] = {}
    for item in lists:
        if len(set(item.names)) < len(item.names):
            yield "duplicate-source", "a training name appears twice in the list", item.key
        if _holds_whole_list(item) and item.ranks > 1:
            message = (
                "ranks hold different experts but list the same names, probably because local expert ids were used "
                "as global ids"
            )
            yield "duplicate-source", message, item.key
        if not item.ids:
            continue
        for name in item.names:
            other = first_user.setdefault(name, item)
            if other is not item and _two_stacks(item, other):
                for key in (other.key, item.key):
                    yield "duplicate-source", "one expert is listed for two stacked tensors", key


def _holds_whole_list(item: NameList) -> bool:
    """True when ranks split the stack by expert, and each one's list is of its own experts alone."""
    shape = item.parameter.shape
    return bool(item.ids and shape and item.parameter.placement == split_on(0) and shape[0] == len(item.names))


def _two_stacks(item: NameList, other: NameList) -> bool:
    if item.key == other.key:
        return _holds_whole_list(item)
    return (item.parameter.same_as or item.key) != (other.parameter.same_as or other.key)


def _unstacked(manifest: Manifest) -> Iterator[ListFault]:
    """Experts that each have a key of their own, `experts.2.w`: no two take one name, and their ids ascend alike."""
    modules: dict[tuple[Template, tuple[int, ...]], list[tuple[int, int, str]]] = defaultdict(list)
    mapping, parameters = manifest.mapping, manifest.parameters
    for key, name in mapping.items():
        if isinstance(name, str) and "experts." in key and "experts." in name and key in parameters:
            template, indices = split_indices(key)
            theirs = split_indices(name)[1]
            if indices and template[-2].endswith("experts.") and len(theirs) == len(indices):
                modules[template, indices[:-1]].append((indices[-1], theirs[-1], key))
    for experts in modules.values():
        users = Counter(mapping[key] for *_, key in experts)
        for key in (key for *_, key in experts if users[mapping[key]] > 1):
            yield "duplicate-source", "several experts map to one expert's name", key
        if len(users) == len(experts) == len({number for _, number, _ in experts}):
            for (_, before, _), (_, after, key) in pairwise(sorted(experts)):
                if after < before:
                    yield "expert-order", f"expert {after} follows expert {before}", key


def _out_of_order(lists: list[NameList]) -> Iterator[ListFault]:
    for item in lists:
        for ids in item.ids.values():
            if step := next(((before, after) for before, after in pairwise(ids) if after < before), None):
                cause = "; the ids were sorted as text" if ids == sorted(ids, key=str) else ""
                yield "expert-order", f"expert {step[1]} follows expert {step[0]}{cause}", item.key


def _gaps(manifest: Manifest, lists: list[NameList]) -> Iterator[ListFault]:
    # ERNIE-VL deals one layer's ids out to a text list and an image list, so a layer's lists count together.
    layers: dict[LayerId, Layer] = {}
    for item in lists:
        for template, ids in item.ids.items():
            layer = layers.setdefault((template[:-1], split_indices(item.key)[1]), {})
            layer.setdefault(template[-1], []).append((item, ids))
    lasts = {
        place: max(max(ids) for members in layer.values() for _, ids in members) for place, layer in layers.items()
    }
    usual = _usual_last_ids(layers, lasts)
    for place, layer in layers.items():
        last = max(lasts[place], usual.get(place, 0))
        for members in layer.values():
            listed = {number for _, ids in members for number in ids}
            one_ranks_part = len(manifest.views) == 1 and all(_holds_whole_list(item) for item, _ in members)
            skipped = _skipped(listed, min(listed) if one_ranks_part else 0, last)
            for item, _ in members:
                if skipped:
                    yield "expert-gap", f"the layer's lists skip expert {skipped}", item.key
                elif (held := _experts_held(item)) > len(item.names):
                    yield (
                        "expert-gap",
                        f"the tensor stacks {held} experts, but its list has {len(item.names)}",
                        item.key,
                    )


def _usual_last_ids(layers: dict[LayerId, Layer], lasts: dict[LayerId, int]) -> dict[LayerId, int]:
    """The last id of most layers that have the same stacks, for lists whose own shapes do not tell their length."""
    alike: dict[frozenset[Template], list[LayerId]] = defaultdict(list)
    for place, layer in layers.items():
        stacks = [item for members in layer.values() for item, _ in members]
        if not any(map(_experts_held, stacks)):
            alike[frozenset(split_indices(item.key)[0] for item in stacks)].append(place)
    usual = {}
    for places in alike.values():
        last, count = Counter(lasts[place] for place in places).most_common(1)[0]
        if 2 * count > len(places):
            usual.update(dict.fromkeys(places, last))
    return usual


def _mixed(lists: list[NameList]) -> Iterator[ListFault]:
    for item in lists:
        # A list may well have a gate and an up for every expert, or take its experts from two modules.
        if len({template[-1] for template in item.ids}) > 1 and len(set(map(frozenset, item.ids.values()))) > 1:
            kinds = " and ".join(sorted({f"`{template[-1].lstrip('.')}`" for template in item.ids}))
            yield "expert-gap", f"the list mixes {kinds}, so each of them skips experts", item.key


def _skipped(listed: set[int], first: int, last: int) -> str:
    bounds = [first - 1, *sorted(listed), last + 1]
    runs = [(before + 1, after - 1) for before, after in pairwise(bounds) if after - before > 1]
    return ", ".join(f"{start}..{end}" if end > start else str(start) for start, end in runs)


def _experts_held(item: NameList) -> int:
    """How many experts the ranks with this list hold together, or 0 when the shape does not tell."""
    shape = item.parameter.shape
    if not shape or len(shape) != 3:
        return 0
    shared_out = item.parameter.placement == split_on(0) and not _holds_whole_list(item)
    return shape[0] * (item.ranks if shared_out else 1)
