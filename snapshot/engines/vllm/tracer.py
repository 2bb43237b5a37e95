"""Feeds meta tensors through a model's real `load_weights`, and records the copies instead of making them.

A tensor is known by its storage, so views need no handling: at a `copy_`, offset, shape and strides say everything.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from snapshot.core.copies import Box, overlap
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter, Shape
from snapshot.core.patterns import natural_key
from snapshot.core.trace import Origin, Trace, Write, stacked
from snapshot.engines.vllm.padding import expert_padding
from snapshot.engines.vllm.strides import Walk, find_box

aten = torch.ops.aten

# Keys that vLLM fills itself: the KV cache's scales and zero points, and which experts a rank holds.
_NEVER_LOADED = re.compile(r"(^|\.)(_?(q|k|v|prob)_scale|[qkv]_zero_point|_expert_map|expert_mask)$")
# A packed matrix's shape before packing. The loader stores it, but it is no weight, and no sync changes it.
_METADATA = re.compile(r"weight_shape$")
# A copy that is no box is cut into rows that are. Beyond this many, it is a permutation and no plan.
_MOST_PIECES = 4096


class _Fed(NamedTuple):
    name: str
    shape: Shape
    dtype: Any


class _ModelTensor(NamedTuple):
    key: str
    shape: Shape
    dtype: Any
    offset: int


class _Temporary(NamedTuple):
    """A contiguous clone or cast of a view of `parent`."""

    parent: _Fed | _Temporary
    walk: Walk
    dtype: Any


class _Computed(NamedTuple):
    operation: str  # that made it from something fed, or from a tensor of the model


class _Zeros:
    """Zeros in the shape of something fed, which some ranks load in place of a bias that only one may add."""


_Source = _Fed | _Temporary | _Computed | _Zeros


class _Event(NamedTuple):
    key: str
    write: Write  # with no names, it clears its target


def trace_loader(
    model: Any, fed: Mapping[str, Parameter], origin: Origin, select: Callable[[Any], Any] = dict
) -> Trace:
    """One rank's trace. No tensor of the model is written, so it may be a live one.

    `select` turns the model's state dict into the tensors to record, by the keys that the trace is to have.
    """
    state = select(model.state_dict(keep_vars=True))
    recorder, places = _Recorder(state), {key: _place(tensor) for key, tensor in state.items()}
    with _tensors_put_back(model), torch.no_grad():
        rejected = _feed_all(model, recorder, fed)
        for key, tensor in select(model.state_dict(keep_vars=True)).items():
            if _place(tensor) != places.get(key):
                recorder.unclear_keys[key] = "the loader replaces the tensor"

    events: dict[str, list[Write]] = defaultdict(list)
    for key, write in recorder.events:
        if not _METADATA.search(key):
            events[key].append(write)
    writes, zeroed = {}, {}
    for key, found in events.items():
        if key not in recorder.unclear_keys and (last := _last_writes(found)) is not None:
            writes[key] = stacked(write for write in last if write.names)
            zeroed[key] = tuple(sorted(write.target for write in last if not write.names))
        else:
            operation = recorder.unclear_keys.setdefault(key, "writes that overlap in part")
            recorder.unclear_names.update((name, operation) for write in found for name in write.names)
    covered = {key: [*(write.target for write in found), *zeroed[key]] for key, found in writes.items()}
    zeroed |= {key: tuple(sorted([*zeroed[key], *boxes])) for key, boxes in expert_padding(model, covered)}
    writes = {key: found for key, found in writes.items() if found}
    zeroed = {key: boxes for key, boxes in zeroed.items() if boxes}
    never_loaded = frozenset(key for key in state if key not in events and _NEVER_LOADED.search(key))
    never_loaded |= frozenset(filter(_METADATA.search, state))
    return Trace(fed, origin, writes, zeroed, never_loaded, rejected, recorder.unclear_keys, recorder.unclear_names)


def _feed_all(model: Any, recorder: _Recorder, fed: Mapping[str, Parameter]) -> dict[str, str]:
    """The names that the loader raises on. It reads ahead, so a batch that fails is cut until one name is left."""
    names = sorted(fed, key=natural_key)
    tensors = [recorder.make(name, fed[name]) for name in names]
    rejected: dict[str, str] = {}
    first_error = ""
    batches = [range(len(names))]
    taken = 0

    def weights(batch: range) -> Iterator[tuple[str, Any]]:
        nonlocal taken
        for position in batch:
            taken += 1
            yield names[position], tensors[position]

    while batches:
        batch, taken, before = batches.pop(), 0, len(recorder.events)
        try:
            with recorder:
                model.load_weights(weights(batch))
        except Exception as error:
            del recorder.events[before:]
            first_error = first_error or _in_short(error)
            if len(batch) > 1:
                cut = taken if 0 < taken < len(batch) else len(batch) // 2
                batches += [batch[cut:], batch[:cut]]
            elif names[batch[0]] not in recorder.unclear_names:  # else it may be the lack of values that it minds
                rejected[names[batch[0]]] = _in_short(error)
    if first_error and not rejected and not recorder.unclear_names:
        raise SnapshotError(f"the loader fails on these tensors together, but not on any one alone: {first_error}")
    return rejected


def _in_short(error: Exception) -> str:
    """The same words for every layer, and from run to run: vLLM goes on to list its parameters in a set's order."""
    text = re.sub(r"(?<=\.)\d+(?=[.'\"])", "N", str(error).strip().partition("\n")[0].partition(" The available")[0])
    return f"{type(error).__name__}: {text:.200}".removesuffix(": ")


