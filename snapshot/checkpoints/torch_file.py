"""What `torch.save` writes: an uncompressed zip of one pickle and the storages that its tensors are views of."""

from __future__ import annotations

import io
import math
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snapshot.checkpoints.contents import Checkpoint, is_shape, some
from snapshot.checkpoints.pickles import Record, walk_pickle
from snapshot.checkpoints.state_dicts import Collector
from snapshot.core.copies import box_at, box_shape
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.shards import Placement, mesh_box, require_mesh_order
from snapshot.weights.stored import Extent, StoredFile, StoredTensor, read_extent
from snapshot.weights.tensor import LocalShard, ShardedTensor, Tensor, naming

_STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: the lengths of its name and of its padding
_TRAINING_STATE = re.compile(
    r"(\w+\.)?(optim|opt\.state|optim_state\w*|optimizer\w*|(lr_)?scheduler\w*|rng\w*|train_state|dataloader)\b"
)
_MODEL_DICT = re.compile(r"(.*\.)?(model|module|state_dict|model_state|model_state_dict)\.")


def read_torch_file(file: StoredFile) -> Checkpoint:
    """A DTensor or a ShardedTensor comes with this file's shards only."""
    archive = Archive(file.extent)
    collector = Collector(file.path, archive.pickled, archive.tensor)
    names, notes = model_names(file.path, collector.prefixes)
    tensors = {name: collector.tensors[saved_name] for name, saved_name in names.items()}
    return Checkpoint(tensors, notes + collector.notes, collector.nested, containers=frozenset(["torch"]))


