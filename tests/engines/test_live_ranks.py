"""The library on two real ranks, under `python -O`. One launch of trainer_rank.py serves every test."""

import json
from pathlib import Path

import pytest

import snapshot


@pytest.fixture(scope="module")
def results(shared_site):
    launched = shared_site.launch(
        "--nproc_per_node", 2, Path(__file__).with_name("trainer_rank.py"), PYTHONOPTIMIZE="1"
    )
    paths = [shared_site.work / f"results.{rank}.json" for rank in (0, 1)]
    assert all(path.exists() for path in paths), launched.stdout
    first, second = (json.loads(path.read_text()) for path in paths)
    return {case: (first[case], second[case]) for case in first}


@pytest.fixture
def saved(shared_site, results):
    return lambda name: [snapshot.load(shared_site.work / f"{name}.{rank}.json") for rank in (0, 1)]


def test_a_matching_model_passes_on_both(results):
    assert results["matching"] == (["passed", ""], ["passed", ""])


def test_a_fault_on_rank_1_raises_the_same_report_on_both(results):
    first, second = results["fault"]
    assert first == second
    assert first[0] == "MismatchError"
    assert "qwen2.norm.weight" in first[1]
    assert "rank 1" in first[1]


def test_without_a_group_each_rank_answers_for_itself(results):
    assert [kind for kind, _ in results["fault without a group"]] == ["passed", "MismatchError"]


@pytest.mark.parametrize(("case", "cause"), [("no baseline", "missing.json"), ("no model", "the model is empty")])
def test_an_error_on_rank_1_is_the_same_error_on_both(results, case, cause):
    first, second = results[case]
    assert first == second
    assert first[0] == "SnapshotError"
    assert first[1].startswith("rank 1: ")
    assert cause in first[1]


def test_the_ranks_are_still_in_step_afterwards(results):
    assert results["next collective"] == ([0, 1], [0, 1])


def test_a_capture_leaves_the_mapping_cache_the_tensors_and_the_global_state_alone(results):
    # At the trainer's degree, 4, text and image experts alternate. At the default, 2, they would come in pairs.
    expected = {"experts": [0, 2, 4, 6], "allocated": [], "same_state": True}
    assert results["untouched"] == (expected, expected)


def test_distributed_tensors_give_local_and_global_shapes(saved):
    first, second = saved("placements")
    assert first == second
    assert [view.parameters["sharded"][:4] for view in first.views] == [
        ((4, 3), "float32", "split:1", (4, 5)),
        ((4, 2), "float32", "split:1", (4, 5)),
    ]
    assert first.parameters["copied"].placement == "replicated"
    assert first.parameters["weight"][:3] == ((4, 6), "bfloat16", "split:0")
    assert first.parameters["bias"].placement is None


def test_a_live_capture_has_the_recipe_and_the_layout_of_the_prediction(saved, shared_site):
    live = saved("quantized")[0]
    predicted = snapshot.load(shared_site.predict("qwen2 --tensor_parallel_size 2 --quantization wint8"))

    assert live.recipe == predicted.recipe
    assert not snapshot.diff(predicted, live).changes
