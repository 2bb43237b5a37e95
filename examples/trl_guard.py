"""Guards a TRL trainer whose vLLM is colocated, which is TRL's default. See docs/how-to/trl.md.

trainer = GRPOTrainer(model, args=GRPOConfig(use_vllm=True), ...)
guard_generation(trainer.vllm_generation, baseline)
trainer.train()
"""

import torch.distributed as dist

import snapshot


def guard_generation(generation, baseline: str, **options) -> None:
    """Makes TRL's `VLLMGeneration` check vLLM's weights each time it is about to generate. Call it on every rank."""
    if generation.mode != "colocate":
        raise snapshot.SnapshotError("this guard needs vllm_mode='colocate'; for a server, see vllm_guard.py")
    llm, generate = generation.llm, generation.llm.generate

    def checked_generate(*args, **kwargs):
        rollout_model = llm.llm_engine.model_executor.driver_worker.get_model()
        snapshot.assert_synced(rollout_model, generation.model, baseline, group=dist.group.WORLD, **options)
        return generate(*args, **kwargs)

    # This is the last moment. In sleep mode, TRL's own `generate` first wakes the engine, and may sync again.
    llm.generate = checked_generate
