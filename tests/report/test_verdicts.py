"""Never a false pass: what is 0, 1 and 2."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import snapshot
from snapshot.compare.comparison import Comparison
from snapshot.core.manifest import Parameter, Recipe
from snapshot.report.reports import DiffReport
from support import example, manifest_of, run, view

FULL = manifest_of(view({"a": [2]}))
NAMES = manifest_of(view({"a": Parameter()}), holds=["mapping"], engine="text")
PREDICTED = manifest_of(view({"a": [2]}), engine="predict")


def known(kind, keys):
    return {"known": [{"kind": kind, "keys": keys, "reason": "agreed with the trainer"}]}


def test_an_old_side_that_holds_less_is_compared_with_a_notice():
    report = snapshot.diff(NAMES, FULL)
    assert report.ok
    assert "not compared, since old lacks them: shapes and dtypes" in str(report)


def test_a_new_side_that_holds_less_needs_allow_partial():
    assert snapshot.diff(FULL, NAMES).exit_code == 2
    allowed = snapshot.diff(FULL, NAMES, allow_partial=True)
    assert allowed.ok
    assert "not compared, since new lacks them: shapes and dtypes" in str(allowed)


def test_a_change_is_still_a_change_when_the_new_side_holds_less():
    assert snapshot.diff(manifest_of(view({"a": [2], "b": [2]})), NAMES).exit_code == 1


def test_one_rank_of_two_is_less():
    both = manifest_of(view({"a": [2]}), view({"a": [2]}))
    assert snapshot.diff(both, both.rank(0)).exit_code == 2


def test_a_prediction_does_not_pass_for_a_real_capture():
    assert snapshot.diff(FULL, PREDICTED, allow_partial=True).exit_code == 2
    for old, new in ((PREDICTED, FULL), (PREDICTED, PREDICTED)):
        report = snapshot.diff(old, new)
        assert report.ok
        assert "(predicted)" in str(report)


def test_a_report_has_no_truth_value():
    for report in (snapshot.diff(FULL, FULL), snapshot.check(FULL)):
        with pytest.raises(TypeError, match="ok"):
            bool(report)


def test_an_unknown_fail_on_is_refused():
    with pytest.raises(snapshot.SnapshotError, match="any or breaking"):
        snapshot.diff(FULL, FULL, fail_on="never")


def test_a_known_pattern_matches_whole_segments_and_counts_what_it_hid():
    keys = ["layers.0.mlp.gate.weight", "layers.1.mlp.gate.weight", "layers.0.mlp.gate_up_proj.weight"]
    old, new = (manifest_of(view(dict.fromkeys(keys, Parameter((2,), dtype)))) for dtype in ("float32", "bfloat16"))
    report = snapshot.diff(old, new, settings=known("retyped", "mlp.gate"))
    assert [change.new_keys for change in report.changes] == [(keys[2],)]
    assert "retyped mlp.gate hides 2: agreed with the trainer" in str(report)
    assert snapshot.diff(old, new, settings=known("retyped", "layers.*.**.weight")).ok
    assert len(snapshot.diff(old, new, settings=known("reshaped", "mlp.gate")).changes) == 3


def test_a_known_pattern_that_matches_nothing_is_reported():
    assert "added nowhere matches nothing" in str(snapshot.diff(FULL, FULL, settings=known("added", "nowhere")))


def test_a_known_finding_is_hidden_key_by_key():
    manifest = manifest_of(view({"a": [1], "cache.b": [1], "c": [1]}, {"a": "a"}))
    report = snapshot.check(manifest, settings=known("unmapped-parameter", "cache"))
    assert [finding.keys for finding in report.findings] == [("c",)]


def test_warnings_fail_only_on_request():
    manifest = manifest_of(view({"a": [1]}, {"a": "a", "ghost": "ghost"}))
    assert snapshot.check(manifest).ok
    assert snapshot.check(manifest, fail_on="warning").exit_code == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"known": [{"kind": "added", "keys": "a"}]}, "missing required field `reason`"),
        (known("add", "a"), "kind is 'add'"),
        ({"ignore": []}, "unknown field `ignore`"),
        ({"trainer": {"qkv_order": "auto"}}, "qkv_order: must be one of .*'blocks'"),
    ],
)
def test_bad_settings_name_the_cause(settings, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        snapshot.diff(FULL, FULL, settings=settings)


def test_a_sync_that_is_given_for_one_rank_of_two_needs_allow_partial():
    both, sent = manifest_of(view({"a": [2]}), view({"a": [2]})), {1: dict(FULL.parameters)}
    assert snapshot.check(both, sent=sent).exit_code == 2
    assert snapshot.check(both, sent=sent, allow_partial=True).ok


@pytest.mark.parametrize("sent", [{1: dict(FULL.parameters)}, [dict(FULL.parameters), None]])
def test_a_rank_that_is_left_out_counts_against_a_text_baseline_too(sent):
    assert snapshot.check(NAMES, sent=sent).exit_code == 2


@pytest.fixture
def sent_folder(tmp_path):
    save_file({"a": np.zeros(2, "float32")}, tmp_path / "model_state.tp0.0.pdparams")
    return tmp_path


def test_files_for_the_one_rank_that_a_manifest_holds_are_not_the_whole_sync(sent_folder):
    local = manifest_of(view({"a": Parameter((2,), "float32")}), recipe=Recipe({}, {"tensor_parallel_size": 2}))
    report = snapshot.check(local, sent=sent_folder)
    assert (report.exit_code, "1 of its model's 2 ranks" in str(report)) == (2, True)


def test_an_empty_word_for_sent_is_not_the_working_directory(sent_folder):
    manifest_of(view({"a": Parameter((2,), "float32")})).save(sent_folder / "m.json")
    assert [run("check", "m.json", "--sent", word, cwd=sent_folder).returncode for word in (".", "")] == [0, 2]


def test_a_diff_of_checkpoints_says_that_it_compared_no_values(sent_folder):
    (file,) = sent_folder.iterdir()
    assert "not compared: the tensors' values" in str(snapshot.diff(file, file))


def test_two_ranks_that_hold_no_tensor_are_no_pass():
    empty = manifest_of(view({"a": [2]}), view({})).rank(1)
    report = snapshot.diff(empty, empty, allow_partial=True)
    assert (report.exit_code, "nothing was compared" in str(report)) == (2, True)


def test_a_capture_that_fails_without_a_word_is_no_pass():
    assert DiffReport([Comparison("m", error="")]).exit_code == 2


def test_a_trainer_of_which_the_mapping_asks_nothing_is_no_pass():
    only_dangling = manifest_of(view({"w.weight_scale": [2]}, {"ghost": "ghost"}))
    assert snapshot.check(only_dangling, allow_partial=True).exit_code == 2
    report = snapshot.check(only_dangling, trainer=FULL, allow_partial=True)
    assert (report.exit_code, "no trainer names could be compared" in str(report)) == (2, True)


@pytest.mark.parametrize("side", ["trainer", "sent"])
def test_no_tensor_in_common_is_no_pass_even_when_that_is_declared(side):
    given = {side: {"v_head.weight": np.ones(2, "float32")}, "strategy": "load_weights" if side == "sent" else None}
    report = snapshot.check(FULL, **given, allow_partial=True, settings=known("missing-in-trainer", "**"))
    assert (report.exit_code, "no trainer names could be compared" in str(report)) == (2, True)


def test_tensors_without_elements_are_no_pass():
    empty, full = {"a": np.zeros(0, "float32")}, {"b": np.ones(2, "float32")}
    only_empty = manifest_of(view({"a": Parameter((0,), "float32")}))
    both = manifest_of(view({"a": Parameter((0,), "float32"), "b": Parameter((2,), "float32")}))
    options = {"values": True, "allow_partial": True, "settings": known("never-sent", "b")}

    assert snapshot.plan(only_empty, empty).report.exit_code == 2
    assert snapshot.check(both, empty | full, empty, **options).exit_code == 2
    assert snapshot.check(both, empty | full, empty | full, values=True).ok


def test_a_sync_of_nothing_is_no_pass_even_when_its_findings_are_declared():
    assert snapshot.check(FULL, sent={}).exit_code == 1
    assert snapshot.check(FULL, sent={}, settings=known("never-sent", "**")).exit_code == 2


def test_the_librarys_errors_name_its_own_arguments():
    assert 'engine="predict"' in str(snapshot.diff(FULL, PREDICTED))
    with pytest.raises(snapshot.SnapshotError, match="trainer= in Python"):
        snapshot.capture_path(example("qwen3-8b"), "predict", trainer=FULL)
