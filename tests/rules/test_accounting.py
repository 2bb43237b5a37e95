"""A check passes only when every trained tensor reaches a rank or has an excuse, and nothing went unjudged."""

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import BFLOAT16, check_values, only_finding, settings_with, tiny_model

import snapshot
from snapshot.core.manifest import Manifest, Parameter, View, split_on
from support import keys_by_rule, manifest_of, view

LAYER = "model.layers.0"
HEAD, EMBEDDING = "lm_head.linear.weight", "model.embed_tokens.weight"
VECTOR = np.ones(32, BFLOAT16)


def remapped(manifest, mapping):
    views = [View(one.parameters, {**one.mapping, **mapping}) for one in manifest.views]
    return Manifest(views, manifest.holds, manifest.provenance, manifest.recipe)


@pytest.mark.parametrize("allow_partial", [False, True])
@pytest.mark.parametrize(
    ("key", "source", "left"),
    [
        (f"{LAYER}.post_attention_layernorm.weight", f"{LAYER}.input_layernorm.weight", None),
        (HEAD, EMBEDDING, "lm_head.weight"),
    ],
)
def test_two_tensors_fed_from_one(glm, key, source, left, allow_partial):
    report = snapshot.check(remapped(glm.predict(2), {key: source}), glm.trainer, allow_partial=allow_partial)
    finding = only_finding(report)
    assert (finding.rule, finding.keys) == ("left-behind", (left or key,))


def test_a_rollout_model_with_fewer_layers(glm, tmp_path):
    report = snapshot.check(glm.with_config(tmp_path, num_hidden_layers=1).predict(), glm.trainer)
    assert keys_by_rule(report) == {"left-behind": {name for name in glm.trainer if ".layers.1." in name}}
    assert snapshot.check(glm.with_config(tmp_path, remove_tail_layer=True).predict(), glm.trainer).ok


def test_router_biases_that_the_config_has_lost(tmp_path_factory, tmp_path):
    ernie = tiny_model(tmp_path_factory, "ernie")
    assert snapshot.check(ernie.predict(), ernie.trainer, trainer_format="paddleformers").ok
    lost = ernie.with_config(tmp_path, moe_use_aux_free=False).predict()
    report = snapshot.check(lost, ernie.trainer, trainer_format="paddleformers")
    assert keys_by_rule(report) == {"left-behind": {"model.layers.1.mlp.moe_statics.e_score_correction_bias"}}


def test_a_split_tensor_that_one_rank_lacks(glm):
    manifest, key = glm.predict(2), f"{LAYER}.mlp.down_proj.weight"
    first, second = manifest.views
    lacking = View({other: one for other, one in second.parameters.items() if other != key}, second.mapping)
    report = snapshot.check(
        Manifest([first, lacking], manifest.holds, manifest.provenance, manifest.recipe), glm.trainer
    )
    assert keys_by_rule(report) == {"left-behind": {key}, "missing-on-rank": {key}}


@pytest.mark.parametrize(
    "names",
    [
        ["v_head.summary.weight"],
        ["model.value_head.weight"],
        ["my_own_critic.0.weight"],
        ["model.layers.2.enorm.weight", "model.layers.2.input_layernorm.weight"],
        ["model.layers.2.mtp_norm.weight", "model.layers.2.input_layernorm.weight"],
        ["model.mtp_block.0.input_layernorm.weight"],
        ["model.norm.weight_moment1_0", "master_weights.model.norm.weight"],
        [f"{LAYER}.self_attn.rotary_emb.inv_freq"],
        ["model.visual.blocks.0.norm1.weight"],
    ],
    ids=str,
)
def test_what_a_rollout_model_has_no_use_for_is_a_warning(glm, names):
    report = snapshot.check(glm.predict(), glm.trainer | dict.fromkeys(names, VECTOR.copy()))
    assert (report.ok, keys_by_rule(report)) == (True, {"unused-by-rollout": set(names)})


