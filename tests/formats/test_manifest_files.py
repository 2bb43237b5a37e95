"""Writing manifests, and reading them back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from upstream import upstream_baseline

import snapshot
from snapshot.core.manifest import Parameter, View
from snapshot.core.patterns import count_ids, format_ids, parse_ids
from support import edited_example, example, manifest_of, view

UPSTREAM = ["glm-4.5-air", "glm-4.5-air-mtp", "ernie-vl-before", "ernie-vl-after", "qwen3-vl-4b"]

names = st.text(min_size=1, max_size=6) | st.builds("e.{}.w.{}".format, st.integers(0, 9), st.sampled_from("0a"))
parameters = st.builds(
    Parameter,
    shape=st.lists(st.integers(0, 9), max_size=3).map(tuple),
    dtype=st.sampled_from(["int8", "bfloat16"]),
    placement=st.sampled_from([None, "replicated", "split:1"]),
    global_shape=st.sampled_from([None, (), (8,)]),
    same_as=st.none(),
    digest=st.none(),
)
views = st.builds(
    View,
    st.dictionaries(names, parameters, min_size=1, max_size=4),
    st.dictionaries(names, names | st.lists(names, max_size=8).map(tuple), max_size=4),
)


@given(st.lists(views, min_size=1, max_size=3))
def test_any_manifest_comes_back_whole(tmp_path, ranks):
    manifest_of(*ranks).save(tmp_path / "m.json")
    assert snapshot.load(tmp_path / "m.json").views == tuple(ranks)


@given(st.lists(st.integers(0, 40), min_size=1))
def test_ranges_keep_every_id_and_their_order(ids):
    assert parse_ids(format_ids(ids)) == ids
    assert count_ids(format_ids(ids)) == len(ids)


@pytest.mark.parametrize("name", UPSTREAM)
def test_upstreams_text_survives_json_byte_for_byte(tmp_path, name):
    original = upstream_baseline(name, tmp_path)
    snapshot.load(original).save(tmp_path / "m.json")
    snapshot.load(tmp_path / "m.json").save(tmp_path / "m.txt")
    assert (tmp_path / "m.txt").read_bytes() == b"".join(sorted(original.read_bytes().splitlines(keepends=True)))


@pytest.mark.parametrize("trainer_degree", [1, 8, 32, 64])
def test_no_line_of_a_real_manifest_passes_400_characters(tmp_path, trainer_degree):
    folder = example("ernie-4.5-vl-28b-a3b")
    manifest = snapshot.capture_path(folder, "predict", 2, enable_mm=True, trainer_degree=trainer_degree)
    manifest.save(tmp_path / "m.json")
    assert max(map(len, (tmp_path / "m.json").read_text().splitlines())) <= 400
    assert snapshot.load(tmp_path / "m.json") == manifest


def test_the_bytes_do_not_depend_on_the_folder_or_on_secrets(tmp_path, monkeypatch):
    for name in ("here", "there"):
        monkeypatch.setenv("FD_API_KEY", f"secret-{name}")
        folder = edited_example("qwen3-8b", tmp_path / name, _name_or_path=str(tmp_path / name))
        snapshot.capture_path(folder).save(tmp_path / f"{name}.json")
    text = (tmp_path / "here.json").read_text()
    assert text == (tmp_path / "there.json").read_text()
    keys = [entry["key"] for entry in json.loads(text)["entries"]]
    assert keys == sorted(keys)
    assert text.count('\n    {"key": ') == len(keys)


def test_a_prediction_is_written_as_text_only_when_asked_for_by_name(tmp_path):
    with pytest.raises(snapshot.SnapshotError, match="cannot mark this manifest as predicted"):
        manifest_of(view({"a": [1]}), engine="predict").save(tmp_path / "m.txt")
    snapshot.capture_path(example("qwen3-8b"), "predict").save(tmp_path / "m.txt")
    assert "lm_head.linear.weight:lm_head.weight\n" in (tmp_path / "m.txt").read_text()


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(snapshot.SnapshotError, match="No space left"):
        manifest_of(view({"a": [1]})).save(tmp_path / "m.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.json", "old")]


def test_a_long_manifest_reads_the_same_in_any_layout_and_a_fault_deep_in_it_is_found(tmp_path):
    manifest = manifest_of(view({f"layers.{n}.weight": [n] for n in range(3000)}))
    manifest.save(file := tmp_path / "m.json")
    text = file.read_text()
    for layout in (text, json.dumps(json.loads(text)), json.dumps(json.loads(text), indent=2) + "\n"):
        file.write_text(layout)
        assert snapshot.load(file) == manifest
    faults = {'"key": "layers.0.weight"': "duplicate key", '"key" "layers.999.weight"': "line 30"}
    for replacement, cause in faults.items():
        file.write_text(text.replace('"key": "layers.999.weight"', replacement))
        with pytest.raises(snapshot.SnapshotError, match=cause):
            snapshot.load(file)


def test_ranks_that_hold_the_same_share_it_when_another_differs(tmp_path):
    stack = {"stack": tuple(f"e.{expert}.w" for expert in range(8))}
    usual, first = view({"stack": [2]}, stack), view({"stack": [3], "bias": [1]}, stack)
    manifest_of(usual, first, usual, usual).save(tmp_path / "m.json")
    views = snapshot.load(tmp_path / "m.json").views
    assert views == (usual, first, usual, usual)
    assert views[0] is views[2] is views[3]
    assert views[0].mapping["stack"] is views[1].mapping["stack"]


@pytest.mark.parametrize("fallback", [False, True])
def test_a_file_tells_that_its_prediction_was_a_fallback(tmp_path, fallback):
    manifest_of(view({"a": [1]}), engine="predict", fallback=fallback).save(tmp_path / "m.json")
    assert snapshot.load(tmp_path / "m.json").provenance.fallback is fallback
