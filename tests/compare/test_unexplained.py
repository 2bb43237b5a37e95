"""A rename or a merge says no more than it is: what else changed is a change of its own."""

import pytest

import snapshot
from snapshot.core.manifest import Parameter
from support import manifest_of, view

EXPERTS = tuple(f"layers.0.mlp.experts.{n}.w" for n in range(12))
STACK = "layers.0.mlp.experts.w"
GATE, UP, FUSED = (f"layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "up_gate"))
BIASES = ("layers.0.mlp.text.bias", "layers.0.mlp.image.bias")


def tensor(*shape, dtype="bfloat16", placement=None):
    return Parameter(shape, dtype, placement)


def kinds_beside_the_declared(old, new):
    known = [{"kind": kind, "keys": "**", "reason": "agreed"} for kind in ("merged", "split", "renamed")]
    report = snapshot.diff(old, new, settings={"known": known})
    assert sum(report.hidden.values()) > 0
    assert report.ok == (not report.changes)
    return {change.kind for change in report.changes}


BIAS_PARTS = view(dict.fromkeys(BIASES, (1, 64)), dict.fromkeys(BIASES, "t"))
PROJECTIONS = view({GATE: (8, 8), UP: (8, 8)})
EXPERT_PARTS = view(dict.fromkeys(EXPERTS, tensor(4, 8, placement="split:1")))


@pytest.mark.parametrize(
    ("parts", "key", "whole", "names", "expected"),
    [
        (BIAS_PARTS, "layers.0.mlp.bias", tensor(2, 64), "t", set()),
        (BIAS_PARTS, "layers.0.mlp.bias", tensor(1, 64), "t", set()),
        (BIAS_PARTS, "layers.0.mlp.bias", tensor(7, 3, dtype="int8"), "t", {"reshaped", "retyped"}),
        (BIAS_PARTS, "layers.1.mlp.bias", tensor(2, 64), "t", {"remapped"}),
        (PROJECTIONS, FUSED, tensor(8, 16), FUSED, set()),
        (PROJECTIONS, FUSED, tensor(8, 16), (GATE, UP), set()),
        (PROJECTIONS, FUSED, tensor(8, 16), (UP, GATE), {"reordered"}),
        (PROJECTIONS, FUSED, tensor(8, 16), FUSED.replace("1", "0"), {"remapped"}),
        (PROJECTIONS, FUSED, tensor(8, 16), None, {"remapped"}),
        (PROJECTIONS, FUSED, tensor(8, 8), (GATE, UP), {"reshaped"}),
        (EXPERT_PARTS, STACK, tensor(12, 4, 8, placement="split:2"), EXPERTS, set()),
        (EXPERT_PARTS, STACK, tensor(12, 8, 4), EXPERTS, {"reshaped"}),
        (EXPERT_PARTS, STACK, tensor(12, 4, 8, placement="split:1"), EXPERTS, {"resharded"}),
        (EXPERT_PARTS, STACK, tensor(12, 4, 8), tuple(sorted(EXPERTS)), {"reordered"}),
    ],
)
def test_a_declared_merge_or_split_hides_only_that(parts, key, whole, names, expected):
    sides = manifest_of(parts), manifest_of(view({key: whole}, {key: names} if names else {}))
    assert kinds_beside_the_declared(*sides) == expected
    assert kinds_beside_the_declared(*reversed(sides)) == expected


def test_a_merge_is_looked_at_on_every_rank():
    right, wrong = view({FUSED: (8, 16)}), view({FUSED: tensor(8, 16, dtype="int8")})
    old = manifest_of(PROJECTIONS, PROJECTIONS)
    assert kinds_beside_the_declared(old, manifest_of(right, wrong)) == {"retyped"}
    assert kinds_beside_the_declared(old, manifest_of(right, view({}))) == {"resharded"}


def renamed(names_by_new_key):
    """Keys that mapped to themselves, and the keys that now have those training names."""
    old = view(dict.fromkeys(names_by_new_key.values(), (8,)))
    return manifest_of(old), manifest_of(view(dict.fromkeys(names_by_new_key, (8,)), names_by_new_key))


@pytest.mark.parametrize(
    "mapping",
    [
        {"layers.0.qk_norm.q_norm.w": "layers.0.k_norm.w", "layers.0.qk_norm.k_norm.w": "layers.0.q_norm.w"},
        {"model.layers.0.key_norm.w": "layers.0.q_norm.w"},
        {f"model.layers.{n}.w": f"layers.{3 - n}.w" for n in range(4)},
        {f"model.layers.{n + 1}.w": f"layers.{n}.w" for n in range(4)},
        {"model.red.w": "green.w", "model.green.w": "blue.w", "model.blue.w": "red.w"},
        {"model.embed_tokens.w": "lm_head.w", "model.lm_head.w": "embed_tokens.w"},
    ],
)
def test_a_rename_that_the_keys_contradict_is_remapped(mapping):
    old, new = renamed(mapping)
    report = snapshot.diff(old, new, fail_on="breaking")
    assert {change.new_keys[0] for change in report.changes if change.kind == "remapped"} == set(mapping)
    assert {change.impact for change in report.changes} == {"breaking"}
    assert kinds_beside_the_declared(old, new) == {"remapped"}


@pytest.mark.parametrize(
    "mapping",
    [
        {"layers.0.qk_norm.q_norm.w": "layers.0.q_norm.w", "layers.0.qk_norm.k_norm.w": "layers.0.k_norm.w"},
        {"layers.0.query_norm.w": "layers.0.q_norm.w", "layers.0.gate_up.w": "layers.0.up_gate.w"},
        {"model.vision.norm.w": "visual.norm.w", "model.language_model.norm.w": "model.norm.w"},
        {f"stages.0.layers.{n}.w": f"layers.{n}.w" for n in range(4)},
    ],
)
def test_a_rename_that_the_keys_agree_with_stays_compatible(mapping):
    assert snapshot.diff(*renamed(mapping), fail_on="breaking").ok


@pytest.mark.parametrize("before", ["layers.{}.w", "layer_{}.w"])
@pytest.mark.parametrize(("order", "ok"), [(range(12), True), (range(1, 13), True), (range(11, -1, -1), False)])
def test_numbers_within_words_keep_their_order(before, order, ok):
    def side(spelling, numbers):
        names = {spelling.format(number): f"trained.{place}.w" for place, number in enumerate(numbers)}
        return manifest_of(view(dict.fromkeys(names, (2,)), names))

    report = snapshot.diff(side(before, range(12)), side("block{}.w", order), fail_on="breaking")
    assert (report.ok, {change.kind for change in report.changes}) == (
        ok,
        {"renamed"} if ok else {"renamed", "remapped"},
    )
