"""What a check finds, and how serious each rule is."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Level = Literal["error", "warning"]

LEVELS: dict[str, Level] = {
    "dangling-mapping": "warning",
    "unexpanded-stack": "warning",
    "unmapped-parameter": "error",
    "duplicate-source": "error",
    "expert-order": "error",
    "expert-gap": "error",
    "layer-mismatch": "error",
    "missing-in-trainer": "error",
    "shape-mismatch": "error",
    "unused-by-rollout": "warning",
    "dtype-mismatch": "warning",
    "never-sent": "error",
    "unknown-to-rollout": "error",
    "sent-mismatch": "error",
    "halves-swapped": "error",
    "qkv-order": "error",
    "experts-permuted": "error",
    "transposed": "error",
    "wrong-shard": "error",
    "values-differ": "error",
    "not-checked": "warning",
}


@dataclass(frozen=True)
class Finding:
    """One cause and every key that it touches. Reports fold the keys, so the message does not list them."""

    rule: str
    keys: tuple[str, ...]
    message: str
    ranks: tuple[int, ...] = ()  # empty when the finding is not about particular ranks

    @property
    def level(self) -> Level:
        return LEVELS[self.rule]


@dataclass
class Outcome:
    """What one stage of a check did."""

    findings: list[Finding] = field(default_factory=list)
    compared: int = 0  # tensors that were really compared, each key once
    conversions: dict[str, list[str]] = field(default_factory=dict)  # what a sync must do -> the keys that need it
    notices: list[str] = field(default_factory=list)
