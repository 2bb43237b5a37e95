"""examples/vllm_guard.py and examples/trl_guard.py, with two trainer ranks and real engines."""

import os
import socket
import sys
import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from traced import tiny_configs as tiny

import snapshot
from snapshot.launch.forks import run_forked
from support import ROOT, keys_by_rule

pytestmark = pytest.mark.one_call  # the calls are made in other processes

TIMEOUT = 600
PASSES = (0, {})
# vLLM's names for Qwen3's tensors.
ADAPTED = {f"model.layers.{layer}.self_attn.qkv_proj.weight" for layer in range(2)}
OTHERS = ("self_attn.o_proj", "self_attn.q_norm", "self_attn.k_norm", "mlp.gate_up_proj", "mlp.down_proj")
NORMS = ("input_layernorm", "post_attention_layernorm")
EVERY_KEY = ADAPTED | {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}
EVERY_KEY |= {f"model.layers.{layer}.{name}.weight" for layer in range(2) for name in OTHERS + NORMS}


@pytest.fixture(scope="module")
def job(trace, tmp_path_factory):
    """A folder with the first checkpoint, and a baseline for each tensor-parallel size."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("job")
    config = AutoConfig.from_pretrained(tiny.model_folder(folder / "model", tiny.QWEN3))
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "model")
    for size in (1, 2):
        trace(tiny.QWEN3, tensor_parallel_size=size).save(folder / f"size{size}.json")
    return folder


def on_two_ranks(script):
    """`script(rank, scratch)` in two forks of this process, which has already imported vLLM."""
    import traced.cpu_engine  # noqa: F401

    def run(rank, scratch):
        sys.path.insert(0, str(ROOT / "examples"))
        return script(rank, scratch)

    return run_forked(run, 2, "trainer", TIMEOUT, time.monotonic() + TIMEOUT)


def load_trainer(job):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(job / "model", dtype=torch.float32)


def shard_with_fsdp2(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def train_step(model):
    """Adam's step changes every trained tensor in bfloat16. The tokens reach both embedding shards."""
    import torch

    tokens = torch.arange(0, 192, 12).reshape(2, 8)
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02).step()
    model.zero_grad()


def verdict(call):
    """The exit code, with the keys of each rule or else the error's text."""
    try:
        call()
    except snapshot.MismatchError as error:
        return 1, keys_by_rule(error.report)
    except snapshot.SnapshotError as error:
        return 2, str(error)
    return PASSES


def agreed(of_ranks):
    assert of_ranks[0] == of_ranks[1]
    return of_ranks[0]


def through_the_servers_route(llm, baseline):
    """vLLM's own `POST /collective_rpc` in front of `llm`, with no socket."""
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from vllm.entrypoints.serve.dev.rpc.api_router import attach_router

    async def collective_rpc(**arguments):
        return llm.collective_rpc(**arguments)

    attach_router(app := FastAPI())
    app.state.engine_client = SimpleNamespace(collective_rpc=collective_rpc)
    response = TestClient(app).post("/collective_rpc", json={"method": "snapshot_checksums", "args": [baseline]})
    return response.json()["results"]


def guard_an_engine(job, size, rank, scratch):
    import torch.distributed as dist
    from safetensors.torch import save_file
    from traced.cpu_engine import start_llm
    from vllm_guard import assert_engine_synced

    baseline, sent, seen, llm = str(job / f"size{size}.json"), str(job / f"sent{size}.safetensors"), {}, None
    if rank == 0:  # before this process joins a group, which the engine's forks would inherit
        llm = start_llm(job / "model", tensor_parallel_size=size, worker_extension_cls="vllm_guard.ChecksumWorker")
        assert len(set(llm.collective_rpc("process_id")) - {os.getpid()}) == size
    store = f"file://{job}/store{size}"
    dist.init_process_group("gloo", store, timedelta(seconds=TIMEOUT), world_size=2, rank=rank)
    trainer = load_trainer(job)
    shard_with_fsdp2(trainer)

    def sync(ranks=None):
        tensors = {name: tensor.full_tensor() for name, tensor in trainer.state_dict().items()}
        if llm:
            save_file(tensors, sent)
            llm.collective_rpc("load_file", args=(sent, ranks))

    def ask(engines_baseline=baseline):
        return llm.collective_rpc("snapshot_checksums", args=(engines_baseline,))

    def guard(ask=ask, workers=size):
        answers = ask() if llm else None
        return verdict(lambda: assert_engine_synced(answers, trainer, baseline, workers))

    try:
        seen["as loaded"] = guard()
        train_step(trainer)
        seen["skipped"] = guard()
        sync()
        seen["synced"] = guard()
        seen["reversed"] = guard(lambda: ask()[::-1])
        seen["over HTTP"] = guard(lambda: through_the_servers_route(llm, baseline))
        seen["dropped"] = guard(lambda: None)
        seen["replica missing"] = guard(workers=2 * size)
        seen["asked twice"] = guard(lambda: ask() + ask(), workers=2 * size)
        seen["worker fails"] = guard(lambda: ask(str(job / "absent.json")))
        train_step(trainer)
        sync(ranks=list(range(size - 1)))
        seen["last worker skipped"] = guard()
        sync()
        seen["synced again"] = guard()
        if llm:
            llm.collective_rpc("become_first_replica_of", args=(2,))
        seen["first replica alone"] = guard()
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
    return seen