def model_names(path: Path, prefixes: Mapping[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The saved name of each weight, by its name in the model, and notes on the choice.

    `prefixes` has each saved name, with the part of it that comes from the dicts around it, such as `app.model.`.
    Only known training state is left out, since an unknown dict may hold trained weights.
    """
    kept = {name: prefix for name, prefix in prefixes.items() if not _TRAINING_STATE.match(name)}
    dicts = set(kept.values())
    if len(dicts) > 1:
        dicts = set(filter(_MODEL_DICT.fullmatch, dicts))
    model = dicts.pop() if len(dicts) == 1 else ""
    names = {name.removeprefix(model) if prefix == model else name: name for name, prefix in kept.items()}
    if len(names) < len(kept):
        raise SnapshotError(f"{path}: a tensor under {model!r} has the same name as one outside it")
    notes = [f"{path.name}: read the dict {model[:-1]!r} as the model"] if model else []
    if state := [name for name in prefixes if name not in kept]:
        notes.append(f"{path.name}: left out the training state: {some(state)}")
    return names, tuple(notes)


@contextmanager
def expecting_torch_layout(path: Path) -> Iterator[None]:
    """A pickle can hold anything, so a missing or mistyped field means damage, or a torch that we do not know."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise SnapshotError(f"{path}: damaged, or from an unknown version of torch: {error!r}") from error


def as_shape(lengths: Any) -> Shape:
    if not is_shape(lengths):
        raise ValueError("a shape, an offset or a stride is not valid")
    return tuple(lengths)


class Archive:
    """One call of `torch.save`. It fills a file, or is one chunk of a distributed checkpoint's file."""

    def __init__(self, extent: Extent) -> None:
        self.path, self.members = extent.path, _zip_members(extent)
        if "data.pkl" not in self.members:
            raise SnapshotError(f"{self.path}: a zip archive without data.pkl, so torch.save did not write it")
        self.big_endian = "byteorder" in self.members and read_extent(self.members["byteorder"]) == b"big"
        self.pickled = walk_pickle(self.members["data.pkl"])

    def tensor(self, name: str, value: Any) -> Any:
        """The tensor that a pickled value stands for. Any other value is returned as it is."""
        if type(value) is not Record:
            return value
        with expecting_torch_layout(self.path), naming(f"{self.path}: {name!r}"):
            return self._rebuild(value)

    def _rebuild(self, record: Record) -> Any:
        if record.kind in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return self._view(record)
        if record.kind in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return self._rebuild(record.arguments[0])
        if record.kind == "_rebuild_from_type_v2":
            rebuild, subclass, arguments, state = record.arguments
            if subclass.name == "DTensor":
                return self._dtensor(as_shape(arguments[2]), state[1] if type(state) is tuple else state)
            if subclass.name == "ShardedTensor":
                return self._sharded_tensor(as_shape(arguments[2]), arguments[1].name, state[0])
            if subclass.name not in ("Tensor", "Parameter"):  # these two come here if they have attributes
                raise SnapshotError(f"it is a {subclass.name}, which is not supported")
            return self._rebuild(Record(rebuild.name, arguments))
        return record

    def _view(self, record: Record) -> StoredTensor:
        storage, offset, shape, strides, _requires_grad, _hooks, *rest = record.arguments
        _, storage_type, key, _device, _length = storage.arguments
        dtype = rest.pop(0).name if record.kind == "_rebuild_tensor_v3" else _STORAGE_DTYPES[storage_type.name]
        if any(rest):
            raise SnapshotError("it is a conjugated or negated view; save `tensor.clone()`")
        shape, (offset, *strides) = as_shape(shape), [as_shape([number])[0] for number in (offset, *strides)]
        item_size = max(int(bits[0]) // 8, 1) if (bits := re.search("[0-9]+", dtype)) else 1
        axes = list(zip(shape, strides, strict=True))
        span = 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in axes)
        data = self.members.get(f"data/{key}")
        if data is None or (span and (offset + span) * item_size > data.length):
            raise SnapshotError(f"damaged: its storage, data/{key}, is missing or too short")
        in_order = all(length < 2 or stride == math.prod(shape[i + 1 :]) for i, (length, stride) in enumerate(axes))
        return StoredTensor(
            shape,
            dtype,
            (Extent(data.file, data.start + offset * item_size, span * item_size),),
            None if in_order or not span else tuple(strides),
            self.big_endian,
            saved_as=f"{self.path} {key} {offset} {strides}",
        )

    def _dtensor(self, shape: Shape, fields: dict[str, Any]) -> Tensor:
        local, spec = self._rebuild(fields["_local_tensor"]), fields["_spec"].fields
        placements = [
            Placement(one.kind, one.fields["dim"] % len(shape), one.fields.get("split_factor", 1))
            if "dim" in one.fields
            else Placement(one.kind)
            for one in spec["placements"]
        ]
        require_mesh_order(placements, [entry.arguments[1] for entry in spec.get("shard_order") or ()])
        mesh = spec["mesh"].fields
        if mesh["_coordinate_on_dim"] is None or 0 in local.shape:  # this rank holds nothing of it
            return ShardedTensor(shape, local.dtype, [])
        box = mesh_box(shape, placements, self._mesh_shape(mesh), as_shape(mesh["_coordinate_on_dim"]))
        if box_shape(box) != local.shape:
            raise SnapshotError(f"its shard is {list(local.shape)}, but its placements give {list(box_shape(box))}")
        return ShardedTensor(shape, local.dtype, [LocalShard(box, local)])

    def _mesh_shape(self, mesh: dict[str, Any]) -> Shape:
        if "mesh" in mesh:  # older versions of torch keep a tensor of ranks
            return as_shape(self._rebuild(mesh["mesh"]).shape)
        layout = mesh["_layout"].fields
        axes = [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
        return tuple(math.prod(as_shape(axis if type(axis) is tuple else [axis])) for axis in axes)

    def _sharded_tensor(self, shape: Shape, dtype: str, local_shards: list[Record]) -> Tensor:
        shards = []
        for shard in local_shards:
            local, offsets = self._rebuild(shard.fields["tensor"]), shard.fields["metadata"].fields["shard_offsets"]
            shards.append(LocalShard(box_at(as_shape(offsets), local.shape), local))
        return ShardedTensor(shape, shards[0].tensor.dtype if shards else dtype, shards)


def named_numbers(archive: Extent) -> list[tuple[str, int]]:
    """Each name that stands before True or an integer. Only the opcodes are scanned, so objects may be of any class."""
    import pickletools  # slow to import

    numbers = []
    memo: dict[object, object] = {}
    previous: object = None
    with expecting_torch_layout(archive.path):
        for opcode, argument, _ in pickletools.genops(bytes(read_extent(_zip_members(archive)["data.pkl"]))):
            if opcode.name.endswith(("PUT", "MEMOIZE")):
                memo[len(memo) if argument is None else argument] = previous
            elif opcode.name != "FRAME":
                if isinstance(previous, str) and opcode.name.startswith(("NEWTRUE", "BININT")):
                    numbers.append((previous, 1 if argument is None else argument))
                previous = memo[argument] if opcode.name.endswith("GET") else argument
    return numbers


def _zip_members(extent: Extent) -> dict[str, Extent]:
    """Where each member's bytes lie, by its name below the archive's one folder."""
    members = {}
    with extent.file.opened() as stream:
        window = _Window(stream, extent)
        try:
            for member in zipfile.ZipFile(window).infolist():
                if member.compress_type != zipfile.ZIP_STORED:
                    raise SnapshotError(f"{extent.path}: a compressed zip archive, which torch.save does not write")
                window.seek(member.header_offset)
                start = sum(_LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))) + window.tell()
                members[member.filename.partition("/")[2]] = Extent(extent.file, extent.start + start, member.file_size)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise SnapshotError(
                f"{extent.path}: the file is cut off or damaged: a zip archive at byte {extent.start:,} has no valid "
                "table of contents"
            ) from error
    return members


class _Window(io.RawIOBase):
    """An extent as a file of its own, since `zipfile` looks for the table of contents at the end of a file."""

    def __init__(self, stream: io.FileIO, extent: Extent) -> None:
        self.stream, self.start, self.end = stream, extent.start, extent.start + extent.length

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self.start, self.stream.tell(), self.end)[whence]
        return self.stream.seek(min(max(origin + offset, self.start), self.end)) - self.start

    def readinto(self, buffer: Any) -> int:
        return self.stream.readinto(memoryview(buffer)[: self.end - self.stream.tell()]) or 0
