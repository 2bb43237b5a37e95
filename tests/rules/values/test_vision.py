"""Vision towers, and ERNIE-VL's interleaved experts. PaddleFormers exports neither, so the trainers are random."""

import json
import re

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import BFLOAT16, CONFIGS, check_values, compared, only_finding, rules_and_keys

import snapshot
from snapshot.core.manifest import Manifest, Parameter, View
from snapshot.engines.fastdeploy.predictor.prediction import predict

TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 4, "patch_size": 2, "spatial_merge_size": 2}
QWEN_TOWER = {**TOWER, "intermediate_size": 24, "out_hidden_size": 32, "temporal_patch_size": 2, "in_chans": 3}
MLP = "visual.blocks.0.mlp"
QKV = "visual.blocks.0.attn.qkv.weight"


def random_tensors(shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(BFLOAT16) for name, shape in shapes.items()}


def linears(**sizes):
    shapes = {}
    for name, (inputs, outputs) in sizes.items():
        prefix = name.replace("__", ".")
        shapes |= {f"{prefix}.weight": (inputs, outputs), f"{prefix}.bias": (outputs,)}
    return shapes


def tower_share(name, array, rank):
    """Of two ranks. A tower's qkv is three blocks in the trainer, and a row-parallel bias is whole on each rank."""
    if ".qkv." in name:
        return np.concatenate([np.split(block, 2, -1)[rank] for block in np.split(array, 3, -1)], -1)
    if re.search(r"(gate|up)_proj", name):
        return np.split(array, 2, -1)[rank]
    return np.split(array, 2)[rank] if re.search(r"(attn\.|down_)proj\.weight", name) else array


@pytest.fixture
def qwen_vl(qwen2, tmp_path):
    """As a FastDeploy of 2025 holds it, with the vision MLP unfused."""
    model = qwen2.with_config(tmp_path, architectures=["Qwen2_5_VLForConditionalGeneration"], vision_config=QWEN_TOWER)
    block = linears(attn__qkv=(16, 48), attn__proj=(16, 16))
    block |= linears(mlp__gate_proj=(16, 24), mlp__up_proj=(16, 24), mlp__down_proj=(24, 16))
    block |= {"norm1.weight": (16,), "norm2.weight": (16,)}
    shapes = {f"blocks.0.{name}": shape for name, shape in block.items()}
    shapes |= linears(merger__mlp__0=(64, 64), merger__mlp__2=(64, 32))
    shapes |= {"merger.ln_q.weight": (16,), "patch_embed.proj.weight": (16, 3, 2, 2, 2)}
    tower = random_tensors({f"visual.{name}": shape for name, shape in shapes.items()})
    sent = [
        tensors | {name: tower_share(name, array, rank).copy() for name, array in tower.items()}
        for rank, tensors in enumerate(sync(model, 2, root="model"))
    ]
    predicted = model.predict(2)
    parameters = {key: item for key, item in predicted.parameters.items() if not key.startswith("visual.")}
    mapping = {key: predicted.mapping[key] for key in parameters} | {name: name for name in tower}
    parameters |= {name: Parameter(sent[0][name].shape, "bfloat16") for name in tower}
    manifest = Manifest([View(parameters, mapping)] * 2, predicted.holds, predicted.provenance, predicted.recipe)
    return manifest, model.trainer | tower, sent


def test_a_tower_holds_three_blocks_while_the_language_model_is_grouped(qwen_vl):
    report = check_values(*qwen_vl)
    assert report.ok, str(report)
    assert not report.findings
    assert compared(report) == len(qwen_vl[2][0])


@pytest.mark.parametrize("divisor", [2, 1])
def test_a_fused_vision_mlp_needs_its_second_bias_divided_among_the_ranks(qwen_vl, divisor):
    older, trainer, sent = qwen_vl
    for tensors in (trainer, *sent):
        for part in ("weight", "bias"):
            halves = [tensors.pop(f"{MLP}.{half}_proj.{part}") for half in ("gate", "up")]
            tensors[f"{MLP}.up_gate_proj.{part}"] = np.concatenate(halves, -1)
    for tensors in sent:
        tensors[f"{MLP}.down_proj.bias"] = (trainer[f"{MLP}.down_proj.bias"] / divisor).astype(BFLOAT16)
    report = check_values(predict(older.recipe), trainer, sent)
    assert [finding.keys for finding in report.findings] == ([] if divisor == 2 else [(f"{MLP}.down_proj.bias",)])
    assert compared(report) == len(sent[0])


def test_a_towers_qkv_split_in_one_piece(qwen_vl):
    manifest, trainer, sent = qwen_vl
    sent[0][QKV], sent[1][QKV] = np.split(trainer[QKV], 2, axis=1)
    assert rules_and_keys(check_values(manifest, trainer, sent)) == {"wrong-shard": {QKV}}


def test_a_convolution_with_two_axes_exchanged(qwen_vl):
    manifest, trainer, sent = qwen_vl
    key = "visual.patch_embed.proj.weight"
    sent[1][key] = sent[1][key].swapaxes(-1, -2)
    finding = only_finding(check_values(manifest, trainer, sent))
    assert (finding.rule, finding.keys, finding.ranks) == ("values-differ", (key,), (1,))


def test_ernie_vl_takes_its_text_and_image_experts_in_turns(tmp_path):
    config = {
        **CONFIGS["ernie"],
        "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
        "moe_num_experts": [4, 4],
        "moe_intermediate_size": [16, 8],
        "moe_layer_end_index": 2,
        "spatial_conv_size": 2,
        "temporal_conv_size": 2,
        "vision_config": {**TOWER, "embed_dim": 16, "mlp_ratio": 2, "in_channels": 3},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    manifest = snapshot.capture_path(tmp_path, "predict", trainer_degree=2)
    name = "model.layers.1.mlp.experts.{}.down_proj.weight".format
    text, image = [0, 1, 4, 5], [2, 3, 6, 7]
    trainer = random_tensors({name(expert): (16 if expert in text else 8, 32) for expert in range(8)})
    key = "ernie.layers.1.mlp.{}_fused_moe.experts.down_proj_weight".format
    sent = {
        key("text"): np.stack([trainer[name(expert)] for expert in text]),
        key("image"): np.stack([trainer[name(expert)] for expert in (2, 6, 3, 7)]),
    }
    report = check_values(manifest, trainer, [sent])
    about_the_stacks = [finding for finding in report.findings if not sent.keys().isdisjoint(finding.keys)]
    assert [(finding.rule, finding.keys) for finding in about_the_stacks] == [("experts-permuted", (key("image"),))]
    assert f"expert 1 on rank 0 has expert {image.index(6)}" in about_the_stacks[0].message
    assert compared(report) == 2
