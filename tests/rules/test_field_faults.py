"""Weight-sync failures that other RL projects have had, each cut down to the least that shows it.

Those of a tied head, of two keys fed from one and of an unmapped scale are in test_accounting.py.
"""

import numpy as np
import pytest
from rules.planted.models import Model, Variant, predict

import snapshot
from snapshot.core.manifest import Parameter
from support import edited_example, example, keys_by_rule, manifest_of, view


def rollout(tensors, mapping=None):
    return manifest_of(view(tensors, mapping))


def trainer(tensors):
    return manifest_of(view(tensors, {}), holds=["shapes", "ties"])


def float32(*shape):
    return Parameter(shape, "float32")


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def experts(ids):
    return tuple(f"layers.0.experts.{n}.weight" for n in ids)


def qwen3_trainer(hidden=4096, vocabulary=151936, heads=32, kv_heads=8):
    """One layer of Qwen3-8B, under the names that the mapping asks for."""
    layer = {
        "self_attn.qkv_proj": [hidden, (heads + 2 * kv_heads) * 128],
        "self_attn.o_proj": [heads * 128, hidden],
        "self_attn.qk_norm.q_norm": [128],
        "self_attn.qk_norm.k_norm": [128],
        "mlp.gate_up_fused_proj": [hidden, 2 * 12288],
        "mlp.down_proj": [12288, hidden],
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
    }
    rest = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    return {
        f"{name}.weight": shape for name, shape in (rest | {f"model.layers.0.{k}": v for k, v in layer.items()}).items()
    }


def qwen3_rollout(folder, size=1, **fields):
    return snapshot.capture_path(edited_example("qwen3-8b", folder, num_hidden_layers=1, **fields), "predict", size)


@pytest.mark.parametrize(
    ("wanted", "held", "cause"),
    [
        pytest.param(
            "visual.{}", "model.visual.{}", "an extra `model.`", id="a library upgrade moves the vision tower"
        ),
        pytest.param(
            "language_model.model.layers.0.{}",
            "model.layers.0.{}",
            "the mapping has `language_model.`",
            id="the engine builds the multimodal wrapper",
        ),
        pytest.param("model.layers.0.{}", "base_model.model.model.layers.0.{}", "LoRA", id="the LoRA prefix is kept"),
        pytest.param(
            "model.language_model.language_model.{}",
            "model.language_model.{}",
            "the mapping has `language_model.`",
            id="a rename rule is applied twice",
        ),
    ],
)
def test_a_prefix_is_one_cause(wanted, held, cause):
    parts = ["q.weight", "norm.weight", "up.bias"]
    report = snapshot.check(
        rollout({wanted.format(part): [2] for part in parts}), trainer({held.format(part): [2] for part in parts})
    )
    (error,) = [finding for finding in report.findings if finding.level == "error"]
    assert (error.rule, len(error.keys), cause in error.message) == ("missing-in-trainer", 3, True)


def test_a_doubled_prefix_is_printed():
    engine = rollout({"model.language_model.language_model.x": [2]})
    assert "model.language_model.language_model.x" in str(
        snapshot.check(engine, trainer({"model.language_model.x": [2]}))
    )


def test_only_some_modules_are_wrapped_for_lora():
    engine = rollout({"q.base_layer.weight": [2], "merger.fc1.weight": [2]})
    report = snapshot.check(engine, trainer({"q.base_layer.weight": [2], "merger.fc1.base_layer.weight": [2]}))
    assert keys_by_rule(report)["missing-in-trainer"] == {"merger.fc1.weight"}


def test_the_sender_ignores_a_plain_rename():
    report = snapshot.check(
        rollout({"blocks.0.to_q.weight": float32(2)}), sent={"blocks.0.attn1.to_q.weight": zeros(2)}
    )
    assert keys_by_rule(report) == {
        "never-sent": {"blocks.0.to_q.weight"},
        "unknown-to-rollout": {"blocks.0.attn1.to_q.weight"},
    }


