"""Live vLLM models as its CUDA platform leaves them on an H100, on CPU tensors. vLLM chooses the kernels, loads and
post-processes with its own code; no kernel is called. It runs as a script, since a process has only one platform.
"""

import json
import os
import re
import sys
import time
import traceback
import zlib
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from snapshot.engines.vllm.building import ENVIRONMENT

os.environ.update({name: value for name, value in ENVIRONMENT.items() if name != "VLLM_TARGET_DEVICE"})
os.environ.update(VLLM_USE_DEEP_GEMM="0", TORCHDYNAMO_DISABLE="1")

import torch

import snapshot
from snapshot.engines.vllm.cuda_platform import use_cuda_platform
from snapshot.launch.forks import run_forked


def pretend_hopper():
    use_cuda_platform()
    from vllm.platforms import current_platform

    platform = type(current_platform)  # its tensors have values here
    platform.device_type, platform.current_device = "cpu", staticmethod(lambda: torch.device("cpu"))
    from vllm.model_executor.layers.fused_moe.experts import flashinfer_cutedsl_sm90_moe

    flashinfer_cutedsl_sm90_moe.has_flashinfer_cutedsl_moe_bf16 = lambda: True  # it asks for a CUDA compiler


def with_deep_gemm(model):
    """DeepGEMM does not import without a GPU. On Hopper it only checks the layout of the weights' scales."""
    from vllm.model_executor.kernels.linear.scaled_mm.deep_gemm import DeepGemmFp8BlockScaledMMKernel
    from vllm.model_executor.layers.fused_moe.experts.triton_deep_gemm_moe import TritonOrDeepGemmExperts
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import deep_gemm

    deep_gemm.is_deep_gemm_e8m0_used = fp8_utils.is_deep_gemm_e8m0_used = lambda: True
    fp8_utils.transform_sf_into_required_layout = lambda sf, **_: sf
    for method in (getattr(layer, "quant_method", None) for layer in model.modules()):
        if hasattr(method, "fp8_linear"):
            method.fp8_linear = kernel = DeepGemmFp8BlockScaledMMKernel(method.fp8_linear.config)
            kernel.use_deep_gemm_e8m0 = kernel.is_deep_gemm_supported = True
    _choose_experts(model, "DEEPGEMM", TritonOrDeepGemmExperts)


def with_cutlass(model):
    from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts

    _choose_experts(model, "FLASHINFER_CUTLASS", FlashInferExperts)


def _choose_experts(model, backend, experts):
    """As vLLM would where their libraries load."""
    for method in (getattr(layer, "quant_method", None) for layer in model.modules()):
        for name in {"fp8_backend", "unquantized_backend"} & set(dir(method)):
            setattr(method, name, type(getattr(method, name))[backend])
            method.experts_cls = experts


def add_lora(model, engine):
    from vllm.lora.model_manager import LoRAModelManager

    LoRAModelManager(model, 1, 8, engine.model_config.get_vocab_size(), engine.lora_config, torch.device("cpu"), engine)


def checkpoint(baseline, step):
    tensors = {}
    for name, one in baseline.traces[0].fed.items():
        values = torch.rand(one.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + step))
        tensors[name] = (values + 0.1 if name.endswith("scale_inv") else values - 0.5).to(getattr(torch, one.dtype))
    return tensors


def verdict(call, *arguments, **options):
    """The exit code, the keys of the errors, and the text."""
    try:
        report = call(*arguments, **options)
    except snapshot.MismatchError as error:
        report = error.report
    except snapshot.SnapshotError as error:
        return {"exit": 2, "keys": [], "text": " ".join(str(error).split())}
    keys = {key for one in getattr(report, "findings", ()) if one.level == "error" for key in one.keys}
    return {"exit": getattr(report, "exit_code", 0), "keys": sorted(keys), "text": " ".join(str(report).split())}


