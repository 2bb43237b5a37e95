"""Carries a plan out in place, into a live rollout model's own tensors on their device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from functools import partial
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np

from snapshot.core.copies import (
    Box,
    Copy,
    box_shape,
    box_size,
    full_box,
    paired_axes,
    parts_within,
    uncovered,
    with_source,
)
from snapshot.core.dtypes import is_float, number_name
from snapshot.core.errors import SnapshotError
from snapshot.planning.plan import Plan, Target
from snapshot.planning.steps import Dequantize, Quantize
from snapshot.sending.converting import checked_cast, convert_matrices, stored_forms
from snapshot.sending.reader import TrainerReader
from snapshot.weights.arrays import ArrayTensor
from snapshot.weights.live import local_weights
from snapshot.weights.memory import same_elements, share_bytes, sharing_pairs
from snapshot.weights.numbers import magnitude_bound, number_type
from snapshot.weights.tensor import Tensor, Weights, naming
from snapshot.weights.threads import Job, in_threads

_SMALLEST_LIMIT = 2.0  # every floating-point dtype holds this


class _Direct(NamedTuple):
    """A tensor that is only copied and cast, which its framework does on the device."""

    target: Target
    copies: list[Copy]
    padding: list[Box]


class Loader:
    """The work for one rollout rank. It follows from the plan alone, so it serves every step."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.rank, self._view, self._forms = rank, plan.manifest.views[rank], stored_forms(plan, rank)
        self._ties = self._view.ties()
        self._direct: dict[str, _Direct] = {}
        self._through_host: list[Target] = []
        for target in plan.of_rank(rank):
            if (route := target.resolved_route) is None:
                continue
            copies = route.copies(rank)
            is_plain_cast = all(_casts_alike(dtype, target.dtype) for dtype in target.source_dtypes)
            if target.is_computed or not is_plain_cast or any(paired_axes(copy) is None for copy in copies):
                self._through_host.append(target)
            else:
                is_filled = sum(box_size(copy.target) for copy in copies) == math.prod(route.shape)
                padding = [] if is_filled else uncovered(route.shape, (copy.target for copy in copies))
                self._direct[target.key] = _Direct(target, copies, padding)

    def require_fit(self, rollout: Weights) -> None:
        """Every tensor that the plan fills can be written, and the model has none that it would leave stale."""
        for key, (shape, dtype) in self._forms.items():
            tensor = rollout.get(key)
            if tensor is None:
                if not any(alias in rollout for alias in self._ties.get(key, ())):
                    raise self._unfit(f"it has no {key}")
            elif tensor.shape != shape or not tensor.stands_for(dtype):
                raise self._unfit(f"its {key} is {tensor.dtype} {list(tensor.shape)}, and not {dtype} {list(shape)}")
            elif not tensor.is_writable and 0 not in shape:
                raise self._unfit(
                    f"its {key} cannot be written: it is lazy, freed, read-only or not a plain live tensor"
                )
            elif any(memory.overlaps_itself() for memory in tensor.memory):
                raise self._unfit(f"its {key} cannot be written: its elements overlap, as an expanded tensor's do")
        if others := sorted(rollout.keys() - self._view.parameters.keys()):
            raise self._unfit(f"it has {len(others)} tensor(s) that the plan does not fill, such as {others[0]}")

    def require_own_memory(self, rollout: Weights, trainer: Weights, reader: TrainerReader) -> set[Copy]:
        """No write may change another key, or the trainer. `trainer` has this process's tensors as they are stored.

        A colocated trainer may hold views of the rollout model's tensors. The result has the copies that this makes
        needless, one for each shard.
        """
        tensors = {(key, True): rollout[key] for key in self._forms if key in rollout}
        tensors |= {(name, False): tensor for name, tensor in trainer.items()}
        trainers_names: dict[str, list[str]] = defaultdict(list)
        for pair in sharing_pairs(tensors):
            keys = sorted(name for name, is_written in pair if is_written)
            if len(keys) == 1:
                trainers_names[keys[0]] += [name for name, is_written in pair if not is_written]
            elif keys:
                first, second = keys
                is_tied = second in self._ties.get(first, ())
                if not (is_tied and same_elements(rollout[first].memory, rollout[second].memory)):
                    raise self._unfit(f"its {first} and {second} share memory, and the plan fills them separately")
        in_place: set[Copy] = set()
        for key, names in trainers_names.items():
            tensor, written = rollout[key], rollout[key].memory
            is_reordered = not same_elements(tensor.view(full_box(tensor.shape)).memory, written)  # a view is a copy
            if key in self._direct and not is_reordered:
                target, copies, padding = self._direct[key]
                pieces = set(_by_shard(copies, reader.plan))
                in_place |= {piece for piece in pieces if _is_onto_itself(piece, target, tensor, reader)}
                boxes = [*padding, *(piece.target for piece in pieces - in_place)]
                written = [memory for box in boxes for memory in tensor.view(box).memory]
            trained = [memory for name in names for memory in trainer[name].memory]
            if any(starmap(share_bytes, product(written, trained))):
                raise self._unfit(f"its {key} shares memory with the trainer's {names[0]}, which a load would change")
        return in_place

    def _unfit(self, cause: str) -> SnapshotError:
        return SnapshotError(
            f"nothing was written, because the rollout model does not match the plan for rank {self.rank}: {cause}"
        )

    def write(self, reader: TrainerReader, rollout: Weights, in_place: Container[Copy]) -> None:
        # An alias is written once. If the model holds apart what the baseline ties, each key is written.
        keys = {rollout[key].identity: key for key in self._forms if key in rollout}
        written = set(keys.values())
        # Quantizing comes first, so that a quantizer that cannot run stops the load before it has written anything.
        through_host = [target for target in self._through_host if target.key in written]
        for _, key, box, array in convert_matrices(reader, through_host, [self.rank]):
            if array.size:
                rollout[key].write(box, ArrayTensor(array))
        direct = [one for key, one in self._direct.items() if key in written]
        wanted = ((copy, copy.name, copy.source) for one in direct for copy in one.copies)
        for copy, source, piece in reader.transfer.stream(wanted):
            if (part := with_source(copy, source)) not in in_place:
                rollout[copy.key].write(part.target, piece, copy.transpose, copy.scale)
        for target, _, padding in direct:
            for box in padding:
                rollout[target.key].write(box, ArrayTensor(np.zeros(box_shape(box), number_type(target.dtype))))


