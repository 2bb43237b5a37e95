"""Which quantization FastDeploy would apply, and how a quantized weight is stored."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from snapshot.errors import SnapshotError
from snapshot.layouts.config import Config, shown
from snapshot.layouts.roles import Quantization, Role

_METHODS: tuple[Quantization, ...] = get_args(Quantization)


@dataclass(frozen=True)
class Scheme:
    linears: Quantization | None = None
    experts: Quantization | None = None
    block: tuple[int, int] = (128, 128)


def choose_scheme(config: Config, setting: Any, *, torch_format: bool, is_ernie: bool, notes: list[str]) -> Scheme:
    asked = _asked_for(setting)
    if config.get("quantization_config") is not None:
        scheme = _from_config(config.section("quantization_config"), torch_format)
        if asked not in (None, scheme.linears):
            notes.append(f"The setting quantization={asked} has no effect: quantization_config in config.json wins.")
        return scheme
    if asked == "wint4" and is_ernie:
        return Scheme(linears="wint8", experts="wint4")
    return Scheme(asked, asked)


def quantized(key: str, role: Role, method: Quantization, block: tuple[int, int]) -> dict[str, Role]:
    """The weight and its scale. With dynamic loading, both are created in their final form."""
    fp8 = method == "block_wise_fp8"
    scale_key = f"{key}_scale_inv" if fp8 else f"{key}_scale"
    stored = replace(role, transposed=True, quantization=method, block=block if fp8 else None)
    return {
        key: replace(stored, dtype="float8_e4m3fn" if fp8 else "int8", scale_key=scale_key),
        scale_key: replace(stored, kind="scale", dtype="float32" if fp8 else role.dtype, weight_key=key),
    }


def _asked_for(setting: Any) -> Quantization | None:
    name = setting
    if isinstance(name, str) and name.lstrip().startswith("{"):
        try:
            name = json.loads(name)
        except (ValueError, RecursionError):
            name = setting
    if isinstance(name, Mapping) and name.keys() == {"quantization"}:
        name = name["quantization"]
    if setting is None:
        return None
    for method in _METHODS:
        if name == method:
            return method
    raise SnapshotError(
        f"setting quantization is {shown(setting)}, but a layout can be predicted only for {', '.join(_METHODS)}, "
        "or without the setting"
    )


def _from_config(section: Config, torch_format: bool) -> Scheme:
    if torch_format:
        if section.get("quant_method") != "fp8":
            raise section.wrong("quant_method", '"fp8": no other is predicted for a Hugging Face checkpoint')
        return Scheme("block_wise_fp8", "block_wise_fp8", section.pair("weight_block_size"))
    method = _method(section, "quantization")
    return Scheme(method, method)


def _method(section: Config, name: str) -> Quantization:
    for method in _METHODS:
        if section.get(name) == method:
            return method
    raise section.wrong(name, f"one of {', '.join(_METHODS)}: no other is predicted")
