"""The plan of GLM-4.5-Air at size 8, against `import paddle`. Usage: python benchmarks/plan.py"""

import tempfile
from pathlib import Path

from measure import process_cost, show

import snapshot

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
MODEL = EXAMPLES / "models" / "glm-4.5-air"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rollout, trainer = Path(scratch, "rollout.json"), Path(scratch, "trainer.json")
        snapshot.capture_path(MODEL, "predict", 8).save(rollout)
        process_cost(EXAMPLES / "make_trainer.py", MODEL, trainer, repeats=1)
        paddle = process_cost("-W", "ignore", "-c", "import paddle", repeats=3)
        for form in ("text", "json"):
            cost = process_cost("-m", "snapshot", "plan", rollout, "--trainer", trainer, "--format", form, repeats=3)
            show(f"snapshot plan as {form}, time / import paddle", cost.seconds / paddle.seconds, at_most=1)


if __name__ == "__main__":
    main()
