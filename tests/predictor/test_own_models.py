"""An architecture of your own: declared to be laid out as a known one, or made of the usual modules."""

import json

import pytest

import snapshot
from snapshot import SnapshotError
from snapshot.core.specs import ParameterSpec, fused_gate_up, fused_qkv, rank_shape
from snapshot.engines.fastdeploy.predictor.families.usual import describe_usual
from snapshot.engines.fastdeploy.predictor.prediction import lay_out, predict
from support import run

ACME = {"architectures": ["AcmeForCausalLM"]}
AS_GLM = {"AcmeForCausalLM": "Glm4MoeForCausalLM"}
BF16 = "bfloat16"


def test_a_declared_architecture_is_laid_out_as_its_family(models, family):
    known, own = models.recipe(family, 2, quantization="wint4"), models.recipe(family, 2, ACME, quantization="wint4")
    families = {"AcmeForCausalLM": known.architecture}
    manifest = predict(own, families)
    assert manifest == predict(known)
    assert (lay_out(own, families).described(), lay_out(own, families).mapping()) == (
        lay_out(known).described(),
        manifest.mapping,
    )
    assert manifest.recipe.architecture == "AcmeForCausalLM"
    assert manifest.provenance.notes[0].startswith("Names, shapes and dtypes")
    assert f"laid out as {known.architecture} only because" in manifest.provenance.notes[1]


@pytest.mark.parametrize(
    ("families", "message"),
    [
        ({"OtherForCausalLM": "Glm4"}, "'Glm4', which is not a known family. The known ones are .*Glm4MoeForCausalLM"),
        (["Glm4MoeForCausalLM"], "families: Expected `object`"),
        (None, r'families = { AcmeForCausalLM = "..." } in \[tool.snapshot\]'),
    ],
)
def test_a_declaration_that_is_wrong_or_missing(models, families, message):
    with pytest.raises(SnapshotError, match=message):
        predict(models.recipe("glm", 1, ACME), families)


def test_the_commands_and_the_library_take_the_declaration(models, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(models.config("glm", **ACME)))
    (tmp_path / "pyproject.toml").write_text('[tool.snapshot]\nfamilies = { AcmeForCausalLM = "Glm4MoeForCausalLM" }')
    captured = run("capture", "--engine", "predict", "--model_path", ".", "-o", "acme.json", cwd=tmp_path)
    assert captured.returncode == 0, captured.stderr
    compared = run("diff", "acme.json", "--engine", "predict", cwd=tmp_path)
    assert compared.returncode == 0, compared.stderr
    manifest = snapshot.capture_path(tmp_path, "predict", families=AS_GLM)
    assert manifest == snapshot.load(tmp_path / "acme.json") == models.predict("glm")
    assert "families" not in manifest.recipe.settings


def test_the_usual_modules_are_described_under_any_root(models):
    layer, qkv = "acme.text.layers.2", fused_qkv(heads=8, kv_heads=2, head_dim=10)
    expected = {
        "acme.text.embed_tokens.embeddings.weight": ParameterSpec(
            "embedding", (1000, 48), 0, padded_to=1024, dtype=BF16
        ),
        f"{layer}.self_attn.qkv_proj.weight": ParameterSpec("linear", (48, 120), 1, qkv, dtype=BF16),
        f"{layer}.self_attn.qkv_proj.bias": ParameterSpec("plain", (120,), 0, qkv, dtype=BF16),
        f"{layer}.self_attn.o_proj.weight": ParameterSpec("linear", (80, 48), 0, dtype=BF16),
        f"{layer}.self_attn.q_norm.weight": ParameterSpec("plain", (10,), dtype=BF16),
        f"{layer}.self_attn.qk_norm.k_norm.weight": ParameterSpec("plain", (10,), dtype=BF16),
        f"{layer}.mlp.up_gate_proj.weight": ParameterSpec("linear", (48, 160), 1, fused_gate_up(80), dtype=BF16),
        f"{layer}.mlp.down_proj.weight": ParameterSpec("linear", (80, 48), 0, dtype=BF16),
        f"{layer}.input_layernorm.weight": ParameterSpec("plain", (48,), dtype=BF16),
        "acme.text.norm.weight": ParameterSpec("plain", (48,), dtype=BF16),
        "acme.lm_head.linear.weight": ParameterSpec("head", (48, 1000), 1, dtype=BF16),
    }
    others = [
        *(f"{layer}.self_attn.sinks", f"{layer}.self_attn.o_proj.bias", f"{layer}.mlp.shared_experts.down_proj.weight"),
        "acme.text.layers.1.mlp.down_proj.weight",  # without up_gate_proj, this is another kind of MLP
        "acme.text.layers.3.input_layernorm.weight",  # past the config's last layer
        *("tower.layers.0.self_attn.qkv_proj.weight", "tower.norm.weight", "draft.lm_head.linear.weight"),
    ]
    assert describe_usual(models.recipe("qwen3", 2, ACME), [*expected, *others]) == expected


@pytest.mark.parametrize("quantization", [None, "wint8", "wint4", "block_wise_fp8"])
@pytest.mark.parametrize("like", ["qwen2", "qwen3"])
def test_a_whole_usual_model_is_described_with_its_shapes(models, like, quantization):
    captured = models.predict(like, 4, quantization=quantization).parameters
    roles = describe_usual(models.recipe(like, 4, ACME, quantization=quantization), captured)
    described = {key: (rank_shape(role, 4), role.dtype) for key, role in roles.items()}
    assert described == {key: (item.shape, item.dtype) for key, item in captured.items()}


def test_a_module_that_is_not_quantized_as_the_settings_say_is_not_described(models):
    plain, packed = models.predict("qwen3").parameters, models.predict("qwen3", quantization="wint8").parameters
    never_quantized = {key for key in plain if "proj" not in key}
    assert describe_usual(models.recipe("qwen3", 1, ACME, quantization="wint8"), plain).keys() == never_quantized
    assert describe_usual(models.recipe("qwen3", 1, ACME), packed).keys() == never_quantized


def test_two_language_models_are_not_told_apart(models):
    keys = [f"{root}.embed_tokens.embeddings.weight" for root in ("main", "draft")]
    assert describe_usual(models.recipe("qwen3", 1, ACME), keys) == {}
