"""Each kind of change within an entry, and its impact."""

import pytest

import snapshot
from snapshot.core.manifest import Parameter
from support import changes_of, manifest_of, view

EXPERTS = tuple(f"layers.0.experts.{n}.w" for n in range(12))


def diff(old, new, **options):
    return snapshot.diff(manifest_of(old), manifest_of(new), **options)


@pytest.mark.parametrize(
    ("kind", "new", "detail"),
    [
        ("reshaped", Parameter((4, 2), "bfloat16", "split:1", (2, 8)), "[2, 4] -> [4, 2]"),
        ("reshaped", Parameter((2, 4), "bfloat16", "split:1", (2, 7)), "global shape [2, 8] -> [2, 7]"),
        ("retyped", Parameter((2, 4), "float32", "split:1", (2, 8)), "bfloat16 -> float32"),
        ("resharded", Parameter((2, 4), "bfloat16", "replicated", (2, 8)), "split:1 -> replicated"),
    ],
)
def test_a_field_that_changes_is_one_breaking_change(kind, new, detail):
    report = diff(view({"w": Parameter((2, 4), "bfloat16", "split:1", (2, 8))}), view({"w": new}))
    assert [(change.kind, change.impact, change.detail) for change in report.changes] == [(kind, "breaking", detail)]
    assert detail in str(report)


def test_an_unknown_placement_is_no_change():
    known, unknown = view({"w": Parameter((2,), "int8", "split:0", (4,))}), view({"w": Parameter((2,), "int8")})
    assert diff(known, unknown).ok
    assert diff(unknown, known).ok


@pytest.mark.parametrize(("old", "new"), [("t", "u"), ("t", None), (None, "t"), ("t", ("t",)), (EXPERTS, EXPERTS[:8])])
def test_training_names_that_change_appear_or_go(old, new):
    before, after = (view({"w": [2]}, {"w": names} if names else {}) for names in (old, new))
    assert changes_of(diff(before, after)) == {("remapped", "w", "w")}


def test_a_list_sorted_as_text_is_reordered_and_says_so():
    key = "layers.0.stack"
    report = diff(view({key: [12]}, {key: EXPERTS}), view({key: [12]}, {key: tuple(sorted(EXPERTS))}))
    assert changes_of(report) == {("reordered", key, key)}
    assert "position 2: experts.2 -> experts.10; the ids are now sorted as text" in str(report)


def test_another_order_is_not_blamed_on_sorting():
    assert "as text" not in str(diff(view({"w": [12]}, {"w": EXPERTS}), view({"w": [12]}, {"w": EXPERTS[::-1]})))


def test_keys_that_stop_sharing_a_tensor_are_retied():
    tied = view({"embed": [2], "head": Parameter((2,), "bfloat16", same_as="embed")})
    report = diff(tied, view({"embed": [2], "head": [2]}))
    assert changes_of(report) == {("retied", "embed", "embed"), ("retied", "head", "head")}


def test_a_tie_survives_a_rename_that_changes_which_key_is_first():
    old = view({"a": [2], "m": Parameter((2,), "bfloat16", same_as="a")}, {"a": "t", "m": "u"})
    new = view({"m": [2], "z": Parameter((2,), "bfloat16", same_as="m")}, {"z": "t", "m": "u"})
    assert changes_of(diff(old, new)) == {("renamed", "a", "z")}


def test_changes_to_a_mapping_with_no_tensor_are_compatible():
    old, new = view({"w": [1]}, {"a": "x", "b": "y"}), view({"w": [1]}, {"b": "z", "c": "v"})
    report = diff(old, new)
    assert changes_of(report) == {("removed", "a", ""), ("remapped", "b", "b"), ("added", "", "c")}
    assert not report.ok
    assert diff(old, new, fail_on="breaking").ok


def test_a_tensor_that_goes_while_its_mapping_stays_is_breaking():
    mapping = {"a": "a", "b": "b"}
    report = diff(view({"a": [1], "b": [1]}), view({"a": [1]}, mapping), fail_on="breaking")
    assert changes_of(report) == {("removed", "b", "")}
    assert not report.ok


def test_a_change_on_one_rank_is_found_and_names_the_rank():
    same = view({"w": [2]})
    report = snapshot.diff(manifest_of(same, same), manifest_of(same, view({"w": [3]})))
    assert [(change.kind, change.ranks) for change in report.changes] == [("reshaped", (1,))]
    assert "only on rank 1" in str(report)


def test_a_key_that_one_rank_loses_is_resharded():
    both = view({"a": [1], "b": [1]})
    report = snapshot.diff(manifest_of(both, both), manifest_of(both, view({"a": [1]})))
    assert changes_of(report) == {("resharded", "b", "b")}


