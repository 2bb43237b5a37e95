"""`snapshot capture` and `snapshot show`, where no model has to be built."""

import hashlib
import json
import os
from importlib.util import find_spec

import numpy as np
import pytest
from safetensors.numpy import save_file
from upstream import upstream_baseline

import snapshot
from snapshot.cli.app import parse_command
from support import edited_example, example, run

QWEN = ("--model_path", example("qwen3-8b"))
PREDICT = ("--engine", "predict")
without_fastdeploy = pytest.mark.skipif(find_spec("fastdeploy") is not None, reason="FastDeploy is installed")


@without_fastdeploy
def test_auto_predicts_with_a_notice_and_only_the_manifest_on_standard_output():
    result = run("capture", *QWEN, "--tensor-parallel-size", 2)
    assert (result.returncode, "predicted" in result.stderr) == (0, True)
    manifest = json.loads(result.stdout)
    assert (manifest["predicted"], manifest["ranks"]) == (True, 2)


@without_fastdeploy
def test_a_prediction_is_no_gate_and_no_text_file_unless_asked_for(tmp_path):
    assert run("capture", *QWEN, "-o", "b.txt", cwd=tmp_path).returncode == 2
    assert run("capture", *QWEN, "-o", "b.txt", *PREDICT, cwd=tmp_path).returncode == 0
    assert run("capture", *QWEN, "--baseline_path", "b.txt", cwd=tmp_path).returncode == 2
    assert run("capture", *QWEN, "--baseline_path", "b.txt", *PREDICT, "-o", "m.json", cwd=tmp_path).returncode == 0
    assert run("diff", "b.txt", "m.json", cwd=tmp_path).returncode == 2
    assert run("diff", "b.txt", "m.json", *PREDICT, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(("baseline", "exit_code"), [("ernie-vl-after", 0), ("ernie-vl-before", 1)])
def test_upstreams_flags_and_baselines(tmp_path, baseline, exit_code):
    result = run(
        *("capture", "--model_path", example("ernie-4.5-vl-28b-a3b"), *PREDICT),
        *("--baseline_path", upstream_baseline(baseline, tmp_path)),
        *("--quantization", "wint8", "--enable_mm", "--tensor_parallel_size", 2),
    )
    assert result.returncode == exit_code


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model_path", "Qwen/Qwen3-8B"], "nothing is downloaded"),
        ([], "--model_path"),
        ([*QWEN, "--tensor_parallel_size", 3], "3"),
        ([*QWEN, "--tensor_parallel_size", 0], "tensor_parallel_size"),
        ([*QWEN, "--set", "colour=red"], "colour"),
        ([*QWEN, "--set", "dtype"], "KEY=VALUE"),
        ([*QWEN, "--set", "colour=null"], "cannot be null"),
        (["--checkpoint", "dense", "--digests", "-o", "a.txt"], "cannot store digests"),
        ([*QWEN, "--digests"], "--checkpoint"),
        ([*QWEN, "--baseline_path", "absent.txt"], "absent.txt"),
        (["--model_path", "dense"], "Ernie4_5_ForCausalLM"),
        (["--model_path", "dense", "-o", "dense/config.json"], "would overwrite"),
        (["--model_path", "dense/config.json", "-o", "dense/../dense/config.json"], "would overwrite"),
    ],
)
def test_bad_input_is_exit_2_with_its_cause(tmp_path, arguments, cause):
    edited_example("qwen3-8b", tmp_path / "dense", architectures=["Ernie4_5_ForCausalLM"])
    result = run("capture", *arguments, *PREDICT, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_set_is_recorded_and_applied():
    manifest = json.loads(run("capture", *QWEN, *PREDICT, "--set", "lm_head_fp32=True").stdout)
    assert manifest["provenance"]["recipe"]["settings"]["lm_head_fp32"] is True
    assert manifest["entries"][0]["dtype"] == "float32"


def test_show_gives_the_overview(tmp_path):
    run("capture", *QWEN, *PREDICT, "-o", "m.json", cwd=tmp_path)
    text = run("show", "m.json", cwd=tmp_path).stdout
    # The published size of Qwen3-8B, and two bytes for each parameter.
    for fact in ("Qwen3ForCausalLM", "predicted", "8,190,735,360", "16,381,470,720", "layers.{0..35}.mlp.down_proj"):
        assert fact in text
    assert len(text.splitlines()) < 30


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The command's exit code, from this process, beside a checkpoint of one shard."""
    monkeypatch.chdir(tmp_path)
    folder = edited_example("qwen3-8b", tmp_path / "saved")
    save_file({"w": np.zeros(2, "float32")}, folder / "shard.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "shard.safetensors"}}')
    (folder / "tokenizer.json").write_text('{"model": {}}')
    os.link(folder / "config.json", "linked.json")

    def command(words):
        monkeypatch.setattr("sys.argv", ["snapshot", *words.split()])
        return parse_command()()

    return command


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ("--checkpoint saved", "saved/model.safetensors.index.json"),
        ("--checkpoint saved", "saved/shard.safetensors"),
        ("--checkpoint saved", "saved/tokenizer.json"),
        ("--checkpoint saved/model.safetensors.index.json", "saved/shard.safetensors"),
        ("--engine predict --model_path saved", "saved/shard.safetensors"),
        ("--engine predict --model_path saved", "linked.json"),
        ("--engine predict --model_path linked.json", "linked.json"),
        ("--engine predict --model_path linked.json --baseline_path saved", "saved/tokenizer.json"),
    ],
)
def test_the_output_replaces_no_file_of_an_input(command, tmp_path, words, file):
    before = (tmp_path / file).read_bytes()
    with pytest.raises(snapshot.SnapshotError, match="would overwrite"):
        command(f"capture {words} -o {file}")
    assert (tmp_path / file).read_bytes() == before


def test_a_manifest_in_the_checkpoints_folder_is_written_again(command):
    assert [command(f"capture --checkpoint saved -o saved/m.json {more}") for more in ("", "--digests")] == [0, 0]
    assert snapshot.load("saved/m.json").parameters["w"].digest == hashlib.md5(bytes(8)).hexdigest()


@pytest.mark.parametrize(
    ("words", "option"),
    [
        ("capture --checkpoint saved", "--fail_on any"),
        ("capture --checkpoint saved", "--format text"),
        ("capture --checkpoint saved", "--allow_partial"),
        ("capture --checkpoint saved", "--baselines_dir other"),
        ("capture --checkpoint saved", "--timeout 5"),
        ("diff saved saved", "--timeout 5"),
        ("diff saved saved", "--engine fastdeploy"),
        ("diff saved saved", "--model_path saved"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(command, words, option):
    assert command(words) == 0
    with pytest.raises(snapshot.SnapshotError, match=f"^{option.split()[0]} (applies only|is for)"):
        command(f"{words} {option}")


def test_a_config_may_have_any_name(command, tmp_path):
    (edited_example("qwen3-8b", tmp_path / "short", num_hidden_layers=1) / "config.json").rename("saved/short.json")
    assert command("capture --engine predict --model_path saved/short.json -o m.json") == 0
    assert len(snapshot.load("m.json").parameters) == 3 + 8  # embedding, norm and head, and one layer
    assert command("diff m.json --engine predict --model_path saved/short.json") == 0
    assert command("diff m.json --engine predict --model_path linked.json") == 1
