"""Capturing full-size GLM-4.5-Air with vLLM against importing vLLM, and checking from its stored trace against
checking from a FastDeploy manifest. Run it with .venv-vllm's Python; without vLLM, only the check is timed.
"""

import sys
import tempfile
from pathlib import Path

from measure import process_cost, show

import snapshot
from snapshot.core.manifest import Manifest, Provenance, View
from snapshot.engines import vllm

ROOT = Path(__file__).resolve().parent.parent
REPEATS = int(sys.argv[1]) if len(sys.argv) > 1 else 3

# vLLM imports lazily, so this is what it takes to reach its engine's arguments and a model class.
IMPORT = f"""
import os
os.environ.update({vllm.building.ENVIRONMENT})
import vllm.engine.arg_utils, vllm.model_executor.models.glm4_moe
os._exit(0)
"""

# The command kills its worker, whose peak memory is then not counted. So the worker's part is run on its own.
RANKS = """
import sys, time
from snapshot.engines import vllm
from snapshot.engines.registry import Request
from snapshot.workflows.capture import make_recipe
from pathlib import Path
folder = Path(sys.argv[1])
recipe = make_recipe(folder, dict(tensor_parallel_size=2))
vllm.capture(Request("vllm", recipe, folder, 600, time.monotonic() + 600, False))
"""


def capturing(scratch):
    model = ROOT / "examples" / "models" / "glm-4.5-air"
    options = ("--engine", "vllm", "--tensor_parallel_size", 2, "-o", scratch / "glm.json")
    largest = process_cost("-c", RANKS, model, repeats=1).megabytes  # it compiles the bytecode too
    importing = process_cost("-c", IMPORT, repeats=REPEATS).seconds
    seconds = process_cost("-m", "snapshot", "capture", "--model_path", model, *options, repeats=REPEATS).seconds
    print(f"importing vLLM takes {importing:.1f} s, and the capture {seconds:.1f} s")
    show("capturing GLM-4.5-Air at size 2 / importing vLLM", seconds / importing, at_most=2.5)
    show("peak memory of a rank, GB", largest / 1024, at_most=1.5)


def checking(scratch):
    """Both against the same Hugging Face headers."""
    traced, predicted = (ROOT / "baselines" / name / "manifest.json" for name in ("vllm-glm-4.5-air", "glm-4.5-air"))
    fed = snapshot.load(traced).traces[0].fed
    Manifest([View(fed, {})], ["shapes"], Provenance("checkpoint")).save(trainer := scratch / "trainer.json")
    options = ("--trainer", trainer, "--trainer_format", "huggingface")
    ours, theirs = (
        process_cost("-m", "snapshot", "check", source, *options, repeats=REPEATS).seconds
        for source in (traced, predicted)
    )
    print(f"checking takes {ours:.2f} s from the trace, and {theirs:.2f} s from FastDeploy's manifest")
    show("checking from the trace / from FastDeploy's manifest", ours / theirs, at_most=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        checking(Path(folder))
        if obstacle := vllm.why_unavailable():
            print(f"not timed: the capture. {obstacle}")
        else:
            capturing(Path(folder))
