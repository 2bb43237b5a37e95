"""The rules that need the manifest alone."""

import pytest
from upstream import upstream_baseline

import snapshot
from snapshot.core.manifest import Parameter
from support import ROOT, example, keys_by_rule, manifest_of, view


def experts(ids, layer=0, part="up"):
    return tuple(f"layers.{layer}.experts.{n}.{part}.weight" for n in ids)


def check(mapping, unmapped=()):
    return keys_by_rule(snapshot.check(manifest_of(view(dict.fromkeys([*mapping, *unmapped], (2,)), mapping))))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm-4.5-air", {}),
        ("qwen3-vl-4b", {}),
        ("glm-4.5-air-mtp", {"dangling-mapping": 5, "unexpanded-stack": 2}),
        ("ernie-vl-after", {"dangling-mapping": 4}),
    ],
)
def test_upstreams_baselines(tmp_path, name, expected):
    found = keys_by_rule(snapshot.check(upstream_baseline(name, tmp_path)))
    assert {rule: len(keys) for rule, keys in found.items()} == expected


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples" / "models").iterdir()))
@pytest.mark.parametrize("settings", [{}, {"quantization": "wint8"}, {"enable_expert_parallel": True}])
def test_no_error_on_what_fastdeploy_does_on_purpose(name, settings):
    if name in ("qwen2.5-7b", "qwen2.5-vl-7b", "qwen3-8b", "qwen3-vl-4b") and "enable_expert_parallel" in settings:
        settings = {"data_parallel_size": 2}  # these have no experts
    report = snapshot.check(snapshot.capture_path(example(name), "predict", 2, **settings))
    assert keys_by_rule(report).keys() <= {"dangling-mapping"}


def test_only_a_quantization_scale_may_be_unmapped():
    unmapped = ["a.weight_scale", "b_weight_scale_inv", "logit_scale", "norm.weight"]
    assert check({"a.weight": "t"}, unmapped) == {"unmapped-parameter": {"logit_scale", "norm.weight"}}


def test_a_second_name_of_a_mapped_tensor_may_be_unmapped():
    tied = view({"a": [1], "b": Parameter((1,), "bfloat16", same_as="a")}, {"b": "t"})
    assert snapshot.check(manifest_of(tied)).findings == []


def test_two_plain_keys_may_share_a_name_but_two_stacks_no_expert():
    assert check({"a": "t", "b": "t"}) == {}
    found = check({"layers.0.text": experts([0, 1]), "layers.0.image": experts([1, 2])})
    assert found == {"duplicate-source": {"layers.0.text", "layers.0.image"}}


def test_strided_lists_count_together():
    assert check({"layers.0.text": experts([0, 1, 4, 5]), "layers.0.image": experts([2, 3, 6, 7])}) == {}
    assert check({"layers.0.text": experts([0, 1, 4, 5]), "layers.0.image": experts([2, 6, 7])}).keys() == {
        "expert-gap"
    }


def test_a_key_that_maps_to_another_layer_against_its_siblings():
    shifted = {f"layers.{n}.w": f"layers.{n + 1}.w" for n in range(4)}
    assert check(shifted) == {}
    assert check(shifted | {"layers.2.w": "layers.2.w"}) == {"layer-mismatch": {"layers.2.w"}}


def test_a_source_without_a_mapping_cannot_be_checked():
    with pytest.raises(snapshot.SnapshotError, match="no name mapping"):
        snapshot.check(manifest_of(view({"a": [1]}, {}), holds=["shapes"]))


def test_only_a_draft_layer_may_map_past_the_last_layer():
    main = {f"layers.{n}.{part}": f"layers.{n}.{part}" for n in range(2) for part in "ab"}
    assert check(main | {"layers.0.mtp_block.a": "layers.2.a"}) == {}
    assert check(main | {"layers.0.dense": "layers.2.dense"}) == {"layer-mismatch": {"layers.0.dense"}}


def test_a_layer_whose_list_stops_before_that_of_the_others():
    lists = {f"layers.{n}.stack": experts(range(4 if n == 1 else 12), n) for n in range(3)}
    assert check(lists) == {"expert-gap": {"layers.1.stack"}}


