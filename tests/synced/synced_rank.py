"""One of two real ranks that send and verify weights as a trainer would. The results go to `results.RANK.json`."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from fastdeploy.rl.rollout_config import RolloutModelConfig
from fastdeploy.rl.rollout_model import RolloutModel
from paddle.distributed import Replicate, Shard, fleet
from paddle.distributed.fleet.base import topology
from paddleformers.peft import LoRAConfig, LoRAModel
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM, AutoModelForCausalLMPipe

sys.path.insert(0, str(Path(__file__).parent.parent))
from rules.values.reference_sync import as_bits, in_fp8, in_integers, sync
from sync.tiny_moe import TinyMoe
from synced.planted import FAULTS, NORM, UP_GATE, plant, trainer_rank

import snapshot
from snapshot.distributed import transfer
from snapshot.weights.paddle import PaddleTensor

paddle.distributed.init_parallel_env()
paddle.distributed.ParallelEnv._device_id = 0  # a pipeline model asks for it
WORLD = paddle.distributed.new_group([0, 1])
RANK = WORLD.rank
(folder := Path(f"moe.{RANK}").absolute()).mkdir()
MOE = TinyMoe(folder)
ONE, TWO = MOE.predict(1), MOE.predict(2)
RESULTS = {}


def case(name, rollout, trainer, baseline, group=WORLD, **options):
    try:
        RESULTS[name] = "passed", str(snapshot.assert_synced(rollout, trainer, baseline, group, **options)), []
    except snapshot.MismatchError as error:
        found = [[one.rule, list(one.keys), list(one.ranks)] for one in error.report.findings]
        RESULTS[name] = "mismatch", str(error), found
    except snapshot.SnapshotError as error:
        RESULTS[name] = "could not tell", str(error), []


def sender_case(name, trainer, baseline, right, rank=RANK, group=WORLD, **options):
    """Records the keys that `apply` and `load` get wrong, and those whose address `load` has changed."""
    try:
        plan = snapshot.plan(baseline, trainer, group, **options)
        applied = as_bits(dict(plan.apply(trainer, rank, group)))
        right = {} if rank is None else as_bits(right)
        rollout = on_paddle({key: np.ones_like(array) for key, array in right.items()})
        addresses = {key: tensor.data_ptr() for key, tensor in rollout.items()}
        plan.load(rollout or None, trainer, rank, group)
    except snapshot.SnapshotError as error:
        RESULTS[f"send {name}"] = "could not tell", str(error), []
        return
    wrong = [
        key for key in right if not right[key].tobytes() == applied[key].tobytes() == rollout[key].numpy().tobytes()
    ]
    RESULTS[f"send {name}"] = "passed", "", wrong + [key for key in right if rollout[key].data_ptr() != addresses[key]]


def start_fleet(**degrees):
    topology._HYBRID_PARALLEL_GROUP = None  # else fleet keeps its first layout
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1} | degrees
    fleet.init(is_collective=True, strategy=strategy)


def on_paddle(arrays):
    return {key: paddle.to_tensor(array) for key, array in as_bits(arrays).items()}


def build(size, kind=AutoModelForCausalLM, **fields):
    config = AutoConfig.from_pretrained(str(folder), fuse_attention_qkv=True, fuse_attention_ffn=True)
    for name, value in ({"tensor_model_parallel_size": size, "tensor_parallel_rank": RANK % size} | fields).items():
        setattr(config, name, value)
    model = kind.from_config(config, dtype="bfloat16")
    values = on_paddle({name: array for name, (array, _) in trainer_rank(MOE.export, size, RANK % size).items()})
    for name, tensor in model.state_dict().items():
        tensor.set_value(values[name].astype(tensor.dtype))
    return model


def tensor_parallel():
    start_fleet(mp_degree=2)
    model, sent, whole = build(2), sync(MOE, 2), sync(MOE, 1)[0]
    case("2 to 2", on_paddle(sent[RANK]), model, TWO)
    case("2 to 2, sampled", sent[RANK], model, TWO, sample=0.01)
    case("2 to 2, as sharded_state_dict", sent[RANK], model.sharded_state_dict(), TWO)
    case("2 to 2, crossed", [None, sent[1]] if RANK == 0 else [sent[0], None], model, TWO)
    live = RolloutModel(RolloutModelConfig(str(folder), tensor_parallel_size=2, max_model_len=2048))
    values = on_paddle(sent[RANK])
    for key, parameter in live.state_dict().items():
        parameter.get_tensor()._share_data_with(values[key].get_tensor())
    case("2 to 2, a model with its own mapping", live, model, None)
    case("2 to 2, a model and a baseline", live, model, TWO)
    case("a model without a group", live, MOE.export, None, None, allow_partial=True)
    case("2 to 1", whole if RANK else None, model, ONE)
    case("2 to two replicas of 1", whole, model, ONE)
    case("a stale replica", whole | ({NORM: whole[NORM] * 2} if RANK else {}), model, ONE)
    for sample in (None, 0.01):
        for fault in FAULTS:
            case(f"{fault}, {sample}", plant(sent, fault)[RANK], model, TWO, sample=sample)
        stale = {key: (array * 1.02).astype(array.dtype) for key, array in sent[RANK].items()}
        case(f"stale, {sample}", stale, model, TWO, sample=sample)
    joined = {key: np.hstack([one[key] for one in sent]) for key in whole if key.endswith("up_gate_proj.weight")}
    case("shards joined", whole | joined, model, ONE)

    case("no group", whole, model, ONE, None, allow_partial=True)
    case("plain state_dict", sent[RANK], model.state_dict(), TWO, allow_partial=True)
    case("half a rollout", sent[0] if RANK == 0 else None, model, TWO, allow_partial=True)
    case("another sample", sent[RANK], model, TWO, sample=0.5 if RANK else None)
    case("no baseline", sent[RANK], model, "missing.json" if RANK else TWO)
    with paddle.LazyGuard():
        lazy = paddle.nn.Layer().create_parameter([64], dtype="bfloat16")
    case("a lazy tensor", sent[RANK] | ({NORM: lazy} if RANK else {}), model, TWO)

    case("wint8", in_integers(whole, "wint8") if RANK else None, model, MOE.predict(1, quantization="wint8"))
    case("fp8", in_fp8(whole, (128, 128)), model, MOE.predict(1, quantization="block_wise_fp8"), sample=0.1)
    swapped = in_integers(plant(sent, "halves swapped")[RANK], "wint4")
    case("wint4, halves swapped", swapped, model, MOE.predict(2, quantization="wint4"))
    senders(model, sent[RANK], whole)
    lora(model, sent)


def senders(model, own, whole):
    sender_case("2 to 2", model, TWO, own)
    sender_case("2 to 2, crossed", model, TWO, sync(MOE, 2)[1 - RANK], 1 - RANK)
    sender_case("2 to 1", model, ONE, whole, 0 if RANK else None)
    sender_case("2 to two replicas of 1", model, ONE, whole, 0)
    sender_case("sharded_state_dict", model.sharded_state_dict(), TWO, own)
    sender_case("wint8", model, MOE.predict(2, quantization="wint8"), in_integers(own, "wint8"))
    with mock.patch.object(transfer, "BUCKET_BYTES", 30_000):
        sender_case("small buckets", model, ONE, whole, 0)
        with mock.patch.object(PaddleTensor, "on_host", False):
            sender_case("as on a device", model, ONE, whole, 0)
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    sender_case("without views", model, ONE, whole, 0)
    paddle.set_flags({"FLAGS_use_stride_kernel": True})
    sender_case("no group", model, ONE, whole, 0, None)
    sender_case("plain state_dict", model.state_dict(), TWO, own)

    shards = [trainer_rank(MOE.export, 2, rank) for rank in (0, 1)]
    axes = {name: axis for name, (_, axis) in shards[0].items()}
    gathered = on_paddle(
        {
            name: shards[0][name][0] if axis is None else np.concatenate([one[name][0] for one in shards], axis)
            for name, axis in axes.items()
        }
    )
    declared = {"settings": {"trainer": {"fused_shards": 2}}}
    sender_case("gathered", gathered, TWO, own)
    sender_case("gathered, declared", gathered, TWO, own, **declared)
    sender_case("partly gathered", model.sharded_state_dict() | {UP_GATE: gathered[UP_GATE]}, TWO, own)
    case("gathered", own, gathered, TWO)

    mesh = paddle.distributed.ProcessMesh([0, 1], dim_names=["mp"])

    def spread(tensors, axes):
        """In float32, since Paddle cannot shard bfloat16 on a CPU."""
        placements = {name: [Replicate() if axis is None else Shard(axis)] for name, axis in axes.items()}
        return {
            name: paddle.distributed.shard_tensor(one.astype("float32"), mesh, placements[name])
            for name, one in tensors.items()
        }

    automatic = spread(gathered, axes)
    sender_case("auto-parallel", automatic, TWO, own)
    sender_case("auto-parallel, declared", automatic, ONE, whole, 0, **declared)
    case("auto-parallel, declared", own, automatic, TWO, **declared)
    by_rows = spread(on_paddle(MOE.export), dict.fromkeys(MOE.export, 0))
    sender_case("auto-parallel by rows", by_rows, TWO, own, trainer_format="huggingface")
    partial = paddle.distributed.shard_tensor(paddle.ones([64], "float32"), mesh, [paddle.distributed.Partial()])
    sender_case("Partial", automatic | {NORM: partial}, TWO, own, **declared)
    RESULTS["auto-parallel shapes"] = snapshot.capture(automatic, group=WORLD).rank(1).parameters[UP_GATE].shape


def lora(model, unmerged):
    targets = [r".*layers\.0\.mlp\.up_gate_proj", r".*o_proj"]
    config = LoRAConfig(target_modules=targets, r=4, lora_alpha=8, dtype="bfloat16", tensor_model_parallel_size=2)
    adapted = LoRAModel(model, config)
    state, merged, random = adapted.model.state_dict(), dict(MOE.export), np.random.default_rng(1)
    for layer in [name.removesuffix(".lora_A") for name in state if name.endswith(".lora_A")]:
        is_row = layer.endswith("o_proj")
        shapes = [(128, 4), (4, 64)] if is_row else [(64, 4), (4, 512)]
        a, b = (random.normal(0, 0.05, shape).astype(merged[NORM].dtype) for shape in shapes)
        gate, up = np.split(b, 2, axis=1)
        halves = np.hstack([np.split(half, 2, axis=1)[RANK] for half in (gate, up)])
        own = {"A": np.split(a, 2)[RANK], "B": b} if is_row else {"A": a, "B": halves}
        for part, tensor in on_paddle(own).items():
            state[f"{layer}.lora_{part}"].set_value(tensor)
        outputs = {layer: b} if is_row else {layer.replace("up_gate", "gate"): gate, layer.replace("_gate", ""): up}
        for name, part in outputs.items():
            weight = merged[f"{name}.weight"]
            delta = 2 * a.astype(np.float32) @ part.astype(np.float32)
            merged[f"{name}.weight"] = (weight.astype(np.float32) + delta.T).astype(weight.dtype)
    export, MOE.export = MOE.export, merged
    case("lora to 2", sync(MOE, 2)[RANK], adapted, TWO)
    case("lora to 1, sampled", sync(MOE, 1)[0], adapted, ONE, sample=0.1)
    rollout = on_paddle(unmerged[RANK])
    snapshot.plan(TWO, adapted, WORLD).load(rollout, adapted, RANK, WORLD)
    case("lora, loaded", rollout, adapted, TWO)
    case("lora not merged", unmerged[RANK], adapted, TWO)
    case("lora of unknown scaling", sync(MOE, 2)[RANK], adapted.sharded_state_dict(), TWO, allow_partial=True)
    MOE.export = export


def data_and_expert_parallel():
    start_fleet(dp_degree=2)
    model, whole = build(1), sync(MOE, 1)[0]
    case("replicas", whole, model, ONE)
    case("replicas, wrapped", whole, paddle.DataParallel(model), ONE)
    case("replicas, each alone", whole, model, ONE, None)
    case("a trainer on one rank", None if RANK else whole, model if RANK else None, ONE)
    others = (".experts.0.", ".experts.1.") if RANK else (".experts.2.", ".experts.3.")
    own = {name: one for name, one in model.sharded_state_dict().items() if not any(map(name.__contains__, others))}
    spread = MOE.predict(2, enable_expert_parallel=True)
    case("experts to 1", whole, own, ONE)
    case("experts to 2", sync(MOE, 2)[RANK], own, TWO)
    case("experts to experts", sync(MOE, 2, expert_ranks=2)[RANK], own, spread)
    sender_case("experts to 2", own, TWO, sync(MOE, 2)[RANK])
    case("experts without a group", whole, own, ONE, None, allow_partial=True)
    if RANK:
        model.state_dict()["model.layers.1.mlp.experts.3.down_proj.weight"].detach()[5, 5] = 1
    case("replicas disagree", None if RANK else whole, model, ONE)
    quantized = None if RANK else in_integers(whole, "wint8")
    case("replicas disagree, quantized", quantized, model, MOE.predict(1, quantization="wint8"))


def pipeline():
    start_fleet(pp_degree=2)
    model, sent = build(1, AutoModelForCausalLMPipe, pipeline_model_parallel_size=2), sync(MOE, 2)
    RESULTS["own layers"] = sorted({name.split(".")[2] for name in model.state_dict() if ".layers." in name})
    case("pipeline to 2", sent[RANK], model, TWO)
    sender_case("pipeline to 2", model, TWO, sent[RANK])
    case("pipeline to 1", sync(MOE, 1)[0], model.sharded_state_dict(), ONE)
    case("pipeline, wrapped", sent[RANK], fleet.distributed_model(model), TWO)
    case("pipeline, halves swapped", plant(sent, "halves swapped")[RANK], model, TWO)
    case("a stage without a group", sync(MOE, 1)[0], model, ONE, None, allow_partial=True)


tensor_parallel()
data_and_expert_parallel()
pipeline()
Path(f"results.{RANK}.json").write_text(json.dumps(RESULTS))
