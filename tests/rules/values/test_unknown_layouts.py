"""Tensors whose layout cannot be read are no fault, but what is wrong in every layout still is."""

from dataclasses import replace

import numpy as np
import pytest
from rules.planted.models import Model, Variant, predict

import snapshot
from support import keys_by_rule

O_PROJ = "model.layers.0.self_attn.o_proj.weight"
STACK = "model.layers.1.mlp.experts.down_proj_weight"


@pytest.mark.parametrize(
    ("method", "forms"),
    [
        ("fp8", {f"{O_PROJ}_scale_inv": ((32, 1), "int32")}),  # from SM100 on
        ("wint8", {O_PROJ: ((16, 128), "int32"), f"{O_PROJ}_scale": ((1, 128), "bfloat16")}),  # Machete
    ],
)
def test_a_gpus_own_packing_is_unknown_and_no_fault(tmp_path, method, forms):
    manifest, trainer = predict(variant := Variant("qwen3", method), tmp_path), Model(variant, 0).trainer
    view = manifest.views[0]
    packed = {key: view.parameters[key]._replace(shape=shape, dtype=dtype) for key, (shape, dtype) in forms.items()}
    views = [view._replace(parameters={**view.parameters, **packed})] * 2
    manifest = snapshot.Manifest(views, manifest.holds, manifest.provenance, manifest.recipe)
    assert snapshot.check(manifest, trainer).exit_code == snapshot.plan(manifest, trainer).report.exit_code == 2
    report = snapshot.check(manifest, trainer, allow_partial=True)
    assert report.ok, str(report)
    assert keys_by_rule(report)["not-checked"] == {O_PROJ}


@pytest.mark.parametrize(("zeroed", "given"), [([], [0, 1]), ([0, 1], [0, 1]), ([1], [0, 1]), ([1], [1])])
def test_zeros_of_either_sign_on_any_rank(tmp_path, zeroed, given):
    known, model = predict(variant := Variant("glm4_moe"), tmp_path), Model(variant, 0)
    recipe = replace(known.recipe, config={**known.recipe.config, "architectures": ["AcmeForCausalLM"]})
    sent = {rank: model.sync()[rank] for rank in given}
    for rank in zeroed:
        sent[rank][STACK] = np.copysign(np.zeros_like(sent[rank][STACK]), sent[rank][STACK])
    manifest = snapshot.Manifest(known.views, known.holds, known.provenance, recipe)
    report = snapshot.check(manifest, model.trainer, sent, values=True, allow_partial=True)
    assert keys_by_rule(report).get("values-differ") == ({STACK} if zeroed else None)
    assert report.ok == (not zeroed)
