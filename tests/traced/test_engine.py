"""The engine as users meet it: the command, its refusals, ranks that fail, and the guard on a live model."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata

import pytest
from traced import tiny_configs as tiny
from traced.real_load import UNTOUCHED, on_live_ranks, random_weights

import snapshot
from snapshot.core.manifest import Parameter, Recipe
from snapshot.engines import vllm
from snapshot.launch.forks import run_forked

# It notes, and refuses, any look-up or connection that is not for this machine.
_WATCH = """
import os, sys
def watch(event, arguments):
    address = arguments[1] if event in ("socket.connect", "socket.sendto") else None
    host = address[0] if isinstance(address, tuple) else arguments[0] if event == "socket.getaddrinfo" else None
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        open(os.environ["WATCHED"], "a").write(f"{event} {host}\\n")
        raise OSError("no network")
sys.addaudithook(watch)
open(os.environ["WATCHED"], "a").write("started\\n")
"""


def test_the_command_traces_a_trainer_offline_and_the_gate_traces_it_again(trace, tmp_path):
    from safetensors.numpy import save_file

    fed = dict(trace(tiny.QWEN3).traces[0].fed)
    del fed["model.layers.0.self_attn.k_proj.weight"]
    save_file(random_weights(fed), tmp_path / "model.safetensors")
    tiny.model_folder(tmp_path / "model", tiny.QWEN3)
    (tmp_path / "sitecustomize.py").write_text(_WATCH)
    bare = {name: value for name, value in os.environ.items() if name not in vllm.building.ENVIRONMENT}
    paths = os.pathsep.join([str(tmp_path), os.path.dirname(snapshot.__path__[0])])

    def command(*arguments):
        environment = bare | {"PYTHONPATH": paths, "WATCHED": str(tmp_path / "watched")}
        line = [sys.executable, "-m", "snapshot", *arguments]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    options = ["--engine", "vllm", "--tensor_parallel_size", "2", "--trainer", "model.safetensors"]
    command("capture", "--model_path", "model", *options, "-o", "manifest.json")
    stored = json.loads((tmp_path / "manifest.json").read_text())
    assert (stored["format_version"], stored["ranks"], stored["trace"]["names_from"]) == (2, 2, "trainer")
    assert {"vllm", "torch", "transformers"} <= stored["provenance"]["versions"].keys()
    assert snapshot.load(tmp_path / "manifest.json").traces[0].fed == fed

    (tmp_path / "model.safetensors").unlink()
    assert "CPU platform" in command("diff", "manifest.json", "--format", "json")
    assert set((tmp_path / "watched").read_text().splitlines()) == {"started"}


def test_a_model_that_vllm_refuses(trace):
    with pytest.raises(Exception, match=r"attention heads \(4\) must be divisible"):
        trace(tiny.QWEN3, tensor_parallel_size=3)


def test_the_guard_on_live_ranks(trace):
    baseline = trace(tiny.GLM)

    def guard(model, rank):
        snapshot.assert_matches(model, baseline)
        assert all((tensor == UNTOUCHED).all() for tensor in model.state_dict().values())
        model.model.layers[1].self_attn.o_proj.weight.tp_rank = 0  # now rank 1 takes rank 0's slice
        try:
            snapshot.assert_matches(model, baseline)
        except AssertionError as error:
            return [(change.kind, change.new_keys) for change in error.report.changes]

    assert on_live_ranks(baseline.recipe, guard) == [None, [("resharded", ("model.layers.1.self_attn.o_proj.weight",))]]


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (tiny.QWEN3, {"trust_remote_code": True}, "has no setting 'trust_remote_code'"),
        (tiny.QWEN3, {"quantization": "wint8"}, "wint8"),
        (tiny.QWEN3, {"quantization": "fp8"}, "block FP8 where config.json has"),
        (tiny.QWEN3 | {"quantization_config": {"quant_method": "awq"}}, {}, "builds unquantized models"),
        (tiny.QWEN3 | {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, {}, "weight_block_size"),
        (tiny.QWEN3 | {"quantization_config": {"quant_method": "compressed-tensors"}}, {}, "pack-quantized"),
        (tiny.QWEN3, {"platform": "rocm"}, "rocm"),
    ],
)
def test_what_is_refused_before_vllm_is_imported(config, settings, message):
    with pytest.raises(snapshot.SnapshotError, match=message):
        vllm.check_recipe(Recipe(config, settings))


@pytest.mark.parametrize(
    ("version", "message"),
    [(None, "vLLM is not installed"), ("0.22.1", "works with 0.23 to 0.35"), ("1.0rc1", "1.0rc1")],
)
def test_a_vllm_that_cannot_be_used(monkeypatch, tmp_path, version, message):
    monkeypatch.setattr(vllm, "find_spec", lambda name: version)
    monkeypatch.setattr(metadata, "version", lambda name: version)

    with pytest.raises(snapshot.SnapshotError, match=message):
        snapshot.capture_path(tiny.model_folder(tmp_path, tiny.QWEN3), "vllm")


def test_only_a_traced_engine_takes_a_trainer(tmp_path):
    weights = random_weights({"a": Parameter((2,), "float32")})
    with pytest.raises(snapshot.SnapshotError, match="has its own name mapping"):
        snapshot.capture_path(tiny.model_folder(tmp_path, tiny.QWEN3), "predict", trainer=weights)


def crash():
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(60)


def refuse():
    raise KeyError("no such layer")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (crash, r"(?s)^rank 1: was killed by SIGKILL.*last words"),
        (refuse, r"^rank 1: vllm could not build the model: KeyError: 'no such layer'"),
        (hang, r"^rank 1: did not finish within the time-out of 3 s; it was in hang "),
    ],
)
def test_a_forked_rank_that_fails_is_named_and_none_outlives_it(tmp_path, fault, message):
    def work(rank, scratch):
        (tmp_path / str(os.getpid())).touch()
        return fault() if rank == 1 else rank

    with pytest.raises(snapshot.SnapshotError, match=message):
        run_forked(work, 2, "vllm", 3, time.monotonic() + (3 if fault is hang else 60))
    for path in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name), 0)
