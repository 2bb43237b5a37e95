"""The value check where the trainer's and the rollout model's tensors are spread over live ranks.

What must be equal is compared by digest. Values travel only to a rank that judges a quantized or merged tensor,
or that explains a mismatch.
"""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_shape, box_size, common_box, slices, uncovered
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.patterns import natural_key, split_indices
from snapshot.launch.exchange import Exchange, Questions
from snapshot.launch.group import name_ranks
from snapshot.rules.trainer_names import tied_heads
from snapshot.rules.values.accounting import SCALE_LEFT_OUT, Skipped, account, below_rounding
from snapshot.rules.values.by_digest import Hashed, RowSample, digest_ends, source_end, target_end
from snapshot.rules.values.comparing import KeyComparison, Sent
from snapshot.rules.values.faults import Fault, findings_of
from snapshot.rules.values.mistakes import Mistake
from snapshot.sync.applying import SourceReader, assign
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.routes import CutRoute, Route
from snapshot.sync.shards import Held, held_parts, inside, paired_axes, part_of
from snapshot.tensors.data import Array, read_box
from snapshot.tensors.metadata import number_name
from snapshot.tensors.numbers import number_type, widen

_MOST_EXPLAINED = 8  # keys
_LARGEST_EXPLAINED = 1 << 26  # elements of one matrix
_ANSWER = 1 << 19  # elements that are sent as one
_NOT_EXAMINED = Mistake(
    "values-differ", "the values are not the trainer's; only a few keys of a moderate size are fetched to say why"
)
_UNTIED = "the rollout model computes with the embedding in its place, but the trainer's head holds other values"

KeyOnRank = tuple[str, int]  # a key and a rollout rank
Rollouts = Mapping[int, Mapping[str, Any]]  # the tensors of each rollout rank that a process holds


class Bundle(NamedTuple):
    """What one digest stands for: all that the same holders in the group give to one key of one rollout rank."""

    key: str
    rank: int | None  # None for the stored tensors behind a key that is judged by value: only replicas compare those
    holders: tuple[int, ...]
    head: str = ""  # the trainer's own head, where it is held against the embedding that stands for it


class Post(NamedTuple):
    """What a rank has found."""

    sources: dict[Bundle, bytes | None]
    targets: dict[Bundle, bytes | None]
    wrong: list[KeyOnRank]  # of what it could judge by itself
    like_frozen: set[str]  # keys that are right with their LoRA adapters and without


