"""Where a live tensor's elements lie in memory, and which tensors share some. No element is read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import numpy as np

from snapshot.core.manifest import Shape, swap_last_axes
from snapshot.weights.numbers import Array
from snapshot.weights.tensor import Tensor

Label = TypeVar("Label", bound=Hashable)

HOST = "cpu"


class Memory(NamedTuple):
    device: str
    address: int  # of the first element
    item_size: int
    shape: Shape
    strides: Shape  # in bytes

    def transposed(self) -> Memory:
        return self._replace(shape=swap_last_axes(self.shape), strides=swap_last_axes(self.strides))

    def squeezed(self) -> Memory:
        """Equal for two tensors that have the same elements in the same order."""
        axes = [axis for axis, length in enumerate(self.shape) if length != 1]
        return self._replace(shape=tuple(self.shape[n] for n in axes), strides=tuple(self.strides[n] for n in axes))

    def bounds(self) -> tuple[int, int]:
        """The first address, and the one after the last."""
        start, stop = self.address, self.address + self.item_size
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                stop += (length - 1) * stride
        return start, stop

    def overlaps_itself(self) -> bool:
        """As an expanded tensor does. In any slice of a dense tensor, each stride clears all the smaller axes."""
        span = self.item_size
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < span:
                return 0 not in self.shape
            span += (length - 1) * stride
        return False


def same_elements(first: Iterable[Memory], second: Iterable[Memory]) -> bool:
    return [memory.squeezed() for memory in first] == [memory.squeezed() for memory in second]


def sharing_pairs(tensors: Mapping[Label, Tensor]) -> Iterator[tuple[Label, Label]]:
    """The labels of each two tensors that have a byte in common."""
    spans = [
        (memory.device, *memory.bounds(), label, memory)
        for label, tensor in tensors.items()
        for memory in tensor.memory
        if 0 not in memory.shape
    ]
    reaching: list[tuple[int, Label, Memory]] = []
    for device, start, stop, label, memory in sorted(spans, key=lambda span: span[:2]):
        reaching = [earlier for earlier in reaching if earlier[0] > start and earlier[2].device == device]
        yield from ((other_label, label) for _, other_label, other in reaching if share_bytes(memory, other))
        reaching.append((stop, label, memory))


def share_bytes(first: Memory, second: Memory) -> bool:
    """Slices of one matrix's columns lie within each other's bounds, and yet have no byte in common."""

    def outline(memory: Memory) -> Array:
        """numpy computes with its addresses only, so they may be a device's."""
        interface = {"version": 3, "data": (memory.address, True), "typestr": f"|V{memory.item_size}"}
        interface |= {"shape": memory.shape, "strides": memory.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return first.device == second.device and bool(np.shares_memory(outline(first), outline(second)))
