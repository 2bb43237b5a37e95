"""The constants of FastDeploy's quantization methods, which planning, sending and verifying share."""

from __future__ import annotations

FP8_LARGEST = 448.0

BITS = {"wint8": 8, "wint4": 4}
ARCHS = (75, 80, 86, 89, 90)  # the GPUs that share one packing
TILE_INPUTS = 64
_TILE_OUTPUTS = 16


def why_not_packed(method: str, outputs: int, inputs: int, arch: int) -> str | None:
    """Why a wint8 or wint4 matrix has no packing that is known, if so."""
    if arch not in ARCHS:
        return f"the packing of {method} is known for arch {', '.join(map(str, ARCHS))}, but not for {arch}"
    # Paddle asks only for a multiple of 16 inputs. But its CPU and GPU kernels both step by whole tiles, so a short
    # tile overwrites the next outputs' codes, and the last goes past the end of the buffer.
    if inputs % TILE_INPUTS or outputs % _TILE_OUTPUTS or not inputs * outputs:
        return (
            f"{method} is packed in tiles of {TILE_INPUTS} inputs and {_TILE_OUTPUTS} outputs, but a rank's matrix "
            f"has {inputs} inputs and {outputs} outputs. Paddle cannot pack that without losing values, in FastDeploy "
            "either: choose another tensor-parallel size, or leave the layer unquantized"
        )
    return None
