"""An RL job's weight loop on a tiny real model: train a step, sync by the plan, assert. It needs PaddleFormers.

    python examples/trainer.py                 # every step is synced, and proven to be
    python examples/trainer.py --skip_sync 2   # stops at step 2, with the report
    python examples/trainer.py --sample 0.01   # compares one row in a hundred

For data-parallel replicas, put `-m paddle.distributed.launch --nproc_per_node 2` after `python`.
"""

import argparse
from pathlib import Path

import paddle
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

import snapshot

MODEL = Path(__file__).resolve().parent / "tiny-moe"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--sample", type=float, help="the share of each copy's rows to compare")
    parser.add_argument("--skip_sync", type=int, metavar="STEP", help="leave the rollout model stale at this step")
    arguments = parser.parse_args()

    group = paddle.distributed.init_parallel_env() if paddle.distributed.get_world_size() > 1 else None
    paddle.seed(0)  # replicas start alike and see the same batch, so this loop need not average their gradients
    config = AutoConfig.from_pretrained(str(MODEL), fuse_attention_qkv=True, fuse_attention_ffn=True)
    trainer = AutoModelForCausalLM.from_config(config, dtype="float32")
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=trainer.parameters())
    tokens = paddle.randint(0, config.vocab_size, [2, 17])

    # A real job has FastDeploy's RolloutModel, and a baseline captured from it. Here they are the predicted layout
    # and a dict of its bfloat16 tensors.
    baseline = snapshot.capture_path(MODEL, engine="predict")
    rollout = {key: paddle.zeros(one.shape, one.dtype) for key, one in baseline.parameters.items()}
    plan = snapshot.plan(baseline, trainer, group)

    for step in range(1, arguments.steps + 1):
        loss = trainer(input_ids=tokens[:, :-1], labels=tokens[:, 1:])[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

        if step != arguments.skip_sync:
            plan.load(rollout, trainer, rank=0, group=group)

        # Every rank passes or every rank raises, so none is left waiting in the next step's collectives.
        snapshot.assert_synced(rollout, trainer, baseline, group=group, sample=arguments.sample)
        print(f"step {step}: loss {float(loss):.4f}, synced")


if __name__ == "__main__":
    main()