def test_experts_that_swap_ranks_are_resharded():
    first, second = view({"experts.0.w": [1]}), view({"experts.1.w": [1]})
    report = snapshot.diff(manifest_of(first, second), manifest_of(second, first))
    assert [change.kind for change in report.changes] == ["resharded"] * 2


def test_a_difference_on_a_rank_that_the_old_side_lacks_is_found():
    same = view({"w": [2]})
    assert changes_of(snapshot.diff(manifest_of(same), manifest_of(same, view({"w": [3]})))) == {("reshaped", "w", "w")}


def test_revalued_entries_fold_and_the_first_diverging_step_leads():
    def table(first_bad_loss, first_bad_gradient):
        starts = {"loss": first_bad_loss, "grad": first_bad_gradient}
        digests = {f"step.{n}.{name}": "ab"[n >= start] * 32 for n in range(12) for name, start in starts.items()}
        return manifest_of(view({key: Parameter(digest=md5) for key, md5 in digests.items()}, {}), holds=["digests"])

    report = snapshot.diff(table(99, 99), table(3, 10))
    assert [change.new_keys[0] for change in report.changes][:2] == ["step.3.loss", "step.4.loss"]
    text = str(report)
    assert "11 of 24 differ" in text
    assert text.index("step.{3..11}.loss  (9 of 12)") < text.index("step.{10..11}.grad  (2 of 12)")


@pytest.mark.parametrize("old_ranks", [1, 3])
@pytest.mark.parametrize("lost", ["norm", "layers.1.w"])
def test_a_key_that_one_rank_lacks_is_found_against_another_number_of_ranks(old_ranks, lost):
    tensors = {"norm": [1], "layers.0.w": [1], "layers.1.w": [1]}
    whole, lacking = view(tensors), view({key: [1] for key in tensors if key != lost})
    report = snapshot.diff(manifest_of(*[whole] * old_ranks), manifest_of(whole, lacking))
    assert changes_of(report) == {("resharded", lost, lost)}
    assert "on every rank -> rank 0" in str(report)


def test_experts_that_are_dealt_out_match_a_baseline_of_all_of_them():
    dealt = manifest_of(*(view({"norm": [1], f"experts.{rank}.w": [1]}) for rank in (0, 1)))
    report = snapshot.diff(manifest_of(dealt.union), dealt)
    assert report.ok
    assert "old does not record 2 ranks" in str(report)


def second_name(of):
    return Parameter((2,), "bfloat16", same_as=of)


@pytest.mark.parametrize(("names", "passes"), [(None, True), ("a", True), ("z", True), ("b", False)])
def test_a_new_second_name_is_compatible_unless_it_is_fed_what_another_tensor_is(names, passes):
    old = view({"a": [2], "b": [2]})
    new = view({**old.parameters, "z": second_name("a")}, old.mapping | ({"z": names} if names else {}))
    report = diff(old, new, fail_on="breaking")
    assert (changes_of(report), report.ok) == ({("added", "", "z")}, passes)
    assert not diff(new, old, fail_on="breaking").ok


@pytest.mark.parametrize(
    ("names", "passes"),
    [(None, True), (("a.0", "a.1"), True), (("a.1", "a.0"), False), (("b.1", "b.0"), False), ("a.0", False)],
)
def test_a_new_second_name_of_a_stack_is_compatible_only_with_the_same_list(names, passes):
    old = view({"a": [2], "b": [2]}, {"a": ("a.0", "a.1"), "b": ("b.0", "b.1")})
    new = view({**old.parameters, "z": second_name("a")}, old.mapping | ({"z": names} if names else {}))
    assert diff(old, new, fail_on="breaking").ok == passes


def test_two_names_of_a_new_tensor_are_breaking():
    report = diff(view({"a": [2]}), view({"a": [2], "y": [2], "z": second_name("y")}))
    assert [change.impact for change in report.changes] == ["breaking"] * 2


def test_a_second_name_must_be_one_on_every_rank():
    old, tied, apart = view({"a": [2]}), view({"a": [2], "z": second_name("a")}), view({"a": [2], "z": [2]})
    assert not snapshot.diff(manifest_of(old, old), manifest_of(tied, apart), fail_on="breaking").ok


def test_a_rename_that_gains_a_second_name_is_no_split():
    new = view({"alias": [2], "experts.routed.w": second_name("alias")}, {"alias": "t", "experts.routed.w": "t"})
    report = diff(view({"experts.w": [2]}, {"experts.w": "t"}), new, fail_on="breaking")
    assert changes_of(report) == {("renamed", "experts.w", "experts.routed.w"), ("added", "", "alias")}
    assert report.ok