@pytest.mark.parametrize(
    "left_out",
    [
        pytest.param("gate.e_score_correction_bias", id="the sender walks parameters and misses a buffer"),
        pytest.param("w13_weight_scale_inv", id="a quantized weight comes without its scale"),
        pytest.param("experts.gate_up_proj", id="a fused group is split over buckets and never completes"),
    ],
)
def test_a_tensor_is_never_delivered(left_out):
    engine = rollout({"w13_weight": float32(2), left_out: float32(2)})
    assert keys_by_rule(snapshot.check(engine, sent={"w13_weight": zeros(2)})) == {"never-sent": {left_out}}


def test_no_model_takes_the_draft_weights():
    report = snapshot.check(rollout({"layers.0.w": float32(2)}), sent={"layers.0.w": zeros(2), "mtp.0.w": zeros(2)})
    assert keys_by_rule(report) == {"unknown-to-rollout": {"mtp.0.w"}}


def test_the_trainer_stacks_experts_that_the_engine_wants_apart():
    engine = rollout({f"experts.{n}.{part}_proj.weight": [3, 4] for n in (0, 1) for part in ("gate", "up")})
    report = snapshot.check(engine, trainer({"experts.gate_up_proj": [2, 6, 4]}))
    assert keys_by_rule(report)["missing-in-trainer"] == set(engine.parameters)


def test_experts_arrive_in_the_orientation_from_before_post_processing():
    report = snapshot.check(rollout({"w2_weight": float32(2, 4, 3)}), sent={"w2_weight": zeros(2, 3, 4)})
    assert keys_by_rule(report) == {"sent-mismatch": {"w2_weight"}}