def _last_writes(writes: Sequence[Write]) -> list[Write] | None:
    """What is left in the end, or None where a write covers only a part of an earlier copy."""
    last = {write.target: write for write in writes}
    copied = [target for target, write in last.items() if write.names]
    first_copy = next((position for position, write in enumerate(writes) if write.names), len(writes))
    boxes = copied + list({write.target for write in writes[first_copy:] if not last[write.target].names})
    return None if overlap(tuple(boxes)) else list(last.values())


@contextmanager
def _tensors_put_back(model: Any) -> Iterator[None]:
    tables = [(table, dict(table)) for module in model.modules() for table in (module._parameters, module._buffers)]
    data = [(tensor, tensor.data) for _, tensors in tables for tensor in tensors.values() if tensor is not None]
    try:
        yield
    finally:
        for tensor, before in data:
            if _place(tensor) != _place(before):
                tensor.data = before
        for table, tensors in tables:
            table.clear()
            table.update(tensors)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _walk(tensor: Any) -> Walk:
    return Walk(tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _place(tensor: Any) -> tuple[int, Walk]:
    """Assigning to `.data` changes it, and is no operation that could be recorded."""
    return _storage(tensor), _walk(tensor)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.events: list[_Event] = []
        self.unclear_keys: dict[str, str] = {}
        self.unclear_names: dict[str, str] = {}
        self._sources: dict[int, _Source] = {}
        self._held: dict[int, list[_ModelTensor]] = defaultdict(list)
        self._alive = [tensor.untyped_storage() for tensor in state.values()]  # or their ids would be used again
        for key, tensor in state.items():
            held = _ModelTensor(key, tuple(tensor.shape), tensor.dtype, tensor.storage_offset())
            others = self._held[_storage(tensor)]
            if all(other[1:] != held[1:] for other in others):  # an alias is recorded under the first name
                others.append(held)
                if not tensor.is_contiguous():
                    self.unclear_keys[key] = "the tensor is not contiguous"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it costs more than the recording

    def make(self, name: str, parameter: Parameter) -> Any:
        dtype = getattr(torch, parameter.dtype or "", None)
        if parameter.shape is None or not isinstance(dtype, torch.dtype):
            raise SnapshotError(f"{name} cannot be traced: it needs a shape and a dtype that torch has")
        tensor = torch.empty(parameter.shape, dtype=dtype, device="meta")
        return self._know(tensor, _Fed(name, parameter.shape, dtype))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags and _storage(args[0]) not in self._held:
            return op(*args, **kwargs)
        if op is aten.copy_.default and _storage(args[0]) in self._held:
            self._copy(args[0], args[1])
            return args[0]
        if op in (aten.zero_.default, aten.fill_.Scalar) and _storage(args[0]) in self._held:
            writes_only_zeros = not any(args[1:]) or not args[0].numel()
            if writes_only_zeros:
                self._clear(args[0])
                return args[0]
        if op is aten.zeros_like.default and _storage(args[0]) in self._sources:
            return self._know(op(*args, **kwargs), _Zeros())
        if op in (aten.clone.default, aten._to_copy.default):
            parent = self._sources.get(_storage(args[0]))
            if isinstance(parent, _Fed | _Temporary) and parent.dtype == args[0].dtype:
                clone = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or parent.dtype, device="meta")
                return self._know(clone, _Temporary(parent, _walk(args[0]), clone.dtype))
        return self._not_understood(op, args, kwargs)

    def _know(self, tensor: Any, source: _Source) -> Any:
        self._alive.append(tensor.untyped_storage())
        self._sources[_storage(tensor)] = source
        return tensor

    def _not_understood(self, op: Any, args: Any, kwargs: Any) -> Any:
        operation = str(op.overloadpacket)
        inputs = [_storage(tensor) for tensor in _tensors_in((args, kwargs))]
        read = [self._sources.get(storage) for storage in inputs]
        for source in read:
            self._give_up_on(source, operation)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        written = _tensors_in([given.get(argument.name) for argument in op._schema.arguments if argument.is_write])
        held = [held for tensor in written for held in self._held.get(_storage(tensor), ())]
        self.unclear_keys.update((key, operation) for key, *_ in held)
        skipped = held or (written and any(read))  # the target may be real
        result = written[0] if skipped else op(*args, **kwargs)
        if any(read) or any(storage in self._held for storage in inputs):
            for tensor in _tensors_in(result):
                if _storage(tensor) not in self._held:
                    self._know(tensor, _Computed(operation))
        return result

    def _give_up_on(self, source: _Source | None, operation: str) -> None:
        while isinstance(source, _Temporary):
            source = source.parent
        if isinstance(source, _Fed):
            self.unclear_names[source.name] = operation

    def _clear(self, target: Any) -> None:
        if not target.numel():
            return
        walk = _walk(target)
        if found := self._target(walk.reordered(_outer_first(walk)), target):
            self.events.append(_Event(found[0], Write((), (), found[1])))
        else:
            self.unclear_keys.update(
                (held.key, "zeroing a region that is not a rectangular slice") for held in self._held[_storage(target)]
            )

    def _copy(self, target: Any, tensor: Any) -> None:
        if tensor.shape != target.shape:
            tensor = tensor.expand(target.shape)  # raises where a real copy would
        if not target.numel():
            return
        source = self._sources.get(_storage(tensor))
        if isinstance(source, _Zeros):
            self._clear(target)
            return
        if isinstance(source, _Computed):
            operation = source.operation
        elif source is None:
            operation = "a copy from a tensor that was not passed to it"
        elif not _casts_lose_nothing(source, tensor.dtype, target.dtype):
            operation = "a cast or a view through a third dtype"
        else:
            axes = _outer_first(to := _walk(target))
            if events := self._pieces(target, to.reordered(axes), source, _walk(tensor).reordered(axes)):
                self.events += events
                return
            operation = "a copy that is not a rectangular slice"
        self._give_up_on(source, operation)
        self.unclear_keys.update((held.key, operation) for held in self._held[_storage(target)])

    def _pieces(self, target: Any, to: Walk, source: _Fed | _Temporary, walk: Walk) -> list[_Event] | None:
        walks = [(to, walk)]
        while True:
            events = []
            for to, walk in walks:
                if not (written := self._target(to, target)) or not (read := _source_box(source, walk)):
                    break
                name, box, transpose = read
                events.append(_Event(written[0], Write((name,), box, written[1], transpose)))
            else:
                return events
            if not to.shape or len(walks) * to.shape[0] > _MOST_PIECES:
                return None
            walks = [pair for to, walk in walks for pair in zip(to.rows(), walk.rows(), strict=True)]

    def _target(self, walk: Walk, target: Any) -> tuple[str, Box] | None:
        for key, shape, dtype, offset in self._held[_storage(target)]:
            found = find_box(walk._replace(offset=walk.offset - offset), shape)
            if found and not found[1] and dtype == target.dtype:
                return key, found[0]
        return None


def _tensors_in(values: Any) -> list[Any]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _outer_first(walk: Walk) -> list[int]:
    return sorted(range(len(walk.shape)), key=lambda axis: -walk.strides[axis])


def _source_box(source: _Fed | _Temporary, walk: Walk) -> tuple[str, Box, bool] | None:
    while isinstance(source, _Temporary):
        if not (found := find_box(walk, source.walk.shape)):
            return None
        walk = source.walk.part(*found)
        source = source.parent
    found = find_box(walk, source.shape)
    return (source.name, *found) if found else None


def _casts_lose_nothing(source: _Fed | _Temporary, seen_as: Any, target: Any) -> bool:
    """Whether the way through the temporaries gives what one cast to the target's dtype gives."""
    dtypes = [source.dtype]
    while isinstance(source, _Temporary):
        source = source.parent
        dtypes.append(source.dtype)
    wider = {torch.float32} if source.dtype.is_floating_point and source.dtype.itemsize < 4 else set()
    return bool(seen_as == dtypes[0]) and set(dtypes) <= {source.dtype, target, *wider}
