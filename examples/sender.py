"""A sender for any model: the plan says what goes where, so the loop knows nothing of heads, halves or experts.

    python examples/sender.py ROLLOUT_MANIFEST TRAINER.safetensors OUTPUT_FOLDER

It is for a rollout model that is not quantized. For one that is, `plan.apply` also makes the codes and scales.
"""

import sys
from pathlib import Path

import paddle

import snapshot


def send(plan, trainer, rollout, rank):
    """Fills `rollout`, one rank's tensors by key, from the trainer's whole tensors. Padding must be zero already."""
    for copy in plan.copies(rank):
        part = trainer[copy.name][tuple(slice(*side) for side in copy.source)]
        part = (part.mT if copy.transpose else part).astype("float32") * (copy.scale or 1)
        part = part.reshape([stop - start for start, stop in copy.target]).astype(rollout[copy.key].dtype)
        rollout[copy.key][tuple(slice(*side) for side in copy.target)] = part


def main(manifest_path, trainer_path, output):
    manifest, trainer = snapshot.load(manifest_path), paddle.load(str(trainer_path), safetensors=True)
    if any("int8" in one.dtype or "float8" in one.dtype for one in manifest.parameters.values()):
        sys.exit("the rollout model is quantized: use plan.apply or `snapshot convert`")
    plan = snapshot.plan(manifest, trainer)
    Path(output).mkdir(parents=True, exist_ok=True)
    for rank in range(len(manifest.views)):
        rollout = {key: paddle.zeros(one.shape, one.dtype) for key, one in manifest.rank(rank).parameters.items()}
        send(plan, trainer, rollout, rank)
        paddle.save(rollout, f"{output}/model_state.tp{rank}.{rank}.pdparams", safetensors=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
