"""The fastdeploy engine at size 1, against the stand-in: each era's signatures, and each diagnosis."""

import json
import sys
from importlib.util import find_spec

import pytest

import snapshot

without_fastdeploy = pytest.mark.skipif(find_spec("fastdeploy") is not None, reason="FastDeploy is installed")


def refusal(result):
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("era", ["old", "mid", "new"])
def test_each_era_is_built_with_the_arguments_that_it_takes(site, era):
    result = site.snapshot("capture --model_path qwen2", STAND_IN_ERA=era)

    assert result.returncode == 0, result.stderr
    assert site.record("config")["arguments"] == {
        "model_name_or_path": str(site.work / "qwen2"),
        "tensor_parallel_size": 1,
        "max_model_len": 32768,
        "dynamic_load_weight": True,
        "load_strategy": "ipc_snapshot" if era == "old" else "meta",
        **({} if era == "old" else {"local_rank": 0, "max_num_batched_tokens": 32768}),
    }
    document = json.loads(result.stdout)  # so the stand-in's chatter is not there
    assert document["predicted"] is False
    assert document["provenance"]["engine"] == "fastdeploy"
    assert document["provenance"]["versions"]["fastdeploy"] == "0.0.0+stand.in"
    assert document["provenance"]["versions"]["fastdeploy_commit"] == "0123abcd"
    entries = {entry["key"]: entry for entry in document["entries"]}
    assert entries["qwen2.embed_tokens.embeddings.weight"]["shape"] == [256, 64]
    assert entries["lm_head.linear.weight"]["maps_to"] == "lm_head.weight"
    assert ("maps_to" in entries["qwen2.norm.weight"]) == (era != "old")
    site.assert_clean()


def test_a_capture_equals_the_prediction_and_is_repeated_from_its_recipe_alone(site):
    config = site.work / "qwen2" / "config.json"
    config.write_text(config.read_text(), encoding="utf-16")
    flags = "qwen2 --quantization wint8 --set dtype=float16"
    variables = {"FD_USE_MACHETE": "0", "FD_API_KEY": "not-for-the-manifest", "FD_ENABLE_V1_UPDATE_WEIGHTS": "1"}
    result = site.snapshot(f"capture -o real.json --model_path {flags}", **variables)

    assert result.returncode == 0, result.stderr
    real, predicted = snapshot.load(site.work / "real.json"), snapshot.load(site.predict(flags))
    assert real == predicted
    assert real.recipe.settings == predicted.recipe.settings
    assert real.recipe.environment == {"FD_USE_MACHETE": "0"}
    assert "not-for-the-manifest" not in (site.work / "real.json").read_text()
    assert site.record("config")["environment"]["FD_ENABLE_V1_UPDATE_WEIGHTS"] is None

    document = json.loads((site.work / "real.json").read_text())
    assert document["provenance"]["recipe"].pop("config_path") == "qwen2/config.json"
    (site.work / "real.json").write_text(json.dumps(document))
    config.unlink()
    again = site.snapshot("diff real.json", FD_MOE_BACKEND="triton", fault="reshape@build")
    assert again.returncode == 1, again.stderr
    assert "qwen2.norm.weight" in again.stdout
    assert site.record("config")["environment"]["FD_MOE_BACKEND"] is None
    site.assert_clean()


def test_the_library_leaves_its_caller_without_paddle_and_prints_nothing(site):
    program = (
        "import signal, sys, snapshot;"
        "manifest = snapshot.capture_path('ernie-vl', trainer_degree=2, enable_mm=True);"
        "manifest.save('real.json');"
        "assert not {'paddle', 'fastdeploy'} & sys.modules.keys();"
        "assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
    )
    result = site.run(sys.executable, "-c", program)

    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    names = snapshot.load(site.work / "real.json").mapping["ernie.layers.0.mlp.text_fused_moe.experts.down_proj_weight"]
    assert [name.split(".")[5] for name in names] == ["0", "1", "4", "5"]


