"""A trainer's manifest may hold each rank's part of a tensor and not the whole."""

import pytest
from rules.values.tiny_models import compared, rules_and_keys

import snapshot
from snapshot.core.manifest import Parameter, split_on
from support import manifest_of, view

QKV = "model.layers.0.self_attn.qkv_proj.weight"  # [32, 64] as a whole


def check(glm, part, ranks):
    tensors = {name: Parameter(array.shape, array.dtype.name) for name, array in glm.trainer.items()}
    return snapshot.check(glm.predict(4), manifest_of(*[view(tensors | {QKV: part})] * ranks))


@pytest.mark.parametrize(
    ("part", "ranks", "rule"),
    [
        (Parameter((32, 32), "bfloat16", split_on(1)), 2, None),
        (Parameter((32, 32), "bfloat16", split_on(1), global_shape=(32, 64)), 1, None),
        (Parameter((32, 64), "bfloat16", split_on(1)), 2, "shape-mismatch"),
        (Parameter((32, 64), "bfloat16", split_on(1), global_shape=(32, 128)), 1, "shape-mismatch"),
        (Parameter((32, 64), "bfloat16", split_on(1)), 1, "not-checked"),  # one rank of an unknown number
    ],
)
def test_a_split_tensor_is_judged_as_a_whole(glm, part, ranks, rule):
    assert rules_and_keys(check(glm, part, ranks)) == ({rule: {QKV}} if rule else {})


def test_several_ranks_that_do_not_say_what_they_split(glm):
    report = check(glm, Parameter((32, 64), "bfloat16"), 2)
    assert rules_and_keys(report) == {"not-checked": set(glm.predict().mapping)}
    assert compared(report, "trainer shapes") == 0
