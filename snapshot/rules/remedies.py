"""What would fix a literal check that fails: the `rewrites` table, or `--trainer_format`. Each is tried first."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from msgspec import structs

from snapshot.core.edits import common_ends
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Finding, Outcome
from snapshot.core.manifest import names_in
from snapshot.core.patterns import split_indices
from snapshot.core.settings import Conventions, Rewrite, Settings
from snapshot.planning.plan import Plan
from snapshot.planning.planner import make_plan
from snapshot.rules.missing_names import explain_missing, inline_table
from snapshot.trainers.detection import in_own_format, recognize
from snapshot.trainers.naming import own_names, plain_name


def advise(plan: Plan, settings: Settings, names: Outcome, shapes: Outcome) -> None:
    """Adds to the last finding that the advice would fix, so that it is read after them all."""
    if plan.loader.casts:  # a loader takes the names that it takes, whatever is declared
        if names.findings and not (plan.trainer.views or plan.trainer.origin.for_loader):
            recognized = recognize(plan.manifest, plan.trainer)
            if recognized and recognized[0].suits_loader:
                advice = f"The trainer has {recognized[0].name}'s names, which --trainer_format auto translates"
                advice += ' (trainer_format="auto" in Python)'
                names.findings[0] = _and(names.findings[0], advice)
        return
    missing = [place for place, finding in enumerate(names.findings) if finding.rule == "missing-in-trainer"]
    mismatches = [place for place, finding in enumerate(shapes.findings) if finding.rule == "shape-mismatch"]
    if not missing and not mismatches:
        return
    findings, place = (names.findings, missing[-1]) if missing else (shapes.findings, mismatches[-1])
    if not plan.format.translates and (form := _format_that_fits(plan, settings)):
        findings[place] = _and(
            findings[place],
            f"With --trainer_format auto the trainer is read as {form}, and all names and shapes fit "
            '(trainer_format="auto" in Python)',
        )
    if missing:
        rewrites, left = _rewrites(plan, settings.trainer)
        if rewrites != settings.trainer.rewrites:
            extent = f"all but {left} name pattern(s)" if left else "every name"
            lines = (f"  {inline_table(rewrite.mapping, rewrite.trainer)}," for rewrite in rewrites)
            table = ("[tool.snapshot.trainer]", "rewrites = [", *lines, "]")
            findings[place] = replace(
                _and(findings[place], f"This table in pyproject.toml fixes {extent}"), paste=table
            )


def _and(finding: Finding, sentence: str) -> Finding:
    stop = "" if finding.message.endswith("?") else "."
    return replace(finding, message=f"{finding.message}{stop} {sentence}")


def _format_that_fits(plan: Plan, settings: Settings) -> str | None:
    try:
        any_order = structs.replace(settings.trainer, fused_shards=1)  # it changes no name and no shape
        trainer, name = in_own_format(plan.manifest, plan.trainer, any_order, "auto")
        translated = make_plan(plan.manifest, trainer, settings, name)
    except SnapshotError:
        return None
    is_wrong = any(target.mismatches or (target.missing and not target.is_alias) for target in translated)
    return None if is_wrong else translated.format.name


def _rewrites(plan: Plan, declared: Conventions) -> tuple[tuple[Rewrite, ...], int]:
    """The declared rewrites and those that fix the most names, in an order that works; and how many stay missing."""
    mapping, stored = plan.manifest.mapping, set(plan.trainer.tensors)
    asked = {name: target for target in plan for name in names_in(mapping.get(target.key))[:1]}
    # One name stands for its pattern. What the plan finds otherwise, such as a tied head, needs no rewrite.
    patterns = {(split_indices(name)[0], False): name for name, target in asked.items() if target.missing}
    patterns |= {(split_indices(name)[0], True): name for name in asked if declared.trainer_name(name) in stored}
    wanted = [declared.trainer_name(name) for name in patterns.values()]
    if wrapper := _wrapper(wanted, stored):
        stored = {name.removeprefix(f"{wrapper}.") for name in stored}
    by_plain_name = own_names(stored)

    def resolved(rewrites: tuple[Rewrite, ...]) -> set[str]:
        rename = Conventions(rewrites=rewrites).trainer_name
        return {name for name in wanted if rename(name) in stored}

    chosen: tuple[Rewrite, ...] = ()
    while len(so_far := resolved(chosen)) < len(set(wanted)):
        rename = Conventions(rewrites=(*declared.rewrites, *chosen)).trainer_name
        unused = stored - {rename(name) for names in mapping.values() for name in names_in(names)}
        missing = set(map(Conventions(rewrites=chosen).trainer_name, set(wanted) - so_far))
        trials = [
            (*chosen[:place], rewrite, *chosen[place:])
            for rewrite in _candidates(missing, unused, by_plain_name)
            for place in range(len(chosen), -1, -1)
        ]
        best = max(
            (trial for trial in trials if resolved(trial) > so_far), key=lambda one: len(resolved(one)), default=None
        )
        if best is None:
            break
        chosen = best
    last = [Rewrite("", wrapper)] if wrapper else []
    return (*declared.rewrites, *chosen, *last), len(set(wanted) - resolved(chosen))


def _wrapper(wanted: list[str], stored: set[str]) -> str:
    """A prefix of all the trainer's names that the mapping lacks. It goes on last, clear of the other rewrites."""
    by_plain_name = own_names(stored)
    pairs = ((name, by_plain_name.get(plain_name(name), "")) for name in wanted)
    prefixes = [theirs[: -len(name) - 1] for name, theirs in pairs if theirs.endswith(f".{name}")]
    prefix = min(prefixes, key=len, default="")
    return prefix if stored.isdisjoint(wanted) and all(name.startswith(f"{prefix}.") for name in stored) else ""


def _candidates(missing: Collection[str], unused: Collection[str], by_plain_name: dict[str, str]) -> Iterator[Rewrite]:
    causes, _ = explain_missing(missing, unused, some_found=True)
    pairs = {cause.rewrite: None for name in sorted(causes) for cause in causes[name] if cause.rewrite}
    known: dict[tuple[str, ...], None] = {}
    for name in sorted(missing):
        ours, theirs = tuple(name.split(".")), tuple(by_plain_name.get(plain_name(name), name).split("."))
        if ours == theirs:
            continue
        start, end = common_ends(ours, theirs)
        # Bare, or with the segment before or after it, which keeps other names out of it.
        for before, after in ((0, 0), (1, 0), (0, 1), (1, 1)):
            pair = [".".join(side[max(start - before, 0) : len(side) - end + after]) for side in (ours, theirs)]
            if not any(segment.isdecimal() for side in pair for segment in side.split(".")):
                known[tuple(pair)] = None
    return (Rewrite(*pair) for pair in known | pairs)
