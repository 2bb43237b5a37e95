"""A plan for people, folded over layers, experts and ranks; and for programs, as JSON with every copy.

The text is folded from the copies themselves, so it cannot say anything else than they do.
"""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple, TextIO

from snapshot.core.copies import Box, Copy, box_shape, box_size
from snapshot.core.findings import RULES
from snapshot.core.manifest import Shape
from snapshot.core.patterns import fill, fold, format_ids, natural_key, show_ids, split_indices
from snapshot.core.progress import one_line
from snapshot.planning.plan import Plan, Target
from snapshot.planning.route import Route
from snapshot.planning.steps import Cast, Dequantize, MergeLora, Quantize
from snapshot.report.document import PREDICTED, marked, relevant_notices, tensors_on_ranks
from snapshot.report.folding import one_pattern
from snapshot.report.json_report import to_json
from snapshot.report.text import Line, print_lines
from snapshot.rules.verdict import JudgedCheck

_WIDTH = 100
_LEGEND = (
    "Rank r fills each key [shape] <- from trainer slices. a:+n means a:a+n, and .T transposes the slice.",
    "~ stands for the leading part of the key, or all of it, where the trainer's name is the same.",
)
_VIEWS = "The names above stand for these tensors of the trainer, and so on for each layer and expert. + joins rows."
_LAYER = re.compile(r".*?\.(?:[0-9]+|\{[0-9.,]+\})(?=\.)")


def plan_json(plan: Plan, report: JudgedCheck) -> Iterator[str]:
    """The check's report with `copies` added, in pieces: a large model has hundreds of thousands."""
    derived = {one.label: one.as_json() for one in plan.derived.values()}
    yield f'{to_json(report)[:-1]}, "derived": {json.dumps(derived)}, "copies": ['
    separator = "\n"
    for rank in range(len(plan.manifest.views)):
        for target in plan.of_rank(rank):
            if target.route and (copies := target.route.copies(rank)):
                yield separator + ",\n".join(map(_copy_json, plan.for_sender(copies)))
                separator = ",\n"
    yield "\n]}\n"


def _copy_json(copy: Copy) -> str:
    rank, key, target, name, source, transpose, scale = copy
    return (
        f'{{"rank": {rank}, "key": {_json(key)}, "target": {_json(target)}, "name": {_json(name)}, '
        f'"source": {_json(source)}, "transpose": {"true" if transpose else "false"}'
    ) + ("}" if scale is None else f', "scale": {json.dumps(scale)}}}')


@lru_cache(maxsize=1 << 17)  # every rank has the same names, and every layer the same boxes
def _json(value: str | Box) -> str:
    return json.dumps(value)


def plan_text(plan: Plan, report: JudgedCheck) -> str:
    lines = _body(plan, report)
    for label, text in remarks(report):
        wrapped = textwrap.wrap(text, _WIDTH - 8, break_long_words=False, break_on_hyphens=False)
        lines += [f"{'' if place else label:8}{line}" for place, line in enumerate(wrapped)]
    return "\n".join(lines).rstrip()


def print_plan(plan: Plan, report: JudgedCheck, stream: TextIO) -> None:
    """A terminal wraps it to its own width."""
    if not stream.isatty():
        stream.write(plan_text(plan, report) + "\n")
        return
    lines = [Line(line.removesuffix(line.lstrip()), line.lstrip()) for line in _body(plan, report)]
    print_lines([*lines, *(Line(f"{label:8}", text) for label, text in remarks(report))], stream)


def verdict_line(plan: Plan, report: JudgedCheck, verb: str, ranks: Sequence[int] = ()) -> str:
    """It counts what is sent to these ranks, or to all, and not what the engine fills by itself."""
    chosen = set(ranks or range(len(plan.manifest.views)))
    sent = {target.key for target in plan if target.is_sent and not chosen.isdisjoint(target.ranks)}
    extent = tensors_on_ranks(len(sent), len(chosen))
    return f"PASS: {marked(report.source, report.predicted)}: {verb} {extent} from the trainer"


def _body(plan: Plan, report: JudgedCheck) -> list[str]:
    alike: dict[_Filling, list[str]] = defaultdict(list)
    worked_out: dict[Hashable, list[_Filling]] = {}
    for target in plan:
        if target.route is None:  # a scale, which its weight's line names
            continue
        if (form := _without_layer(target, target.route)) not in worked_out:
            worked_out[form] = list(_fillings(plan, target, target.route))
        changes = tuple(_changes_of_values(target))
        for filling in worked_out[form]:
            alike[filling._replace(notes=filling.notes + changes)].append(target.key)
    layers: dict[str, list[tuple[str, _Filling]]] = defaultdict(list)
    for filling, keys in alike.items():
        for pattern in fold(keys):
            layer = match[0] if (match := _LAYER.match(pattern.text)) else ""
            layers[layer].append(("  " * bool(layer) + pattern.text.removeprefix(layer), filling))
    lines = [verdict_line(plan, report, "planned"), *_LEGEND, ""]
    for layer in sorted(layers, key=lambda text: natural_key(text.replace("{", ""))):
        lines += [layer] * bool(layer)
        for key, filling in sorted(layers[layer], key=lambda row: natural_key(row[0])):
            lines += _key_lines(key, filling)
    return [*map(one_line, [*lines, *_view_lines(plan)]), ""]


