"""A correct sync passes, and every tensor in it is compared."""

from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import as_bits, in_torch_format, sync
from rules.values.tiny_models import BFLOAT16, check_values, compared, only_finding, rules_and_keys

from snapshot.core.manifest import Manifest, View


def assert_passes(manifest, trainer, sent, **conventions):
    report = check_values(manifest, trainer, sent, **conventions)
    assert report.ok, str(report)
    assert not report.findings, str(report)
    assert compared(report) == len(sent[0])


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("name", ["glm", "qwen2"])
def test_more_kv_heads_than_ranks_and_fewer(request, name, size):
    model = request.getfixturevalue(name)
    assert_passes(model.predict(size), model.trainer, sync(model, size))


def test_bfloat16_as_uint16_on_both_sides(glm):
    assert_passes(glm.predict(2), as_bits(glm.trainer), list(map(as_bits, sync(glm, 2))))


@pytest.mark.parametrize(("size", "replicas"), [(2, 1), (1, 3), (2, 2)])
def test_expert_parallelism(glm, size, replicas):
    manifest = glm.predict(size, enable_expert_parallel=True, data_parallel_size=replicas)
    assert_passes(manifest, glm.trainer, sync(glm, size, expert_ranks=size * replicas))


@pytest.mark.parametrize("size", [1, 2])
def test_torch_format_orientation(glm, size):
    manifest = glm.predict(size, load_choices="default")
    assert_passes(manifest, glm.trainer, list(map(in_torch_format, sync(glm, size))))


def test_an_older_fastdeploy_that_holds_matrices_the_other_way_round(glm):
    """Its recipe says nothing of that. At one rank, o_proj and the experts' up_gate are square, and follow the rest."""
    today = glm.predict()
    older = Manifest(glm.predict(load_choices="default").views, today.holds, today.provenance, today.recipe)
    sent = in_torch_format(sync(glm, 1)[0])
    assert_passes(older, glm.trainer, [sent])
    key = "model.layers.0.self_attn.o_proj.weight"
    finding = only_finding(check_values(older, glm.trainer, [sent | {key: sent[key].T}]))
    assert (finding.rule, finding.keys) == ("transposed", (key,))


def test_a_trainer_that_pads_its_own_vocabulary_may_send_that_or_zeros(glm):
    zeros = sync(glm, 8)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        glm.trainer[name] = glm.export[name] = np.concatenate([glm.export[name], np.ones((28, 32), BFLOAT16)])
    trainer = SimpleNamespace(state_dict=lambda: glm.trainer, config={"vocab_size": 100})
    assert_passes(glm.predict(8), trainer, zeros)
    assert_passes(glm.predict(8), trainer, sync(glm, 8))


def test_a_tied_head_is_fed_from_the_embedding(glm):
    del glm.trainer["lm_head.weight"]
    glm.export["lm_head.weight"] = glm.export["model.embed_tokens.weight"]
    rewrites = [{"mapping": "lm_head", "trainer": "model.embed_tokens"}]
    assert_passes(glm.predict(2), glm.trainer, sync(glm, 2), rewrites=rewrites)


def test_a_trainer_that_holds_the_experts_as_one_stack(glm):
    manifest = glm.predict(2)
    stacks = {key: names for key, names in manifest.mapping.items() if not isinstance(names, str)}
    for key, names in stacks.items():
        glm.trainer[key] = np.stack([glm.trainer.pop(name) for name in names])
    view = View(manifest.parameters, {**manifest.mapping, **{key: key for key in stacks}})
    stacked = Manifest([view, view], manifest.holds, manifest.provenance, manifest.recipe)
    sent = sync(glm, 2)
    assert_passes(stacked, glm.trainer, sent)
    key = "model.layers.1.mlp.experts.down_proj_weight"
    sent[0][key] = sent[0][key][::-1]
    assert rules_and_keys(check_values(stacked, glm.trainer, sent)) == {"experts-permuted": {key}}


def test_one_name_of_a_shared_tensor_is_enough(glm):
    sent = sync(glm, 2)
    for tensors in sent:
        del tensors["model.layers.1.mlp.experts.gate_correction_bias"]
    report = check_values(glm.predict(2), glm.trainer, sent)
    assert (report.ok, report.findings) == (True, [])
    assert compared(report) == len(sent[0]) + 1  # the alias is compared under its other name


def test_negative_zero_equals_zero(glm):
    sent = sync(glm, 1)
    glm.trainer["model.norm.weight"][3] = 0.0
    sent[0]["model.norm.weight"][3] = -0.0
    assert_passes(glm.predict(), glm.trainer, sent)
