"""The building blocks of a vision tower: Paddle's own layers, so [in, out] in any format and never quantized."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from snapshot.core.roles import QKV, Role
from snapshot.engines.fastdeploy.predictor.config import MAX_LAYERS
from snapshot.engines.fastdeploy.predictor.layout import Layout


class Tower:
    """Adds tensors under one root attribute."""

    def __init__(self, layout: Layout, root: str) -> None:
        self.config = layout.config.section("vision_config")
        self._layout = layout
        self._root = root
        if layout.options.dtype != "bfloat16":
            layout.note(
                f"The vision dtype, {layout.options.dtype}, is unconfirmed: FastDeploy asks Paddle for a cast to "
                "bfloat16, which leaves lazy tensors as they are on the CPU."
            )

    def tensor(self, name: str, *shape: int) -> None:
        self._add(name, Role("plain", shape))

    def rms_norm(self, name: str, width: int) -> None:
        self.tensor(f"{name}.weight", width)

    def layer_norm(self, name: str, width: int) -> None:
        self.tensor(f"{name}.weight", width)
        self.tensor(f"{name}.bias", width)

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool = True) -> None:
        self._add(f"{name}.weight", Role("linear", (inputs, outputs)))
        if bias:
            self.tensor(f"{name}.bias", outputs)

    def column(self, name: str, inputs: int, outputs: int, fused: QKV | None = None) -> None:
        self._add(f"{name}.weight", Role("linear", (inputs, outputs), split_axis=1, fused=fused))
        self._add(f"{name}.bias", Role("plain", (outputs,), split_axis=0, fused=fused))

    def row(self, name: str, inputs: int, outputs: int) -> None:
        self._add(f"{name}.weight", Role("linear", (inputs, outputs), split_axis=0))
        self.tensor(f"{name}.bias", outputs)

    def blocks(self, width: int, norm: Callable[[str, int], None]) -> Iterator[str]:
        """Add each block's norms and attention, and give the prefix of its MLP."""
        heads = self.config.integer("num_heads")
        if width % heads:
            raise self.config.wrong("num_heads", f"a divisor of the tower's width, {width}")
        for index in range(self.config.integer("depth", most=MAX_LAYERS)):
            block = f"blocks.{index}"
            norm(f"{block}.norm1", width)
            norm(f"{block}.norm2", width)
            self.column(f"{block}.attn.qkv", width, 3 * width, QKV(heads, heads, width // heads))
            self.row(f"{block}.attn.proj", width, width)
            yield f"{block}.mlp"

    def _add(self, name: str, role: Role) -> None:
        self._layout.add(f"{self._root}.{name}", replace(role, tower=True))
