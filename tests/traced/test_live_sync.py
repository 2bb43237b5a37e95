"""A live transformers trainer, synced through the loader of live vLLM ranks."""

import pytest
from traced import tiny_configs as tiny
from traced.real_load import as_numpy, on_live_ranks

import snapshot
from snapshot.core.manifest import Parameter
from support import keys_by_rule


def live_trainer(config, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny.model_folder(folder, config))).to(
        torch.bfloat16
    )


def all_ranks():
    from vllm.distributed import get_world_group

    return get_world_group().cpu_group


def verdict(model, trainer, baseline):
    try:
        return keys_by_rule(snapshot.assert_synced(model, trainer, baseline, group=all_ranks()))
    except AssertionError as error:
        return keys_by_rule(error.report)


def test_stacked_experts_with_one_that_is_stale_on_one_rank(trace, tmp_path):
    trainer = live_trainer(tiny.QWEN3_MOE, tmp_path)
    fed = {name: Parameter(one.shape, one.dtype) for name, one in snapshot.capture(trainer).parameters.items()}
    baseline = trace(tiny.QWEN3_MOE, fed, enable_expert_parallel=True)
    key = max(key for key in baseline.mapping if key.endswith("w2_weight"))

    def sync(model, rank):
        model.load_weights(trainer.state_dict().items())
        right = verdict(model, trainer, baseline)
        model.state_dict()[key][0, 0, 0] += rank
        return right, verdict(model, trainer, baseline)

    assert on_live_ranks(baseline.recipe, sync) == [({}, {"values-differ": {key}})] * 2


MIXTRAL = tiny.QWEN3 | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 4}


@pytest.mark.parametrize(
    ("config", "settings"),
    [(tiny.QWEN3_MOE, {}), (tiny.ERNIE, {"enable_expert_parallel": True}), (MIXTRAL, {})],
    ids=["qwen3", "ernie", "mixtral"],
)
def test_a_live_moe_trainer_against_the_trace_of_its_saved_names(trace, tmp_path, config, settings):
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    trainer, baseline = live_trainer(config, tmp_path), trace(config, **settings)
    key = max(key for key in baseline.mapping if key.endswith("w13_weight"))
    assert snapshot.check(baseline, trainer).ok
    assert not snapshot.check(baseline, sent=trainer.state_dict(), strategy="load_weights").ok
    plan = snapshot.plan(baseline, trainer)

    def sync(model, rank):
        plan.load(model, trainer, rank)
        ours = {key: as_numpy(tensor).tobytes() for key, tensor in model.state_dict().items()}
        model.load_weights(revert_weight_conversion(trainer, trainer.state_dict()).items())
        assert ours == {key: as_numpy(tensor).tobytes() for key, tensor in model.state_dict().items()}
        assert dict(plan.apply(trainer, rank))[key].tobytes() == ours[key]
        right = verdict(model, trainer, baseline)
        experts = model.state_dict()[key]
        experts.copy_(torch.cat(experts.chunk(2, 1)[::-1], 1))
        return right, verdict(model, trainer, baseline)

    assert on_live_ranks(baseline.recipe, sync) == [({}, {"halves-swapped": {key}})] * 2

    name = max(name for name in trainer.state_dict() if name.endswith("experts.gate_up_proj"))
    short = trainer.state_dict() | {name: trainer.state_dict()[name][:3]}
    assert key in keys_by_rule(snapshot.check(baseline, short))["shape-mismatch"]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_tied_head_and_one_that_the_trainer_has_untied(trace, tmp_path, stages):
    trainer, baseline = live_trainer(tiny.QWEN2, tmp_path), trace(tiny.QWEN2, pipeline_parallel_size=stages)

    def sync(model, rank):
        state = trainer.state_dict()
        model.load_weights(state.items())
        untied = state | {"lm_head.weight": state["lm_head.weight"] + 1}
        assert "left-behind" in keys_by_rule(snapshot.check(baseline, untied))
        return verdict(model, trainer if rank == 0 else None, baseline), verdict(model, untied, baseline)

    untied = {"stale": {"lm_head.weight"}, "left-behind": {"lm_head.weight", "model.embed_tokens.weight"}}
    assert on_live_ranks(baseline.recipe, sync) == [({}, untied)] * 2 * stages


def test_the_guard_gives_every_rank_of_a_group_the_same_answer(trace):
    baseline = trace(tiny.QWEN3)

    def guard(model, rank):
        snapshot.assert_matches(model, baseline, group=all_ranks())
        model.model.layers[1].self_attn.o_proj.weight.tp_rank = 0  # now rank 1 takes rank 0's slice
        model.model.layers[1].self_attn.o_proj.tp_rank = 0
        with pytest.raises(AssertionError) as caught:
            snapshot.assert_matches(model, baseline, group=all_ranks())
        return [(change.kind, change.ranks) for change in caught.value.report.changes]

    assert on_live_ranks(baseline.recipe, guard) == [[("resharded", (1,))]] * 2
