"""What trainers really send wrong. Each is traced, and then loaded for real to confirm what the check says."""

import re

import pytest
from traced import tiny_configs as tiny
from traced.real_load import differing, random_weights, really_loaded

import snapshot
from snapshot.core.manifest import Parameter

K_PROJ, QKV = "model.layers.0.self_attn.k_proj.weight", "model.layers.0.self_attn.qkv_proj.weight"
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")


@pytest.fixture(scope="module")
def saved(trace):
    cache = {}

    def names_of(config):
        if config not in cache:
            cache[config] = trace(getattr(tiny, config), tensor_parallel_size=1).traces[0].fed
        return dict(cache[config])

    return names_of


@pytest.fixture
def judge(trace):
    """The keys of each rule that fails, once a real load has done what the trace says."""

    def findings(config, fed):
        manifest = trace(getattr(tiny, config), fed)
        report = snapshot.check(manifest)
        found = {}
        for finding in report.findings:
            if finding.level == "error":
                found.setdefault(finding.rule, set()).update(finding.keys)
        assert report.exit_code == (1 if found else 0), str(report)
        if rejected := {name: error for one in manifest.traces for name, error in one.rejected.items()}:
            name = min(rejected)
            with pytest.raises(snapshot.SnapshotError, match=rejected[name].partition(":")[0]):
                really_loaded(manifest.recipe, random_weights({name: fed[name]}))
        else:
            assert differing(manifest, random_weights(fed)) == []
        return found

    return findings


def with_stacked_experts(fed):
    stacked = {}
    for name, tensor in fed.items():
        if not (match := _EXPERT.fullmatch(name)):
            stacked[name] = tensor
        elif match[2] == "down_proj":
            stacked[f"{match[1]}.down_proj"] = tensor._replace(shape=(4, *tensor.shape))
        else:
            stacked[f"{match[1]}.gate_up_proj"] = tensor._replace(shape=(4, 2 * tensor.shape[0], tensor.shape[1]))
    return stacked


def renamed(fed, pattern, new):
    return {re.sub(pattern, new, name): tensor for name, tensor in fed.items()}


def stacks(fed):
    return {name for name in fed if name.endswith(("experts.gate_up_proj", "experts.down_proj"))}


def test_stacked_experts_in_qwen3_moe(judge, saved, real_vllm):
    fed = with_stacked_experts(saved("QWEN3_MOE"))
    never_written = {f"model.layers.{layer}.mlp.experts.{name}_weight" for layer in (0, 1) for name in ("w13", "w2")}
    silent = {"left-behind": stacks(fed), "partly-filled": never_written}

    assert judge("QWEN3_MOE", fed) == ({} if real_vllm >= (0, 35) else silent)


def test_stacked_experts_in_glm(judge, saved, real_vllm):
    fed = with_stacked_experts(saved("GLM"))
    found = judge("GLM", fed)

    assert found == {} if real_vllm >= (0, 35) else found["rejected-by-loader"] == stacks(fed)


def test_a_plan_from_stacked_experts_gives_the_real_load(trace, saved, real_vllm):
    if real_vllm < (0, 35):
        pytest.skip("this release does not load stacked experts")
    manifest = trace(tiny.QWEN3_MOE, with_stacked_experts(saved("QWEN3_MOE")), enable_expert_parallel=True)
    weights = random_weights(manifest.traces[0].fed)
    real, key = really_loaded(manifest.recipe, weights), "model.layers.1.mlp.experts.routed_experts.w13_weight"

    assert dict(snapshot.plan(manifest, weights).apply(weights, 1))[key].tobytes() == real[1][key].tobytes()
    assert snapshot.check(manifest, weights, real, values=True).ok


def test_stacked_experts_in_deepseek(judge, saved, real_vllm):
    if real_vllm < (0, 35):
        pytest.skip("this release refuses MLA on its CPU platform")
    fed = with_stacked_experts(saved("DEEPSEEK"))

    assert judge("DEEPSEEK", fed)["rejected-by-loader"] == stacks(fed)


def test_the_live_names_of_transformers_5_in_ernie(judge, saved, real_vllm):
    fed = renamed(with_stacked_experts(saved("ERNIE")), r"mlp\.moe_statics", "mlp.gate.moe_statics")
    bias = "model.layers.1.mlp.gate.moe_statics.e_score_correction_bias"

    assert judge("ERNIE", fed)["rejected-by-loader"] == ({bias} if real_vllm >= (0, 35) else stacks(fed))


def test_a_vision_models_prefix_on_qwen3(judge, saved):
    fed = renamed(saved("QWEN3"), r"^model\.", "model.language_model.")
    found = judge("QWEN3", fed)

    # 0.23 raises on the parts of fused tensors, and skips the rest.
    assert found["rejected-by-loader"] | found.get("left-behind", set()) == fed.keys() - {"lm_head.weight"}


def test_the_same_prefix_on_a_vision_model(judge, saved):
    fed = renamed(saved("QWEN2_5_VL"), r"^model\.(?=layers|norm|embed)", "model.language_model.")

    assert "model.language_model.norm.weight" in fed
    assert judge("QWEN2_5_VL", fed) == {}


def test_pefts_names(judge, saved):
    fed = renamed(renamed(saved("QWEN3"), "^", "base_model.model."), r"q_proj\.", "q_proj.base_layer.")

    assert judge("QWEN3", fed)["rejected-by-loader"] == fed.keys()


def test_a_base_layer_in_qwen3_moe(judge, saved, real_vllm):
    fed = renamed(saved("QWEN3_MOE"), r"0\.self_attn\.q_proj\.", "0.self_attn.q_proj.base_layer.")
    rule = "rejected-by-loader" if real_vllm >= (0, 35) else "left-behind"

    assert judge("QWEN3_MOE", fed) == {
        rule: {"model.layers.0.self_attn.q_proj.base_layer.weight"},
        "partly-filled": {QKV},
    }


@pytest.mark.parametrize(
    ("name", "end"), [(K_PROJ, QKV), ("model.layers.1.mlp.experts.2.up_proj.weight", "w13_weight")]
)
def test_a_tensor_left_out(judge, saved, name, end):
    fed = saved("QWEN3_MOE")
    del fed[name]
    ((rule, (key,)),) = judge("QWEN3_MOE", fed).items()

    assert rule == "partly-filled" and key.endswith(end) and key.startswith(name[:15])


def test_bfloat16_into_an_fp8_model(judge, saved):
    fed = {
        name: Parameter(tensor.shape, "bfloat16")
        for name, tensor in saved("QWEN3_MOE_FP8").items()
        if not name.endswith("_scale_inv")
    }
    ((rule, keys),) = judge("QWEN3_MOE_FP8", fed).items()

    # In each of two layers: qkv, o, and the experts' two stacks.
    assert rule == "partly-filled" and len(keys) == 8 and all(key.endswith("weight_scale_inv") for key in keys)


def test_k_proj_with_twice_the_rows(judge, saved):
    assert judge("QWEN3", saved("QWEN3") | {K_PROJ: Parameter((128, 128), "bfloat16")}) == {"left-behind": {K_PROJ}}


def test_a_tied_head_that_is_sent_all_the_same(judge, saved):
    fed = saved("QWEN2")

    assert judge("QWEN2", fed | {"lm_head.weight": fed["model.embed_tokens.weight"]}) == {}
