"""Saves the tiny models' weights in every way that PaddleFormers' Trainer has, into OUT/MODEL/WAY/checkpoint-1.

Run as `saving_worker.py MODELS OUT`, alone or as two ranks, so that PaddleFormers' global state stays out of the tests.
"""

import os
import sys
from pathlib import Path

import numpy as np
import paddle
from paddleformers.peft import LoRAConfig, LoRAModel
from paddleformers.trainer import Trainer, TrainingArguments
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

MODELS, OUT = map(Path, sys.argv[1:])
NATIVE = {"save_to_hf": False}
UNIFIED = {"save_checkpoint_format": "unified_checkpoint"}
FLEX = {"save_checkpoint_format": "flex_checkpoint"}


def save(model, name, way, **options):
    arguments = TrainingArguments(output_dir=str(OUT / name / way), device="cpu", report_to=[], **options)
    Trainer(model=model, args=arguments).save_model(str(OUT / name / way / "checkpoint-1"))


def build(name, fused=True, **fields):
    config = AutoConfig.from_pretrained(
        str(MODELS / name), fuse_attention_qkv=fused, fuse_attention_ffn=fused, **fields
    )
    return AutoModelForCausalLM.from_config(config, dtype="bfloat16")


def fill(model, weights):
    for key, tensor in model.state_dict().items():
        tensor.set_value(share(key, weights[key], tensor.shape))
    return model


def share(key, whole, shape):
    """A rank's part. Each rank has its own gate and up."""
    axes = [axis for axis, length in enumerate(shape) if length != whole.shape[axis]]
    if not axes:
        return whole
    halves = np.split(whole, 2 if "up_gate_proj" in key and axes == [1] else 1, axes[0])
    return np.concatenate([np.split(half, 2, axes[0])[paddle.distributed.get_rank()] for half in halves], axes[0])


def weights_of(name):
    return paddle.load(str(MODELS / name / "trainer.pdparams"), return_numpy=True)


def unfused(name):
    """As PaddleFormers' own loader reads the Hugging Face export."""
    options = {"fuse_attention_qkv": False, "fuse_attention_ffn": False}
    config = AutoConfig.from_pretrained(str(MODELS / name), **options)
    folder = str(MODELS / name / "export")
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype="bfloat16", convert_from_hf=True)


def with_lora(model, **options):
    """Adapters on every projection, experts too. B starts as zero, so it is given values."""
    config = LoRAConfig(target_modules=[".*_proj$"], r=4, lora_alpha=6, dtype="bfloat16", **options)
    model = LoRAModel(model, config)
    for index, (key, tensor) in enumerate(model.state_dict().items()):
        if ".lora_" in key:
            shape = [
                n * (2 if tensor.is_distributed and axis == tensor.split_axis else 1)
                for axis, n in enumerate(tensor.shape)
            ]
            whole = np.random.default_rng(index).normal(0, 0.05, shape).astype("float32")
            tensor.set_value(paddle.to_tensor(share(key, whole, tensor.shape)).astype("bfloat16"))
    return model


def save_lora(model, name, way):
    """The adapter alone, the model with it, and PaddleFormers' own merge."""
    save(model, name, way, **NATIVE)
    save(model, name, f"{way}-unified", **UNIFIED)
    paddle.save(model.model.state_dict(), str(OUT / name / f"{way}-both" / "model_state.pdparams"))
    model.lora_config.save_pretrained(str(OUT / name / f"{way}-both"))
    dtypes = {key: tensor.dtype for key, tensor in model.model.state_dict().items() if ".lora_" not in key}
    model.to(dtype="float32")  # a CPU cannot multiply bfloat16 matrices
    model.merge()
    merged = {key: tensor.astype(dtypes[key]) for key, tensor in model.model.state_dict().items() if key in dtypes}
    paddle.save(merged, str(OUT / name / f"{way}-merged.pdparams"))


def alone():
    for name in ("glm", "qwen2", "qwen3", "qwen3_moe", "ernie"):
        models = {"fused": fill(build(name), weights_of(name))}  # ERNIE is never fused
        models |= {"unfused": unfused(name)} if name != "ernie" else {}
        for layout, model in models.items():
            save(model, name, f"{layout}-default")
            save(model, name, f"{layout}-native", **NATIVE)
            save(model, name, f"{layout}-unified", **NATIVE, **UNIFIED)
            save(model, name, f"{layout}-flex", **FLEX)
            if name == "glm":
                save_lora(with_lora(model, rslora=layout == "unfused"), name, f"{layout}-lora")


def on_two_ranks():
    parallel = {"tensor_model_parallel_size": 2}
    TrainingArguments(output_dir=str(OUT), device="cpu", report_to=[], **parallel)  # it starts the ranks' groups
    for name in ("glm", "qwen2"):
        model = build(name, tensor_parallel_rank=paddle.distributed.get_rank(), **parallel)
        fill(model, weights_of(name))
        save(model, name, "tp-native", **NATIVE, **parallel)
        save(model, name, "tp-default", **parallel)
        save(model, name, "tp-flex", **FLEX, **parallel)
        save(model, name, "tp-unified", **UNIFIED, **parallel)
        if name == "glm":
            save(with_lora(model, **parallel), name, "tp-lora", **NATIVE, **parallel)


def as_pipeline():
    from paddleformers.transformers import AutoModelForCausalLMPipe

    paddle.distributed.ParallelEnv._device_id = 0  # there is none on a CPU
    parallel = {"pipeline_model_parallel_size": 2}
    TrainingArguments(output_dir=str(OUT), device="cpu", report_to=[], **parallel)
    config = AutoConfig.from_pretrained(
        str(MODELS / "qwen2"), fuse_attention_qkv=True, fuse_attention_ffn=True, **parallel
    )
    model = AutoModelForCausalLMPipe.from_config(config, dtype="bfloat16")
    save(fill(model, weights_of("qwen2")), "qwen2", "pp-native", **NATIVE, **parallel)


if __name__ == "__main__":
    {"tp": on_two_ranks, "pp": as_pipeline, None: alone}[os.environ.get("SAVE_AS")]()
    if "SAVE_AS" in os.environ:
        paddle.distributed.all_gather_object([], None)  # both have saved
        os._exit(0)  # now and then, a rank of Paddle aborts in a normal exit
