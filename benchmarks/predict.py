"""Predicting the largest config, against `import paddle`. Usage: python benchmarks/predict.py [MODEL_FOLDER]"""

import sys
import tempfile
from pathlib import Path

from measure import process_cost, show

LARGEST = Path(__file__).resolve().parent.parent / "examples" / "models" / "qwen3-235b-a22b-fp8"
LIBRARY = "import sys, snapshot; snapshot.capture_path(sys.argv[1], 'predict', 8)"


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else LARGEST
    paddle = process_cost("-W", "ignore", "-c", "import paddle")
    with tempfile.TemporaryDirectory() as scratch:
        options = ("--engine", "predict", "--tensor_parallel_size", 8, "-o", Path(scratch, "manifest.json"))
        costs = {
            "snapshot capture": process_cost("-m", "snapshot", "capture", "--model_path", model, *options),
            "snapshot.capture_path": process_cost("-c", LIBRARY, model),
        }
    for name, cost in costs.items():
        show(f"{name}, time / import paddle", cost.seconds / paddle.seconds, at_most=0.25)
        show(f"{name}, peak MB", cost.megabytes, at_most=100)


if __name__ == "__main__":
    main()