class SpreadCheck:
    """One group rank's share of the work. It follows from the layouts alone, so it serves every step."""

    def __init__(
        self, plan: Plan, held: Mapping[str, Sequence[Held]], own_rank: int, rollout_ranks: Iterable[int]
    ) -> None:
        """`own_rank` is that in the group, and `rollout_ranks` are those that it holds."""
        self.plan, self.held, self.own_rank = plan, held, own_rank
        self.sources: dict[Bundle, list[Hashed]] = defaultdict(list)
        self.targets: dict[Bundle, list[Hashed]] = defaultdict(list)
        self.judged: list[KeyOnRank] = []
        self.padding: dict[KeyOnRank, list[Box]] = {}
        self.routes: dict[KeyOnRank, tuple[Supply, Route]] = {}
        ties = plan.trainer.ties
        self.heads = {head: name for head, name in sorted(tied_heads(plan).items()) if name not in ties.get(head, ())}
        own = set(rollout_ranks)
        for supply in plan:
            if supply.route is not None and supply.gap is None:
                for rank in supply.ranks:
                    self.routes[supply.key, rank] = supply, supply.route
                    self._share_out(supply, supply.route, rank, is_receiver=rank in own)

    def _share_out(self, supply: Supply, route: Route, rank: int, *, is_receiver: bool) -> None:
        copies, dtype = route.copies(rank), number_name(supply.parameter.dtype or "")
        if is_receiver and sum(box_size(copy.target) for copy in copies) != math.prod(route.shape):
            self.padding[supply.key, rank] = uncovered(route.shape, (copy.target for copy in copies))
        derived = self.plan.trainer.derived
        if _is_quantized(supply) or any(copy.name in derived or paired_axes(copy) is None for copy in copies):
            self.judged += [(supply.key, rank)] * is_receiver
            if rank == supply.ranks[0]:
                self._compare_replicas(supply, route)
            return
        for copy in [*copies, *self._from_heads(copies)]:
            for part, (box, holders) in held_parts(copy, self.held):
                bundle = Bundle(supply.key, rank, holders, copy.name if copy.name in self.heads else "")
                if self.own_rank in holders:
                    local = part._replace(source=inside(part.source, box))
                    self.sources[bundle].append(source_end(local, self.stored_dtype(copy.name), dtype))
                if is_receiver:
                    self.targets[bundle].append(target_end(part, dtype))

    def _from_heads(self, copies: list[Copy]) -> Iterator[Copy]:
        """The config says that a head is the embedding. If the trainer holds the two apart, each step must show it."""
        headers = self.plan.trainer.headers
        for head, embedding in self.heads.items():
            for copy in (copy._replace(name=head) for copy in copies if copy.name == embedding):
                is_turned = headers[head].shape != headers[embedding].shape
                yield copy._replace(source=copy.source[::-1], transpose=not copy.transpose) if is_turned else copy

    def _compare_replicas(self, supply: Supply, route: Route) -> None:
        """Values are fetched from one replica, so the others must be shown to equal it."""
        trainer, names = self.plan.trainer, dict[str, None]()
        for copy in (copy for rank in supply.ranks for copy in route.copies(rank)):
            needs = trainer.derived[copy.name].needs(copy.source) if copy.name in trainer.derived else [(copy.name, ())]
            names.update((name, None) for name, _ in needs)
        for name in names:
            for box, holders in self.held[name]:
                if len(holders) > 1 and self.own_rank in holders and box_size(box):
                    whole, dtype = inside(box, box), self.stored_dtype(name)
                    end = source_end(Copy(0, supply.key, whole, name, whole), dtype, dtype)
                    self.sources[Bundle(supply.key, None, holders)].append(end)

    def stored_dtype(self, name: str) -> str:
        return number_name(self.plan.trainer.stored(name).dtype or "")

    def run(
        self,
        exchange: Exchange,
        trainer: Mapping[str, Any],
        rollouts: Rollouts,
        sample: RowSample,
    ) -> Outcome:
        """A collective. It takes this rank's own tensors, and gives every rank the same outcome."""
        with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
            reader = _FetchingReader(self, exchange, trainer)
            targets: dict[Bundle, bytes | None] = {}
            for rank, tensors in rollouts.items():
                ends = {bundle: ends for bundle, ends in self.targets.items() if bundle.rank == rank}
                targets |= digest_ends(ends, tensors, "the rollout model's", sample)
            sources = digest_ends(self.sources, trainer, "the trainer's", sample)
            like_frozen: set[str] = set()
            misjudged = [place for place in self.judged if not self._fits(place, rollouts, reader, sample, like_frozen)]
            misjudged += [place for place in self.padding if not self._padding_fits(place, rollouts, reader)]
            reader.questions.finish()
            posts = exchange.gather(Post(sources, targets, misjudged, like_frozen))
            wrong, discord, untied = _mismatches(posts)
            faults = self._explain(wrong, discord, exchange, rollouts, reader) if wrong else []
        outcome = self._account()
        outcome.findings[:0] = [*findings_of(faults), *_discord_findings(discord)]
        outcome.findings += [Finding("left-behind", (head,), _UNTIED) for head in sorted(untied)]
        outcome.notices += below_rounding({key for post in posts for key in post.like_frozen})
        if wrong and len(posts) > 1:
            holders = sorted({holder for found in wrong.values() for holder in found})
            outcome.notices.append(f"the wrong values are on the group's {name_ranks(holders)}")
        if sample.step > 1:
            outcome.notices.append(
                f"sampled: one row in {sample.step} of every copy was compared, and at least one. "
                "The next call takes other rows"
            )
        return outcome

    def _comparison(self, place: KeyOnRank, rollouts: Rollouts, reader: SourceReader) -> tuple[KeyComparison, Sent]:
        (supply, route), tensors = self.routes[place], rollouts[place[1]]
        scale = tensors[supply.role.scale_key] if supply.role and supply.role.scale_key else None
        sent = Sent(tensors[supply.key], number_name(supply.parameter.dtype or ""), scale)
        return KeyComparison(self.plan, supply, route, reader), sent

    def _fits(
        self, place: KeyOnRank, rollouts: Rollouts, reader: SourceReader, sample: RowSample, like_frozen: set[str]
    ) -> bool:
        comparison, sent = self._comparison(place, rollouts, reader)
        for slot, received in comparison.matrices(sent, place[1]):
            frozen_fits = slot.is_merged
            copies = [run for copy in slot.copies for run in self._by_holder(copy)]
            for band in (band for copy in copies for band in sample.bands(copy)):
                if not received.fits(slot.expected([band])[:1]):
                    return False
                frozen_fits = frozen_fits and received.fits(slot.expected([band], frozen=True)[:1])
            if frozen_fits:
                like_frozen.add(place[0])
        return True

    def _by_holder(self, copy: Copy) -> list[Copy]:
        """Its rows, cut where the trainer's ranks divide them, so that a sample has some of each rank's."""
        if not (axes := paired_axes(copy)):
            return [copy]
        axis = axes[0][0]
        sides = sorted({part.source[axis] for part, _ in held_parts(copy, self.held)})
        return [part_of(copy, (*copy.source[:axis], side, *copy.source[axis + 1 :])) for side in sides]

    def _padding_fits(self, place: KeyOnRank, rollouts: Rollouts, reader: SourceReader) -> bool:
        comparison, sent = self._comparison(place, rollouts, reader)
        if not _is_quantized(comparison.supply):
            boxes = (read_box(sent.tensor, box).view(number_type(sent.dtype)) for box in self.padding[place])
            if not any(widen(values).any() for values in boxes):
                return True
            if not (isinstance(comparison.route, CutRoute) and comparison.route.trainer_pads):
                return False
        return comparison.fits(sent, place[1])

    def _explain(
        self,
        wrong: Mapping[KeyOnRank, list[int]],
        discord: Mapping[str, object],
        exchange: Exchange,
        rollouts: Rollouts,
        reader: _FetchingReader,
    ) -> list[Fault]:
        """Of the replicas that are wrong in a place, the first says why."""
        sizes = {key: math.prod(route.shape[route.stacked :]) for (key, _), (_, route) in self.routes.items()}
        chosen = _few({key for key, _ in wrong if key not in discord and sizes[key] <= _LARGEST_EXPLAINED})
        found = {}
        for (key, rank), holders in wrong.items():
            if key in chosen and holders[0] == self.own_rank:
                comparison, sent = self._comparison((key, rank), rollouts, reader)
                found[key, rank] = comparison.faults({rank: sent})
        reader.questions.finish()
        explained = ChainMap(*exchange.gather(found))
        return [fault for place in wrong for fault in explained.get(place) or [Fault(_NOT_EXAMINED, *place, None)]]

    def _account(self) -> Outcome:
        compared = {key: supply for (key, _), (supply, _) in self.routes.items()}
        skipped: list[Skipped] = []
        for supply in self.plan:
            if supply.gap:
                skipped += [(supply.key, rank, supply.gap.message) for rank in supply.ranks]
            elif supply.role and supply.is_derived_scale:
                ranks = (rank for rank in supply.ranks if (supply.role.weight_key, rank) not in self.routes)
                skipped += [(supply.key, rank, SCALE_LEFT_OUT) for rank in ranks]
        return account(self.plan, compared, skipped)


