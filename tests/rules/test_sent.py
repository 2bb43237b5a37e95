"""`--sent`: what the receiver would skip, never get or reject, and which file belongs to which rank."""

import numpy as np
import paddle
import pytest
import safetensors.numpy

import snapshot
from snapshot import SnapshotError
from snapshot.checkpoints.delivery import open_sent
from snapshot.core.manifest import Parameter, Recipe
from snapshot.rules.sent import check_sent
from support import ROOT, manifest_of, run, view

TIED = Recipe({"tie_word_embeddings": True}, {"tensor_parallel_size": 1})
ONE_RANK = manifest_of(view({"w": (2, 3)}))
# Each rank has a key of its own, so a file that goes to the wrong rank shows.
TWO_RANKS = manifest_of(*(view({"w": (2, 3), f"experts.{rank}": (2, 3)}) for rank in range(2)))


def tensor(*shape, dtype="bfloat16"):
    return paddle.ones(shape or (2, 3)).astype(dtype)


def state(rank):
    return {"w": tensor(), f"experts.{rank}": tensor()}


def save(folder, files, safetensors=True):
    for name, tensors in files.items():
        paddle.save(tensors, str(folder / f"model_state.{name}.pdparams"), safetensors=safetensors)
    return folder


def check(manifest, sent, strategy=None):
    return check_sent(manifest, open_sent(sent, len(manifest.views)), strategy)


def found(manifest, sent, strategy=None):
    return sorted((finding.rule, finding.keys, finding.ranks) for finding in check(manifest, sent, strategy).findings)


@pytest.mark.parametrize("as_safetensors", [False, True])
@pytest.mark.parametrize(
    "names", [("tp0.0", "tp1.1"), ("tp0.7", "tp1.2"), ("tp00", "tp01"), ("tp09", "tp010"), ("tp0.5", "tp03")], ids=str
)
def test_every_naming_in_either_format(tmp_path, names, as_safetensors):
    save(tmp_path, {name: state(rank) for rank, name in enumerate(names)}, safetensors=as_safetensors)
    outcome = check(TWO_RANKS, tmp_path, None if as_safetensors else "ipc")
    assert (outcome.findings, outcome.compared) == ([], 3)
    assert any("GPU id" in notice for notice in outcome.notices) == ("." not in names[1])


def test_parts_come_before_a_whole_file_and_that_before_the_older_name(tmp_path):
    stale = {"stale": tensor()}
    files = {"tp0.4.part0": {"w": tensor()}, "tp0.4.part1": {"experts.0": tensor()}, "tp0.4": stale, "tp04": stale}
    outcome = check(TWO_RANKS, save(tmp_path, files | {"tp1.5": state(1), "tp05": stale, "tp1.5.partx": stale}))
    assert not outcome.findings
    assert "would not load them" in outcome.notices[0]


def test_parts_load_by_number_and_an_overwritten_tensor_is_still_validated(tmp_path):
    save(tmp_path, {"tp0.0.part10": {"w": tensor()}, "tp0.0.part2": {"w": tensor(1, 1)}})
    assert open_sent(tmp_path, 1)[0]["w"].shape == (2, 3)
    assert found(ONE_RANK, tmp_path) == [("sent-mismatch", ("w",), (0,))]


@pytest.mark.parametrize("name", ["tp1.1", "tp01"])
def test_a_rank_that_is_left_out(tmp_path, name):
    save(tmp_path, {name: state(1)})
    keys = ("experts.0", "w")
    assert found(TWO_RANKS, tmp_path) == [("never-sent", keys, (0,))]
    file = tmp_path / f"model_state.{name}.pdparams"
    for some_ranks in (file, [None, state(1)], {1: state(1)}, [None, file]):
        assert found(TWO_RANKS, some_ranks) == [("not-checked", keys, (0,))]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no file here has a name that FastDeploy loads"),
        (["tp1"], "no file here has a name that FastDeploy loads"),
        (["tp05"], "cannot tell which of 2 rank"),
        (["tp0.0", "tp0.4", "tp1.1"], "rank 0 has files for several GPUs"),
        (["tp0.0", "tp1.1", "tp2.2"], "sent to rank 2, but the manifest has 2"),
        (["tp00", "tp01", "tp02", "tp03"], "sent to rank 3, but the manifest has 2"),
    ],
)
def test_folders_that_cannot_be_told(tmp_path, names, cause):
    with pytest.raises(SnapshotError, match=cause):
        check(TWO_RANKS, save(tmp_path, dict.fromkeys(names, state(0))))


def test_a_file_of_any_name_serves_one_rank_only(tmp_path):
    paddle.save({"w": tensor()}, path := str(tmp_path / "weights"), safetensors=True)
    assert found(ONE_RANK, path) == []
    with pytest.raises(SnapshotError, match="does not say which"):
        check(TWO_RANKS, path)


def test_nested_keys_are_not_joined_into_a_pass(tmp_path):
    with pytest.raises(SnapshotError, match="nested"):
        check(
            manifest_of(view({"model.w": (2, 3)})),
            save(tmp_path, {"tp00": {"model": {"w": tensor()}}}, safetensors=False),
        )


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"w": tensor()}, "does not say which"),
        ([None, None], "nothing for any rank"),
        ([state(0), 3], "rank 1's sent model must have a state_dict"),
        ([state(0), {"w": 3}], "rank 1's sent model's tensor 'w': not a tensor"),
        ("no/such/folder", "no such file"),
        ("", "is empty"),
    ],
)
def test_library_input_that_cannot_be_told(sent, cause):
    with pytest.raises(SnapshotError, match=cause):
        check(TWO_RANKS, sent)


