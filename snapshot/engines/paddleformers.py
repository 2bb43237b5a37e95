"""PaddleFormers' training model, built lazily. It ignores settings without a word, so the result is checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from snapshot.core.errors import SnapshotError, explain
from snapshot.core.manifest import Manifest, Parameter, Recipe
from snapshot.core.model_fields import config_field
from snapshot.engines.building import build_on_paddle_ranks, start_fleet
from snapshot.engines.live import capture_model
from snapshot.engines.registry import Engine, Request
from snapshot.engines.versions import loaded_versions

_FOR_ROLLOUT_MODELS = (
    *("quantization", "enable_mm", "enable_speculative_decoding", "trainer_degree"),
    *("enable_expert_parallel", "data_parallel_size"),
)
_DTYPES = ("bfloat16", "float16", "float32")
# For each switch, a projection that exists only when it is off.
_UNFUSED = {"fuse_attention_qkv": ".q_proj.", "fuse_attention_ffn": ".up_proj."}
_VISION_TOWER = re.compile(r"(^|\.)(visual|vision_model|resampler_model)\.")


def _why_unavailable() -> str | None:
    if find_spec("paddleformers") is None:
        return (
            "PaddleFormers is not installed. Install it beside Paddle: pip install paddleformers==0.4.1 pip setuptools"
        )
    return None


def _build(request: Request) -> Manifest:
    recipe = request.recipe
    if foreign := [name for name in _FOR_ROLLOUT_MODELS if name in recipe.settings]:
        raise SnapshotError(
            f"{foreign[0]} is a setting of the rollout model; the paddleformers engine does not take it"
        )
    if (dtype := recipe.settings.get("dtype", _DTYPES[0])) not in _DTYPES:
        raise SnapshotError(f"dtype is {dtype!r}, but must be one of {', '.join(_DTYPES)}")
    size = recipe.settings["tensor_parallel_size"]
    for name in ("num_attention_heads", "num_key_value_heads"):
        if type(heads := config_field(recipe.config, name)) is int and heads % size:
            raise SnapshotError(f"tensor_parallel_size={size} does not divide {name}, which is {heads}")
    return build_on_paddle_ranks(request, _capture_rank)


def _capture_rank(request: Request) -> Manifest:
    recipe = request.recipe
    settings = {"dtype": _DTYPES[0], **dict.fromkeys(_UNFUSED, True), **recipe.settings}
    size = settings.pop("tensor_parallel_size")
    try:
        model = _model(recipe, str(request.folder), size, dict(settings))
    except SnapshotError:
        raise
    except Exception as error:
        _diagnose(error, recipe)
        raise
    manifest = capture_model(model)
    check_applied(manifest.parameters, size, settings)
    built = type(model).__name__
    notes = () if built == recipe.architecture else (f"for {recipe.architecture}, PaddleFormers built its {built}",)
    return manifest.with_provenance(notes=notes)


def _model(recipe: Recipe, folder: str, size: int, settings: dict[str, Any]) -> Any:
    import paddle
    from paddleformers.transformers import AutoConfig, AutoModelForCausalLM, AutoModelForConditionalGeneration

    dtype = settings.pop("dtype")
    config = AutoConfig.from_pretrained(folder)
    for name in settings:
        if name not in _UNFUSED and not hasattr(config, name):
            raise SnapshotError(f"PaddleFormers' {type(config).__name__} has no setting {name!r}")
    if size > 1:
        settings |= {"tensor_model_parallel_size": size, "tensor_parallel_rank": start_fleet()}
    for name, value in settings.items():
        setattr(config, name, value)  # the constructor would drop some of them
    multimodal = str(recipe.architecture).endswith("ForConditionalGeneration")
    with paddle.LazyGuard():
        return (AutoModelForConditionalGeneration if multimodal else AutoModelForCausalLM).from_config(
            config, dtype=dtype
        )


def check_applied(parameters: Mapping[str, Parameter], size: int, settings: Mapping[str, Any]) -> None:
    text = {key: parameter for key, parameter in parameters.items() if not _VISION_TOWER.search(key)}
    attention = [key for key in text if key.endswith(".o_proj.weight")]
    whole = [key for key in attention if text[key].placement is None]
    if size > 1 and (whole or not any(parameter.placement for parameter in text.values())):
        raise SnapshotError(
            f"tensor_parallel_size={size} was not applied: PaddleFormers left {whole[0] if whole else 'the model'} "
            "unsharded. Capture this model at size 1"
        )
    ignored = {}
    for name, projection in _UNFUSED.items():
        separate = next((key for key in text if projection in key), None)
        if settings[name] != (separate is None):
            ignored[name] = f"has {separate}" if separate else f"has no {projection.strip('.')}"
    if ignored:
        raise SnapshotError(
            f"PaddleFormers ignored {' and '.join(f'{name}={settings[name]}' for name in ignored)}: the model "
            f"{' and '.join(ignored.values())}. To capture it as it is, pass "
            + " ".join(f"--set {name}={str(not settings[name]).lower()}" for name in ignored)
            + f" ({', '.join(f'{name}={not settings[name]}' for name in ignored)} in Python)"
        )


def _diagnose(error: BaseException, recipe: Recipe) -> None:
    """Raise with a remedy where the cause of a failed build is known. PaddleFormers buries it under other errors."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    version = loaded_versions().get("paddleformers", "")
    if any("paddlefleet" in str(cause).lower() for cause in causes) and find_spec("paddlefleet") is None:
        raise SnapshotError(
            f"PaddleFormers {version} needs paddlefleet to build {recipe.architecture}, and it is not installed. "
            "Install paddlefleet, or PaddleFormers 0.4.1, which builds the text families without it"
        ) from error
    if "does not recognize this architecture" in str(error):
        raise SnapshotError(
            f"PaddleFormers {version} has no model of type {recipe.config.get('model_type')!r}. "
            "Use a release that has it, or give the trainer's checkpoint to --trainer (trainer= in Python)"
        ) from error
    if isinstance(causes[-1], ModuleNotFoundError):
        raise SnapshotError(
            f"PaddleFormers cannot build {recipe.architecture}: {explain(causes[-1])}. Install what it lacks; "
            "it needs Paddle, and imports pip and setuptools without declaring them"
        ) from error


ENGINE = Engine(_build, _why_unavailable)