def test_lists_that_exchange_a_name():
    up, down = experts([0, 1]) + experts([2], part="down"), experts([0, 1], part="down") + experts([2])
    assert check({"layers.0.up": up, "layers.0.down": down}) == {"expert-gap": {"layers.0.up", "layers.0.down"}}


def test_a_sync_that_follows_glms_text_baseline_passes(tmp_path):
    manifest = snapshot.load(upstream_baseline("glm-4.5-air", tmp_path))
    assert snapshot.check(manifest, sent=dict.fromkeys(manifest.mapping, Parameter((1,), "int8"))).ok


def own_lists(*runs):
    stack = {"layers.0.stack": Parameter((2, 4, 4), "bfloat16", "split:0")}
    lists = (tuple(f"layers.0.experts.{n}.weight" for n in run) for run in runs)
    return manifest_of(*(view(stack, {"layers.0.stack": names}) for names in lists))


@pytest.mark.parametrize(
    ("runs", "rules"),
    [
        ([(0, 1), (2, 3)], set()),
        ([(0, 2), (1, 3)], set()),
        ([(0, 1), (3, 2)], {"expert-order"}),
        ([(0, 1), (1, 2)], {"duplicate-source"}),
        ([(0, 1), (3, 4)], {"expert-gap"}),
    ],
)
def test_ranks_that_each_list_their_own_experts(runs, rules):
    assert set(keys_by_rule(snapshot.check(own_lists(*runs)))) == rules


def mapped(mapping):
    return snapshot.check(manifest_of(view(dict.fromkeys(mapping, (2,)), mapping)))


def test_experts_with_keys_of_their_own_are_in_order():
    expert = "layers.0.experts.{}.w".format
    assert mapped({expert(0): expert(4), expert(1): expert(5)}).findings == []
    assert keys_by_rule(mapped({expert(0): expert(1), expert(1): expert(0)})) == {"expert-order": {expert(1)}}


@pytest.mark.parametrize(
    "modules",
    [
        ["attn.q_norm", "attn.k_norm"],
        ["shared_experts.gate_proj", "shared_experts.up_proj"],
        ["attn.q_proj", "attn.k_proj", "attn.v_proj"],
        ["input_layernorm", "post_attention_layernorm"],
    ],
    ids=str,
)
def test_names_that_are_crossed_by_their_own_words_in_a_model_of_no_family(modules):
    keys = [f"llm.layers.0.{module}.weight" for module in modules]
    names = [key.replace("llm", "policy.model") for key in keys]
    assert mapped(dict(zip(keys, names, strict=True))).findings == []
    assert keys_by_rule(mapped(dict(zip(keys, names[1:] + names[:1], strict=True)))) == {"crossed-names": set(keys)}


@pytest.mark.parametrize(
    "modules",
    [
        pytest.param(
            {
                "input_layernorm": "self_attention.linear_qkv.layer_norm",
                "post_attention_layernorm": "pre_mlp_layernorm",
                "self_attn.qkv_proj": "self_attention.linear_qkv",
                "self_attn.o_proj": "self_attention.linear_proj",
                "self_attn.q_norm": "self_attention.q_layernorm",
                "self_attn.k_norm": "self_attention.k_layernorm",
                "mlp.gate": "mlp.router",
                "mlp.up_gate_proj": "mlp.linear_fc1",
                "mlp.down_proj": "mlp.linear_fc2",
            },
            id="Megatron",
        ),
        pytest.param(
            {
                "input_layernorm": "attention_norm",
                "post_attention_layernorm": "ffn_norm",
                "self_attn.q_proj": "attention.wq",
                "self_attn.o_proj": "attention.wo",
                "mlp.gate_proj": "feed_forward.w1",
                "mlp.up_proj": "feed_forward.w3",
                "mlp.gate": "moe.router.gate",
            },
            id="torchtitan",
        ),
    ],
)
def test_a_trainer_with_words_of_its_own_is_not_crossed(modules):
    mapping = {f"model.layers.0.{key}.weight": f"decoder.layers.0.{name}.weight" for key, name in modules.items()}
    assert mapped(mapping).findings == []