def test_findings_by_rank():
    sent = [state(0) | {"extra": tensor()}, {"w": tensor(3, 2), "experts.0": tensor(), "extra": tensor()}]
    assert found(TWO_RANKS, sent) == [
        ("never-sent", ("experts.1",), (1,)),
        ("sent-mismatch", ("w",), (1,)),
        ("unknown-to-rollout", ("experts.0",), (1,)),
        ("unknown-to-rollout", ("extra",), (0, 1)),
    ]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (tensor(3, 2), "[3, 2] instead of [2, 3] (transposed)"),
        (tensor(2, 6), "the full tensor"),
        (tensor(1, 2, 3), "[1, 2, 3] instead of [2, 3]"),
        (tensor(dtype="float16"), "float16 instead of bfloat16"),
    ],
)
def test_shape_and_dtype_must_match_exactly(wrong, words):
    (finding,) = check(TWO_RANKS, [state(0) | {"w": wrong}, state(1)]).findings
    assert (finding.rule, finding.level) == ("sent-mismatch", "error")
    assert words in finding.message


def test_a_training_name_is_recognised():
    manifest = manifest_of(view({"w": (2, 3)}, {"w": "model.w"}))
    assert "apply the mapping" in check(manifest, {"model.w": tensor()}).findings[1].message


def test_storage_dtypes_are_allowed_only_where_the_real_ones_cannot_be_written(tmp_path):
    manifest = manifest_of(view({"w": (2, 3), "q": Parameter((2, 3), "float8_e4m3fn")}))
    right = {"w": tensor(), "q": tensor(dtype="float8_e4m3fn")}
    as_numpy = {key: value.numpy() for key, value in right.items()}
    safetensors.numpy.save_file(as_numpy, tmp_path / "by_numpy")
    for sent in (right, as_numpy, save(tmp_path, {"tp00": right})):
        assert found(manifest, sent) == []
    # Read back by the receiver's own call, these files give int8. As a record of another channel they are fine.
    for sent in (tmp_path / "by_numpy", save(tmp_path, {"tp00": right}, safetensors=False)):
        assert ("sent-mismatch", ("q",), (0,)) in found(manifest, sent)
        assert found(manifest, sent, "ipc") == []
    assert paddle.load(str(tmp_path / "by_numpy"), safetensors=True)["q"].dtype == paddle.int8
    assert "int8 was treated as float8" in check(manifest, as_numpy).notices[0]
    really_int8 = right | {"q": tensor(dtype="int8")}
    other_float8 = right | {"q": tensor(dtype="float8_e5m2")}
    for sent in (really_int8, other_float8, save(tmp_path, {"tp00": really_int8}, safetensors=True)):
        assert found(manifest, sent) == [("sent-mismatch", ("q",), (0,))]


def test_an_unsent_key_is_excused_only_by_a_sent_twin():
    manifest = manifest_of(view({"a": (2, 3), "b": Parameter((2, 3), "bfloat16", same_as="a"), "c": (2, 3)}))
    assert found(manifest, {"a": tensor(), "c": tensor()}) == found(manifest, {"b": tensor(), "c": tensor()}) == []
    assert found(manifest, {"c": tensor()}) == [("never-sent", ("a", "b"), (0,))]


def test_fastdeploys_tied_head_must_be_sent():
    manifest = manifest_of(view({"embed.weight": (3, 2), "lm_head.linear.weight": (2, 3)}), recipe=TIED)
    (finding,) = check(manifest, {"embed.weight": tensor(3, 2)}).findings
    assert (finding.rule, finding.keys) == ("never-sent", ("lm_head.linear.weight",))
    assert "tied embeddings" in finding.message


def test_a_tied_head_that_the_rollout_model_lacks_raises_no_alarm(tmp_path):
    embedding = view({"embed.weight": (2, 3)})
    shared = dict.fromkeys(["embed.weight", "lm_head.weight"], tensor())
    separate = {key: tensor() for key in shared}
    assert found(manifest_of(embedding), shared) == []
    assert found(manifest_of(embedding), save(tmp_path, {"tp00": shared}, safetensors=False), "ipc") == []
    assert found(manifest_of(embedding, recipe=TIED), separate) == []
    assert found(manifest_of(embedding), separate) == [("unknown-to-rollout", ("lm_head.weight",), (0,))]


def test_a_manifest_without_shapes_checks_the_names_on_every_rank(tmp_path):
    (baseline := tmp_path / "baseline.txt").write_text("a\na:a\nb\nb:b\n")
    save(tmp_path, {"tp00": {"a": tensor(), "b": tensor()}, "tp01": {"a": tensor()}})
    assert found(snapshot.load(baseline), tmp_path) == [
        ("never-sent", ("b",), (1,)),
        ("not-checked", ("a",), (0, 1)),
        ("not-checked", ("b",), (0,)),
    ]


def test_a_model_and_a_lazy_one():
    model = paddle.nn.Linear(2, 3)
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 3)
    manifest = snapshot.capture(model)
    assert found(manifest, model) == found(manifest, [model]) == []
    assert found(manifest, lazy) == [("not-checked", ("bias", "weight"), (0,))]


def test_through_the_library_and_the_command(tmp_path):
    assert snapshot.check(ONE_RANK, sent={"w": np.ones((2, 3), "uint16")}).ok
    assert not snapshot.check(ONE_RANK, sent={}).ok
    ONE_RANK.save(manifest := tmp_path / "rollout.json")
    result = run("check", manifest, "--sent", save(tmp_path, {"tp0.0": {"v": tensor()}}), cwd=ROOT)
    assert result.returncode == 1, result.stderr
    assert "never-sent" in result.stdout
    assert "unknown-to-rollout" in result.stdout
