"""What a sync must do to a trainer's tensors. Code tests a step's type; only reports use its words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from snapshot.core.manifest import Shape


@dataclass(frozen=True)
class Step:
    template: ClassVar[str]  # filled from the step's fields. An instruction puts its keys at `{keys}`, or at the end

    def __str__(self) -> str:
        return self.template.replace(" {keys}", "").format(**vars(self))

    def instruction(self, aside: str = "") -> str:
        """With `{keys}` left in it, for the report to fill."""
        words = self.template.format(keys="{keys}", **vars(self)) + aside
        return words if "{keys}" in self.template else f"{words}, for {{keys}}"


class Dequantize(Step):
    template = "multiply FP8 by its scales"


class MergeLora(Step):
    template = "merge LoRA adapters"


class StackExperts(Step):
    template = "stack experts"


class SelectExperts(Step):
    template = "give each rank its own experts"


@dataclass(frozen=True)
class Fuse(Step):
    parts: str
    template = "fuse {parts}"


@dataclass(frozen=True)
class RegroupQkv(Step):
    blocks: str
    template = "regroup qkv into {blocks}"


class ReplicateKvHeads(Step):
    template = "replicate KV heads"


class PadVocabulary(Step):
    template = "pad the vocabulary"


class PadWithZeros(Step):
    template = "pad {keys} with zeros"


@dataclass(frozen=True)
class Split(Step):
    count: int
    template = "split {keys} over {count} ranks"


@dataclass(frozen=True)
class SplitSections(Split):
    parts: str
    template = "split {parts} each over {count} ranks"


class Slice(Step):
    template = "give each rank its slice"


class Transpose(Step):
    template = "transpose {keys}"


class AddUnitAxis(Step):
    template = "add a unit axis"


class DropUnitAxis(Step):
    template = "drop a unit axis"


@dataclass(frozen=True)
class Divide(Step):
    count: int
    template = "divide {keys} by {count}"


@dataclass(frozen=True)
class Quantize(Step):
    method: str
    block: tuple[int, int] | None
    scale_key: str
    scale_shape: Shape
    scale_dtype: str
    arch: int  # the GPU architecture that wint8 and wint4 are packed for
    template = "quantize to {method}"


@dataclass(frozen=True)
class Cast(Step):
    source: str
    target: str
    template = "cast {source} to {target}"
