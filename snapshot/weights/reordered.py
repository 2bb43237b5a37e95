"""A torch tensor whose rows a kernel keeps in an order of its own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from snapshot.core.copies import Box, box_shape, full_box, with_side
from snapshot.weights.memory import Memory
from snapshot.weights.numbers import Array, Operations, integer_name
from snapshot.weights.tensor import Tensor
from snapshot.weights.torch import TorchTensor


class ReorderedTensor(Tensor):
    """Row `n` of each matrix of a stack is stored as row `rows[n]`. A box is gathered on the tensor's device."""

    __slots__ = ("dtype", "rows", "shape", "stored")
    framework = "torch"

    def __init__(self, raw: Any, rows: Any) -> None:
        self.stored, self.rows = TorchTensor(raw), rows.to(raw.device)
        self.shape, self.dtype = (raw.shape[0], len(rows), raw.shape[2]), self.stored.dtype

    @property
    def has_values(self) -> bool:
        return self.stored.has_values

    @property
    def on_host(self) -> bool:
        return self.stored.on_host

    @property
    def memory(self) -> list[Memory]:
        return self.stored.memory

    @property
    def is_writable(self) -> bool:
        return self.stored.is_writable

    @property
    def identity(self) -> Hashable:
        return self.stored.identity

    def _bits(self, box: Box) -> tuple[Any, Any]:
        """All stored rows of the box's matrices, as integers since torch cannot index float8; and the box's rows."""
        matrices = self.stored._slice(with_side(box, 1, 0, self.stored.shape[1]))
        return matrices.view(getattr(torch, integer_name(self.dtype))), self.rows[slice(*box[1])]

    def view(self, box: Box) -> Tensor:
        bits, rows = self._bits(box)
        return TorchTensor(bits.index_select(1, rows).view(self.stored.raw.dtype))

    def _read_bits(self, box: Box) -> Array:
        return self.view(box).read()

    def native(self, box: Box) -> tuple[Operations, Any]:
        return self.view(box).native(full_box(box_shape(box)))

    def write(self, box: Box, source: Tensor, transpose: bool = False, scale: float | None = None) -> None:
        values = self.stored.raw.new_empty(box_shape(box))
        TorchTensor(values).write(full_box(box_shape(box)), source, transpose, scale)
        with torch.inference_mode():
            bits, rows = self._bits(box)
            bits.index_copy_(1, rows, values.view(bits.dtype))