def test_qkv_is_cut_by_rows_where_kv_heads_must_be_replicated(tmp_path):
    engine = qwen3_rollout(tmp_path, 8, num_attention_heads=64, num_key_value_heads=2)
    assert snapshot.check(engine, trainer(qwen3_trainer(heads=64, kv_heads=2))).findings == []
    key = "model.layers.0.self_attn.qkv_proj.weight"
    cut_by_rows = {**engine.parameters, key: Parameter((4096, (64 + 2 * 2) * 128 // 8), "bfloat16")}
    assert keys_by_rule(snapshot.check(engine, sent=[cut_by_rows] * 8)) == {"sent-mismatch": {key}}


def test_the_trainer_follows_the_tokenizer_and_the_engine_the_padded_config(tmp_path):
    report = snapshot.check(qwen3_rollout(tmp_path), trainer(qwen3_trainer(vocabulary=151665)))
    assert keys_by_rule(report) == {"shape-mismatch": {"model.embed_tokens.embeddings.weight", "lm_head.linear.weight"}}


def test_local_expert_ids_are_taken_for_global_ones():
    rank = view({"layers.0.stack": Parameter((2, 4, 4), "bfloat16", "split:0")}, {"layers.0.stack": experts([0, 1])})
    assert "duplicate-source" in keys_by_rule(snapshot.check(manifest_of(rank, rank)))


def test_local_expert_ids_in_the_keys_leave_the_trainers_other_experts_behind():
    rank = view(dict.fromkeys(experts([0, 1]), (2,)))
    report = snapshot.check(manifest_of(rank, rank), trainer(dict.fromkeys(experts(range(4)), (2,))))
    assert keys_by_rule(report)["left-behind"] == set(experts([2, 3]))
    assert report.exit_code == 1


def test_each_pipeline_stage_numbers_its_layers_from_0():
    engine = rollout({"layers.0.w": [2], "layers.1.w": [2]})
    stage = view({"layers.0.w": [2]}, {})
    report = snapshot.check(engine, manifest_of(stage, stage, holds=["shapes"]))
    assert keys_by_rule(report)["missing-in-trainer"] == {"layers.1.w"}
    collided = rollout({"layers.0.w": [2], "layers.1.w": [2]}, {"layers.0.w": "layers.0.w", "layers.1.w": "layers.0.w"})
    assert keys_by_rule(snapshot.check(collided)) == {"layer-mismatch": {"layers.1.w"}}


def test_expert_ids_are_sorted_as_text():
    report = snapshot.check(rollout({"layers.0.stack": [11]}, {"layers.0.stack": tuple(sorted(experts(range(11))))}))
    assert keys_by_rule(report) == {"expert-order": {"layers.0.stack"}}
    assert "sorted as text" in str(report)


def test_a_list_grows_each_time_the_mapping_is_asked_for():
    report = snapshot.check(rollout({"layers.0.stack": [2]}, {"layers.0.stack": experts([0, 1, 0, 1])}))
    assert keys_by_rule(report) == {"duplicate-source": {"layers.0.stack"}}


def test_the_router_is_bfloat16_in_training_and_float32_in_the_engine():
    report = snapshot.check(rollout({"mlp.gate.weight": float32(4, 2)}), trainer({"mlp.gate.weight": [4, 2]}))
    assert keys_by_rule(report)["dtype-mismatch"] == {"mlp.gate.weight"}


def test_the_sender_casts_the_router_bias_down():
    report = snapshot.check(rollout({"gate.bias": float32(2)}), sent={"gate.bias": zeros(2, dtype="float16")})
    assert keys_by_rule(report) == {"sent-mismatch": {"gate.bias"}}


def test_float32_adapters_give_both_faults_in_one_run():
    report = snapshot.check(
        rollout({"q.weight": [2]}), trainer({"q.weight": float32(2), "q.lora_A.weight": float32(2)})
    )
    found = keys_by_rule(report)
    assert (found["dtype-mismatch"], found["left-behind"]) == ({"q.weight"}, {"q.lora_A.weight"})


def test_an_exclusion_meant_for_the_router_spares_a_projection_too():
    engine = rollout({"mlp.gate.weight": [2], "mlp.gate_up_proj.weight": [2]})
    held = trainer({"mlp.gate.weight": float32(2), "mlp.gate_up_proj.weight": Parameter((2,), "float8_e4m3fn")})
    settings = {"known": [{"kind": "dtype-mismatch", "keys": "mlp.gate", "reason": "the router is cast"}]}
    assert keys_by_rule(snapshot.check(engine, held, settings=settings))["dtype-mismatch"] == {
        "mlp.gate_up_proj.weight"
    }


def test_a_tied_head_raises_no_alarm():
    embedding = zeros(4, 2)
    model = {"embed_tokens.weight": embedding, "lm_head.weight": embedding}
    engine = rollout({"embed_tokens.weight": float32(4, 2)})
    assert keys_by_rule(snapshot.check(engine, model)).keys() <= {"not-checked"}
    assert snapshot.check(engine, sent=model).findings == []
    tied = rollout({**engine.parameters, "lm_head.weight": float32(4, 2)._replace(same_as="embed_tokens.weight")})
    assert snapshot.check(tied, sent={"embed_tokens.weight": embedding}).findings == []


def test_fastdeploys_tied_head_is_a_tensor_of_its_own_and_must_be_sent():
    engine = snapshot.capture_path(example("qwen3-vl-4b"), "predict")
    sent = {key: value for key, value in engine.parameters.items() if key != "lm_head.linear.weight"}
    assert keys_by_rule(snapshot.check(engine, sent=sent)) == {"never-sent": {"lm_head.linear.weight"}}


ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.0.mlp"


def halves(array):
    return np.split(array, 2, -1)


@pytest.mark.parametrize(
    ("key", "send", "rule", "words"),
    [
        pytest.param(
            "model.layers.1.mlp.experts.up_gate_proj_weight",
            lambda parts: [np.concatenate(halves(part)[::-1], -1) for part in parts],
            "halves-swapped",
            "",
            id="a kernel swaps gate and up",
        ),
        pytest.param(
            f"{ATTENTION}.o_proj.weight",
            lambda parts: parts[:1] * 2,
            "wrong-shard",
            "",
            id="both ranks get the first one's shard",
        ),
        pytest.param(
            f"{MLP}.up_gate_proj.weight",
            lambda parts: [np.stack(halves(part), -1).reshape(part.shape) for part in parts],
            "values-differ",
            "interleaved",
            id="the columns of gate and up alternate",
        ),
        pytest.param(
            f"{ATTENTION}.qkv_proj.bias",
            lambda parts: halves(
                np.concatenate([part[a:b] for a, b in ((0, 16), (16, 20), (20, 24)) for part in parts])
            ),
            "wrong-shard",
            "",
            id="a fused bias is cut in one piece",
        ),
    ],
)
def test_right_shapes_with_wrong_values_on_two_ranks(tmp_path, key, send, rule, words):
    model = Model(variant := Variant("glm4_moe"), 0)
    parts = send(model.parts[key])
    sent = [tensors | {key: part} for tensors, part in zip(model.sync(), parts, strict=True)]
    (finding,) = snapshot.check(predict(variant, tmp_path), model.trainer, sent, values=True).findings
    assert (finding.rule, finding.keys, words in finding.message) == (rule, (key,), True)


@pytest.fixture
def one_rank(tmp_path):
    """The manifest, the trainer and the right sync of a small GLM."""
    model = Model(variant := Variant("glm4_moe", size=1), 0)
    return predict(variant, tmp_path), model.trainer, model.sync()[0]


def test_qkv_in_blocks_is_confused_with_qkv_by_kv_head(one_rank):
    (engine, held, sent), key = one_rank, f"{ATTENTION}.qkv_proj.weight"
    assert keys_by_rule(snapshot.check(engine, held, sent | {key: held[key]}, values=True)) == {"qkv-order": {key}}
    # The trainer has blocks, and the sender regroups them all the same.
    held = {name: sent[name] if "qkv_proj" in name else array for name, array in held.items()}
    settings = {"trainer": {"qkv_order": "blocks"}}
    assert snapshot.check(engine, held, sent, values=True, settings=settings).ok
    groups = [np.split(group, [16, 20], -1) for group in halves(held[key])]
    sent[key] = np.concatenate([group[section] for section in range(3) for group in groups], -1)
    assert keys_by_rule(snapshot.check(engine, held, sent, values=True, settings=settings)) == {"qkv-order": {key}}


def test_a_transposed_view_is_saved_in_storage_order(one_rank):
    (engine, held, sent), key = one_rank, "lm_head.linear.weight"
    sent[key] = held["lm_head.weight"].reshape(sent[key].shape)
    assert keys_by_rule(snapshot.check(engine, held, sent, values=True)) == {"transposed": {key}}


def test_the_frozen_base_of_a_lora_trainer_fails_and_the_merged_sync_passes(one_rank):
    (engine, held, sent), module = one_rank, f"{ATTENTION}.o_proj"
    held |= {f"{module}.lora_A": zeros(32, 2) + 0.5, f"{module}.lora_B": zeros(2, 32) + 0.25}
    key, settings = f"{module}.weight", {"trainer": {"lora_scaling": 2, "lora_merged": False}}
    assert keys_by_rule(snapshot.check(engine, held, sent, values=True, settings=settings)) == {"values-differ": {key}}
    with pytest.raises(snapshot.SnapshotError, match=r"scaling .* is unknown"):
        snapshot.check(engine, held, sent, values=True, allow_partial=True)
    sent[key] = (sent[key].astype(np.float32) + 0.5).astype(sent[key].dtype)
    assert snapshot.check(engine, held, sent, values=True, settings=settings).ok


def test_ernies_router_lies_the_other_way_round(tmp_path):
    model, key = Model(variant := Variant("ernie4_5_moe"), 0), "ernie.layers.1.mlp.gate.weight"
    report = snapshot.check(predict(variant, tmp_path), model.trainer | {key: model.trainer[key].T})
    assert keys_by_rule(report) == {"shape-mismatch": {key}}


def test_shards_of_experts_are_taken_for_whole_tensors(one_rank):
    engine, held, _ = one_rank
    held |= {name: halves(array)[0] for name, array in held.items() if ".experts." in name and "up_gate" in name}
    stacks = {f"model.layers.{layer}.mlp.experts.up_gate_proj_weight" for layer in (1, 2)}
    assert keys_by_rule(snapshot.check(engine, held)) == {"shape-mismatch": stacks}