def _view_lines(plan: Plan) -> list[str]:
    """One example for each pattern of names."""
    examples: dict[Hashable, str] = {}
    for name, view in plan.trainer.views.items():
        examples.setdefault((split_indices(name)[0], split_indices(view.name)[0]), f"  {name} = {view}")
    return ["", _VIEWS, *sorted(examples.values(), key=natural_key)] if examples else []


class _Filling(NamedTuple):
    """How a key is filled on some ranks, in words that are the same for all layers that are filled alike."""

    shape: Shape
    steps: tuple[tuple[str, str], ...]  # each target and its source; the target is empty when it is the whole
    notes: tuple[str, ...]


class _ShownCopy(NamedTuple):
    """One copy, or the same copy for each expert, without where it starts in the trainer's tensor."""

    target: Box
    name: str
    lengths: Shape
    whole: Shape
    transpose: bool
    scale: float | None


class _RankIntake(NamedTuple):
    """What one rank takes. Ranks with the same steps differ only in numbers, which a formula in r may give."""

    steps: tuple[_ShownCopy, ...]
    experts: tuple[int, ...]  # counted from the first; empty unless the steps are repeated for each
    starts: tuple[int, ...]  # the first expert, and then each step's start on each axis


def _key_lines(key: str, filling: _Filling) -> list[str]:
    head, notes = f"{key} {list(filling.shape)}", "".join(f"; {note}" for note in filling.notes)
    if len(filling.steps) == 1 and not filling.steps[0][0]:
        line = f"{head} <- {filling.steps[0][1]}{notes}"
        if len(line) <= _WIDTH:
            return [line]
    width = max((len(target) for target, _ in filling.steps), default=0)
    return [head + notes, *(f"      {target:{width}} <- {source}" for target, source in filling.steps)]


def _without_layer(target: Target, route: Route) -> Hashable:
    """Equal for stacks whose routes differ only in their layer. Their copies are nearly all of a large plan."""
    layer = _LAYER.match(target.key)
    return (route.pattern(f"{'.'.join(layer[0].split('.')[-2:])}.") if layer else id(route)), target.ranks


def _fillings(plan: Plan, target: Target, route: Route) -> Iterator[_Filling]:
    alike: dict[tuple[tuple[_ShownCopy, ...], tuple[int, ...]], dict[int, tuple[int, ...]]] = defaultdict(dict)
    for rank in target.ranks:
        intake = _intake(plan, route.copies(rank), route.stacked)
        alike[intake.steps, intake.experts][rank] = intake.starts
    for (steps, experts), starts in alike.items():
        for group in [starts] if _formulas(starts) else [{rank: own} for rank, own in starts.items()]:
            first_expert, *formulas = _formulas(group)
            notes = [f"on rank(s) {show_ids(group)}"] * (len(group) < len(plan.manifest.views))
            if experts:
                notes.append(f"stacks e = {_expert_ids(first_expert, experts)}")
            shape = route.shape[1:] if experts else route.shape
            if sum(box_size(step.target) for step in steps) < math.prod(shape):
                notes.append("padded with zeros" if steps else "all zeros")
            sides = iter(formulas)
            texts = [
                (_target(step, shape, bool(experts)), _source(step, [next(sides) for _ in step.lengths], target.key))
                for step in steps
            ]
            yield _Filling(route.shape, tuple(texts), tuple(notes))


def _changes_of_values(target: Target) -> Iterator[str]:
    for step in target.steps:
        if isinstance(step, Dequantize):
            yield "from FP8"
        elif isinstance(step, MergeLora):
            yield "LoRA merged"
        elif isinstance(step, Cast):
            yield f"to {step.target}"
        elif isinstance(step, Quantize):
            yield f"to {step.method} with {_relative(step.scale_key, target.key)}"


def _intake(plan: Plan, copies: list[Copy], stacked: bool) -> _RankIntake:
    shown, experts = (_for_each_expert(copies) if stacked else None) or (copies, ())
    shapes = [plan.trainer.tensors[copy.name].shape or () for copy in copies[: len(shown)]]
    steps = tuple(
        # Where the trainer stacks the experts, that axis has moved into the name.
        _ShownCopy(target, name, box_shape(source), shape[len(shape) - len(source) :], transpose, scale)
        for (_, _, target, name, source, transpose, scale), shape in zip(shown, shapes, strict=True)
    )
    first = experts[0] if experts else 0
    starts = (first, *(start for copy in shown for start, _ in copy.source))
    return _RankIntake(steps, tuple(expert - first for expert in experts), starts)