def test_speculative_decoding_names_the_draft_folder_where_it_has_no_default(site):
    for rank in (0, 1):  # they select a loader, for which this era has no argument
        (site.work / "qwen2" / f"rank{rank}").mkdir()
    (site.work / "fastdeploy.py").write_text("raise ImportError('the working directory was searched')")
    result = site.snapshot("capture --model_path qwen2 --enable_speculative_decoding", STAND_IN_ERA="mid")

    assert result.returncode == 0, result.stderr
    arguments = site.record("config")["arguments"]
    assert (arguments["speculative_method"], arguments["num_nextn_predict_layers"]) == ("mtp", 1)
    assert arguments["speculative_model_name_or_path"] == str(site.work / "qwen2")
    assert "enable_speculative_decoding had no effect" in result.stderr
    assert json.loads(result.stdout)["provenance"]["recipe"]["settings"]["load_choices"] == "default"


def test_a_rollout_model_that_cannot_be_asked_for_its_mapping_is_refused(site):
    message = refusal(site.snapshot("capture --model_path qwen2", fault="no-method@mapping"))
    assert "RolloutModel has no get_name_mappings_to_training()" in message


def test_an_unstable_mapping_is_refused(site):
    message = refusal(site.snapshot("capture --model_path qwen2", fault="unstable@mapping"))
    assert "unstable" in message
    assert "lm_head.linear.weight" in message


def test_a_setting_that_this_fastdeploy_lacks_is_refused(site):
    message = refusal(site.snapshot("capture --model_path qwen2 --set lm_head_fp23=true"))
    assert "no setting 'lm_head_fp23'; did you mean lm_head_fp32?" in message


def test_an_architecture_without_an_rl_class_is_named(site):
    message = refusal(site.snapshot("capture --model_path unheard-of"))
    assert "no RL class for the architecture UnheardOfForCausalLM" in message


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--tensor_parallel_size 3", "does not divide"),
        ("--set dynamic_load_weight=false", "cannot be set"),
        ("--set speculative_model_name_or_path=some/draft", "nothing is downloaded"),
        ("--baseline_path missing.txt", "missing.txt"),
    ],
)
def test_cheap_checks_come_before_any_build(site, words, cause):
    assert cause in refusal(site.snapshot(f"capture --model_path qwen2 {words}", fault="abort@import"))


@without_fastdeploy
def test_absent_fastdeploy(site):
    (site.work / "fastdeploy").mkdir()  # a mere folder of that name
    message = refusal(site.snapshot("capture --model_path qwen2 --engine fastdeploy", PYTHONPATH=""))
    assert "FastDeploy is not installed" in message
    assert '--engine predict (engine="predict" in Python)' in message


def test_another_package_called_fastdeploy(site):
    (site.work / "other" / "fastdeploy").mkdir(parents=True)
    (site.work / "other" / "fastdeploy" / "__init__.py").touch()
    message = refusal(site.snapshot("capture --model_path qwen2 --engine fastdeploy", PYTHONPATH="other"))
    assert "a different package" in message
    assert "Uninstall it" in message


def test_a_broken_import_is_an_error_and_not_a_reason_to_predict(site):
    message = refusal(site.snapshot("capture --model_path qwen2", fault="no-library@import"))
    assert "importing it failed: ImportError: libcudart.so.12" in message
    assert "Repair the installation" in message


def test_no_gpu_is_told_from_the_failed_build(site):
    message = refusal(site.snapshot("capture --model_path qwen2", fault="no-gpu@build"))
    assert "Paddle sees no GPU" in message
    assert '--engine predict (engine="predict" in Python)' in message


def test_a_resaved_config_is_refused_with_the_edit_that_mends_it(site):
    file = site.work / "qwen2" / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"head_dim": None}))
    assert "Delete the field" in refusal(site.snapshot("capture --model_path qwen2", fault="abort@import"))
    del config["dtype"]
    file.write_text(json.dumps(config))
    assert 'Add "torch_dtype"' in refusal(site.snapshot("capture --model_path qwen2", fault="no-format@build"))


def test_any_other_failure_is_shown_as_it_is(site):
    message = refusal(site.snapshot("capture --model_path qwen2", fault="raise@build"))
    assert "RuntimeError: a planted fault (at fastdeploy/faults.py:" in message
    assert "stand-in: rank 0 reached build" in message
    assert "GPU" not in message
