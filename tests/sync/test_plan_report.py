"""`snapshot plan`: the folded text, and the JSON, which a sender with no other knowledge can follow."""

import json
import runpy

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import tiny_model
from sync.tiny_moe import TinyMoe, command, exactly

import snapshot
from support import ROOT, example


@pytest.fixture
def tiny(tmp_path):
    return TinyMoe(tmp_path)


@pytest.fixture
def plan(tiny, monkeypatch, capsys):
    def plan(*options, size=2, trainer=tiny.checkpoint, **settings):
        manifest = tiny.manifest_file(size, **settings)
        return command(monkeypatch, capsys, "plan", manifest, "--trainer", trainer, *options)[:2]

    return plan


def words(text):
    return " ".join(str(text).split())


def test_glm_at_size_8_fits_one_screen():
    headers = runpy.run_path(str(ROOT / "examples" / "make_trainer.py"))["headers"]
    trainer = headers(json.loads((example("glm-4.5-air") / "config.json").read_text()))
    text = str(snapshot.plan(snapshot.capture_path(example("glm-4.5-air"), "predict", 8), trainer))
    assert len(text.splitlines()) <= 44
    assert max(map(len, text.splitlines())) <= 100
    for part in [
        "(predicted): planned 550 tensors on 8 ranks from the trainer",
        "lm_head.linear.weight [4096, 18944] <- lm_head.weight[18944r:+18944, :].T",
        "model.layers.{0..45} .input_layernorm.weight [4096] <- ~",
        ".self_attn.o_proj.weight [1536, 4096] <- ~[:, 1536r:+1536].T",
        ".self_attn.qkv_proj.weight [4096, 1792] [:, 0:1536] <- ~.q_proj.weight[1536r:+1536, :].T"
        " [:, 1536:1664] <- ~.k_proj.weight[128r:+128, :].T [:, 1664:1792] <- ~.v_proj.weight[128r:+128, :].T",
        ".mlp.experts.up_gate_proj_weight [128, 4096, 352]; stacks e = 0..127"
        " [:, :, 0:176] <- ~.{e}.gate_proj.weight[176r:+176, :].T [:, :, 176:352] <- ~.{e}.up_proj.weight",
        ".mlp.gate.weight [4096, 128] <- ~.T; to float32",
        "the layout is predicted",
    ]:
        assert part in words(text)


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"size": 8}, "[16:32] <- ~.k_proj.bias[16(r//2):+16]"),
        ({"size": 8}, "on rank(s) 7; padded with zeros [0:104, :] <- model.embed_tokens.weight[896:1000, :]"),
        ({"quantization": "wint8"}, ".o_proj.weight [64, 64] <- ~[:, 64r:+64]; to wint8 with ~_scale"),
        ({"enable_expert_parallel": True}, "[2, 128, 64] <- ~.{e}.down_proj.weight.T; stacks e = 2r + (0..1)"),
        ({"enable_expert_parallel": True, "data_parallel_size": 2}, "lm_head.weight[500(r%2):+500, :].T"),
    ],
)
def test_what_differs_between_ranks_is_said(plan, settings, part):
    code, text = plan(**settings)
    assert code == 0
    assert part in words(text)


def test_layers_fold_although_the_trainer_has_another_root(tmp_path_factory):
    qwen2 = tiny_model(tmp_path_factory, "qwen2")
    text = words(snapshot.plan(qwen2.predict(2), qwen2.trainer))
    assert text.count("qwen2.layers.") == 1
    assert "<- model.layers.{layer}.self_attn.qkv_proj.weight[:, 24r:+24]" in text


def test_a_layer_that_is_filled_otherwise_is_not_folded_with_the_rest(tmp_path):
    tiny = TinyMoe(tmp_path, first_k_dense_replace=0, num_hidden_layers=3)
    name = "model.layers.1.mlp.experts.2.down_proj.weight"
    text = words(snapshot.plan(tiny.predict(2), tiny.export | {name: tiny.export[name].astype(np.float32)}))
    line = ".mlp.experts.down_proj_weight [4, 64, 64]"
    assert f"model.layers.{{0,2}} {line} <- ~.{{e}}.down_proj.weight[:, 64r:+64].T; stacks e = 0..3 model" in text
    assert f"model.layers.1 {line}; stacks e = 0..3; to bfloat16" in text


def test_a_warning_is_shown_and_a_name_stays_text(tiny):
    text = str(snapshot.plan(tiny.predict(2), tiny.export | {"value\x1b[2J.weight": np.ones(3, np.float32)}))
    assert "warning unused-by-rollout" in text
    assert "value\\x1b[2J.weight" in text


def test_a_sender_can_follow_the_json(tiny, plan):
    code, output = plan("--format", "json", size=8)
    document = json.loads(output)
    assert (code, document["format_version"], document["predicted"]) == (0, 1, True)
    wanted = sync(tiny, 8)
    ranks = [{key: np.zeros_like(array) for key, array in rank.items()} for rank in wanted]
    for copy in document["copies"]:
        assert copy.keys() == {"rank", "key", "target", "name", "source", "transpose"}
        part = tiny.export[copy["name"]][tuple(slice(*side) for side in copy["source"])]
        target = ranks[copy["rank"]][copy["key"]][tuple(slice(*side) for side in copy["target"])]
        target[...] = (part.swapaxes(-1, -2) if copy["transpose"] else part).reshape(target.shape)
    assert list(map(exactly, ranks)) == list(map(exactly, wanted))


def test_a_plan_with_an_error_gives_findings_and_no_copies(tiny, plan):
    del tiny.export["model.norm.weight"]
    snapshot.capture(tiny.export).save(trainer := tiny.folder / "trainer.json")
    code, text = plan(trainer=trainer)
    assert (code, "missing-in-trainer" in text, "<-" in text) == (1, True, False)
    code, output = plan("--format", "json", trainer=trainer)
    assert (code, json.loads(output)["ok"], "copies" in json.loads(output)) == (1, False, False)


def test_keys_that_cannot_be_planned_give_2(plan):
    assert plan(size=4, quantization="wint4")[0] == 2


def test_the_trainers_format_is_passed_on(plan):
    assert plan("--trainer_format", "huggingface")[0] == 0
    assert plan("--trainer_format", "paddleformers")[0] == 1
