"""Which differences between a baseline's config and a trainer's are contradictions."""

import pytest

from snapshot.core.model_fields import contradictions

VISION = {"vision_config": {"depth": 2}}


@pytest.mark.parametrize(
    ("baseline", "trainer", "phrase"),
    [
        ({"head_dim": 16}, {"head_dim": 32}, "head_dim is 16 in the baseline's config and 32 in the trainer's"),
        ({"vocab_size": 100}, {"text_config": {"vocab_size": 128}}, "vocab_size is 100 in the baseline's"),
        ({"num_experts": 8}, {"num_local_experts": 4}, "4 in the trainer's (as num_local_experts)"),
        ({"tie_word_embeddings": False}, {"tie_word_embeddings": True}, "is false in the baseline's config and true"),
        ({"vision_config": {"num_heads": 4}}, {"vision_config": {"num_heads": 2}}, "vision_config.num_heads is 4"),
        ({"vision_config": {"in_chans": 3}}, {"vision_config": {"in_channels": 1}}, "(as vision_config.in_channels)"),
        (VISION | {"moe_layer_end_index": [3, 2]}, VISION | {"moe_layer_end_index": 3}, "is [3, 2] in the baseline's"),
    ],
)
def test_a_contradiction_names_the_field_and_both_values(baseline, trainer, phrase):
    (reported,) = contradictions(baseline, trainer)
    assert phrase in reported


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"head_dim": 128, "moe_use_aux_free": True}, {"head_dim": None}),
        ({"num_experts": 128}, {"num_local_experts": 128}),
        ({"tie_word_embeddings": False}, {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}),
        ({"hidden_size": 64}, {"vision_config": {"hidden_size": 32}, "text_config": 7}),
        ({"moe_layer_start_index": [1, 1]}, {"moe_layer_start_index": 1}),
        ({"moe_layer_end_index": -1}, {"moe_layer_end_index": 27}),
        ({"mlp_only_layers": [0, 2]}, {"mlp_only_layers": [2, 0]}),
        ({"dtype": "bfloat16", "rope_theta": 1e4}, {"dtype": "float32", "rope_theta": 1e6}),
    ],
)
def test_what_a_library_changes_as_it_saves_a_config_is_no_contradiction(one, other):
    assert contradictions(one, other) == contradictions(other, one) == []
