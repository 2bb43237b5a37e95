"""Inert stand-ins for the few things that Paddle's pickles name. Nothing that a file names is imported or called."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snapshot.checkpoints.contents import is_shape
from snapshot.tensors.file_bytes import read_extent
from snapshot.tensors.stored import Extent, StoredTensor

_NUMPY_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_NUMPY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_ML_DTYPES = {"ml_dtypes.bfloat16": 2, "ml_dtypes.float8_e4m3fn": 1, "ml_dtypes.float8_e5m2": 1}
# The module has moved between Paddle's versions.
_RECORD = re.compile(r"paddle\.distributed\.[a-z_.]+\.metadata\.(Metadata|LocalTensorMetadata|LocalTensorIndex)")


class PickleFault(Exception):
    """The message is the cause. The walker adds the file and the place."""


@dataclass(eq=False, slots=True)
class Named:
    """A class or function that the pickle names."""

    name: str


@dataclass(eq=False, slots=True)
class Record:
    """An instance of one of the dataclasses in a distributed checkpoint's metadata."""

    kind: str
    fields: dict[Any, Any]


@dataclass(eq=False, slots=True)
class Dtype:
    name: str
    size: int
    big_endian: bool = False


ENCODE = Named("_codecs.encode")
UNFINISHED = ""  # the dtype of an array whose state has not been given yet


def find_name(module: Any, name: Any) -> Named:
    if not isinstance(module, str) or not isinstance(name, str):
        raise PickleFault("damaged: a class's name is not text")
    full = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")
    if full == ENCODE.name:
        return ENCODE
    if record := _RECORD.fullmatch(full):
        return Named(record[1])
    if full in _CALLS or full in _ML_DTYPES or full == "numpy.ndarray":
        return Named(full)
    raise _foreign(f"{module}.{name}")


def call(function: Any, arguments: Any) -> Any:
    """What the REDUCE opcode would have made."""
    if type(function) is not Named or function.name not in _CALLS or type(arguments) is not tuple:
        raise PickleFault("damaged: it calls something that is not a constructor of data")
    return _CALLS[function.name](*arguments)


def new_record(kind: Any) -> Record:
    if type(kind) is not Named or "." in kind.name:
        raise PickleFault("damaged: it makes an instance of something that is not Paddle's metadata")
    return Record(kind.name, {})


def set_state(target: Any, state: Any) -> None:
    """What the BUILD opcode would have done."""
    if type(target) is Record and type(state) is dict:
        target.fields = state
    elif type(target) is StoredTensor and type(state) is tuple:
        _version, shape, dtype, column_major, data = state
        _fill(target, data, dtype, shape, column_major is True)
    elif type(target) is Dtype and type(state) is tuple:
        target.big_endian = state[1] == ">"
    elif type(target) is not dict:  # an OrderedDict may have attributes, which hold no weights
        raise PickleFault("damaged: it sets the state of something that has none")


def _foreign(name: str) -> PickleFault:
    return PickleFault(
        f"the pickle names foreign code, {name[:200]!r}, which is no part of a checkpoint's data. Nothing was run; "
        "save a plain state dict instead"
    )


def _fill(array: StoredTensor, data: Any, dtype: Any, shape: Any, column_major: bool) -> StoredTensor:
    if type(data) is not Extent or type(dtype) is not Dtype or not is_shape(shape):
        raise PickleFault("damaged: an array has no valid shape, dtype or data")
    size = math.prod(shape) * dtype.size
    if not size <= data.length <= size * (2 if data.as_text else 1):
        raise PickleFault(f"damaged: {data.length:,} bytes do not fit {dtype.name} {list(shape)}")
    array.shape, array.dtype, array.extents = tuple(shape), dtype.name, (data,)
    array.column_major, array.big_endian = column_major, dtype.big_endian
    return array


def _new_array(*_arguments: Any) -> StoredTensor:
    return StoredTensor((), UNFINISHED, through_numpy=True)


def _array_from_buffer(data: Any, dtype: Any, shape: Any, order: Any, _axis_order: Any = None) -> StoredTensor:
    if order not in ("C", "F"):
        raise PickleFault("an array is stored with its axes permuted; save it with `numpy.ascontiguousarray`")
    return _fill(_new_array(), data, dtype, shape, order == "F")


def _dtype(code: Any, *_flags: Any) -> Dtype:
    if type(code) is Named and code.name in _ML_DTYPES:
        return Dtype(code.name.partition(".")[2], _ML_DTYPES[code.name])
    if not isinstance(code, str) or not _NUMPY_CODE.fullmatch(code):
        raise PickleFault("it holds an array of objects, text or records, which is not a tensor")
    size = int(code[1:])
    # Paddle has no uint16: it saves bfloat16 as that, and loads that as bfloat16.
    name = {"b1": "bool", "u2": "bfloat16"}.get(code) or f"{_NUMPY_KINDS[code[0]]}{8 * size}"
    return Dtype(name, size)


def _scalar(dtype: Any, data: Any) -> int | None:
    """Only whole numbers are needed, as the lengths and offsets of shards."""
    if type(dtype) is not Dtype or type(data) is not Extent or data.length > 32:
        raise PickleFault("damaged: a numpy scalar has no valid dtype or data")
    if "int" not in dtype.name:
        return None
    return int.from_bytes(read_extent(data), "big" if dtype.big_endian else "little", signed=dtype.name[0] == "i")


def _encoded(data: Any, encoding: Any) -> Extent:
    """Protocol 2 has no bytes, so it writes text and has it encoded."""
    if type(data) is not Extent or encoding != "latin1":
        raise _foreign(ENCODE.name)
    return data


def _dense_tensor(source: Any = None, scope: Any = None, *rest: Any) -> Any:
    """Paddle writes a DenseTensor as `eval("data", {"data": array})`."""
    if source != "data" or type(scope) is not dict or list(scope) != ["data"] or rest:
        raise _foreign("builtins.eval")
    return scope["data"]


def _empty_dict() -> dict[Any, Any]:
    """Unlike `dict`, it takes no items, whose keys the walker would not have seen."""
    return {}


def _sequence(items: Any = ()) -> tuple[Any, ...]:
    if type(items) is tuple:
        return items
    if type(items) is not list or len(items) > 64:
        raise PickleFault("damaged: a tuple is made of something that is not a short list")
    return tuple(items)


_CALLS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _new_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy.dtype": _dtype,
    "collections.OrderedDict": _empty_dict,
    "builtins.tuple": _sequence,
    "builtins.eval": _dense_tensor,
    "builtins.bytes": lambda: b"",
    ENCODE.name: _encoded,
}
