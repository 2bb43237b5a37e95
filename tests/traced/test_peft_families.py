"""peft on models whose live experts differ from their saved ones, against the trace of vLLM's real loader."""

import copy

import pytest
from traced import tiny_configs as tiny
from traced.test_live_sync import MIXTRAL, live_trainer

import snapshot
from support import keys_by_rule

# Its stacks are [experts, in, out], with gate and up interleaved, and its down_proj is square.
GPT_OSS = MIXTRAL | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "intermediate_size": 128}
ON_STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "targets"),
    [
        (MIXTRAL, {"target_modules": "all-linear"}),
        (GPT_OSS | {"head_dim": 64, "num_experts_per_tok": 2}, ON_STACKS),
        (tiny.ERNIE, {"target_modules": "all-linear"}),
    ],
    ids=["mixtral", "gpt-oss", "ernie"],
)
def test_pefts_merge_passes_and_frozen_experts_fail(trace, tmp_path, config, targets):
    peft = pytest.importorskip("peft")
    base = live_trainer(config, tmp_path)
    for parameter in base.parameters():
        parameter.data.normal_(0, 0.02)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, **targets))
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.data.normal_(0, 0.05)
    model.save_pretrained(tmp_path / "adapter")
    right = copy.deepcopy(model).merge_and_unload().state_dict()
    skipped = right | {name: tensor for name, tensor in base.state_dict().items() if ".experts." in name}

    baseline = trace(config)
    stacks = {key for key in baseline.parameters if key.endswith(("w13_weight", "w2_weight"))}
    for weights, wrong in ((right, None), (skipped, stacks)):
        plan = snapshot.plan(baseline, weights)
        sent = [dict(plan.apply(weights, rank)) for rank in range(2)]
        for given in ({"trainer": model}, {"trainer": tmp_path / "base", "adapter": tmp_path / "adapter"}):
            report = snapshot.check(baseline, sent=sent, values=True, **given)
            assert (report.ok, keys_by_rule(report).get("values-differ")) == (not wrong, wrong), str(report)
