"""Guards a vLLM engine that runs in processes of its own. See docs/how-to/vllm-workers.md.

llm = vllm.LLM(model, tensor_parallel_size=2, worker_extension_cls="vllm_guard.ChecksumWorker")
...
answers = llm.collective_rpc("snapshot_checksums", args=(baseline,)) if rank == 0 else None
assert_engine_synced(answers, trainer, baseline, workers=2)
"""

import torch.distributed as dist

import snapshot


class ChecksumWorker:
    """vLLM mixes this class into each of its workers."""

    def snapshot_checksums(self, baseline: str, **options) -> dict:
        try:
            return snapshot.checksums(self.get_model(), baseline, side="rollout", **options)
        except Exception as error:
            # If a worker raises, vLLM leaves the later workers' answers unread, and takes them for the next call's.
            return {"error": f"{type(error).__name__}: {error}"}


def assert_engine_synced(answers: list | None, trainer, baseline: str, workers: int, **options):
    """Every rank of the trainer calls this. One passes the answers of all `workers`, and the others pass None."""
    if answers is not None and len(answers) != workers:
        # Checksums cannot show that a whole server is missing. An entry, unlike an exception, stops every rank.
        answers = [{"error": f"{len(answers)} of vLLM's workers answered, and {workers} were expected"}]
    return snapshot.assert_synced(answers, trainer, baseline, group=dist.group.WORLD, **options)
