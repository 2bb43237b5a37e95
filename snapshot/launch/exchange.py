"""A job of many rounds on every rank of a group. However it fails on one rank, it fails alike on all.

Every round is the same collective. So a rank that has failed can say so in whichever round the others are at.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn, TypeVar

from snapshot.core.errors import SnapshotError
from snapshot.launch.group import on_every_rank, rank_in

Value = TypeVar("Value")
Question = tuple[int, Hashable]  # the rank that is asked, and what for

_ROUND_BYTES = 1 << 23  # of all ranks' answers together, give or take one answer each


class Exchange:
    """Without a group, there is one rank."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._failure: SnapshotError | None = None  # that every rank knows of
        self.rank = rank_in(group)

    def run(self, job: Callable[[], Value]) -> Value:
        if self._group is None:
            return job()
        try:
            result = job()
        except Exception as error:
            self._fail(error)
        self.gather(None)  # the round in which a rank can tell of a failure in the job's last lines
        return result

    def gather(self, value: Value) -> list[Value]:
        if self._group is None:
            return [value]
        return self._round(lambda: value)

    def _fail(self, error: Exception) -> NoReturn:
        def fail() -> NoReturn:
            raise error

        self._round(fail)
        raise error

    def _round(self, action: Callable[[], Value]) -> list[Value]:
        if self._failure is None:
            try:
                return on_every_rank(action, self._group)
            except SnapshotError as failure:
                self._failure = failure
        raise self._failure


class Questions:
    """Each rank asks for what it needs, when it needs it, and meanwhile answers the others. All end with `finish`.

    An answer is an array. Only so many bytes travel in a round, however much is asked for.
    """

    def __init__(self, exchange: Exchange, answer: Callable[[Any], Any]) -> None:
        self._exchange, self._answer = exchange, answer
        self._owed: deque[tuple[int, Hashable]] = deque()
        self._share = 1  # until the first round has shown how many ranks there are

    def ask(self, questions: Iterable[Question]) -> Iterable[tuple[Hashable, Any]]:
        """What was asked for, with its answer, as they come. Take them all."""
        new = list(dict.fromkeys(questions))
        waiting = len(new)
        while waiting:
            answers, _ = self._round(new, busy=True)
            new, waiting = [], waiting - len(answers)
            yield from answers

    def finish(self) -> None:
        while self._round([], busy=False)[1]:
            pass

    def _round(self, questions: list[Question], *, busy: bool) -> tuple[list[tuple[Hashable, Any]], bool]:
        """The answers for this rank, and whether any rank is still at work."""
        answers, size = [], 0
        while self._owed and size < self._share:
            asker, what = self._owed.popleft()
            answer = self._answer(what)
            answers.append((asker, what, answer))
            size += answer.nbytes
        posts = self._exchange.gather((questions, answers, busy))
        rank, self._share = self._exchange.rank, _ROUND_BYTES // len(posts)
        for asker, (asked, _, _) in enumerate(posts):
            self._owed.extend((asker, what) for owner, what in asked if owner == rank)
        mine = [(what, answer) for _, given, _ in posts for asker, what, answer in given if asker == rank]
        return mine, any(is_busy for _, _, is_busy in posts)
