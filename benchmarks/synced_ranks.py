"""`assert_synced` on one of 256 ranks, for a model of 70,000 tensors: the time and memory that grow with their number.

Each rank holds one expert of every layer and all other tensors, of the trainer and of the rollout model alike. The
tensors are tiny. Only rank 0 runs: what the others would send it is made beforehand, and is not timed.
"""

import json
import pickle
import runpy
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from glm import CONFIG
from measure import megabytes, show

import snapshot
from snapshot.verify.checksums import TrainerChecksums, rollout_checksums, trainer_share
from snapshot.weights.collectives import Collectives
from snapshot.weights.live import local_weights
from snapshot.workflows import synced

RANKS, SIZE = 256, 8
SMALL = {"hidden_size": 16, "head_dim": 4, "num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 64}
SMALL |= {"intermediate_size": 16, "moe_intermediate_size": 16, "n_routed_experts": RANKS, "num_hidden_layers": 92}


class OtherRanks(Collectives):
    """All experts have the same values, so another rank's post is rank 0's with other names and numbers."""

    rank, size = 0, RANKS
    new_bucket = all_to_all = None

    def __init__(self, rollouts: list[dict]) -> None:
        self.rollouts, self.untimed, self.sums = rollouts, 0.0, None

    def all_gather_object(self, post: bytes) -> list[bytes]:
        start, value = time.perf_counter(), pickle.loads(post) if post else None
        posts = [post] * RANKS
        if isinstance(value, tuple) and isinstance(value[0], synced._Layouts):
            posts = [post, *(pickle.dumps((self._layouts(value[0], rank), {})) for rank in range(1, RANKS))]
        elif isinstance(value, tuple) and isinstance(value[0], TrainerChecksums):
            posts = self.sums = self.sums or list(map(pickle.dumps, self._checksums(value[0])))
        self.untimed += time.perf_counter() - start
        return posts

    def _layouts(self, own: synced._Layouts, rank: int) -> synced._Layouts:
        tensors = {name.replace(".experts.0.", f".experts.{rank}."): meta for name, meta in own.trainer.tensors.items()}
        model = own.rollouts[0]._replace(places={"the list": [(rank, RANKS)]})
        return own._replace(trainer=replace(own.trainer, tensors=tensors), rollouts=[model])

    def _checksums(self, own: TrainerChecksums):
        [(_, prepared)] = synced._prepared._kept[0, RANKS].values()
        plan, parts = prepared.verification.plan, prepared.verification.parts
        stride = trainer_share(plan, parts, 1).parts - own.parts
        of_shards = [rollout_checksums(parts, local_weights(one, ""), n, n, ()) for n, one in enumerate(self.rollouts)]
        for rank in range(RANKS):
            rollout = of_shards[rank % SIZE]._replace(rank=rank, process=rank)
            yield own._replace(process=rank, parts=own.parts + rank * stride), [rollout]


def main() -> None:
    config = CONFIG | SMALL
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        spread = {"enable_expert_parallel": True, "data_parallel_size": RANKS // SIZE}
        baseline = snapshot.capture_path(folder, "predict", SIZE, **spread)
    headers = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "make_trainer.py"))["headers"](config)
    values = {shape: np.random.default_rng(0).standard_normal(shape, np.float32) for shape, _ in set(headers.values())}
    whole = {name: values[shape][...] for name, (shape, _) in headers.items()}
    plan = snapshot.plan(baseline, whole)
    others = OtherRanks([dict(plan.apply(whole, rank)) for rank in range(SIZE)])
    trainer = {name: array for name, array in whole.items() if ".experts." not in name or ".experts.0." in name}
    del plan, whole

    def call() -> float:
        start, others.untimed = time.perf_counter(), 0.0
        snapshot.assert_synced([others.rollouts[0], *[None] * (RANKS - 1)], trainer, baseline, others)
        return time.perf_counter() - start - others.untimed

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    print(f"{len(headers):,} tensors on {RANKS} ranks")
    show("the first call, s", call(), at_most=10)
    show("its extra memory, with what the other ranks send, MB", megabytes("VmHWM") - before, at_most=500)
    show("a later call, s", min(call() for _ in range(3)), at_most=1)


if __name__ == "__main__":
    main()