def require_own_tensors(rollout_model: Any) -> None:
    """A `state_dict()` may give copies, as FSDP1's does. Then a second call gives other memory than the first."""
    if isinstance(rollout_model, Mapping):
        return
    first, second = (local_weights(rollout_model, "the rollout model") for _ in range(2))
    for key, tensor in first.items():
        if tensor.identity != second[key].identity and 0 not in tensor.shape and tensor.memory != second[key].memory:
            raise SnapshotError(
                f"nothing was written, because the rollout model's state_dict() gives a copy of {key}, and writing "
                "that would not change the model. Load into a state dict, and pass it to the model's own loader"
            )


def _by_shard(copies: list[Copy], plan: Plan) -> Iterator[Copy]:
    for copy in copies:
        yield from parts_within(copy, (shard.box for shard in plan.trainer.stored(copy.name).shards))


def _is_onto_itself(copy: Copy, target: Target, tensor: Tensor, reader: TrainerReader) -> bool:
    if copy.scale is not None or reader.stored_dtype(copy.name) != target.dtype:
        return False
    if not reader.is_local(copy.name, copy.source):
        return False
    source = reader.view(copy.name, copy.source).memory
    if copy.transpose:
        source = [memory.transposed() for memory in source]
    return same_elements(source, tensor.view(copy.target).memory)


def _casts_alike(source: str | None, target: str) -> bool:
    """A framework would wrap an integer that does not fit, and round float64 in one step where numpy takes two."""
    return number_name(source) == target or (is_float(source) and is_float(target) and source != "float64")


def dtypes_to_fit(plan: Plan) -> dict[str, set[str]]:
    """For each floating-point tensor that is sent, the dtypes that it is cast to. Any must be finite."""
    dtypes = {name: {"float64"} for name in plan.stored_sources if is_float(plan.trainer.stored(name).dtype)}
    for target in plan:
        dtype = step.scale_dtype if (step := target.step(Quantize)) else target.dtype
        if target.resolved_route and is_float(dtype) and not target.step(Dequantize):
            for name in filter(dtypes.__contains__, target.sources):
                dtypes[name].add(dtype)
    return dtypes


def require_sendable(reader: TrainerReader, dtypes: Mapping[str, set[str]]) -> None:
    """Looks at this process's shards before anything is written, since a half-written model cannot be restored."""
    names = [name for name in dtypes if name in reader.weights]
    for name, largest in zip(names, in_threads(_measuring(reader, name) for name in names), strict=True):
        if not largest <= _SMALLEST_LIMIT:
            for dtype in dtypes[name]:
                checked_cast(np.array([largest]), dtype, name)


def _measuring(reader: TrainerReader, name: str) -> Job[float]:
    """A job that gives a bound on the magnitudes. Only numpy's work goes to a thread."""
    tensor, dtype = reader.weights[name].local, reader.stored_dtype(name)
    with naming(f"the trainer's {name}"):
        if tensor.on_host or number_name(tensor.dtype) != dtype:
            values = tensor.read().view(number_type(dtype))
            return Job(partial(magnitude_bound, values), values.nbytes, values.nbytes)
        largest = tensor.largest_magnitude()
    return Job(lambda: largest)
