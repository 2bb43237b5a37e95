"""What a check finds, how serious each rule is, and one finding for all the keys that share a cause."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from snapshot.core.patterns import natural_key

Level = Literal["error", "warning"]


class Rule(NamedTuple):
    level: Level
    remedy: str  # what to do next; a report prints it under the rule's findings


RULES = {
    "dangling-mapping": Rule("warning", "Remove the entry from the name mapping, or correct its key."),
    "unexpanded-stack": Rule("warning", "Map the stacked tensor to a list of training names, one for each expert."),
    "unmapped-parameter": Rule("error", "Add the tensor to the model's get_name_mappings_to_training()."),
    "duplicate-source": Rule("error", "List each expert once, by its global id, in the name mapping."),
    "expert-order": Rule("error", "Sort the mapping's list by expert id, as numbers."),
    "expert-gap": Rule(
        "error", "List every expert in the mapping. Check the expert count, and trainer_degree for ERNIE-VL."
    ),
    "layer-mismatch": Rule("error", "Correct the layer index in the mapping. Check any pipeline offset."),
    "crossed-names": Rule("error", "Map each key to its own trainer tensor, on every rank."),
    "missing-on-rank": Rule("error", "Build the tensor on every rank, then capture the model again."),
    "config-mismatch": Rule("error", "Capture the baseline from the config of the model that is being trained."),
    "missing-in-trainer": Rule(
        "error",
        "Add the tensor to the trainer. If the trainer has it under another name, add the rename to `rewrites` in "
        "[tool.snapshot.trainer], or correct the model's name mapping if it has one.",
    ),
    "shape-mismatch": Rule(
        "error",
        "Build both models from the same config. If only the trainer's layout differs, describe it in "
        "[tool.snapshot.trainer].",
    ),
    "left-behind": Rule(
        "error",
        "Make the mapping and both configs agree. If the rollout model should not get this tensor, list it in "
        "[[tool.snapshot.known]].",
    ),
    "partly-filled": Rule("error", "Also send the projection, expert or scale that fills the rest of the tensor."),
    "rejected-by-loader": Rule(
        "error", "Send the tensor as the model's published checkpoint has it, with any LoRA adapter merged."
    ),
    "unused-by-rollout": Rule(
        "warning", "If this is expected, list the tensor in [[tool.snapshot.known]] to silence the warning."
    ),
    "dtype-mismatch": Rule("warning", "Cast to the rollout model's dtype when you send, unless the loader casts."),
    "unreadable-by-receiver": Rule(
        "error",
        "Write the files in a form that the receiver opens. `snapshot convert` writes safetensors for the model's "
        "folder.",
    ),
    "never-sent": Rule("error", "Send every key to every rank, including buffers, scales and a tied head."),
    "unknown-to-rollout": Rule("error", "Send under the rollout model's keys, which `snapshot show` lists."),
    "sent-mismatch": Rule(
        "error", "Send a contiguous tensor with the rank's shape and dtype, which `snapshot show` lists."
    ),
    "halves-swapped": Rule(
        "error", "Swap the two parts. FastDeploy expects gate and then up, even in a key called up_gate_proj."
    ),
    "qkv-order": Rule(
        "error",
        "Fuse each rank's parts in the order that `snapshot plan` shows. If the trainer's order was misread, set "
        "`qkv_order` in [tool.snapshot.trainer].",
    ),
    "experts-permuted": Rule("error", "Stack the experts in the order of the mapping's list."),
    "transposed": Rule(
        "error",
        "Transpose exactly where `snapshot plan` shows .T. If the trainer's layout was misread, set `orientation` in "
        "[tool.snapshot.trainer].",
    ),
    "wrong-shard": Rule("error", "Send each rank the slices that `snapshot plan` lists for it."),
    "values-differ": Rule(
        "error",
        "Compare your sync with `snapshot plan`: look for swapped ranks or fused parts, a missed transpose, cast or "
        "LoRA merge, and a tensor that is not sent. Check that both sides are from the same training step.",
    ),
    "stale": Rule("error", "Check that the sync runs before this call, and that nothing restores the old weights."),
    "not-checked": Rule(
        "warning",
        "Supply what is missing, if anything. For FastDeploy, declare an unknown layout in [[tool.snapshot.layout]].",
    ),
}
LEVELS = {name: rule.level for name, rule in RULES.items()}


@dataclass(frozen=True)
class Finding:
    """One problem, with every key that has it.

    Attributes:
        rule (str): The rule's id, such as "wrong-shard".
        level (str): "error" or "warning".
        keys (tuple[str, ...]): The rollout keys or, for a rule about the trainer's tensors, their names.
        message (str): What is wrong. It does not repeat the keys.
        ranks (tuple[int, ...]): The rollout ranks. It is empty if the problem is not about particular ranks.
    """

    rule: str
    keys: tuple[str, ...]
    message: str
    ranks: tuple[int, ...] = ()  # empty when the finding is not about particular ranks
    paste: tuple[str, ...] = ()  # lines to copy, such as TOML or a command, which no format wraps
    lenient: bool = False  # a warning, whatever its rule's level

    @property
    def level(self) -> Level:
        return "warning" if self.lenient else LEVELS[self.rule]


@dataclass
class Outcome:
    """What one stage of a check did."""

    findings: list[Finding] = field(default_factory=list)
    compared: int = 0  # tensors that were really compared, each key once
    conversions: dict[str, list[str]] = field(default_factory=dict)  # what a sync must do -> the keys that need it
    notices: list[str] = field(default_factory=list)
    partial: list[str] = field(default_factory=list)  # what was skipped, and `allow_partial` may excuse
    undecided: list[str] = field(default_factory=list)  # why it could not tell; nothing excuses that
    # The other side of its errors, which is shown if those are all declared.
    secondary: list[Finding] = field(default_factory=list)


class Causes:
    """Keys with the same message on the same ranks make one finding.

    One that holds on all of `rank_count` ranks names none. Without a count, each names its ranks.
    """

    def __init__(self, rank_count: int | None = None) -> None:
        self._rank_count = rank_count
        self._ranks: dict[tuple[str, str, str], set[int]] = {}

    def add(self, rule: str, message: str, key: str, ranks: Iterable[int] = ()) -> None:
        self._ranks.setdefault((rule, message, key), set()).update(ranks)

    def findings(self) -> list[Finding]:
        keys: dict[tuple[str, str, tuple[int, ...]], list[str]] = {}
        for (rule, message, key), ranks in self._ranks.items():
            named = () if len(ranks) == self._rank_count else tuple(sorted(ranks))
            keys.setdefault((rule, message, named), []).append(key)
        return [
            Finding(rule, tuple(sorted(group, key=natural_key)), message, ranks)
            for (rule, message, ranks), group in keys.items()
        ]
