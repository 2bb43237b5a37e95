"""What a sync delivers, compared with what each rank has: what the receiver would skip, never get, or reject."""

from __future__ import annotations

from snapshot.checkpoints.delivery import Delivery
from snapshot.core.dtypes import number_name
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.core.manifest import Manifest, Parameter, Shape, View, names_in, swap_last_axes
from snapshot.core.patterns import show_ids
from snapshot.engines.fastdeploy.predictor.families import known_aliases
from snapshot.rules.receivers import RECEIVERS, UNKNOWN_RECEIVER, Receiver, old_receiver_notices, unreadable_files
from snapshot.weights.tensor import Tensor, Weights

_SKIPPED = "the rollout model has no such key, so the receiver skips it silently"
_LIKELY_TWIN = (
    "the key was not sent. In GLM it is an alias of a tensor that was sent, but this manifest cannot confirm that"
)
_REFUSED_BY_RSYNC = "the rollout model has no such key, and later versions of rsync raise on that"
_UNSENT_BY_RSYNC = (
    "the key was not sent. Earlier versions of rsync raise on that, even for an alias; later ones keep the old values"
)
_STRIDED = (
    "the tensor is a strided view, and an IPC handle carries no strides, so it arrives scrambled; send .contiguous()"
)
_UNSENT = "the key was not sent, so the rollout tensor keeps its old values or stays uninitialized"


def check_delivery(manifest: Manifest, delivered: Delivery, strategy: str | None, *, from_files: bool) -> Outcome:
    """The findings, and the ranks that either side lacks."""
    outcome = check_sent(manifest, delivered, strategy)
    if not outcome.compared:
        outcome.undecided.append("no sent tensors could be compared")
    if absent := [rank for rank in range(max(len(manifest.views), delivered.ranks)) if rank not in delivered]:
        outcome.partial.append(f"what is sent to rank {show_ids(absent)} was not given")
    if manifest.recipe and len(manifest.views) < (size := manifest.recipe.ranks):
        # A rank that hands over its own tensors means to check itself alone. Files stand for the whole sync.
        remarks = outcome.partial if from_files else outcome.notices
        remarks.append(
            f"the manifest covers {len(manifest.views)} of its model's {size} ranks, and the others were not checked"
        )
    return outcome


def check_sent(manifest: Manifest, delivered: Delivery, strategy: str | None = None) -> Outcome:
    receiver = UNKNOWN_RECEIVER if strategy is None else RECEIVERS[strategy]
    check = _SentCheck(manifest, delivered.notices, receiver)
    views = _views(manifest, delivered)
    for rank, view in enumerate(views):
        if rank in delivered:
            check.check_rank(rank, view, delivered[rank])
            continue
        for key in view.parameters:
            if delivered.complete:
                check.add("never-sent", "the folder has no file for the rank", key, rank)
            else:
                check.add("not-checked", "what is sent to the rank was not given", key, rank)
    for rank, key, tensor in delivered.overwritten:
        if key in views[rank].parameters:
            check.check_tensor(rank, key, views[rank].parameters[key], tensor)
    if len(views) > len(manifest.views):
        notice = f"the manifest does not record ranks, so all {len(views)} were compared with the same names"
        check.notices[notice] = None
    findings = check.causes.findings()
    if receiver.opens_files and manifest.provenance.engine != "vllm":
        findings += unreadable_files(delivered, strategy_given=strategy is not None)
        check.notices |= dict.fromkeys(old_receiver_notices(delivered))
    return Outcome(findings, len(check.compared), notices=list(check.notices))


def _views(manifest: Manifest, delivered: Delivery) -> tuple[View, ...]:
    """A view for every rank. Upstream's text has one, whatever the size at which it was recorded."""
    views, needed = manifest.views, delivered.ranks
    if needed <= len(views):
        return views
    if len(views) == 1 and "shapes" not in manifest.holds:
        return views * needed
    raise SnapshotError(
        f"tensors were sent to rank {needed - 1}, but the manifest has {len(views)} rank(s). Capture it at the "
        "job's tensor-parallel size, and check one data-parallel replica at a time"
    )