def by_checksums(model, trainer, baseline):
    sums = snapshot.checksums(model, baseline, side="rollout", rank=0)
    return verdict(snapshot.assert_synced, [json.loads(json.dumps(sums))], trainer, baseline)


def contents(model):
    return {key: one.contiguous().view(-1).view(torch.uint8).clone() for key, one in model.state_dict().items()}


def differing(one, other):
    return sorted(key for key in one.keys() | other.keys() if not torch.equal(one[key], other[key]))


@contextmanager
def live_model(case, folder, scratch, weights):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import utils
    from vllm.utils.torch_utils import set_default_torch_dtype

    arguments = {"compilation_config": {"custom_ops": ["none"]}, **case.get("arguments", {})}
    engine = EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True, **arguments).create_engine_config()
    with set_current_vllm_config(engine), torch.no_grad():
        init_distributed_environment(1, 0, (scratch / "meet").as_uri(), 0, "gloo")
        initialize_model_parallel(1, 1)

        def build(weights):
            engine.compilation_config.static_forward_context.clear()
            with set_default_torch_dtype(torch.bfloat16):
                model = utils.initialize_model(engine)
                if "kernels" in case:
                    globals()[case["kernels"]](model)
                model.load_weights((name, tensor.clone()) for name, tensor in weights.items())
                utils.process_weights_after_loading(model, engine.model_config, torch.device("cpu"))
                if engine.lora_config:
                    add_lora(model, engine)
            return model

        yield build(weights), build


def run_case(case, folder, scratch):
    baseline = snapshot.load(folder / "baseline.json")
    old, new = checkpoint(baseline, 0), checkpoint(baseline, 1)
    plan = snapshot.plan(baseline, new)
    with live_model(case, folder, scratch, old) as (model, build):
        before = contents(model)
        found = {
            "matches": verdict(snapshot.assert_matches, model, baseline),
            "fresh": verdict(snapshot.assert_synced, model, old, baseline),
            "fresh, by checksums": by_checksums(model, old, baseline),
            "as sent": verdict(snapshot.check, baseline, old, model, values=True),
            "as a dict": verdict(snapshot.assert_synced, model.state_dict(), old, baseline),
            "changed by the guards": differing(before, contents(model)),
            "stale": verdict(snapshot.assert_synced, model, new, baseline),
        }
        model.load_weights(new.items())
        found["in place"] = verdict(snapshot.assert_synced, model, new, baseline)
        found["in place, by checksums"] = by_checksums(model, new, baseline)
        if "enable_lora" in case.get("arguments", {}):
            model.load_weights((re.sub(r"(experts\.\d+\.\w+)", r"\1.base_layer", name), new[name]) for name in new)
            found["in place, renamed"] = verdict(snapshot.assert_synced, model, new, baseline)
        addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
        plan.load(model, old, 0)
        found["unlike the first load"] = differing(before, contents(model))
        plan.load(model, new, 0)
        found["loaded"] = verdict(snapshot.assert_synced, model, new, baseline)
        found["moved"] = addresses != [tensor.data_ptr() for tensor in model.state_dict().values()]
        found["unlike a new engine"] = differing(contents(build(new)), contents(model))

        for name in case.get("then", ()):
            undo = globals()[name](model)
            before = contents(model)
            found[name] = {
                "matches": verdict(snapshot.assert_matches, model, baseline),
                "synced": verdict(snapshot.assert_synced, model, new, baseline, allow_partial=True),
                "load": verdict(plan.load, model, old, 0),
                "synced with the load": verdict(snapshot.assert_synced, model, old, baseline),
                "written": differing(before, contents(model)),
            }
            undo()
            plan.load(model, new, 0)
        if name := case.get("last"):
            found[name] = globals()[name](model, plan, baseline, new, build)
    return found


