"""vLLM against our FastDeploy plan: from one checkpoint, each rank takes the same slices to the same places.

The two share nothing: one is recorded from vLLM's loader, the other computed from what FastDeploy's source says.
"""

import pytest
from traced import tiny_configs as tiny

import snapshot
from snapshot.core.manifest import View
from support import ROOT, manifest_of

EXPERTS = {"enable_expert_parallel": True}

# vLLM cannot say which is right for FastDeploy. docs/reference/vllm.md gives the reasons.
WHOLE_MERGER = {"visual.merger.mlp.0.weight", "visual.merger.mlp.0.bias", "visual.merger.mlp.2.weight"}
UNPADDED_HEAD = {"lm_head.weight"}


def placed(plan, rank):
    """For each training name, its boxes and where they land, in the checkpoint's orientation and without unit axes."""
    found = {}
    for copy in plan.copies(rank):
        target = (*copy.target[:-2], copy.target[-1], copy.target[-2]) if copy.transpose else copy.target
        found.setdefault(copy.name, set()).add((copy.source, tuple(side for side in target if side != (0, 1))))
    return found


def disagreements(traced, folder):
    recipe = traced.recipe
    vision = {"enable_mm": True} if "vision_config" in recipe.config else {}
    predicted = snapshot.capture_path(tiny.model_folder(folder, recipe.config), "predict", **recipe.settings, **vision)
    checkpoint = manifest_of(View(traced.traces[0].fed, {}), holds=["shapes"])
    plans = [snapshot.plan(manifest, checkpoint, trainer_format="huggingface") for manifest in (traced, predicted)]
    names = set()
    for rank in range(recipe.ranks):
        vllm, fastdeploy = (placed(plan, rank) for plan in plans)
        assert vllm
        names |= {
            name.replace("model.visual", "visual")
            for name in vllm | fastdeploy
            if vllm.get(name) != fastdeploy.get(name)
        }
    return names


@pytest.mark.parametrize(
    ("config", "settings", "known"),
    [
        ("QWEN2", {}, set()),  # its one KV head goes to both ranks
        ("QWEN3", {}, set()),
        ("QWEN3_MOE", {"tensor_parallel_size": 4}, set()),
        ("QWEN3_MOE", EXPERTS, set()),
        ("GLM", {}, set()),
        ("GLM", EXPERTS, set()),
        ("ERNIE", {}, set()),
        ("QWEN2_5_VL", {}, WHOLE_MERGER),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_tiny_models(trace, tmp_path, config, settings, known):
    assert disagreements(trace(getattr(tiny, config) | {"vocab_size": 256}, **settings), tmp_path) == known


def test_a_vocabulary_that_the_ranks_divide_and_64_does_not(tmp_path):
    traced = snapshot.load(ROOT / "tests" / "project" / "format_2" / "glm.json")

    assert disagreements(traced, tmp_path) == UNPADDED_HEAD


@pytest.mark.parametrize("name", ["vllm-glm-4.5-air", "vllm-qwen3-30b-a3b"])
def test_the_full_size_baselines(tmp_path, name):
    assert disagreements(snapshot.load(name, baselines_dir=ROOT / "baselines"), tmp_path) == set()