def _is_quantized(supply: Supply) -> bool:
    return supply.role is not None and supply.role.quantization is not None


def _mismatches(posts: Sequence[Post]) -> tuple[dict[KeyOnRank, list[int]], dict[str, set[int]], set[str]]:
    """The places that are wrong, and the keys whose trainer's replicas disagree, each with the group's ranks. And the
    trainer's heads that are unlike an embedding that is right."""
    given: dict[Bundle, set[bytes | None]] = {}
    for post in posts:
        for bundle, digest in post.sources.items():
            given.setdefault(bundle, set()).add(digest)
    discord: dict[str, set[int]] = {}
    for bundle, digests in given.items():
        if len(digests) > 1:
            discord.setdefault(bundle.key, set()).update(bundle.holders)
    wrong: dict[KeyOnRank, list[int]] = {}
    untied: set[str] = set()
    for holder, post in enumerate(posts):
        unlike = [bundle for bundle, digest in post.targets.items() if digest is None or digest not in given[bundle]]
        for place in dict.fromkeys([*post.wrong, *((one.key, one.rank or 0) for one in unlike if not one.head)]):
            wrong.setdefault(place, []).append(holder)
        untied.update(one.head for one in unlike if (one.key, one.rank or 0) not in wrong)
    return wrong, discord, untied


