"""Small models, and a place in which to run the command against the stand-in FastDeploy."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support import ROOT

_SHARED = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 200,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}
CONFIGS = {
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "glm": {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 24,
        "n_routed_experts": 12,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
    },
    "ernie": {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 24,
    },
    "ernie-vl": {
        "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
        "moe_num_experts": [4, 4],
        "moe_intermediate_size": [24, 8],
    },
    "unheard-of": {"architectures": ["UnheardOfForCausalLM"], "model_type": "unheard_of"},
}
LAUNCH = (sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1")


class Site:
    """A working directory with a folder for each model, a private temporary folder, and the stand-in's records."""

    def __init__(self, root):
        self.work, self.temp, self.records = root / "work", root / "temp", root / "records"
        for folder in (self.work, self.temp, self.records):
            folder.mkdir()
        for name, config in CONFIGS.items():
            (self.work / name).mkdir()
            (self.work / name / "config.json").write_text(json.dumps(_SHARED | config))
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("PADDLE_", "FD_", "POD_"))},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "tests" / "stand_in"),
            "TMPDIR": str(self.temp),
            "STAND_IN_RECORD": str(self.records),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHON": sys.executable,
        }
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self._started = []

    def start(self, *command, fault="", **variables):
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.work,
            env={**self.environment, "STAND_IN_FAULT": fault, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    @staticmethod
    def finish(process):
        stdout, stderr = process.communicate(timeout=300)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *command, **options):
        return self.finish(self.start(*command, **options))

    def snapshot(self, words, **options):
        return self.run(sys.executable, "-m", "snapshot", *words.split(), **options)

    def launch(self, *arguments, **options):
        """Run under the user's own launcher."""
        return self.run(*LAUNCH, "--log_dir", self.records / "log", *arguments, **options)

    def predict(self, words, name="predicted.json"):
        result = self.snapshot(f"capture --engine predict -o {name} --model_path {words}")
        assert result.returncode == 0, result.stderr
        return self.work / name

    def record(self, event, rank=0):
        """What the stand-in has noted, as soon as it has."""
        path = self.records / f"{event}.{rank}.json"
        assert _eventually(path.exists, 120), f"the stand-in never recorded {path.name}"
        return json.loads(path.read_text())

    def processes(self):
        """Those that descend from a command of this site, told by the variable that they inherit."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"STAND_IN_RECORD={self.records}\0".encode() in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found

    def files_with(self, text):
        """The names of the temporary files that hold this text."""
        return [path.name for path in self.temp.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]

    def assert_no_orphans(self):
        assert _eventually(lambda: not self.processes(), 20), f"still running: {self.processes()}"

    def assert_clean(self):
        self.assert_no_orphans()
        assert not (self.work / "log").exists()
        assert not list(self.temp.iterdir())

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.terminate()
                process.communicate(timeout=60)


def _eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    yield site
    site.close()
