"""`plan` against `check` for a trainer of 700,000 tensors: GLM-4.5-Air at size 8, with 5,184 experts in each layer.

`python benchmarks/plan_many.py 512` has that many experts. Both commands translate Hugging Face's names.
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import call_seconds, process_cost, show

import snapshot

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def main(experts: str = "5184") -> None:
    config = json.loads((EXAMPLES / "models" / "glm-4.5-air" / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        rollout, trainer = Path(scratch, "rollout.json"), Path(scratch, "trainer.json")
        Path(scratch, "config.json").write_text(json.dumps(config | {"n_routed_experts": int(experts)}))
        snapshot.capture_path(scratch, "predict", 8).save(rollout)
        process_cost(EXAMPLES / "make_trainer.py", scratch, trainer, repeats=1)
        arguments = rollout, "--trainer", trainer, "--trainer_format", "auto"
        check, plan = (process_cost("-m", "snapshot", command, *arguments, repeats=3) for command in ("check", "plan"))
        sides = snapshot.load(rollout), snapshot.load(trainer)
    print(f"{len(sides[1].parameters):,} tensors: check takes {check.seconds:.1f} s and {check.megabytes:.0f} MB")
    show("snapshot plan / snapshot check, whole processes", plan.seconds / check.seconds, at_most=1)
    checking = call_seconds(lambda: snapshot.check(*sides, trainer_format="auto"))
    show("the same in the library", call_seconds(lambda: snapshot.plan(*sides)) / checking, at_most=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