@pytest.fixture(scope="module", params=[1, 2], ids=["size 1", "size 2"])
def engine(job, request):
    return agreed(on_two_ranks(partial(guard_an_engine, job, request.param)))


@pytest.mark.parametrize("case", ["as loaded", "synced", "reversed", "over HTTP"])
def test_an_engine_that_holds_the_fsdp2_trainers_weights_passes(engine, case):
    assert engine[case] == PASSES


@pytest.mark.parametrize("case", ["skipped", "last worker skipped"])
def test_a_skipped_sync_of_an_engine_is_stale(engine, case):
    assert engine[case] == (1, {"stale": EVERY_KEY})


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("dropped", "no rank was given a rollout model"),
        ("replica missing", "of vLLM's workers answered"),
        ("asked twice", "twice"),
        ("first replica alone", "data-parallel"),
        ("worker fails", "absent.json: no such file"),
    ],
)
def test_without_every_workers_checksums_every_trainer_rank_stops(engine, case, cause):
    code, message = engine[case]
    assert code == 2 and cause in message


def test_a_workers_failure_does_not_put_later_answers_out_of_step(engine):
    assert engine["synced again"] == PASSES


def guard_trl(job, setup, port, rank, scratch):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    import torch
    from accelerate import Accelerator
    from peft import LoraConfig, get_peft_model
    from traced.cpu_engine import start_llm
    from trl.generation import vllm_generation
    from trl_guard import guard_generation

    torch.manual_seed(0)  # replicas start alike and see the same batch
    accelerator, trainer, size = Accelerator(cpu=True), load_trainer(job), 2 if setup == "fsdp2" else 1
    if setup == "fsdp2":
        shard_with_fsdp2(trainer)
    else:
        trainer = get_peft_model(trainer, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    vllm_generation.LLM = start_llm
    generation = vllm_generation.VLLMGeneration(
        trainer, accelerator, None, tensor_parallel_size=size, enable_sleep_mode=True
    )
    if setup == "fsdp2":
        generation._dist.fsdp_version = 2  # Accelerate sets FSDP up only on GPUs
    llm, generated, seen = generation.llm, [], {}
    llm.generate = lambda prompts, **options: generated.append(prompts) or []
    guard_generation(generation, str(job / f"size{size}.json"))

    def generate():
        generated.clear()
        return *verdict(lambda: generation.generate([[1, 2, 3]], None, 1)), bool(generated)

    seen["woken"] = generate()  # the engine is asleep, so TRL syncs by itself
    train_step(trainer)
    generation.sync_weights()
    seen["synced"] = generate()

    # The sync is right, but waking the KV cache then brings the first checkpoint back on one rank.
    generation.sync_weights()
    wake_up, first_checkpoint = llm.wake_up, str(job / "model" / "model.safetensors")
    if rank == 1:
        llm.wake_up = lambda tags: (wake_up(tags), llm.collective_rpc("load_file", args=(first_checkpoint,)))
    seen["undone"] = generate()
    llm.wake_up = wake_up

    generation.sync_weights()
    llm.sleep(level=2)  # behind TRL's back
    seen["discarded"] = generate()

    generation.enable_sleep_mode = False
    llm.wake_up()
    generation.sync_weights()
    seen["awake"] = generate()
    train_step(trainer)
    seen["skipped"] = generate()

    generation.mode = "server"
    seen["server"] = verdict(lambda: guard_generation(generation, "any"))
    return seen


@pytest.fixture(scope="module", params=["fsdp2", "lora"])
def trl(job, request):
    """What happened, and the keys that training changes. FSDP2 feeds one engine of size 2, and LoRA two of size 1."""
    pytest.importorskip("trl.generation.vllm_generation")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    seen = agreed(on_two_ranks(partial(guard_trl, job, request.param, port)))
    return seen, EVERY_KEY if request.param == "fsdp2" else ADAPTED


@pytest.mark.parametrize("case", ["woken", "synced", "awake"])
def test_trl_generates_after_its_own_sync(trl, case):
    assert trl[0][case] == (*PASSES, True)


@pytest.mark.parametrize("case", ["skipped", "undone"])
def test_trl_does_not_generate_from_stale_weights(trl, case):
    seen, trained = trl
    assert seen[case] == (1, {"stale": trained}, False)


def test_trl_does_not_generate_from_weights_that_sleep_discarded(trl):
    code, keys, generated = trl[0]["discarded"]
    assert (code, set().union(*keys.values()), generated) == (1, EVERY_KEY, False)


def test_trls_server_mode_is_refused_and_not_left_unguarded(trl):
    code, message = trl[0]["server"]
    assert code == 2 and "colocate" in message
