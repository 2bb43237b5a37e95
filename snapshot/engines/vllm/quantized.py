"""The tensors that a quantized checkpoint stores in place of each matrix. A new format is a function and a row."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from snapshot.core.dtypes import FP8
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter

Config = Mapping[str, Any]
_FP4_GROUP = 32  # values that share one scale; two values share one byte


class Quantization(NamedTuple):
    """A config's `quantization_config`."""

    fields: Config
    model_config: Config  # that holds it
    text_only: bool  # it is in `text_config`, so a vision tower is not quantized

    @property
    def is_block_fp8(self) -> bool:
        return bool(self.fields["quant_method"] == "fp8" and self.model_config.get("expert_dtype") != "fp4")

    def stored(self, name: str, matrix: Parameter) -> dict[str, Parameter]:
        """What a checkpoint holds for the matrix of a linear or of experts."""
        kept = [*(self.fields.get("modules_to_not_convert") or ()), *(self.fields.get("ignored_layers") or ())]
        if any(f".{module}." in f".{name}" for module in kept):
            return {name: matrix}
        return _FORMATS[self.fields["quant_method"]].stored(name, matrix, self)


def quantization_of(config: Config) -> Quantization | None:
    """Raises for a format whose tensors are not known."""
    for holder in (config, config.get("text_config")):
        if isinstance(holder, Mapping) and (fields := holder.get("quantization_config")):
            method = fields.get("quant_method") if isinstance(fields, Mapping) else None
            if not (isinstance(method, str) and method in _FORMATS and _FORMATS[method].accepts(fields)):
                known = "; ".join(f"{name!r} {row.needs}".strip() for name, row in _FORMATS.items())
                raise SnapshotError(
                    f"the config's quantization_config (quant_method {method!r}) is not supported. The vllm engine "
                    f"builds unquantized models, and these methods: {known}"
                )
            return Quantization(fields, holder, holder is not config)
    return None


def _block_fp8(name: str, matrix: Parameter, quantization: Quantization) -> dict[str, Parameter]:
    """DeepSeek-V4's configs have an `expert_dtype`, and its checkpoints name their scales `.scale`."""
    *stack, height, width = matrix.shape or ()
    expert_dtype = quantization.model_config.get("expert_dtype")
    scale_name = f"{name.removesuffix('.weight')}.scale" if expert_dtype else f"{name}_scale_inv"
    scale_dtype = "float8_e8m0fnu" if expert_dtype == "fp4" else "float32"
    if expert_dtype == "fp4" and ".experts." in name:
        return {
            name: Parameter((*stack, height, width // 2), "int8"),
            scale_name: Parameter((*stack, height, width // _FP4_GROUP), scale_dtype),
        }
    rows, columns = quantization.fields["weight_block_size"]
    blocks = (*stack, math.ceil(height / rows), math.ceil(width / columns))
    return {name: Parameter(matrix.shape, FP8), scale_name: Parameter(blocks, scale_dtype)}


def _mxfp4(name: str, matrix: Parameter, _: Quantization) -> dict[str, Parameter]:
    """gpt-oss quantizes only its stacked experts, and stores them transposed."""
    if len(matrix.shape or ()) != 3:
        return {name: matrix}
    experts, inputs, outputs = matrix.shape or ()
    groups = (experts, outputs, inputs // _FP4_GROUP)
    return {
        f"{name}_blocks": Parameter((*groups, _FP4_GROUP // 2), "uint8"),
        f"{name}_scales": Parameter(groups, "uint8"),
    }


def _packed_integers(name: str, matrix: Parameter, quantization: Quantization) -> dict[str, Parameter]:
    module = name.removesuffix(".weight")
    for ignored in quantization.fields.get("ignore") or ():
        if re.match(ignored[3:], module) if ignored.startswith("re:") else f".{module}".endswith(f".{ignored}"):
            return {name: matrix}
    (group,) = quantization.fields["config_groups"].values()
    *stack, height, width = matrix.shape or ()
    words, scales = math.ceil(width * group["weights"]["num_bits"] / 32), width // group["weights"]["group_size"]
    return {
        f"{name}_packed": Parameter((*stack, height, words), "int32"),
        f"{name}_scale": Parameter((*stack, height, scales), matrix.dtype),
        f"{name}_shape": Parameter((2,), "int64"),
    }


def _is_packed_by_group(fields: Config) -> bool:
    groups = fields.get("config_groups")
    match list(groups.values()) if isinstance(groups, Mapping) else None:
        case [{"targets": ["Linear"], "weights": {"strategy": "group", "symmetric": True} as weights}]:
            return fields.get("format") == "pack-quantized" and weights.get("actorder") not in ("group", True)
    return False


class _Format(NamedTuple):
    stored: Callable[[str, Parameter, Quantization], dict[str, Parameter]]
    accepts: Callable[[Config], bool] = lambda _: True
    needs: str = ""  # what `accepts` asks for, in words


_FORMATS = {
    "fp8": _Format(_block_fp8, lambda fields: bool(fields.get("weight_block_size")), "with a weight_block_size"),
    "mxfp4": _Format(_mxfp4),
    "compressed-tensors": _Format(
        _packed_integers, _is_packed_by_group, "with one scheme for every Linear: pack-quantized, symmetric, by group"
    ),
}
