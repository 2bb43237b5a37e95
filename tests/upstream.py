"""The baseline.txt files that FastDeploy's GPU CI recorded, all at tensor-parallel size 2.

Only their digests are kept. Each text is rebuilt from an example's dimensions, and must have the recorded digest.
"""

import hashlib
import re

import snapshot
from support import edited_example

VISION = {"enable_mm": True, "quantization": "wint8"}
# The example, the changes to its config, and the capture's settings.
RECIPES = {
    "glm-4.5-air": ("glm-4.5-air", {"num_hidden_layers": 2}, {}),
    "glm-4.5-air-mtp": ("glm-4.5-air", {"num_hidden_layers": 2}, {"enable_speculative_decoding": True}),
    "ernie-vl-after": ("ernie-4.5-vl-28b-a3b", {}, VISION),
    "ernie-vl-before": ("ernie-4.5-vl-28b-a3b", {}, VISION),
    "qwen3-vl-4b": ("qwen3-vl-4b", {}, VISION),
}
# SHA-256 of each file's sorted lines. The paths and commits are PaddlePaddle/FastDeploy's, under tests/.
DIGESTS = {
    # ci_use/GLM-45-AIR/baseline.txt at 28e4bc7
    "glm-4.5-air": "9079ce0237b176c67c9c6281bee6c475bf20d4c0233a10f646427b24db30b4ff",
    # ci_use/GLM-45-AIR/baseline_mtp.txt at 76eb06f
    "glm-4.5-air-mtp": "d47b1b38db203928fd83e515e4c82629c8ac0acdc9f34480a8dd91d4187dab53",
    # ci_use/EB_VL_Lite/baseline.txt at 4e3a188
    "ernie-vl-after": "f5fc97bd4436d3deff26fb2257400197eac2adb92f27ec0b83830559d8032328",
    # The same file at 1b071f2
    "ernie-vl-before": "67751f04bbef2f5078bfcb7eda05a80417eb936e1adea92d7f9ad474bee33525",
    # e2e/Qwen3VL_RL/baseline.txt at 76eb06f
    "qwen3-vl-4b": "3dda3d2b5f05126c1ad31615f44b630476436aa0273c2d1fd25c704d8fedac50",
}


def upstream_baseline(name, folder):
    """Writes the baseline into `folder`, and returns its path."""
    model, fields, settings = RECIPES[name]
    path = folder / f"{name}.txt"
    snapshot.capture_path(edited_example(model, folder / name, **fields), "predict", 2, **settings).save(path)
    lines = path.read_text().splitlines(keepends=True)
    if name == "ernie-vl-before":
        lines = sorted(older for line in lines for older in _with_a_bias_for_each_modality(line))
    digest = hashlib.sha256("".join(lines).encode()).hexdigest()
    assert digest == DIGESTS[name], f"the prediction no longer gives FastDeploy's baseline {name}"
    path.write_text("".join(lines[::-1] if name.startswith("ernie") else lines))  # ERNIE's files are not sorted
    return path


def _with_a_bias_for_each_modality(line):
    """The older model had one correction bias for text and one for images, whose experts end a layer earlier."""
    match = re.match(r"(ernie\.layers\.(\d+)\.mlp\.)(gate_correction_bias.*)", line, re.DOTALL)
    if not match:
        return [line]
    mlp, layer, rest = match.groups()
    modalities = ("text", "image") if int(layer) < 28 else ("text",)
    return [f"{mlp}{modality}_fused_moe.experts.{rest}" for modality in modalities]
