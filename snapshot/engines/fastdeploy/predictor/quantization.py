"""Which quantization FastDeploy would apply, and how a quantized weight is stored."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, get_args

from snapshot.core.errors import SnapshotError
from snapshot.core.specs import ParameterSpec, Quantization
from snapshot.engines.fastdeploy.predictor.config import Config, is_torch_format, shown

_METHODS: tuple[Quantization, ...] = get_args(Quantization)
_FP8: Quantization = "block_wise_fp8"
_NOT_MODELLED = ("kv_cache_quant_type", "modules_to_quant")


@dataclass(frozen=True)
class Scheme:
    linears: Quantization | None = None
    experts: Quantization | None = None
    block: tuple[int, int] = (128, 128)
    spared: frozenset[str] = frozenset()  # modules, or globs, whose linears stay unquantized

    def method_for(self, path: list[str], spec: ParameterSpec) -> Quantization | None:
        """`path` is the name that FastDeploy gives the layer, which is not always its key."""
        if spec.experts is not None:
            return self.experts
        if spec.kind == "router" or self.linears is None or self._spares(path):
            return None
        return self.linears

    def store(self, key: str, spec: ParameterSpec, method: Quantization) -> dict[str, ParameterSpec]:
        """The weight and its scale. With dynamic loading, both are created in their final form."""
        fp8 = method == _FP8
        scale_key = f"{key}_scale_inv" if fp8 else f"{key}_scale"
        stored = replace(spec, transposed=True, quantization=method, block=self.block if fp8 else None)
        return {
            key: replace(stored, dtype="float8_e4m3fn" if fp8 else "int8", scale_key=scale_key),
            scale_key: replace(stored, kind="scale", dtype="float32" if fp8 else spec.dtype, weight_key=key),
        }

    @cached_property
    def _globs(self) -> list[str]:
        return [name for name in self.spared if any(mark in name for mark in "*?[")]

    def _spares(self, path: list[str]) -> bool:
        modules = [".".join(path[:end]) for end in range(1, len(path) + 1)]
        return not self.spared.isdisjoint(modules) or any(
            fnmatchcase(module, glob) for glob in self._globs for module in modules
        )


def choose_scheme(config: Config, setting: Any, wint4_experts_only: bool, notes: list[str]) -> Scheme:
    if config.get("quantization_config") is None:
        return Scheme() if setting is None else _from_setting(setting, wint4_experts_only)
    if setting is not None:
        _from_setting(setting, wint4_experts_only)  # a slip is refused even where it would have no effect
        notes.append("The quantization setting has no effect: FastDeploy takes quantization_config from config.json.")
    section = config.section("quantization_config")
    scheme = _from_hugging_face(section) if is_torch_format(config) else _from_table(section)
    if not section.get("modules_to_not_convert"):
        return scheme
    return replace(scheme, spared=section.read("modules_to_not_convert", frozenset[str], "a list of names"))


def _from_setting(setting: Any, wint4_experts_only: bool) -> Scheme:
    """The setting is a method's name, or a table like Paddle's quantization_config, which may be JSON text."""
    if isinstance(setting, str) and setting.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            setting = json.loads(setting)
    if isinstance(setting, Mapping):
        scheme = _from_table(Config(setting, source="setting quantization"))
    elif setting in _METHODS:
        scheme = Scheme(setting, setting)
    else:
        raise SnapshotError(
            f"setting quantization is {shown(setting)}, but a layout can be predicted only for {', '.join(_METHODS)}, "
            "or without the setting"
        )
    plain_wint4 = (setting["quantization"] if isinstance(setting, Mapping) else setting) == "wint4"
    return replace(scheme, linears="wint8") if wint4_experts_only and plain_wint4 else scheme


def _from_hugging_face(section: Config) -> Scheme:
    if section.get("quant_method") != "fp8":
        raise section.wrong("quant_method", '"fp8": no other is predicted for a Hugging Face checkpoint')
    return Scheme(_FP8, _FP8, section.pair("weight_block_size"))


def _from_table(table: Config) -> Scheme:
    for name in _NOT_MODELLED:
        if table.get(name):
            raise table.error(name, "leads to a layout that is not predicted")
    if table.get("quantization") != "mix_quant":
        method = _method(table, "quantization")
        if method == _FP8 and "weight_block_size" in table:
            return Scheme(method, method, table.pair("weight_block_size"))
        return Scheme(method, method)
    if table.get("image_moe_quant_type") not in (None, table.get("moe_quant_type")):
        raise table.wrong("image_moe_quant_type", 'the same as "moe_quant_type": no other is predicted')
    linears, experts = (
        None if table.get(name) is None else _method(table, name) for name in ("dense_quant_type", "moe_quant_type")
    )
    return Scheme(linears, experts)


def _method(table: Config, name: str) -> Any:
    return table.read(name, Quantization, f"one of {', '.join(_METHODS)}: no other is predicted")