@pytest.mark.parametrize("name", [f"{LAYER}.self_attn.o_proj.bias", "model.norm.bias", "lm_head.bias", "model.sink"])
def test_anything_else_is_left_behind_unless_it_is_declared(glm, name):
    trainer = glm.trainer | {name: VECTOR}
    assert keys_by_rule(snapshot.check(glm.predict(), trainer)) == {"left-behind": {name}}
    for kind in ("unused-by-rollout", "left-behind"):
        known = {"known": [{"kind": kind, "keys": name, "reason": "frozen at zero"}]}
        assert snapshot.check(glm.predict(), trainer, settings=known).ok


def test_a_declared_missing_name_does_not_hide_the_trainers_side():
    rollout, trainer = (
        manifest_of(view({"m.a.w": [2], "m.gate.w": [2]})),
        manifest_of(view({"m.a.w": [2], "m.gates.w": [2]})),
    )
    assert keys_by_rule(snapshot.check(rollout, trainer)) == {"missing-in-trainer": {"m.gate.w"}}
    known = {"known": [{"kind": "missing-in-trainer", "keys": "gate", "reason": "frozen"}]}
    assert keys_by_rule(snapshot.check(rollout, trainer, settings=known)) == {"left-behind": {"m.gates.w"}}


def test_absent_experts_are_told_as_a_range(glm):
    trainer = {
        name: array for name, array in glm.trainer.items() if not any(f"experts.{n}." in name for n in range(6, 12))
    }
    assert "experts.{6..11}.down_proj" in str(snapshot.check(glm.predict(), trainer))


@pytest.mark.parametrize("stack", ["model.layers", "model.layers.0.experts"])
def test_a_layer_that_shares_anothers_tensors_is_still_left_behind(stack):
    rollout = manifest_of(view({f"{stack}.0.w": [32]}))
    trainer = {f"{stack}.0.w": VECTOR, "shared_layers.w": VECTOR}

    assert snapshot.check(rollout, trainer).findings == []
    deeper = snapshot.check(rollout, trainer | {f"{stack}.1.w": VECTOR})
    assert keys_by_rule(deeper) == {"left-behind": {f"{stack}.1.w"}}


def test_a_tied_head_that_is_stored_once_comes_from_the_embedding(glm, tmp_path):
    tied = glm.with_config(tmp_path, tie_word_embeddings=True)
    del tied.trainer["lm_head.weight"]
    assert keys_by_rule(snapshot.check(glm.predict(2), tied.trainer)) == {"missing-in-trainer": {HEAD}}
    stale = sync(tied, 2)
    tied.export["lm_head.weight"] = tied.export[EMBEDDING]
    sent = sync(tied, 2)
    assert check_values(tied.predict(2), tied.trainer, sent).findings == []
    assert keys_by_rule(check_values(tied.predict(2), tied.trainer, stale)) == {"values-differ": {HEAD}}
    del sent[1][HEAD]
    assert check_values(tied.predict(2), tied.trainer, sent).exit_code == 1


def test_an_untied_head_that_holds_the_embedding_is_named(glm):
    glm.export["lm_head.weight"] = glm.export[EMBEDDING]
    finding = only_finding(check_values(glm.predict(2), glm.trainer, sync(glm, 2)))
    assert (finding.rule, finding.keys) == ("values-differ", (HEAD,))
    assert f"ranks 0..1 have {EMBEDDING}" in finding.message


def test_a_norm_that_holds_its_neighbour_is_named(glm):
    key, other = f"{LAYER}.post_attention_layernorm.weight", "model.layers.1.post_attention_layernorm.weight"
    sent = sync(glm, 1)
    sent[0][key] = sent[0][other]
    assert f"has {other}" in only_finding(check_values(glm.predict(), glm.trainer, sent)).message


