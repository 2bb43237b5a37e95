"""Each fault, planted in a correct sync, is the only thing reported, with its key, rank and expert."""

import numpy as np
import pytest
from rules.values.reference_sync import in_torch_format, sync
from rules.values.tiny_models import check_values, only_finding

QKV = "model.layers.1.self_attn.qkv_proj.weight"
OUTPUT = "model.layers.0.self_attn.o_proj.weight"
UP_GATE = "model.layers.0.mlp.up_gate_proj.weight"
UP_GATES = "model.layers.1.mlp.experts.up_gate_proj_weight"
DOWNS = "model.layers.1.mlp.experts.down_proj_weight"
EMBEDDING = "model.embed_tokens.embeddings.weight"
HEAD = "lm_head.linear.weight"


def assert_only(model, sent, rule, key, ranks, *words, manifest=None):
    finding = only_finding(check_values(manifest or model.predict(len(sent)), model.trainer, sent))
    assert (finding.rule, finding.keys, finding.ranks) == (rule, (key,), ranks), finding
    for word in words:
        assert word in finding.message


def swapped(array):
    return np.roll(array, array.shape[-1] // 2, axis=-1)


def test_gate_and_up_swapped(glm):
    sent = sync(glm, 2)
    sent[1][UP_GATE] = swapped(sent[1][UP_GATE])
    assert_only(glm, sent, "halves-swapped", UP_GATE, (1,))


def test_gate_and_up_swapped_in_one_expert(glm):
    sent = sync(glm, 2)
    sent[0][UP_GATES][10] = swapped(sent[0][UP_GATES][10])
    assert_only(glm, sent, "halves-swapped", UP_GATES, (0,), "expert 10 on rank 0")


def test_gate_and_up_swapped_in_torch_format(glm):
    sent = sync(glm, 2)
    sent[1][UP_GATES] = swapped(sent[1][UP_GATES])
    manifest = glm.predict(2, load_choices="default")
    sent = list(map(in_torch_format, sent))
    assert_only(glm, sent, "halves-swapped", UP_GATES, (1,), "experts 0..11 on rank 1", manifest=manifest)


def test_one_mistake_in_every_layer_is_one_finding(qwen2):
    sent = sync(qwen2, 4)
    keys = tuple(f"qwen2.layers.{layer}.mlp.up_gate_proj.weight" for layer in (0, 1))
    for tensors in sent:
        tensors.update({key: swapped(tensors[key]) for key in keys})
    finding = only_finding(check_values(qwen2.predict(4), qwen2.trainer, sent))
    assert (finding.rule, finding.keys, finding.ranks) == ("halves-swapped", keys, (0, 1, 2, 3))


@pytest.mark.parametrize("key", [QKV, QKV.replace("weight", "bias")])
@pytest.mark.parametrize("size", [1, 2])
def test_qkv_left_grouped_by_kv_head(glm, size, key):
    sent = sync(glm, size)
    for tensors, share in zip(sent, np.split(glm.trainer[key], size, axis=-1), strict=True):
        tensors[key] = share
    assert_only(glm, sent, "qkv-order", key, tuple(range(size)), "grouped by KV head")


@pytest.mark.parametrize("size", [2, 8])
def test_grouped_qkv_split_as_if_it_were_blocks(glm, size):
    for name, block in zip("qkv", np.split(glm.trainer[QKV].T, [32, 48]), strict=True):
        glm.export[QKV.replace("qkv", name)] = block
    assert_only(glm, sync(glm, size), "qkv-order", QKV, tuple(range(size)), "as if it were three blocks")


def test_k_and_v_swapped_with_fewer_kv_heads_than_ranks(qwen2):
    key = "qwen2.layers.0.self_attn.qkv_proj.weight"
    sent = sync(qwen2, 4)
    q, k, v = np.split(sent[3][key], [8, 12], axis=1)
    sent[3][key] = np.hstack([q, v, k])
    assert_only(qwen2, sent, "qkv-order", key, (3,), "q, v, k")


def test_kv_heads_dealt_out_in_turn(qwen2):
    key = "qwen2.layers.0.self_attn.qkv_proj.weight"
    sent = sync(qwen2, 4)
    sent[1][key][:, 8:], sent[2][key][:, 8:] = sent[3][key][:, 8:], sent[0][key][:, 8:]
    assert_only(qwen2, sent, "wrong-shard", key, (1, 2), "rank 1 has KV head 1", "rank 2 has KV head 0")


def test_two_experts_exchanged(glm):
    sent = sync(glm, 2)
    sent[1][DOWNS][[3, 11]] = sent[1][DOWNS][[11, 3]]
    places = "expert 3 on rank 1 has expert 11", "expert 11 on rank 1 has expert 3"
    assert_only(glm, sent, "experts-permuted", DOWNS, (1,), *places)


def test_experts_sorted_as_text(glm):
    sent = sync(glm, 2)
    for tensors in sent:
        tensors[UP_GATES] = tensors[UP_GATES][[0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]]
    assert_only(glm, sent, "experts-permuted", UP_GATES, (0, 1), "as text", "expert 2 on ranks 0..1 has expert 10")


def test_an_expert_is_named_by_its_global_id_under_expert_parallelism(glm):
    sent = sync(glm, 2, expert_ranks=2)
    sent[1][DOWNS][1] = sent[0][DOWNS][1]
    manifest = glm.predict(2, enable_expert_parallel=True)
    assert_only(glm, sent, "experts-permuted", DOWNS, (1,), "expert 7 on rank 1 has expert 1", manifest=manifest)


def test_every_rank_gets_the_first_experts(glm):
    sent = sync(glm, 2, expert_ranks=2)
    sent[1][DOWNS] = sent[0][DOWNS]
    manifest = glm.predict(2, enable_expert_parallel=True)
    assert_only(glm, sent, "wrong-shard", DOWNS, (1,), "rank 1 has rank 0's experts", manifest=manifest)


@pytest.mark.parametrize("size", [1, 2])
def test_a_square_matrix_transposed_before_the_split(glm, size):
    glm.export[OUTPUT] = glm.export[OUTPUT].T
    assert_only(glm, sync(glm, size), "transposed", OUTPUT, tuple(range(size)))


def test_one_square_expert_transposed(glm):
    sent = sync(glm, 1)
    sent[0][UP_GATES][4] = sent[0][UP_GATES][4].T.copy()
    assert_only(glm, sent, "transposed", UP_GATES, (0,), "expert 4 on rank 0")


def test_reshaped_where_it_should_have_been_transposed(glm):
    sent = sync(glm, 2)
    sent[1][HEAD] = glm.export["lm_head.weight"][50:].reshape(32, 50)
    assert_only(glm, sent, "transposed", HEAD, (1,), "transposed order")


def test_reshaped_and_then_transposed_to_fit(glm):
    sent = sync(glm, 2)
    sent[0][UP_GATE] = sent[0][UP_GATE].reshape(48, 32).T
    assert_only(glm, sent, "transposed", UP_GATE, (0,), "transposed order")


@pytest.mark.parametrize("key", [QKV, OUTPUT, UP_GATE, DOWNS, EMBEDDING, HEAD])
def test_two_ranks_exchange_their_parts(glm, key):
    sent = sync(glm, 4)
    sent[0][key], sent[3][key] = sent[3][key], sent[0][key]
    said = "experts 0..11 on rank {} have rank {}'s shard" if key == DOWNS else "rank {} has rank {}'s shard"
    assert_only(glm, sent, "wrong-shard", key, (0, 3), said.format(0, 3), said.format(3, 0))


def test_gate_and_up_split_in_one_piece(glm):
    sent = sync(glm, 2)
    sent[0][UP_GATE], sent[1][UP_GATE] = np.split(glm.trainer[UP_GATE], 2, axis=1)
    assert_only(glm, sent, "wrong-shard", UP_GATE, (0, 1), "sharded as a whole")


def test_qkv_regrouped_and_then_split_in_one_piece(glm):
    sent = sync(glm, 2)
    sent[0][QKV], sent[1][QKV] = np.split(sync(glm, 1)[0][QKV], 2, axis=1)
    assert_only(glm, sent, "wrong-shard", QKV, (0, 1), "sharded as a whole")


def test_the_vocabulary_split_before_it_is_padded(glm):
    sent = sync(glm, 2)
    for tensors, words in zip(sent, np.split(glm.export["model.embed_tokens.weight"], 2), strict=True):
        tensors[EMBEDDING] = np.vstack([words, np.zeros((14, 32), words.dtype)])
    assert_only(glm, sent, "wrong-shard", EMBEDDING, (0, 1), "split before it was padded")


@pytest.mark.parametrize("rank", [6, 7])  # 6 holds words and padding, 7 only padding
@pytest.mark.parametrize("key", [EMBEDDING, HEAD])
def test_padding_that_is_not_zero(glm, key, rank):
    sent = sync(glm, 8)
    sent[rank][key][-1, -1] = 2
    assert_only(glm, sent, "values-differ", key, (rank,), "padding is not zero", "1 of 512 values differ")


def test_stale_values_give_the_count_and_the_largest_error(glm):
    glm.trainer["model.layers.1.mlp.experts.11.down_proj.weight"][-1, :3] = 1
    sent = sync(glm, 2)
    sent[1][DOWNS][11, -1, :3] = [1.5, -1, 0]
    words = "expert 11 on rank 1", "3 of 256 values differ", "the largest error is 2"
    assert_only(glm, sent, "values-differ", DOWNS, (1,), *words)


def test_the_last_bit_of_the_last_value_of_any_tensor(glm):
    sent = sync(glm, 2)
    for key, array in sent[1].items():
        last = array.reshape(-1).view(f"u{array.itemsize}")[-1:]
        last ^= 1
        assert_only(glm, sent, "values-differ", key, (1,), "1 of ")
        last ^= 1


def test_all_zeros(glm):
    sent = sync(glm, 8)
    sent[2][EMBEDDING][...] = 0  # which is also what rank 7 should hold
    assert_only(glm, sent, "values-differ", EMBEDDING, (2,), "all zeros")


def test_nan(glm):
    sent = sync(glm, 2)
    sent[0][UP_GATES][5, 1, 2] = np.nan
    assert_only(
        glm, sent, "values-differ", UP_GATES, (0,), "expert 5 on rank 0", "NaN or infinity: 1 sent, 0 in the trainer"
    )


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.1.mlp.gate.weight"])
def test_nan_that_is_delivered_faithfully_still_fails(glm, key, nan):
    glm.trainer[key].flat[0] = glm.export[key].flat[0] = nan
    assert_only(glm, sync(glm, 1), "values-differ", key, (0,), "NaN or infinity: 1 sent, 1 in the trainer")


def test_two_mistakes_at_once_are_not_named_as_one(glm):
    sent = sync(glm, 2)
    sent[0][UP_GATE] = swapped(sent[0][UP_GATE])
    sent[0][UP_GATE][-1, -1] = 1
    assert_only(glm, sent, "values-differ", UP_GATE, (0,), "no common mistake")
