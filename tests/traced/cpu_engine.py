"""A real `vllm.LLM` on a CPU, from any wheel: its engine, executor, workers and loader. It cannot generate.

Import this module only after vLLM has been set to its CPU platform.
"""

import multiprocessing
import os

import torch
import vllm
from safetensors.torch import load_file
from vllm.config import ParallelConfig
from vllm.utils import system_utils
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # a compiled operator, which a CUDA wheel lacks
        super().__init__(*args, **kwargs)

    def sleep(self, level=1):
        """On a CPU vLLM ignores this call. On a GPU, level 2 discards the weights."""
        for parameter in self.get_model().parameters() if level == 2 else ():
            parameter.data.zero_()

    def load_file(self, path, ranks=None):
        """The tests' way to sync: a file of full tensors goes through vLLM's loader."""
        if ranks is None or self.rank in ranks:
            self.get_model().load_weights(load_file(path).items())

    def become_first_replica_of(self, count):
        """Takes the config that vLLM gives the first data-parallel replica of a dense model."""
        config = ParallelConfig(data_parallel_size=count, _data_parallel_master_port_list=[0])  # so it seeks no ports
        config.reconfigure_for_independent_dp_rank()
        self.vllm_config.parallel_config = config

    def process_id(self):
        return os.getpid()


def start_llm(model, **arguments):
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # The CPU platform would spawn its processes, and each would import vLLM again.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    multiprocessing.current_process().daemon = False  # or it may have no children
    arguments |= {
        "worker_cls": f"{__name__}.Worker",
        "enforce_eager": True,  # with the cache's size given, this skips the warm-up
        "kv_cache_memory_bytes": 16 << 20,
        "gpu_memory_utilization": 0.05,
        "skip_tokenizer_init": True,
        "enable_sleep_mode": False,  # the CPU platform refuses it
        "max_model_len": 32,
        "max_num_batched_tokens": 32,
        "max_num_seqs": 1,
    }
    return vllm.LLM(model=str(model), **arguments)
