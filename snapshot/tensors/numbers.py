"""Stored bits as numbers, and the cast that a sync makes."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from snapshot.tensors.data import Array

# The bits of infinity. Whatever lies above them, with either sign, is NaN.
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00}


@cache
def number_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def cast(bits: Array, source: str, target: str) -> Array:
    """Rounds to nearest, ties to even, as Paddle does."""
    values = bits.view(number_type(source))
    if source == target:
        return values
    if values.itemsize < 4:  # exact, and the narrow types have no casts between them
        values = values.astype(np.float32)
    return values.astype(number_type(target), copy=False)


def where_overflowed(given: Array, values: Array) -> Array:
    """Where the cast from `given` to `values` did not round a number, but lost it: to infinity, or by wrapping."""
    if values.dtype.kind in "biu":
        return np.asarray(widen(values) != widen(given))
    return np.asarray(np.isfinite(given) & ~np.isfinite(values))


def overflowed(given: Array, values: Array) -> bool:
    if given.dtype == values.dtype:
        return False
    infinity = _INFINITY.get(values.dtype.name)
    if infinity is not None and not _has_bits_above(values, infinity - 1):
        return False
    return bool(where_overflowed(given, values).any())


def widen(values: Array) -> Array:
    return values.astype(np.float32) if values.itemsize < 4 else values


def same_bits(one: Array, other: Array) -> bool:
    if one.dtype.kind == "c":
        return bool((one == other).all())
    # Whole rows go eight bytes at a time.
    in_words = (
        one.ndim and one.strides[-1] == other.strides[-1] == one.itemsize and one.shape[-1] * one.itemsize % 8 == 0
    )
    bits = "u8" if in_words else f"u{one.itemsize}"
    return bool((one.view(bits) == other.view(bits)).all())


def all_finite(values: Array) -> bool:
    infinity = _INFINITY.get(values.dtype.name)
    if infinity is None:
        return bool(np.isfinite(values).all())
    return not _has_bits_above(values, infinity - 1)


def _has_bits_above(values: Array, limit: int) -> bool:
    """With either sign. Two integer maxima cost a small part of what isnan or isinf does on 16-bit floats."""
    return bool(values.view(np.int16).max(initial=0) > limit or values.view(np.uint16).max(initial=0) > limit | 0x8000)