def _discord_findings(discord: Mapping[str, set[int]]) -> list[Finding]:
    causes = Causes()
    for key, holders in discord.items():
        message = f"the trainer's replicas on the group's {name_ranks(sorted(holders))} disagree on what feeds it"
        causes.add("values-differ", message, key, ())
    return causes.findings()


def _few(keys: Iterable[str]) -> set[str]:
    """One key of each kind before a second layer's."""
    kinds: dict[object, list[str]] = defaultdict(list)
    for key in sorted(keys, key=natural_key):
        kinds[split_indices(key)[0]].append(key)
    ranked = sorted((n, order, key) for order, alike in enumerate(kinds.values()) for n, key in enumerate(alike))
    return {key for *_, key in ranked[:_MOST_EXPLAINED]}


class _FetchingReader(SourceReader):
    """Reads a box of the trainer's tensor from the ranks that hold it, this one first."""

    def __init__(self, check: SpreadCheck, exchange: Exchange, tensors: Mapping[str, Any]) -> None:
        super().__init__(check.plan, {})
        self._check, self._own = check, tensors
        self._last: dict[tuple[str, Box], Array] = {}
        self.questions = Questions(exchange, self._answer)

    def read(self, name: str, box: Box) -> Array:
        if (name, box) not in self._last:
            if len(self._last) == 3:  # a base tensor, A and B
                del self._last[next(iter(self._last))]
            dtype = number_type(self._check.stored_dtype(name))
            self._last[name, box] = self._fetch(name, box, dtype).view(dtype)
        return self._last[name, box]

    def _fetch(self, name: str, box: Box, dtype: np.dtype[Any]) -> Array:
        rank = self._check.own_rank
        parts = [(part, one) for one in self._check.held[name] if (part := common_box(box, one.box)) is not None]
        if len(parts) == 1 and rank in parts[0][1].holders:
            return self._answer((name, box))
        own = [(name, part) for part, one in parts if rank in one.holders]
        asked = [
            (one.holders[rank % len(one.holders)], (name, band))
            for part, one in parts
            if rank not in one.holders
            for band in _bands(part)
        ]
        values = np.empty(box_shape(box), dtype)
        answers: Any
        for answers in (((what, self._answer(what)) for what in own), self.questions.ask(asked)):
            for (_, part), bits in answers:
                assign(values[(*slices(inside(part, box)), ...)], bits.view(dtype))
        return values

    def _answer(self, what: tuple[str, Box]) -> Array:
        name, box = what
        [around] = (one.box for one in self._check.held[name] if self._check.own_rank in one.holders)
        try:
            return read_box(self._own[name], inside(box, around))
        except SnapshotError as error:
            raise SnapshotError(f"the trainer's {name}: {error}") from error


def _bands(box: Box) -> Iterator[Box]:
    axis = next((axis for axis, length in enumerate(box_shape(box)) if length > 1), None)
    if axis is None:
        yield box
        return
    first, last = box[axis]
    height = max(1, _ANSWER * (last - first) // box_size(box))
    for start in range(first, last, height):
        yield (*box[:axis], (start, min(start + height, last)), *box[axis + 1 :])
