"""Dtypes by their bare names, such as "bfloat16", which are the same for every framework."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from snapshot.core.errors import SnapshotError

FP8 = "float8_e4m3fn"
_NAME = re.compile(r"[a-z][a-z0-9_]*")
# The members of Paddle's old VarType print under these names until Paddle has patched them.
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8_e4m3fn": FP8,
    "fp8_e5m2": "float8_e5m2",
    "bool_": "bool",
}


@lru_cache(maxsize=256, typed=True)  # typed, because the members of Paddle's two enums hash as their numbers
def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type):  # numpy.float32
        text = dtype.__name__
    elif hasattr(dtype, "byteorder"):  # a numpy dtype, which may print as ">f4"
        text = dtype.name
    else:
        text = str(dtype)
    name = text.rpartition(".")[2].lower()
    if not _NAME.fullmatch(name):
        raise SnapshotError(f"not a tensor: {text!r} is not the name of a dtype")
    return _ALIASES.get(name, name)


def number_name(dtype: str | None) -> str:
    """The dtype of the numbers that a tensor stands for. Paddle hands bfloat16 to numpy as uint16."""
    return "bfloat16" if dtype == "uint16" else dtype or ""


def is_float(dtype: str | None) -> bool:
    return "float" in number_name(dtype)


def is_quantized(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("int8", "uint8", "float8"))


def is_wide_integer(dtype: str | None) -> bool:
    return dtype in ("int16", "int32", "int64", "uint32", "uint64", "bool")
