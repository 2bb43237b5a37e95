"""The paddleformers engine, on the real PaddleFormers."""

import json

import pytest

import snapshot
from snapshot.core.manifest import Parameter
from snapshot.engines.paddleformers import check_applied

pytestmark = pytest.mark.slow

CAPTURE = "capture --engine paddleformers --model_path"
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def test_two_ranks_are_fused_and_split_and_serve_as_the_trainer(site):
    result = site.snapshot(f"{CAPTURE} glm --tensor_parallel_size 2 -o trainer.json")

    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    trainer = snapshot.load(site.work / "trainer.json")
    assert (trainer.provenance.engine, len(trainer.views)) == ("paddleformers", 2)
    assert trainer.parameters["model.layers.0.self_attn.qkv_proj.weight"][:3] == ((64, 64), "bfloat16", "split:1")
    assert trainer.parameters["model.layers.1.mlp.experts.11.up_gate_proj.weight"].shape == (64, 24)
    report = snapshot.check(site.predict("glm --tensor_parallel_size 2"), trainer=trainer)
    assert report.ok, str(report)
    site.assert_clean()


def test_an_unfused_model_is_a_baseline_of_its_own(site):
    result = site.snapshot(f"{CAPTURE} qwen2 --set fuse_attention_qkv=false --set dtype=float32")

    assert result.returncode == 0, result.stderr
    entries = {entry.pop("key"): entry for entry in json.loads(result.stdout)["entries"]}
    assert entries["model.layers.0.self_attn.k_proj.weight"] == {"shape": [64, 32], "dtype": "float32"}
    assert entries["model.layers.0.mlp.up_gate_proj.weight"]["shape"] == [64, 192]

    (site.work / "trainer.json").write_text(result.stdout)
    again = site.snapshot("diff trainer.json")
    assert again.returncode == 0, again.stdout + again.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ernie", "pass --set fuse_attention_qkv=false --set fuse_attention_ffn=false"),
        ("qwen2 --set fuse_everything=true", "has no setting 'fuse_everything'"),
        ("unheard-of", "has no model of type 'unheard_of'"),
        ("qwen2 --quantization wint8", "a setting of the rollout model"),
        ("qwen2 --tensor_parallel_size 4", "does not divide num_key_value_heads, which is 2"),
        ("qwen2 --set dtype=int8", "must be one of"),
    ],
)
def test_what_cannot_be_built_as_asked_is_refused(site, words, cause):
    result = site.snapshot(f"{CAPTURE} {words}")

    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_release_that_needs_paddlefleet_says_so(site):
    package = site.work / "later" / "paddleformers"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text('__version__ = "1.2.0"')
    (package / "transformers.py").write_text(
        "try:\n    import paddlefleet_ops\nexcept ImportError as error:\n    raise RuntimeError('no model') from error"
    )
    result = site.snapshot(f"{CAPTURE} qwen2", PYTHONPATH="later")

    assert result.returncode == 2
    assert "PaddleFormers 1.2.0 needs paddlefleet to build Qwen2ForCausalLM" in result.stderr


def test_parallelism_that_was_not_applied_is_refused():
    split, whole = Parameter((4, 8), "float32", "split:0"), Parameter((8, 8), "float32")
    check_applied({"embed.weight": split, "a.o_proj.weight": split}, 2, FUSED)

    for parameters in ({"embed.weight": split, "a.o_proj.weight": whole}, {"embed.weight": whole}):
        with pytest.raises(snapshot.SnapshotError, match="tensor_parallel_size=2 was not applied"):
            check_applied(parameters, 2, FUSED)


def test_fusion_that_was_not_switched_off_is_refused():
    with pytest.raises(
        snapshot.SnapshotError, match=r"ignored fuse_attention_qkv=False.*\(fuse_attention_qkv=True in Python"
    ):
        check_applied({"a.qkv_proj.weight": Parameter()}, 1, FUSED | {"fuse_attention_qkv": False})
