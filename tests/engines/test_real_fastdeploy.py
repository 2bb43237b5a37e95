"""The real FastDeploy against the prediction. Run `pytest -m fastdeploy` on a machine that has it, and its GPUs."""

import subprocess
import sys

import pytest

import snapshot
from snapshot.engines.registry import find_engine
from support import ROOT

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.skipif(find_engine("auto")[0] != "fastdeploy", reason="FastDeploy is not installed"),
]

MODELS = ROOT / "examples" / "models"
CASES = [
    *((folder.name, {}) for folder in sorted(MODELS.iterdir()) if folder.is_dir()),
    *(("qwen3-30b-a3b", {"quantization": name}) for name in ("wint8", "wint4", "block_wise_fp8")),
    ("ernie-4.5-21b-a3b", {"quantization": "wint4"}),
    ("ernie-4.5-21b-a3b", {"enable_expert_parallel": True}),
    ("ernie-4.5-vl-28b-a3b", {"quantization": "wint8", "trainer_degree": 8}),
    ("glm-4.5-air", {"enable_speculative_decoding": True}),
]


@pytest.fixture(scope="module")
def devices():
    """Counted in another process, so that this one holds no GPU."""
    program = "import paddle; print(paddle.device.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("model", "settings"), CASES, ids=str)
def test_the_real_layout_is_the_predicted_one(model, settings, size, devices):
    if size > max(devices, 1):
        pytest.skip(f"{size} ranks need {size} devices")
    settings = {**settings, "enable_mm": True} if "-vl-" in model else settings
    predicted = snapshot.capture_path(MODELS / model, "predict", size, **settings)
    real = snapshot.capture_path(MODELS / model, "fastdeploy", size, **settings)

    report = snapshot.diff(predicted, real)
    assert report.ok, f"{real.provenance.versions}\n{report}"
