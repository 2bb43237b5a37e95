"""The header of one safetensors file: eight bytes of length, a JSON table, and then the data with no gaps."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from snapshot.checkpoints.contents import Checkpoint, is_name, is_shape
from snapshot.core.copies import box_at
from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json
from snapshot.core.manifest import Shape
from snapshot.core.validation import checked
from snapshot.weights.stored import Extent, StoredFile, StoredTensor
from snapshot.weights.tensor import LocalShard, ShardedTensor, Tensor

_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPE_CODE = re.compile(r"[A-Z][A-Z0-9_]{0,31}")
# Each code's name in Paddle or torch, and its size. The format keeps growing, so another code is kept, in lower case.
DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I16": ("int16", 2),
    "U16": ("bfloat16", 2),  # Paddle has no uint16: it is what bfloat16 becomes on its way through numpy
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I32": ("int32", 4),
    "U32": ("uint32", 4),
    "F32": ("float32", 4),
    "I64": ("int64", 8),
    "U64": ("uint64", 8),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}
_Offset = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[_Offset, _Offset]


def read_safetensors(file: StoredFile) -> Checkpoint:
    path, size, _ = file
    header, data_start = _read_header(file)
    metadata = header.pop("__metadata__", None)
    metadata = metadata if isinstance(metadata, dict) else {}
    entries = checked(header, dict[str, _Entry], f"{path}: damaged header")
    written_for = metadata.get("format")
    through_numpy = written_for == "np" or any(entry.dtype == "U16" for entry in entries.values())
    tensors = {key: _tensor(file, key, entry, data_start, through_numpy) for key, entry in entries.items()}
    end = data_start
    for start, length, key in sorted((*tensor.extents[0][1:3], key) for key, tensor in tensors.items()):
        if start != end:
            fault = "overlaps that of another tensor" if start < end else "follows a gap"
            raise SnapshotError(f"{path}: damaged: the data of {key!r} {fault}")
        end += length
    if size < end:
        raise SnapshotError(f"{path}: the file is cut off: its header describes {end:,} bytes, and it has {size:,}")
    if size > end:
        raise SnapshotError(f"{path}: damaged: {size - end:,} byte(s) follow the last tensor")
    placed = {**tensors, **_placed_shards(path, tensors, metadata)}
    return Checkpoint(
        placed, containers=frozenset(["safetensors"]), format=written_for if is_name(written_for) else None
    )


def _placed_shards(path: Path, tensors: dict[str, StoredTensor], metadata: dict[str, Any]) -> dict[str, Tensor]:
    """torch.distributed.checkpoint records where each shard starts, but not how large the full tensor is."""
    if "DCP_SHARDING_INFO" not in metadata:
        return {}
    where = f"{path}: damaged: DCP_SHARDING_INFO"
    places = checked(parse_json(str(metadata["DCP_SHARDING_INFO"]), path), dict[str, dict[str, Any]], where)
    shards: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        offsets = places.get(key, {}).get("saved_offsets")
        if not is_shape(offsets) or len(offsets) != len(tensor.shape):
            raise SnapshotError(f"{where} has no valid offsets for {key!r}")
        if any(offsets):
            box = box_at(offsets, tensor.shape)
            shards[key] = ShardedTensor(tuple(stop for _, stop in box), tensor.dtype, [LocalShard(box, tensor)])
    return shards


def _read_header(file: StoredFile) -> tuple[dict[str, Any], int]:
    path, size, _ = file
    with file.opened() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _MOST_HEADER_BYTES:
            raise SnapshotError(f"{path}: damaged: a header of {length:,} bytes is over safetensors' limit of 100 MB")
        if 8 + length > size:
            raise SnapshotError(f"{path}: the file is cut off within its header, after {size:,} bytes")
        data = stream.read(length)
    try:
        header = parse_json(data.decode(), path)
    except UnicodeDecodeError as error:
        raise SnapshotError(f"{path}, byte {8 + error.start}: damaged: the header is not UTF-8 text") from error
    return checked(header, dict[str, Any], f"{path}: damaged header"), 8 + length


def _tensor(file: StoredFile, key: str, entry: _Entry, data_start: int, through_numpy: bool) -> StoredTensor:
    start, end = entry.data_offsets
    try:
        if not is_name(key):
            raise ValueError("has no valid name")
        shape, dtype = _shape_and_dtype(entry.shape, entry.dtype, end - start)
    except ValueError as fault:
        raise SnapshotError(f"{file.path}: damaged header: {key!r} {fault}") from None
    return StoredTensor(shape, dtype, (Extent(file, data_start + start, end - start),), through_numpy=through_numpy)


@lru_cache(maxsize=1024)  # every layer has the same
def _shape_and_dtype(shape: Shape, code: str, size: int) -> tuple[Shape, str]:
    """As the frameworks give them. Raises ValueError unless such a tensor takes `size` bytes."""
    if not _DTYPE_CODE.fullmatch(code):
        raise ValueError("has no valid dtype")
    if not is_shape(shape):
        raise ValueError("has no valid shape")
    if size < 0:
        raise ValueError("has no valid data_offsets")
    dtype, item_size = DTYPES.get(code) or (code.lower(), None)
    if code == "F4" and shape and shape[-1] % 2 == 0:  # the file counts 4-bit values, and torch counts pairs of them
        dtype, item_size, shape = "float4_e2m1fn_x2", 1, (*shape[:-1], shape[-1] // 2)
    if item_size and size != math.prod(shape) * item_size:
        raise ValueError(f"has {size:,} bytes, which do not fit {dtype} {list(shape)}")
    return shape, dtype
