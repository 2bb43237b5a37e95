"""FastDeploy's ways of taking weights, and which files each can open. Where versions differ, the stricter counts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from snapshot.checkpoints.contents import Checkpoint
from snapshot.checkpoints.delivery import Delivery, file_name_kind
from snapshot.core.findings import Finding

LOAD_WEIGHTS = "load_weights"
_SHARED_FOLDER = "shared_ipc_meta"
_NAME_IN_2025 = re.compile(r"model_state\.tp0[0-9]+\.pdparams")


class Receiver(NamedTuple):
    opens_files: bool  # otherwise, files that are given are a record of what went another way
    exact_keys: bool = False  # it raises on a name that it lacks, and on a key that is not sent, aliases included


UNKNOWN_RECEIVER = Receiver(opens_files=True)
RECEIVERS = {
    "ipc": Receiver(opens_files=False),
    "ipc_snapshot": Receiver(opens_files=True),
    "rsync": Receiver(opens_files=False, exact_keys=True),
}
STRATEGIES = (*RECEIVERS, LOAD_WEIGHTS)


def unreadable_files(delivered: Delivery, *, strategy_given: bool) -> Iterator[Finding]:
    """Without a strategy, a file that some version of the receiver opens is only a warning."""
    ranks_by_cause: dict[tuple[str, bool], dict[int, set[str]]] = {}
    for rank, checkpoint in delivered.checkpoints:
        if obstacle := _obstacle(checkpoint, strategy_given):
            ranks_by_cause.setdefault(obstacle, {}).setdefault(rank, set()).update(checkpoint.tensors)
    for (message, some_can_open), keys_by_rank in ranks_by_cause.items():
        keys, ranks = tuple(set().union(*keys_by_rank.values())), tuple(sorted(keys_by_rank))
        yield Finding("unreadable-by-receiver", keys, message, ranks, lenient=some_can_open and not strategy_given)


def old_receiver_notices(delivered: Delivery) -> Iterator[str]:
    """A notice, not a warning: no one set of files suits the receivers of both years, and 2026's is the default."""
    if any(
        "safetensors" in checkpoint.containers or not _NAME_IN_2025.fullmatch(checkpoint.files[0].path.name)
        for _, checkpoint in delivered.checkpoints
    ):
        yield (
            "the ipc_snapshot of FastDeploy's 2025 releases cannot open these files: it takes only pickles named "
            "model_state.tp0<gpu>.pdparams"
        )


def _obstacle(checkpoint: Checkpoint, strategy_given: bool) -> tuple[str, bool] | None:
    """Why `ipc_snapshot` would not load the file, and whether some version or folder would."""
    path = checkpoint.files[0].path
    kind = file_name_kind(path.name)
    if strategy_given and (kind is None or len(checkpoint.files) > 1):
        return "ipc_snapshot looks only for files named model_state.tp<rank>.<gpu>[.part<n>].pdparams", False
    remedy = "save it with paddle.save(tensors, path, safetensors=True)"
    in_shared_folder = path.absolute().parent.name == _SHARED_FOLDER
    if "pickle" not in checkpoint.containers:
        return (f"from /{_SHARED_FOLDER}, ipc_snapshot loads only pickles", True) if in_shared_folder else None
    if kind == "part":
        return f"the file is a pickle, and the receiver opens parts only as safetensors; {remedy}", False
    if in_shared_folder:
        return None
    return (
        f"the file is a pickle. Since 2026, ipc_snapshot opens a pickle only from /{_SHARED_FOLDER}, and raises on "
        f"one in the model's folder; {remedy}",
        True,
    )
