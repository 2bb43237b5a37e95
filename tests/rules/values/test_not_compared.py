"""What cannot be compared is said, and does not pass."""

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import check_values, compared, rules_and_keys

import snapshot
from snapshot.core.manifest import Manifest
from support import manifest_of, view

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("missing-in-trainer", lambda trainer, sent: trainer.pop(DOWN)),
        ("shape-mismatch", lambda trainer, sent: trainer.update({DOWN: trainer[DOWN].reshape(24, 64)})),
        ("never-sent", lambda trainer, sent: sent.pop(DOWN)),
        ("sent-mismatch", lambda trainer, sent: sent.update({DOWN: sent[DOWN].T})),
        ("sent-mismatch", lambda trainer, sent: sent.update({DOWN: sent[DOWN].view(np.float16)})),
    ],
)
def test_a_tensor_with_another_fault_is_not_counted(glm, rule, spoil):
    sent = sync(glm, 1)
    total = len(sent[0])
    spoil(glm.trainer, sent[0])
    report = check_values(glm.predict(), glm.trainer, sent)
    assert rules_and_keys(report) == {rule: {DOWN}, "not-checked": {DOWN}}
    assert compared(report) == total - 1


def test_one_rank_of_several_is_compared_against_the_whole_manifest(glm):
    sent = sync(glm, 2)
    report = check_values(glm.predict(2), glm.trainer, {1: sent[1]})
    assert {(finding.rule, finding.ranks) for finding in report.findings} == {("not-checked", (0,))}
    assert (report.exit_code, compared(report)) == (2, len(sent[1]))
    assert "wrong-shard" in rules_and_keys(check_values(glm.predict(2), glm.trainer, {1: sent[0]}))


def test_a_ranks_own_view_does_not_say_which_part_it_should_hold(glm):
    report = check_values(glm.predict(2).rank(1), glm.trainer, [sync(glm, 2)[0]])
    assert DOWN in rules_and_keys(report)["not-checked"]
    assert report.exit_code == 2


def test_one_replica_does_not_say_which_experts_it_should_hold(glm):
    manifest = glm.predict(2, enable_expert_parallel=True, data_parallel_size=2)
    second = Manifest(manifest.views[2:], manifest.holds, manifest.provenance, manifest.recipe)
    report = check_values(second, glm.trainer, sync(glm, 2, expert_ranks=4)[2:])
    assert rules_and_keys(report) == {"not-checked": {key for key in manifest.mapping if key.endswith("proj_weight")}}
    assert report.exit_code == 2


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def undescribed(tensors, ranks=1):
    parameters = snapshot.capture(tensors).parameters
    return manifest_of(*[view(dict(parameters))] * ranks)


def test_without_a_description_a_plain_copy_on_one_rank_is_compared():
    tensors = {"block.weight": floats(3, 4), "step": floats(), "empty": floats(0, 2), "ids": np.arange(3) + 2**60}
    report = check_values(undescribed(tensors), tensors, [tensors])
    assert (report.ok, compared(report)) == (True, 4)
    assert "plain copies" in str(report)
    stale = tensors | {"step": np.float32(7), "ids": tensors["ids"] + 1}
    assert rules_and_keys(check_values(undescribed(tensors), tensors, [stale])) == {"values-differ": {"step", "ids"}}


@pytest.mark.parametrize(
    ("key", "shape", "ranks"), [("attn.qkv_proj.weight", (4, 8), 1), ("lm_head.weight", (4, 4), 1), ("w", (3, 4), 2)]
)
def test_comparing_nothing_is_no_pass_even_when_partial_is_allowed(key, shape, ranks):
    tensors = {key: floats(*shape)}
    report = snapshot.check(undescribed(tensors, ranks), tensors, [tensors] * ranks, values=True, allow_partial=True)
    assert rules_and_keys(report) == {"not-checked": {key}}
    assert (report.exit_code, compared(report)) == (2, 0)
