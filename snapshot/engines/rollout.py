"""The one way in for a live rollout model: its tensors under a baseline's keys, and in its loader's layout."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.weights.live import weights_of
from snapshot.weights.tensor import Tensor

RELOAD = (
    "Sync with plan.load, or call load_weights between vLLM's initialize_layerwise_reload and "
    "finalize_layerwise_reload, which post-process again"
)
_REQUANTIZED = (
    "DeepGEMM has quantized the tensor again, which only assert_synced with both live models can follow. Start the "
    "engine with VLLM_USE_DEEP_GEMM_E8M0=0, and it keeps the trainer's bytes"
)
_GIVE_THE_MODEL = "give vLLM's model itself, not its state dict"


class Invariant(NamedTuple):
    """Something that the engine's post-processing makes true, and that a sync in place can undo."""

    key: str
    fault: str  # what is wrong when it does not hold
    holds: Callable[[], bool]
    restore: Callable[[], object]


class KernelFacts(NamedTuple):
    """What a live model shows by itself. It is plain data, so that it can travel and be compared."""

    faults: tuple[tuple[str, str], ...] = ()  # a key, and what is wrong with it
    unknown: tuple[tuple[str, str], ...] = ()  # a key or a layer, and why nothing can be said of it
    requantized: tuple[tuple[str, tuple[int, int]], ...] = ()  # a key that is quantized anew, and its block
    notices: tuple[str, ...] = ()

    def add_to(self, outcome: Outcome, causes: Causes, rank: int) -> None:
        for key, fault in self.faults:
            causes.add("values-differ", f"{fault}. {RELOAD}", key, [rank])
        outcome.undecided += [why for why in _why_unchecked(dict(self.unknown)) if why not in outcome.undecided]
        outcome.notices += [notice for notice in self.notices if notice not in outcome.notices]


@dataclass
class LiveRollout:
    tensors: dict[str, Tensor]
    unknown: dict[str, str] = field(default_factory=dict)  # their tensors are not among `tensors`
    invariants: list[Invariant] = field(default_factory=list)  # in the order in which to restore them
    requantized: dict[str, tuple[int, int]] = field(default_factory=dict)
    clamped: dict[str, Callable[[], str | None]] = field(default_factory=dict)  # why a key cannot be compared, if so
    padded: dict[str, tuple[int, int]] = field(default_factory=dict)  # the rows of gate, without padding and with
    notices: list[str] = field(default_factory=list)
    unprocessed: list[str] = field(default_factory=list)  # layers that post-processing has yet to rearrange

    @property
    def weights(self) -> dict[str, Tensor]:
        """A rollout rank's tensors are its own shards, also where they are distributed tensors."""
        return {key: tensor.local for key, tensor in self.tensors.items()}

    def inspect(self) -> KernelFacts:
        """Checks the invariants on the device, of which one boolean each leaves it."""
        faults: list[tuple[str, str]] = []
        if (self.invariants or self.clamped) and all(tensor.has_values for tensor in self.tensors.values()):
            faults = [(key, fault) for key, fault, holds, _ in self.invariants if not holds()]
            for key, why_not in self.clamped.items():
                if key in self.tensors and (reason := why_not()):
                    self.give_up(key, reason)
        notices = tuple(dict.fromkeys(self.notices))
        return KernelFacts(tuple(faults), tuple(self.unknown.items()), tuple(self.requantized.items()), notices)

    def give_up(self, key: str, reason: str) -> None:
        self.tensors.pop(key, None)
        self.unknown[key] = reason

    def give_up_on_requantized(self) -> None:
        for key in self.requantized:
            self.give_up(key, _REQUANTIZED)
            self.give_up(f"{key}_scale_inv", _REQUANTIZED)
        self.requantized = {}

    def require_known(self, consequence: str) -> None:
        if self.unknown:
            raise SnapshotError(f"{consequence}: {'; '.join(_why_unchecked(self.unknown))}")

    def require_loadable(self) -> None:
        self.require_known("nothing was written")
        if self.unprocessed:
            raise SnapshotError(
                f"nothing was written: vLLM has not post-processed {self.unprocessed[0]} yet, and would then "
                "rearrange it a second time. Call process_weights_after_loading first"
            )

    def post_process(self) -> None:
        """After every tensor was written."""
        for invariant in self.invariants:
            invariant.restore()


def open_rollout(model: Any, whose: str = "the rollout model") -> LiveRollout:
    """`model` is anything with `state_dict()`, or a mapping. It reads no values."""
    tensors = weights_of(model, whose)
    rollout = LiveRollout(tensors)
    # vLLM's enable_lora wraps layers, and keeps the adapters out of the state dict. A peft model has them in it.
    if any(".base_layer." in key for key in tensors) and not any("lora_" in key for key in tensors):
        unwrapped = {without_lora(key): tensor for key, tensor in tensors.items()}
        if all(unwrapped[without_lora(key)].identity == tensor.identity for key, tensor in tensors.items()):
            notice = "the engine has LoRA layers: their base weights were compared, and its adapters were not"
            rollout = LiveRollout(unwrapped, notices=[notice])
    if is_vllm_model(model):
        from snapshot.engines.vllm.running import add_layers  # it imports torch, as the model has

        add_layers(rollout, model)
    elif isinstance(model, Mapping):
        _give_up_on_engines_tensors(rollout)
    return rollout


def without_lora(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "base_layer")


def is_vllm_model(model: Any) -> bool:
    if "vllm" not in sys.modules or not hasattr(model, "named_modules"):
        return False
    return any(type(module).__module__.startswith("vllm.") for _, module in model.named_modules())


def _give_up_on_engines_tensors(rollout: LiveRollout) -> None:
    """Of a state dict that seems to be a running vLLM engine's, and not a sender's. Only its layers know the rest."""
    for key, tensor in list(rollout.tensors.items()):
        if tensor.framework != "torch":
            continue
        is_fp8 = tensor.dtype.startswith("float8")
        if key.endswith((".W_UV", ".W_UK_T")):
            rollout.give_up(key, f"it is derived by vLLM's MLA layer; {_GIVE_THE_MODEL}")
        elif (is_fp8 or key.endswith(".w13_weight")) and not tensor.local.on_host:
            for name in filter(rollout.tensors.__contains__, (key, f"{key}_scale_inv")):
                rollout.give_up(name, f"its layout depends on the kernel; {_GIVE_THE_MODEL}")
        elif is_fp8 and key.endswith(".mla_attn.kv_b_proj.weight"):
            reason = f"in FP8, vLLM's MLA computes with copies of it, which may be stale; {_GIVE_THE_MODEL}"
            rollout.give_up(key, reason)


def _why_unchecked(unknown: dict[str, str]) -> list[str]:
    firsts = {reason: key for key, reason in reversed(unknown.items())}
    return [f"{key} and similar tensors cannot be checked: {reason}" for reason, key in firsts.items()]