def _for_each_expert(copies: list[Copy]) -> tuple[list[Copy], tuple[int, ...]] | None:
    """The copies of one expert `e`, and the values that `e` takes in turn, if all experts are filled alike."""
    count = sum(copy.target[0] == (0, 1) for copy in copies)
    shown, ids = [], set()
    for column in (copies[start::count] for start in range(count)):
        first, names = column[0], tuple(copy.name for copy in column)
        in_stack = len(first.source) == len(first.target) and len(set(names)) == 1
        if in_stack:
            name, experts = f"{first.name}[e]", tuple(copy.source[0][0] for copy in column)
        else:
            name, experts = _numbered(names)
        forms = {(copy.target[1:], copy.source[in_stack:], copy.transpose, copy.scale) for copy in column}
        if len(forms) > 1 or tuple(copy.target[0] for copy in column) != _places(len(experts)):
            return None
        shown.append(first._replace(target=first.target[1:], name=name, source=first.source[in_stack:]))
        ids.add(experts)
    return (shown, ids.pop()) if len(ids) == 1 else None


@lru_cache(maxsize=4)
def _places(count: int) -> Box:
    return tuple((place, place + 1) for place in range(count))


@lru_cache(maxsize=4)  # the next rank asks the same
def _numbered(names: tuple[str, ...]) -> tuple[str, tuple[int, ...]]:
    """The names as one with `{e}` for its last number, and those numbers; none if they differ in more."""
    parts = list(map(split_indices, names))
    template, numbers = parts[0]
    if not numbers or any((other, own[:-1]) != (template, numbers[:-1]) for other, own in parts):
        return names[0], ()
    return fill(template, [*map(str, numbers[:-1]), "{e}"]), tuple(own[-1] for _, own in parts)


def _formulas(starts: dict[int, tuple[int, ...]]) -> list[str]:
    """For each start, what it is in terms of the rank r. Empty if one of them follows no rule."""
    formulas = [_formula(tuple(starts), column) for column in zip(*starts.values(), strict=True)]
    return formulas if all(formulas) else []


@lru_cache(maxsize=256)
def _formula(ranks: tuple[int, ...], values: tuple[int, ...]) -> str:
    """Neighbours may share a value, as with KV heads, and the values may repeat, as over data-parallel groups."""
    change = next((place for place, value in enumerate(values) if value != values[0]), None)
    if change is None:
        return str(values[0])
    sharing, step = ranks[change] - ranks[0], values[change] - values[0]
    again = next(
        (rank for rank, value in zip(ranks, values, strict=True) if rank > ranks[change] and value == values[0]), 0
    )
    period = again - ranks[0] if again else ranks[-1] + 1
    offsets = {value - step * (rank % period // sharing) for rank, value in zip(ranks, values, strict=True)}
    if len(offsets) > 1:
        return ""
    term = "r" + f"%{period}" * bool(again) + f"//{sharing}" * (sharing > 1)
    offset = offsets.pop()
    return f"{offset}+" * bool(offset) + (term if step == 1 else f"{step}r" if term == "r" else f"{step}({term})")


def _expert_ids(first: str, experts: Sequence[int]) -> str:
    if first.isdecimal():
        return format_ids([int(first) + expert for expert in experts])
    return first if len(experts) == 1 else f"{first} + ({format_ids(experts)})"


def _target(step: _ShownCopy, shape: Shape, each_expert: bool) -> str:
    if box_shape(step.target) == shape:
        return ""
    sides = [
        ":" if side == (0, length) else "{}:{}".format(*side) for side, length in zip(step.target, shape, strict=True)
    ]
    return f"[{', '.join([':'] * each_expert + sides)}]"


def _source(step: _ShownCopy, starts: list[str], key: str) -> str:
    sides = [
        ":" if length == whole else f"{start}:{int(start) + length}" if start.isdecimal() else f"{start}:+{length}"
        for start, length, whole in zip(starts, step.lengths, step.whole, strict=True)
    ]
    box = "" if step.lengths == step.whole else f"[{', '.join(sides)}]"
    return (
        _relative(step.name, key) + box + ".T" * step.transpose + ("" if step.scale is None else f" * {step.scale:g}")
    )


def _relative(name: str, key: str) -> str:
    """The name without what ties it to the key's own layer."""
    if name.startswith(key):
        return "~" + name.removeprefix(key)
    layer = _LAYER.match(key)
    pairs = zip(name.split("."), key.split("."), strict=False)
    shared = ".".join(segment for segment, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if layer and len(shared) >= layer.end():
        return "~" + name.removeprefix(shared)
    number = layer[0].rpartition(".")[2] if layer else None
    own = _LAYER.match(name)
    if own and own[0].rpartition(".")[2] == number:
        return f"{own[0].rpartition('.')[0]}.{{layer}}{name[own.end() :]}"
    return name


def remarks(report: JudgedCheck) -> list[tuple[str, str]]:
    """What must be said of a plan that passes, with labels."""
    rows = [
        ("warning", f"{one.rule}: {one.message}: {one_pattern(one.keys)}. {RULES[one.rule].remedy}")
        for one in report.findings
    ]
    rows += [("known", f"{known.kind} on {count} key(s): {known.reason}") for known, count in report.hidden.items()]
    notices = relevant_notices(report.notices, platform=True, names=bool(report.findings))
    rows += [("notice", text) for text in [PREDICTED] * report.predicted + notices]
    return [(label, one_line(text)) for label, text in rows]
