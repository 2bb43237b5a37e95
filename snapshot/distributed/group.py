"""The processes of one call. However it fails on one of them, it fails alike on all, so that none is left waiting.

Every exchange of objects is the same collective, so a process that has failed can say so in whichever one the others
are at.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from snapshot.core.errors import SnapshotError, explain
from snapshot.core.patterns import format_ids
from snapshot.weights.live import collectives_of

Value = TypeVar("Value")
_OUT_OF_STEP = "some ranks have finished and others have not: all must make the same call, with the same baseline"


class Group:
    def __init__(self, group: Any = None) -> None:
        """`group` is a process group of torch or Paddle. Without one, this process is alone."""
        self.collectives = None if group is None else collectives_of(group)
        self.rank, self.size = (self.collectives.rank, self.collectives.size) if self.collectives else (0, 1)
        self._failure: SnapshotError | None = None  # one that every rank knows of

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order. Call it within `together`."""
        if self.size == 1:
            return [value]
        return [pickle.loads(post) for post in self._exchange(pickle.dumps(value))]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error within the block on any rank leaves it as the same SnapshotError on all."""
        if self.collectives is None:
            yield
            return
        try:
            yield
        except GeneratorExit:
            with suppress(SnapshotError):  # the others raise it; this rank has its own reason
                self._exchange("it stopped before it had taken all of its tensors")
            raise
        except Exception as error:
            self._exchange(explain(error), error)
        self._exchange(b"")  # in which a rank can tell of a failure in the block's last lines

    def _exchange(self, post: bytes | str, cause: Exception | None = None) -> list[bytes]:
        """Text is the message of a failure."""
        if self._failure is None:
            try:
                posts = self.collectives.all_gather_object(post) if self.collectives and self.size > 1 else [post]
            except Exception as error:
                message = f"the ranks' results could not be gathered; has a rank died? {explain(error)}"
                self._failure, cause = SnapshotError(message), error
            else:
                failures = {rank: post for rank, post in enumerate(posts) if isinstance(post, str)}
                if not failures and (all(posts) or not any(posts)):
                    return posts  # type: ignore[return-value]
                self._failure = SnapshotError(by_rank(failures) or _OUT_OF_STEP)
            self._failure.__cause__ = cause
        raise self._failure


def on_every_rank(action: Callable[[], Value], process_group: Any) -> list[Value]:
    group = Group(process_group)
    with group.together():
        return group.gather(action())


def by_rank(messages: Mapping[int, str]) -> str:
    """Each distinct message once, after the ranks that gave it."""
    ranks_by_message: dict[str, list[int]] = {}
    for rank, message in sorted(messages.items()):
        ranks_by_message.setdefault(message, []).append(rank)
    return "\n".join(f"{name_ranks(ranks)}: {message}" for message, ranks in ranks_by_message.items())


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {format_ids(ranks)}"
