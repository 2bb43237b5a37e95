"""Reads a pickle without running it: follows its opcodes, and seeks past its payloads.

It gives plain containers, with inert stand-ins for the few things that Paddle's and torch's pickles name. Nothing
that a file names is imported or called.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from snapshot.checkpoints.contents import is_shape
from snapshot.core.errors import SnapshotError
from snapshot.weights.stored import Extent, StoredTensor, read_extent

_WINDOW = 4096
_LOOKAHEAD = 600  # any opcode with its argument fits in this, apart from payloads and long text
_LONGEST_TEXT = 1 << 20

_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}  # NONE, NEWTRUE, NEWFALSE, EMPTY_TUPLE
_PAYLOADS = {0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8}  # SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8: bytes of length
_TEXTS = {0x58: 4, 0x8D: 8}  # BINUNICODE, BINUNICODE8
_NUMBERS = {0x4D: struct.Struct("<H"), 0x4A: struct.Struct("<i"), 0x47: struct.Struct(">d")}  # BININT2, BININT, float
_index_at = struct.Struct("<I").unpack_from
_NUMPY_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_NUMPY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_ML_DTYPES = {"ml_dtypes.bfloat16": 2, "ml_dtypes.float8_e4m3fn": 1, "ml_dtypes.float8_e5m2": 1}
# The module has moved between Paddle's versions.
_RECORD = re.compile(r"paddle\.distributed\.[a-z_.]+\.metadata\.(Metadata|LocalTensorMetadata|LocalTensorIndex)")
# What torch's and Megatron's checkpoints name. The classes of torch.distributed differ from version to version.
_TORCH_NAME = re.compile(
    r"torch\.(_utils\._rebuild_(tensor_v[23]|parameter|parameter_with_state|wrapper_subclass)"
    r"|_tensor\._rebuild_from_type_v2|Tensor|nn\.parameter\.Parameter|device|serialization\._get_layout"
    r"|\w+Storage|storage\.UntypedStorage|bool|(u?int|b?float|complex)[0-9]\w*"
    r"|distributed\.[\w.]+\.(_?[A-Z]\w*|_remote_device))"
    r"|megatron\.core\.dist_checkpointing\.[\w.]+\.[A-Z]\w*|pathlib\.(_local\.)?\w*Path"
)


class _PickleFault(Exception):
    """The message is the cause. The walker adds the file and the place."""


@dataclass(eq=False, slots=True)
class _Global:
    """A class or function that the pickle names."""

    name: str  # without its module, for those that make Records


@dataclass(eq=False, slots=True)
class Record:
    """Stands for an instance of a class, or for the result of a call, with all that it would have been made from."""

    kind: str
    arguments: tuple[Any, ...] = ()
    fields: dict[Any, Any] = field(default_factory=dict)
    state: Any = None  # of a class that saves something other than its fields


@dataclass(eq=False, slots=True)
class _Dtype:
    name: str
    size: int
    big_endian: bool = False


_KEY_TYPES = frozenset([str, int, bool, float, type(None), Record])  # hashing a tuple can take for ever
_ENCODE = _Global("_codecs.encode")
UNFINISHED = ""  # the dtype of an array whose state has not been given yet


def walk_pickle(extent: Extent) -> Any:
    """The pickled object. Arrays are StoredTensors, and bytes are Extents."""
    with extent.file.opened() as stream:
        return _Walker(extent, stream).run()


class _Walker:
    def __init__(self, extent: Extent, stream: BinaryIO) -> None:
        self.file, self.stream, self.path = extent.file, stream, extent.path
        self.start, self.end = extent.start, extent.start + extent.length
        self.stack: list[Any] = []
        self.marks: list[int] = []
        # Python shares its shortest strings, so in protocol 2 a key and a one-byte payload can be one object.
        self.short_texts: dict[str, Extent] = {}

    def run(self) -> Any:
        """One flat loop, the commonest opcodes first: a large checkpoint has millions of them."""
        stack, marks, push = self.stack, self.marks, self.stack.append
        memo: list[Any] = []
        window, base, at, refill_at = b"", self.start, 0, 0
        try:
            while True:
                if at >= refill_at:
                    base, at = base + at, 0
                    window = self._read(base, _WINDOW)
                    refill_at = _WINDOW - _LOOKAHEAD
                code = window[at]
                at += 1
                if code == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                elif code == 0x68:  # BINGET
                    push(memo[window[at]])
                    at += 1
                elif code == 0x4B:  # BININT1
                    push(window[at])
                    at += 1
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif 0x85 <= code <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                    stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
                elif code in _NUMBERS:
                    number = _NUMBERS[code]
                    push(number.unpack_from(window, at)[0])
                    at += number.size
                elif code == 0x62:  # BUILD
                    _set_state(stack[-2], stack.pop())
                elif code == 0x6A:  # LONG_BINGET
                    push(memo[_index_at(window, at)[0]])
                    at += 4
                elif code == 0x8C:  # SHORT_BINUNICODE
                    start, at = at + 1, at + 1 + window[at]
                    push(window[start:at].decode())
                elif code in (0x71, 0x72):  # BINPUT, LONG_BINPUT
                    if (window[at] if code == 0x71 else _index_at(window, at)[0]) != len(memo):
                        raise _PickleFault("damaged: its memo is not numbered in order")
                    memo.append(stack[-1])
                    at += 1 if code == 0x71 else 4
                elif code == 0x2E:  # STOP
                    return self._result(base + at)
                elif not self._build(code):
                    at += self._take_argument(code, window, at, base + at)
        except _PickleFault as fault:
            raise SnapshotError(f"{self.path}, byte {base + at:,}: {fault}") from None
        except (IndexError, TypeError, ValueError, struct.error) as error:
            at_end = base + at + 4 > self.end and not window.endswith(b".")
            cause = "the file is cut off" if at_end or base + at >= self.end else "damaged: not a valid pickle"
            raise SnapshotError(f"{self.path}, byte {min(base + at, self.end):,}: {cause}") from error

    def _build(self, code: int) -> bool:
        """The opcodes that have no argument. False for any other."""
        stack = self.stack
        if code == 0x52:  # REDUCE
            function, arguments = stack[-2:]
            if function is _ENCODE and type(arguments[0]) is str:
                arguments = (self.short_texts.get(arguments[0]), *arguments[1:3])
            made = _call(function, arguments)
            stack[-2:] = [Extent(self.file, 0, 0) if type(made) is bytes else made]
        elif code == 0x74:  # TUPLE
            stack.append(tuple(self._since_mark()))
        elif code == 0x7D:  # EMPTY_DICT
            stack.append({})
        elif code in (0x75, 0x73):  # SETITEMS, SETITEM
            items = self._since_mark() if code == 0x75 else [stack.pop(-2), stack.pop()]
            keys = items[::2]
            if type(stack[-1]) is not dict or not _KEY_TYPES.issuperset(map(type, keys)):
                raise _PickleFault("a dict has a key that is neither text nor a number")
            stack[-1].update(zip(keys, items[1::2], strict=True))
        elif code == 0x81:  # NEWOBJ
            stack[-2:] = [_new_record(*stack[-2:])]
        elif code == 0x51:  # BINPERSID, by which torch refers to a storage
            stack[-1] = _new_record(_Global("storage"), stack[-1])
        elif code == 0x5D:  # EMPTY_LIST
            stack.append([])
        elif code in (0x65, 0x61):  # APPENDS, APPEND
            items = self._since_mark() if code == 0x65 else [stack.pop()]
            list.extend(stack[-1], items)
        elif code == 0x93:  # STACK_GLOBAL
            stack[-2:] = [_find_name(stack[-2], stack[-1])]
        else:
            return False
        return True

    def _take_argument(self, code: int, window: bytes, at: int, position: int) -> int:
        """The rarer opcodes with an argument, which starts at `window[at]`. Gives the argument's length."""
        if width := _PAYLOADS.get(code) or _TEXTS.get(code):
            extent = Extent(self.file, position + width, int.from_bytes(window[at : at + width], "little"))
            self._require(extent.start + extent.length)
            self.stack.append(extent if code in _PAYLOADS else self._text(extent))
            return width + extent.length
        if code == 0x95:  # FRAME
            self._require(position + 8 + int.from_bytes(window[at : at + 8], "little"))
            return 8
        if code == 0x80:  # PROTO
            if not 2 <= window[at] <= 5:
                raise _PickleFault(f"pickle protocol {window[at]} is not supported; 2 to 5 are")
            return 1
        if code == 0x8A:  # LONG1
            self.stack.append(int.from_bytes(window[at + 1 : at + 1 + window[at]], "little", signed=True))
            return 1 + window[at]
        if code in (0x63, 0x69):  # GLOBAL, and INST, which is of use only for its name
            lines = window[at : at + _LOOKAHEAD].split(b"\n", 2)
            if len(lines) < 3:
                self._require(position + _LOOKAHEAD)
            module, name, _ = lines
            self.stack.append(_find_name(module.decode(), name.decode()))
            if code == 0x63:
                return len(module) + len(name) + 2
        import pickletools  # slow to import, and only this message needs it

        opcode = next((each.name for each in pickletools.opcodes if each.code == chr(code)), None)
        raise _PickleFault(
            f"the opcode {opcode} does not belong in a checkpoint" if opcode else "damaged: not an opcode"
        )

    def _text(self, extent: Extent) -> str | Extent:
        as_payload = extent._replace(as_text=True)
        if extent.length > _LONGEST_TEXT or (extent.length > 2 and self.stack and self.stack[-1] is _ENCODE):
            return as_payload
        text = self._read(extent.start, extent.length).decode()
        if extent.length <= 2:
            self.short_texts[text] = as_payload
        return text

    def _since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _read(self, start: int, length: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(min(length, self.end - start))

    def _require(self, end: int) -> None:
        if end > self.end:
            raise _PickleFault(f"the file is cut off: it needs at least {end:,} bytes, and has {self.end:,}")

    def _result(self, end: int) -> Any:
        if len(self.stack) != 1 or self.marks:
            raise _PickleFault("damaged: the pickle stops in the middle of an object")
        if end < self.end:
            raise _PickleFault(
                f"{self.end - end:,} byte(s) follow the pickle. If this is torch's format from before 1.6, "
                "load it and save it again"
            )
        return self.stack[0]


def _find_name(module: Any, name: Any) -> _Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise _PickleFault("damaged: a class's name is not text")
    full = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")
    if full == _ENCODE.name:
        return _ENCODE
    if record := _RECORD.fullmatch(full):
        return _Global(record[1])
    if full in _CALLS or full in _ML_DTYPES or full == "numpy.ndarray":
        return _Global(full)
    if _TORCH_NAME.fullmatch(full):
        return _Global(full.rpartition(".")[2])
    raise _foreign(f"{module}.{name}")


def _call(function: Any, arguments: Any) -> Any:
    """What the REDUCE opcode would have made."""
    if type(function) is _Global and function.name in _CALLS and type(arguments) is tuple:
        return _CALLS[function.name](*arguments)
    return _new_record(function, arguments)


def _new_record(kind: Any, arguments: Any) -> Record:
    if type(kind) is not _Global or "." in kind.name or type(arguments) is not tuple:
        raise _PickleFault("damaged: it calls something that is not a constructor of data")
    return Record(kind.name, arguments)


def _set_state(target: Any, state: Any) -> None:
    """What the BUILD opcode would have done."""
    if type(target) is Record:
        if type(state) is dict:
            target.fields = state
        elif type(state) is tuple and tuple(map(type, state)) == (type(None), dict):  # a class with slots
            target.fields = state[1]
        else:
            target.state = state
    elif type(target) is StoredTensor and type(state) is tuple:
        _version, shape, dtype, column_major, data = state
        _fill(target, data, dtype, shape, column_major is True)
    elif type(target) is _Dtype and type(state) is tuple:
        target.big_endian = state[1] == ">"
    elif type(target) is not dict:  # an OrderedDict may have attributes, which hold no weights
        raise _PickleFault("damaged: it sets the state of something that has none")


def _foreign(name: str) -> _PickleFault:
    return _PickleFault(
        f"the pickle names foreign code, {name[:200]!r}, which is not part of a checkpoint's data. Nothing was run; "
        "save a plain state dict instead"
    )


def _fill(array: StoredTensor, data: Any, dtype: Any, shape: Any, column_major: bool) -> StoredTensor:
    if type(data) is not Extent or type(dtype) is not _Dtype or not is_shape(shape):
        raise _PickleFault("damaged: an array has no valid shape, dtype or data")
    size = math.prod(shape) * dtype.size
    if not size <= data.length <= size * (2 if data.as_text else 1):
        raise _PickleFault(f"damaged: {data.length:,} bytes do not fit {dtype.name} {list(shape)}")
    array.shape, array.dtype, array.extents = tuple(shape), dtype.name, (data,)
    array.strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if column_major and size else None
    array.big_endian = dtype.big_endian
    return array


def _new_array(*_arguments: Any) -> StoredTensor:
    return StoredTensor((), UNFINISHED, through_numpy=True)


def _array_from_buffer(data: Any, dtype: Any, shape: Any, order: Any, _axis_order: Any = None) -> StoredTensor:
    if order not in ("C", "F"):
        raise _PickleFault("an array is stored with its axes permuted; save it with `numpy.ascontiguousarray`")
    return _fill(_new_array(), data, dtype, shape, order == "F")


def _dtype(code: Any, *_flags: Any) -> _Dtype:
    if type(code) is _Global and code.name in _ML_DTYPES:
        return _Dtype(code.name.partition(".")[2], _ML_DTYPES[code.name])
    if not isinstance(code, str) or not _NUMPY_CODE.fullmatch(code):
        raise _PickleFault("it contains an array of objects, text or records, which is not a tensor")
    size = int(code[1:])
    # Paddle has no uint16: it saves bfloat16 as that, and loads that as bfloat16.
    name = {"b1": "bool", "u2": "bfloat16"}.get(code) or f"{_NUMPY_KINDS[code[0]]}{8 * size}"
    return _Dtype(name, size)


def _scalar(dtype: Any, data: Any) -> int | None:
    """Only whole numbers are needed, as the lengths and offsets of shards."""
    if type(dtype) is not _Dtype or type(data) is not Extent or data.length > 32:
        raise _PickleFault("damaged: a numpy scalar has no valid dtype or data")
    if "int" not in dtype.name:
        return None
    return int.from_bytes(read_extent(data), "big" if dtype.big_endian else "little", signed=dtype.name[0] == "i")


def _encoded(data: Any, encoding: Any) -> Extent:
    """Protocol 2 has no bytes, so it writes text and has it encoded."""
    if type(data) is not Extent or encoding != "latin1":
        raise _foreign(_ENCODE.name)
    return data


def _dense_tensor(source: Any = None, scope: Any = None, *rest: Any) -> Any:
    """Paddle writes a DenseTensor as `eval("data", {"data": array})`."""
    if source != "data" or type(scope) is not dict or list(scope) != ["data"] or rest:
        raise _foreign("builtins.eval")
    return scope["data"]


def _member(owner: Any, name: Any) -> _Global:
    """A nested class or a member of an enum, which a pickle gets by `getattr`."""
    if type(owner) is not _Global or "." in owner.name or type(name) is not str or not name[:1].isupper():
        raise _foreign("builtins.getattr")
    return _Global(name.rpartition(".")[2])


def _empty_dict() -> dict[Any, Any]:
    """Unlike `dict`, it takes no items, whose keys the walker would not have seen."""
    return {}


def _sequence(items: Any = ()) -> tuple[Any, ...]:
    if type(items) is tuple:
        return items
    if type(items) is not list or len(items) > 64:
        raise _PickleFault("damaged: a tuple is made of something that is not a short list")
    return tuple(items)


_CALLS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _new_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy.dtype": _dtype,
    "collections.OrderedDict": _empty_dict,
    "builtins.tuple": _sequence,
    "torch.Size": _sequence,
    "builtins.getattr": _member,
    "builtins.eval": _dense_tensor,
    "builtins.bytes": lambda: b"",
    _ENCODE.name: _encoded,
}
