"""Follows a pickle's opcodes, seeking past its payloads. Gives plain containers, with stand-ins for all else."""

from __future__ import annotations

import pickletools
import struct
from pathlib import Path
from typing import Any, BinaryIO

from snapshot.checkpoints.contents import opened
from snapshot.checkpoints.pickle_objects import ENCODE, PickleFault, Record, call, find_name, new_record, set_state
from snapshot.core.errors import SnapshotError
from snapshot.tensors.stored import Extent

_WINDOW = 4096
_LOOKAHEAD = 600  # any opcode with its argument fits in this, apart from payloads and long text
_LONGEST_TEXT = 1 << 20
_KEY_TYPES = frozenset([str, int, bool, float, type(None), Record])  # hashing a tuple can take for ever

_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}  # NONE, NEWTRUE, NEWFALSE, EMPTY_TUPLE
_PAYLOADS = {0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8}  # SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8: bytes of length
_TEXTS = {0x58: 4, 0x8D: 8}  # BINUNICODE, BINUNICODE8
_NUMBERS = {0x4D: struct.Struct("<H"), 0x4A: struct.Struct("<i"), 0x47: struct.Struct(">d")}  # BININT2, BININT, float
_index_at = struct.Struct("<I").unpack_from


def walk_pickle(path: Path) -> Any:
    """The pickled object. Arrays are StoredTensors, and bytes are Extents."""
    with opened(path) as (file, size):
        return _Walker(path, file, size).run()


class _Walker:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path, self.file, self.size = path, file, size
        self.stack: list[Any] = []
        self.marks: list[int] = []
        # Python shares its shortest strings, so in protocol 2 a key and a one-byte payload can be one object.
        self.short_texts: dict[str, Extent] = {}

    def run(self) -> Any:
        """One flat loop, the commonest opcodes first: a large checkpoint has millions of them."""
        stack, marks, push = self.stack, self.marks, self.stack.append
        memo: list[Any] = []
        window, base, at, refill_at = b"", 0, 0, 0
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
                    set_state(stack[-2], stack.pop())
                elif code == 0x6A:  # LONG_BINGET
                    push(memo[_index_at(window, at)[0]])
                    at += 4
                elif code == 0x8C:  # SHORT_BINUNICODE
                    start, at = at + 1, at + 1 + window[at]
                    push(window[start:at].decode())
                elif code in (0x71, 0x72):  # BINPUT, LONG_BINPUT
                    if (window[at] if code == 0x71 else _index_at(window, at)[0]) != len(memo):
                        raise PickleFault("damaged: its memo is not numbered in order")
                    memo.append(stack[-1])
                    at += 1 if code == 0x71 else 4
                elif code == 0x2E:  # STOP
                    return self._result(base + at)
                elif not self._build(code):
                    at += self._take_argument(code, window, at, base + at)
        except PickleFault as fault:
            raise SnapshotError(f"{self.path}, byte {base + at:,}: {fault}") from None
        except (IndexError, TypeError, ValueError, struct.error) as error:
            at_end = base + at + 4 > self.size and not window.endswith(b".")
            cause = "the file is cut off" if at_end or base + at >= self.size else "damaged: not a valid pickle"
            raise SnapshotError(f"{self.path}, byte {min(base + at, self.size):,}: {cause}") from error

    def _build(self, code: int) -> bool:
        """The opcodes that have no argument. False for any other."""
        stack = self.stack
        if code == 0x52:  # REDUCE
            function, arguments = stack[-2:]
            if function is ENCODE and type(arguments[0]) is str:
                arguments = (self.short_texts.get(arguments[0]), *arguments[1:3])
            made = call(function, arguments)
            stack[-2:] = [Extent(self.path, 0, 0) if type(made) is bytes else made]
        elif code == 0x74:  # TUPLE
            stack.append(tuple(self._since_mark()))
        elif code == 0x7D:  # EMPTY_DICT
            stack.append({})
        elif code in (0x75, 0x73):  # SETITEMS, SETITEM
            items = self._since_mark() if code == 0x75 else [stack.pop(-2), stack.pop()]
            keys = items[::2]
            if type(stack[-1]) is not dict or not _KEY_TYPES.issuperset(map(type, keys)):
                raise PickleFault("a dict has a key that is neither text nor a number")
            stack[-1].update(zip(keys, items[1::2], strict=True))
        elif code == 0x81:  # NEWOBJ
            stack[-2:] = [new_record(stack[-2])]
        elif code == 0x5D:  # EMPTY_LIST
            stack.append([])
        elif code in (0x65, 0x61):  # APPENDS, APPEND
            items = self._since_mark() if code == 0x65 else [stack.pop()]
            list.extend(stack[-1], items)
        elif code == 0x93:  # STACK_GLOBAL
            stack[-2:] = [find_name(stack[-2], stack[-1])]
        else:
            return False
        return True

    def _take_argument(self, code: int, window: bytes, at: int, position: int) -> int:
        """The rarer opcodes with an argument, which starts at `window[at]`. Gives the argument's length."""
        if width := _PAYLOADS.get(code) or _TEXTS.get(code):
            extent = Extent(self.path, position + width, int.from_bytes(window[at : at + width], "little"))
            self._require(extent.start + extent.length)
            self.stack.append(extent if code in _PAYLOADS else self._text(extent))
            return width + extent.length
        if code == 0x95:  # FRAME
            self._require(position + 8 + int.from_bytes(window[at : at + 8], "little"))
            return 8
        if code == 0x80:  # PROTO
            if not 2 <= window[at] <= 5:
                raise PickleFault(f"pickle protocol {window[at]} is not supported; 2 to 5 are")
            return 1
        if code == 0x8A:  # LONG1
            self.stack.append(int.from_bytes(window[at + 1 : at + 1 + window[at]], "little", signed=True))
            return 1 + window[at]
        if code in (0x63, 0x69):  # GLOBAL, and INST, which is of use only for its name
            lines = window[at : at + _LOOKAHEAD].split(b"\n", 2)
            if len(lines) < 3:
                self._require(position + _LOOKAHEAD)
            module, name, _ = lines
            self.stack.append(find_name(module.decode(), name.decode()))
            if code == 0x63:
                return len(module) + len(name) + 2
        opcode = next((each.name for each in pickletools.opcodes if each.code == chr(code)), None)
        raise PickleFault(f"the opcode {opcode} is in no Paddle checkpoint" if opcode else "damaged: not an opcode")

    def _text(self, extent: Extent) -> str | Extent:
        as_payload = extent._replace(as_text=True)
        if extent.length > _LONGEST_TEXT or (extent.length > 2 and self.stack and self.stack[-1] is ENCODE):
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
        self.file.seek(start)
        return self.file.read(length)

    def _require(self, end: int) -> None:
        if end > self.size:
            raise PickleFault(f"the file is cut off: it needs at least {end:,} bytes, and has {self.size:,}")

    def _result(self, end: int) -> Any:
        if len(self.stack) != 1 or self.marks:
            raise PickleFault("damaged: the pickle stops in the middle of an object")
        if end < self.size:
            raise PickleFault(f"{self.size - end:,} byte(s) follow the pickle, so this is not what paddle.save writes")
        return self.stack[0]
