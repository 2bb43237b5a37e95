"""Causes and context, on predicted models."""

import snapshot
from snapshot.core.manifest import Recipe
from support import edited_example, example, manifest_of, view


def glm(folder=None, size=1, **settings):
    return snapshot.capture_path(folder or example("glm-4.5-air"), "predict", size, **settings)


def test_layers_that_are_gone_stand_beside_the_config_field(tmp_path):
    text = str(snapshot.diff(glm(), glm(edited_example("glm-4.5-air", tmp_path, num_hidden_layers=1))))
    assert "model.layers 1..45 are gone (num_hidden_layers 46 -> 1)" in text
    assert len(text.splitlines()) < 30


def test_quantization_switched_on_and_off():
    plain, quantized = glm(), glm(quantization="wint8")
    assert 'quantization is switched on (quantization unset -> "wint8")' in str(snapshot.diff(plain, quantized))
    assert "quantization is switched off" in str(snapshot.diff(quantized, plain))


def test_another_tensor_parallel_size():
    report = snapshot.diff(glm(size=4), glm(size=2))
    assert "the tensor-parallel size changed (tensor_parallel_size 4 -> 2)" in str(report)
    assert report.exit_code == 1


def test_one_prefix_change():
    keys = [f"layers.{n}.{name}.weight" for n in range(3) for name in ("up", "down")]
    old, new = (manifest_of(view({prefix + key: [2] for key in keys})) for prefix in ("qwen2.", "model."))
    assert "one prefix change on every key: qwen2. -> model." in str(snapshot.diff(old, new))


def test_context_is_shown_and_never_fails():
    def capture(version, config, environment):
        return manifest_of(view({"w": [1]}), versions={"fastdeploy": version}, recipe=Recipe(config, {}, environment))

    old = capture("2.3", {"vision": {"a": 1}, "nan": float("nan")}, {})
    report = snapshot.diff(old, capture("2.4", {"vision": {"b": [1, 2]}, "nan": float("nan")}, {"FD_MOE_BACKEND": "x"}))
    assert report.ok
    assert [line.removeprefix("context").strip() for line in str(report).splitlines() if "context" in line] == [
        "config.vision.a 1 -> unset",
        "config.vision.b unset -> [1, 2]",
        'environment.FD_MOE_BACKEND unset -> "x"',
        'versions.fastdeploy "2.3" -> "2.4"',
    ]


def test_one_change_to_the_training_names_alone():
    keys = {f"layers.{n}.w": [2] for n in range(3)}
    old, new = (manifest_of(view(keys, {key: f"{root}.{key}" for key in keys})) for root in ("ernie", "model"))
    assert "one change to the training names of 3 keys: {ernie -> model}..." in str(snapshot.diff(old, new))


def test_a_stack_is_not_blamed_on_the_length_of_another():
    def capture(length):
        tensors = {f"{stack}.{n}.w": [1] for stack in ("layers", "mergers") for n in range(length)}
        return manifest_of(view(tensors), recipe=Recipe({"num_hidden_layers": length}, {}))

    assert "layers 1 is gone (num_hidden_layers 2 -> 1)\ncause     mergers 1 is gone\n" in str(
        snapshot.diff(capture(2), capture(1))
    )