class _SentCheck:
    def __init__(self, manifest: Manifest, notices: list[str], receiver: Receiver) -> None:
        self.manifest, self.receiver = manifest, receiver
        self.notices = dict.fromkeys(notices)
        self.compared: set[str] = set()
        self.causes = Causes()

    def add(self, rule: str, message: str, key: str, rank: int) -> None:
        self.causes.add(rule, message, key, [rank])

    def check_rank(self, rank: int, view: View, sent: Weights) -> None:
        ties = view.ties()
        for key, parameter in view.parameters.items():
            if key in sent:
                self.check_tensor(rank, key, parameter, sent[key])
            elif view.trace and key in view.trace.never_loaded:
                continue
            elif self.receiver.exact_keys:
                self.add("never-sent", _UNSENT_BY_RSYNC, key, rank)
            elif "ties" not in self.manifest.holds and any(alias in sent for alias in known_aliases(key)):
                self.add("not-checked", _LIKELY_TWIN, key, rank)
            elif not any(alias in sent for alias in ties.get(key, ())):
                self.add("never-sent", _UNSENT + self._why_unsent(key), key, rank)
        if unknown := [name for name in sent if name not in view.parameters]:
            self._check_unknown(rank, view, sent, unknown)

    def check_tensor(self, rank: int, key: str, parameter: Parameter, tensor: Tensor) -> None:
        self.compared.add(key)
        if parameter.shape is None or parameter.dtype is None:
            self.add(
                "not-checked",
                "the manifest records no shapes or dtypes, so those that were sent could not be compared",
                key,
                rank,
            )
            return
        shape, dtype, wanted = tensor.shape, number_name(tensor.dtype), number_name(parameter.dtype)
        lost_float8 = dtype != wanted and tensor.stands_for(wanted)
        if lost_float8 and not (self.receiver.opens_files and tensor.in_file):
            dtype = wanted
            self.notices["int8 was treated as float8, which numpy lacks; the real sync must send float8"] = None
        faults = []
        if shape != parameter.shape:
            hint = _shape_hint(shape, parameter.shape, len(self.manifest.views))
            faults.append(f"sent as {list(shape)} instead of {list(parameter.shape)}{hint}")
        if dtype != wanted:
            remedy = " (float8 is int8 in numpy and in a pickle; save Paddle tensors with safetensors=True)"
            faults.append(f"sent as {dtype} instead of {wanted}" + (remedy if lost_float8 else ""))
        if faults:
            self.add("sent-mismatch", f"the receiver rejects it: {', and '.join(faults)}", key, rank)
        elif not tensor.has_values:
            self.add("not-checked", "its shape and dtype fit, but it is lazy or cleared, and has no values", key, rank)
        elif self.receiver is RECEIVERS["ipc"] and tensor.is_strided:
            self.add("sent-mismatch", _STRIDED, key, rank)

    def _check_unknown(self, rank: int, view: View, sent: Weights, unknown: list[str]) -> None:
        accepted = {key: sent[key] for key in view.parameters if key in sent}
        arriving = {tensor.identity for tensor in accepted.values()}
        training_names = {name for names in view.mapping.values() for name in names_in(names)}
        headless = self.manifest.ties_head and not any(map(_is_head, view.parameters))
        for name in unknown:
            if self.receiver.exact_keys:
                self.add("unknown-to-rollout", _REFUSED_BY_RSYNC, name, rank)
            elif sent[name].identity in arriving or (headless and _is_head(name)):
                self.notices["an alias of a tensor that was sent is skipped, which is harmless"] = None
            elif name in self.manifest.union.parameters:
                self.add("unknown-to-rollout", "the key belongs to another rank, so the receiver skips it", name, rank)
            elif name in training_names:
                self.add("unknown-to-rollout", f"{_SKIPPED}; it is a training name: apply the mapping", name, rank)
            else:
                self.add("unknown-to-rollout", _SKIPPED, name, rank)

    def _why_unsent(self, key: str) -> str:
        if "ties" not in self.manifest.holds:
            return ". The manifest does not say which keys share a tensor, so every key must be sent"
        if _is_head(key) and self.manifest.ties_head:
            return ". Even with tied embeddings, the rollout model's head is a tensor of its own"
        return ""


def _is_head(key: str) -> bool:
    return "lm_head" in key.split(".") and key.endswith(".weight")


def _shape_hint(sent: Shape, expected: Shape, ranks: int) -> str:
    if len(expected) > 1 and sent == swap_last_axes(expected):
        return " (transposed)"
    if any(sent == (*expected[:axis], expected[axis] * ranks, *expected[axis + 1 :]) for axis in range(len(expected))):
        return " (the full tensor, not the rank's shard)"
    return ""