def test_gate_and_up_that_alternate(glm):
    key, sent = f"{LAYER}.mlp.up_gate_proj.weight", sync(glm, 2)
    sent[1][key] = np.stack(np.split(sent[1][key], 2, axis=1), axis=-1).reshape(32, 48)
    finding = only_finding(check_values(glm.predict(2), glm.trainer, sent))
    assert (finding.rule, "interleaved" in finding.message) == ("values-differ", True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_unmapped_scale_is_held_against_the_trainers_of_that_name(ranks):
    key, one = "layers.0.attn.cache_k_scale", Parameter((1,), "float32")
    manifest = manifest_of(*[view({"w": one, key: one}, {"w": "w"})] * ranks)
    trainer = {"w": np.float32([2]), key: np.float32([0.03])}
    assert snapshot.check(manifest, trainer, [trainer] * ranks, values=True, allow_partial=ranks > 1).ok
    report = snapshot.check(
        manifest, trainer, [trainer | {key: np.float32([1])}] * ranks, values=True, allow_partial=True
    )
    assert (report.exit_code, keys_by_rule(report)["values-differ"]) == (1, {key})


class Part(np.ndarray):
    """One rank's part of a tensor, marked as Paddle's parallel layers mark theirs."""

    is_distributed, split_axis = True, 0


def test_a_trainer_that_is_not_whole_is_never_excused(glm):
    key = f"{LAYER}.mlp.down_proj.weight"
    sent = sync(glm, 2)[0]
    sent[key][...] = 0
    trainer = glm.trainer | {key: glm.trainer[key][:24].view(Part)}
    for options in ({}, {"sent": {0: sent}, "values": True}):
        report = snapshot.check(glm.predict(2), trainer, allow_partial=True, **options)
        assert report.exit_code == 2
        assert "the trainer is incomplete" in str(report)


def test_a_rank_of_unknown_number_must_hold_some_ranks_part(glm):
    own, sent, key = glm.predict(2).rank(1), sync(glm, 2)[1], f"{LAYER}.mlp.down_proj.weight"
    assert snapshot.check(own, glm.trainer, sent, values=True, allow_partial=True).ok
    sent[key] = sent[key][::-1]
    assert snapshot.check(own, glm.trainer, sent, values=True, allow_partial=True).exit_code == 1


def test_shapes_that_could_not_be_judged_are_partial():
    part = Parameter((4, 3), "float32", split_on(1))
    manifest = manifest_of(*[view({"w": part})] * 2)
    half = {"w": np.ones((4, 3), np.float32)}
    assert snapshot.check(manifest, half).exit_code == 2
    assert snapshot.check(manifest, half, allow_partial=True).ok


def test_zeros_are_wrong_in_any_layout(glm):
    manifest = glm.predict(2)
    extra = View({**manifest.parameters, "x.w": Parameter((16,), "bfloat16")}, {**manifest.mapping, "x.w": "x.w"})
    manifest = Manifest([extra] * 2, manifest.holds, manifest.provenance, manifest.recipe)
    for value, code in ((1, 0), (0, 1)):
        sent = [tensors | {"x.w": np.full(16, value, BFLOAT16)} for tensors in sync(glm, 2)]
        report = snapshot.check(
            manifest, glm.trainer | {"x.w": VECTOR}, sent, values=True, allow_partial=True, settings=settings_with()
        )
        assert report.exit_code == code, str(report)


def test_one_rollout_tensor_that_two_of_the_trainers_feed():
    one = Parameter((2,), "float32")
    manifest = manifest_of(view({"a": one, "b": one._replace(same_as="a")}))
    values = np.float32([1, 2])
    for tied in (values, values.copy()):  # a checkpoint may store a tie twice
        assert snapshot.check(manifest, {"a": values, "b": tied}).findings == []
    apart = {"a": values, "b": values + 1}
    assert keys_by_rule(snapshot.check(manifest, apart, apart, values=True)) == {"left-behind": {"a", "b"}}
    assert keys_by_rule(snapshot.check(manifest, snapshot.capture(apart))) == {"left-behind": {"a", "b"}}


def test_a_draft_in_the_first_layer_and_a_quantized_weights_scale_are_excused(glm):
    draft = [f"{LAYER}.{module}.weight" for module in ("eh_proj.linear", "enorm", "mtp_block.input_layernorm")]
    assert snapshot.check(glm.predict(), glm.trainer | {name: VECTOR.copy() for name in draft}).ok
    assert not snapshot.check(glm.predict(), glm.trainer | {draft[1]: VECTOR}).ok
    scaled = glm.trainer | {f"{LAYER}.mlp.down_proj.input_scale": VECTOR}
    assert snapshot.check(glm.predict(quantization="block_wise_fp8"), scaled).ok
    assert not snapshot.check(glm.predict(), scaled).ok
