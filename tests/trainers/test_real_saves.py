"""One set of weights, saved in every way by PaddleFormers' Trainer, converts to the same bytes."""

import shutil

import paddle
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import tiny_model
from trainers.published import converted, exactly, make_plan
from trainers.real_saves import saved

import snapshot
from support import keys_by_rule

pytestmark = pytest.mark.slow

WAYS = {"native": "paddleformers", "unified": "paddleformers", "flex": "paddleformers"}
FUSED = {f"fused-{way}": form for way, form in (WAYS | {"default": "paddleformers_mixed"}).items()}
UNFUSED = {f"unfused-{way}": form for way, form in (WAYS | {"default": "huggingface"}).items()}
SPLIT = {"tp-native": "paddleformers", "tp-flex": "paddleformers", "tp-default": "paddleformers_mixed"}
SAVES = {
    "glm": FUSED | UNFUSED | SPLIT | {"tp-unified": "paddleformers_mixed"},
    "qwen2": FUSED | UNFUSED | SPLIT | {"pp-native": "paddleformers"},
    "qwen3": FUSED | UNFUSED,
    "qwen3_moe": FUSED | UNFUSED,
    "ernie": FUSED | {"fused-default": "huggingface"},  # this release never fuses it
}


@pytest.mark.parametrize(("name", "way"), [(name, way) for name, ways in SAVES.items() for way in ways])
def test_every_save_converts_to_the_same_bytes(tmp_path_factory, name, way):
    model = tiny_model(tmp_path_factory, name)
    checkpoint = saved(tmp_path_factory, name, way)
    for size in (1, 4):
        manifest = model.predict(size)
        plan = make_plan(manifest, checkpoint)
        assert plan.plan.format.name == SAVES[name][way]
        # The independent sender knows two of the families. For the others, the live weights are the measure.
        right = sync(model, size) if name in ("glm", "qwen2") else converted(make_plan(manifest, model.trainer))
        assert exactly(converted(plan)) == exactly(right)
    report = snapshot.check(manifest, checkpoint, right, values=True, trainer_format="auto")
    assert report.ok, str(report)


@pytest.mark.parametrize("form", ["auto", "paddleformers_mixed"])
def test_the_half_size_matrices_of_a_tensor_parallel_unified_save_stay_an_error(tmp_path_factory, form):
    manifest = tiny_model(tmp_path_factory, "qwen2").predict(2)
    report = snapshot.check(
        manifest, saved(tmp_path_factory, "qwen2", "tp-unified"), trainer_format=form, allow_partial=True
    )
    assert report.exit_code == 1
    assert keys_by_rule(report) == {
        "shape-mismatch": {key for key in manifest.mapping if "qkv" in key or "up_gate" in key}
    }


def test_rank_files_of_another_model_do_not_join(tmp_path_factory, tmp_path):
    wider = tiny_model(tmp_path_factory, "qwen2").with_config(tmp_path, intermediate_size=96)
    report = make_plan(wider.predict(2), saved(tmp_path_factory, "qwen2", "tp-native")).report
    assert keys_by_rule(report) == {
        "shape-mismatch": {key for key in wider.predict().mapping if ".mlp." in key},
        "config-mismatch": {"intermediate_size"},
    }


def test_a_missing_rank_file_is_refused(tmp_path_factory, tmp_path):
    folder = shutil.copytree(saved(tmp_path_factory, "qwen2", "tp-native"), tmp_path / "checkpoint-1")
    (folder / "model_state.tp01.pdparams").unlink()
    with pytest.raises(snapshot.SnapshotError, match="a rank's file is missing"):
        make_plan(tiny_model(tmp_path_factory, "qwen2").predict(2), folder)


@pytest.mark.parametrize(
    ("way", "name", "ranks"),
    [
        ("fused-native", "moe{rank:02}", 2),
        ("fused-native", "moe_sharding{rank:02}", 4),
        ("tp-native", "tp{tp:02}_moe_sharding{rank:02}", 2),
        ("tp-native", "tp{tp:02}_moe_sharding{rank:02}", 4),
    ],
)
def test_expert_parallel_rank_files_convert_to_the_same_bytes(tmp_path_factory, tmp_path, way, name, ranks):
    """The files are made from real saves, as PaddleFormers' source says: whole experts, numbered over all ranks."""
    model, source = tiny_model(tmp_path_factory, "glm"), saved(tmp_path_factory, "glm", way)
    (whole,) = saved(tmp_path_factory, "glm", "fused-native").glob("model_state*.pdparams")
    experts = {key: value for key, value in paddle.load(str(whole)).items() if ".experts." in key}
    numbers = {key: int(key.split(".experts.")[1].split(".")[0]) for key in experts}
    per_rank = (max(numbers.values()) + 1) // ranks
    dense_files = sorted(source.glob("model_state*.pdparams"))
    for rank in range(ranks):
        tp = rank % len(dense_files)
        state = {key: value for key, value in paddle.load(str(dense_files[tp])).items() if key not in experts}
        state |= {key: value for key, value in experts.items() if numbers[key] // per_rank == rank}
        paddle.save(state, str(tmp_path / f"model_state.{name.format(tp=tp, rank=rank)}.pdparams"))
    shutil.copy(source / "config.json", tmp_path)
    for size in (1, 4):
        assert exactly(converted(make_plan(model.predict(size), tmp_path))) == exactly(sync(model, size))
