"""A field of config.json that the plan reads is a breaking change, even where every shape is kept."""

import json

import pytest

import snapshot
from support import edited_example, example

QKV = "model.layers.0.self_attn.qkv_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.embeddings.weight", "lm_head.linear.weight"
VISION = json.loads((example("qwen3-vl-4b") / "config.json").read_text())["vision_config"] | {"depth": 1}


@pytest.fixture
def diff_after(tmp_path):
    def diff(model, before, after):
        folders = (
            edited_example(model, tmp_path / side, num_hidden_layers=1, **fields)
            for side, fields in (("old", before), ("new", after))
        )
        return snapshot.diff(*(snapshot.capture_path(folder, "predict", 2) for folder in folders), fail_on="breaking")

    return diff


@pytest.mark.parametrize(
    ("model", "before", "after", "expected", "detail"),
    [
        (
            "glm-4.5-air",
            {},
            {"num_attention_heads": 48, "num_key_value_heads": 4, "head_dim": 256},
            {("resharded", QKV), ("resharded", QKV.replace("weight", "bias"))},
            "num_attention_heads 96 -> 48, num_key_value_heads 8 -> 4, head_dim 128 -> 256",
        ),
        (
            "qwen3-8b",
            {"vocab_size": 1001},
            {"vocab_size": 1003},
            {("resharded", EMBEDDING), ("resharded", HEAD)},
            "vocab_size 1001 -> 1003",
        ),
        ("qwen3-8b", {}, {"tie_word_embeddings": True}, {("retied", HEAD)}, "tie_word_embeddings false -> true"),
        (
            "qwen3-vl-4b",
            {"vision_config": VISION},
            {"vision_config": VISION | {"num_heads": 8}},
            {("resharded", "visual.blocks.0.attn.qkv.weight"), ("resharded", "visual.blocks.0.attn.qkv.bias")},
            "vision_config.num_heads 16 -> 8",
        ),
        (
            "ernie-4.5-21b-a3b",
            {},
            {"transformers_version": "5.0.0"},
            {("resharded", "config.checkpoint_layout")},
            'checkpoint_layout "Paddle" -> "Hugging Face"',
        ),
    ],
)
def test_a_field_that_no_shape_shows_is_breaking(diff_after, model, before, after, expected, detail):
    report = diff_after(model, before, after)
    assert report.exit_code == 1
    assert {(change.kind, *change.new_keys) for change in report.changes} == expected
    assert {change.detail for change in report.changes} == {detail}
    assert "a bug in" not in str(report)


def test_a_change_that_the_shapes_show_is_not_listed_twice(diff_after):
    report = diff_after("qwen3-8b", {}, {"num_key_value_heads": 4, "vocab_size": 1024})
    assert {change.kind for change in report.changes} == {"reshaped"}


@pytest.mark.parametrize("fields", [{"rope_theta": 5.0}, {"head_dim": 128}, {"transformers_version": "5.0.0"}])
def test_a_field_that_leaves_the_plan_as_it_is_passes(diff_after, fields):
    report = diff_after("qwen2.5-7b", {}, fields)
    assert (report.exit_code, report.changes) == (0, [])