def gpt_oss_order(model, plan, baseline, weights, _):
    """Its loader writes a row of gate and then one of up, which post-processing sorts first."""
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import convert_to_unquantized_kernel_format

    layer = _last(model, "w13_weight")
    layer.moe_config.activation = type(layer.moe_config.activation).SWIGLUOAI
    model.load_weights(weights.items())
    backend, loaded = layer.quant_method.unquantized_backend, layer.w13_weight.clone()
    wanted, _ = convert_to_unquantized_kernel_format(backend, layer.moe_config, loaded, layer.w2_weight)
    plan.load(model, weights, 0)
    return torch.equal(layer.w13_weight, wanted)


def dead_expert(model, plan, baseline, weights, build):
    weights[max(name for name in weights if name.endswith("down_proj.weight_scale_inv"))].fill_(1e-23)
    plan.load(model, weights, 0)
    unlike = differing(contents(build(weights)), contents(model))
    return unlike, verdict(snapshot.assert_synced, model, weights, baseline)


def float32_sinks(model, plan, baseline, weights, _):
    """FlashInfer's own hook copies them. A norm's weight stands for the sinks, which this model lacks."""
    from vllm.v1.attention.backends.flashinfer import FlashInferImpl

    impl = _last(model, "impl").impl
    impl._sinks_source, impl.sinks = model.model.norm.weight, None
    FlashInferImpl.process_weights_after_loading(impl, torch.bfloat16)
    verdicts = [verdict(snapshot.assert_synced, model, weights, baseline)]
    weights = checkpoint(baseline, 2)
    model.load_weights(weights.items())
    verdicts.append(verdict(snapshot.assert_synced, model, weights, baseline))
    plan.load(model, weights, 0)
    return [*verdicts, verdict(snapshot.assert_synced, model, weights, baseline)]


def _last(model, attribute):
    return [layer for layer in model.modules() if attribute in {*layer._parameters, *vars(layer)}][-1]


def unknown_experts(model):
    layer = _last(model, "w13_weight")
    method, known = layer.quant_method, layer.quant_method.unquantized_backend
    method.unquantized_backend = type(known).FLASHINFER_TRTLLM
    layer.w2_weight.copy_(layer.w2_weight.flip(1))
    return lambda: setattr(method, "unquantized_backend", known)


def unknown_linear(model):
    method = _last(model, "weight_scale_inv").quant_method
    known, method.fp8_linear = method.fp8_linear, SimpleNamespace()
    return lambda: setattr(method, "fp8_linear", known)


def unknown_parameter(model):
    layer = _last(model, "W_UV")
    layer.W_K = torch.nn.Parameter(layer.W_UK_T.clone(), requires_grad=False)
    return lambda: delattr(layer, "W_K")


def unknown_attribute(model):
    layer = _last(model, "W_UV")
    layer.impl.packed = layer.W_UV.clone()
    return lambda: delattr(layer.impl, "packed")


def stale_attribute(model):
    """vLLM 0.23 keeps them out of the state dict."""
    layer = _last(model, "W_UV")
    copy = layer.W_UV.data.clone()
    del layer.W_UV
    layer.W_UV = copy
    copy[1, 2, 3] += 1
    return lambda: None


def dirty_padding(model):
    _last(model, "w2_weight").w2_weight[1, 2, -1] = 1
    return lambda: None


def main(root):
    pretend_hopper()
    from vllm import ModelRegistry

    for name in ("engine.arg_utils", "v1.attention.backends.flashinfer", "model_executor.model_loader.utils"):
        import_module(f"vllm.{name}")  # once, and not in each fork
    cases = json.loads((root / "cases.json").read_text())
    for name in {case["config"]["architectures"][0] for case in cases.values()}:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())

    def run(name, scratch):
        try:
            return run_case(cases[name], root / cases[name]["folder"], scratch)
        except Exception:
            return traceback.format_exc()

    results = {}
    for name in cases:  # each in a fork, since it patches vLLM and starts a process group
        [results[name]] = run_forked(
            lambda _, scratch, name=name: run(name, scratch), 1, name, 600, time.monotonic() + 600
        )
    (root / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
