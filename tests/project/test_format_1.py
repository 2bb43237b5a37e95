"""Files that the first release wrote. Every later release must open them whole, so never write them again."""

import shutil
from pathlib import Path

import snapshot
from support import run

FILES = Path(__file__).parent / "format_1"


def test_a_manifest_with_every_field():
    manifest = snapshot.load(FILES / "manifest.json")
    embedding = manifest.parameters["embed.weight"]
    assert (
        embedding._asdict().items()
        >= {
            "shape": (4, 2),
            "dtype": "bfloat16",
            "placement": "split:0",
            "global_shape": (8, 2),
            "digest": "0" * 32,
        }.items()
    )
    assert manifest.parameters["head.weight"].same_as == "embed.weight"
    assert manifest.rank(1).parameters["embed.weight"].digest == "1" * 32
    assert manifest.parameters["scalar"].shape == ()
    assert ["experts.1.w" in manifest.rank(rank).parameters for rank in (0, 1)] == [False, True]
    assert manifest.mapping["stack"] == (*(f"e.{n}.w" for n in (0, 1, 4, 5, 8, 9)), "shared.w")
    assert (manifest.mapping["ghost"], "ghost" in manifest.parameters) == ("t.ghost", False)
    assert manifest.recipe.environment == {"FD_MOE_BACKEND": "cutlass"}
    assert manifest.provenance.versions == {"fastdeploy": "2.4.0"}


def test_a_store_opens_and_takes_another_version(tmp_path):
    store = shutil.copytree(FILES / "baselines", tmp_path / "baselines")
    first, second = (snapshot.load(name, baselines_dir=store) for name in ("tiny@1", "tiny"))
    assert (first.provenance.engine, first.mapping["lm_head.linear.weight"]) == ("text", "lm_head.weight")
    assert (second.predicted, second.parameters["lm_head.linear.weight"].shape) == (True, (16, 32))
    assert second.recipe.settings == {"tensor_parallel_size": 2}
    assert "reason:  Add shapes and the recipe" in run("baselines", "tiny", cwd=tmp_path).stdout
    assert snapshot.accept("tiny", FILES / "manifest.json", reason="later", baselines_dir=store) == 3
    assert snapshot.load("tiny@2", baselines_dir=store) == second
