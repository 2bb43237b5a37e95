"""Refuses every way of tuning but plain LoRA, by its name, so that a frozen base never stands for the trained model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any

from snapshot.core.errors import SnapshotError

STACKS = ("gate_up_proj", "down_proj")  # the parameters of transformers' stacked experts
_MARKS = {
    r"\.lora_magnitude_vector\b": "DoRA",
    r"\.lora_AB$": "MoSLoRA",
    r"\.lora_E\b": "AdaLoRA",
    r"\.lora_B\.([^.]+\.)?bias$": "LoRA with a bias",
    r"(^|\.)(prefix|prompt)_encoder\.": "prefix or prompt tuning",
    r"\.(ia3_l|hada_\w+|lokr_\w+|vera_\w+|oft_\w+|trainable_tokens_delta)\b": "an adapter other than LoRA",
}
_ANY_MARK = re.compile("|".join(_MARKS))
_PLAIN_IN_WRAPPER = re.compile(r"base_layer$|lora_(embedding_)?[AB]$|weight|bias")

# In either library's config, and on Paddle's layers: what must be off.
_SWITCHES = (
    *("pissa", "loraga", "use_mora", "lora_use_mixer", "do_qat"),
    *("use_dora", "use_qalora", "fan_in_fan_out", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "arrow_config", "use_bdlora", "kasa_config", "velora_config", "monteclora_config"),
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")
_SETTLED_STACKS = (0, 19, 1)  # before this version, peft could take a stack's outputs for its inputs


def not_modelled(what: str, where: str) -> SnapshotError:
    return SnapshotError(
        f"the trainer uses {what} ({where}), and only plain LoRA can be merged here. "
        "Merge it with its own library, and give the merged weights"
    )


def require_plain_tensors(names: Collection[str]) -> None:
    """Each of peft's tuners keeps its tensors beside the `base_layer` of the module that it wraps."""
    wrappers = {name.partition(".base_layer.")[0] for name in names if ".base_layer." in name}
    for name in names:
        if _ANY_MARK.search(name):
            raise not_modelled(next(what for mark, what in _MARKS.items() if re.search(mark, name)), name)
        module = name
        while wrappers and module:
            module, _, attribute = module.rpartition(".")
            if module in wrappers and not _PLAIN_IN_WRAPPER.match(attribute):
                raise not_modelled(f"the tuner that has a {attribute}", name)


def require_plain_settings(setting: Callable[[str], Any], where: str) -> None:
    """`setting` reads a config, or one of Paddle's LoRA layers."""
    if (kind := setting("peft_type")) not in (None, "LORA"):
        raise not_modelled(str(getattr(kind, "value", kind)), where)
    for switch in _SWITCHES:
        if setting(switch):
            raise not_modelled(switch, where)
    if (start := setting("init_lora_weights")) not in _PLAIN_STARTS:
        raise not_modelled(f"init_lora_weights = {start!r}, which may change the base weights", where)
    parameters = {str(target).rpartition(".")[2] for target in listed(setting("target_parameters"))} - {"weight"}
    if others := parameters.difference(STACKS):
        raise not_modelled(f"LoRA on the parameter {min(others)}", where)
    # With adapters on both stacks the shapes show the mistake, since at most one of the two is square.
    if len(parameters) == 1 and peft_version(setting) < _SETTLED_STACKS:
        raise not_modelled(f"LoRA on the experts' {min(parameters)} alone, from a peft before 0.19.1", where)


def peft_version(setting: Callable[[str], Any]) -> tuple[int, ...]:
    """Empty for a peft that is too old to record it."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", str(setting("peft_version")))))


def listed(value: Any) -> list[Any]:
    """A setting that may have one value, several, or none."""
    return list(value) if isinstance(value, list | set | tuple) else [] if value is None else [value]
