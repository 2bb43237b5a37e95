"""What must hold for any config of any family, over seeded random ones."""

import copy
import math
import random

import pytest

from snapshot import SnapshotError
from snapshot.core.manifest import REPLICATED, Recipe
from snapshot.engines.fastdeploy.predictor.prediction import lay_out, predict

JUNK = [None, True, 0, -1, 1, 7, 10**30, 1.5, float("nan"), "", "8", [], [1], [2, "x"], [[1], [2]], {}, {"a": 1}]


def random_config(models, family, chance):
    """A config that divides by 8 ranks. Fields that the family does not have are ignored, as in FastDeploy."""

    def width():
        return 16 * chance.randint(1, 40)

    def either(make):
        return [make(), make()] if family == "ernie_vl" else make()

    experts, layers = 8 * chance.randint(1, 4), chance.randint(1, 6)
    return models.config(
        family,
        hidden_size=width(),
        intermediate_size=width(),
        moe_intermediate_size=either(width),
        num_hidden_layers=layers,
        num_attention_heads=8 * chance.randint(1, 5),
        num_key_value_heads=chance.choice([1, 2, 4, 8]),
        head_dim=2 * chance.randint(1, 64),
        vocab_size=chance.randint(100, 5000),
        num_experts=experts,
        n_routed_experts=experts,
        moe_num_experts=either(lambda: experts),
        n_shared_experts=chance.randint(0, 2),
        moe_num_shared_experts=chance.randint(0, 2),
        first_k_dense_replace=chance.randint(0, layers),
        moe_layer_start_index=either(lambda: chance.randint(0, layers)),
        attention_bias=chance.random() < 0.5,
        use_qk_norm=chance.random() < 0.5,
    )


@pytest.fixture
def cases(models, family):
    chance = random.Random(family)
    return [(random_config(models, family, chance), chance.choice([2, 4, 8])) for _ in range(20)]


def at(config, size, **settings):
    return predict(Recipe(config, {"tensor_parallel_size": size, **settings}))


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("quantization", [None, "wint8"])
def test_the_ranks_together_hold_what_one_rank_would(cases, quantization, expert_parallel):
    for config, size in cases:
        whole = at(config, 1, quantization=quantization).parameters
        parts = at(config, size, quantization=quantization, enable_expert_parallel=expert_parallel).parameters
        assert parts.keys() == whole.keys()
        assert {item.placement for item in whole.values()} == {REPLICATED}
        for key, part in parts.items():
            joined = list(part.shape)
            if part.placement != REPLICATED:
                axis = int(part.placement.removeprefix("split:"))
                joined[axis] *= size
                if ".qkv_proj." in key:
                    joined[axis] -= 2 * max(0, size - config["num_key_value_heads"]) * config["head_dim"]
                if key.startswith("lm_head.") and config["vocab_size"] % size:
                    joined[axis] -= -config["vocab_size"] % 64
            assert (tuple(joined), part.dtype) == (whole[key].shape, whole[key].dtype), key


@pytest.mark.parametrize("quantization", ["wint8", "wint4", "block_wise_fp8"])
def test_quantization_adds_unmapped_scales_and_keeps_every_value(cases, family, quantization):
    for config, size in cases:
        plain, packed = at(config, size), at(config, size, quantization=quantization)
        assert packed.mapping == plain.mapping
        scales = packed.parameters.keys() - plain.parameters.keys()
        weights = {key.partition("_scale")[0] for key in scales}
        assert weights == {
            key
            for key in plain.parameters
            if (".layers." in key or ".mlp." in key) and key.endswith(("proj.weight", "proj_weight"))
        }
        for key, before in plain.parameters.items():
            after = packed.parameters[key]
            if key not in weights:
                assert after == before
                continue
            nibbles = quantization == "wint4" and (not family.startswith("ernie") or ".experts." in key)
            assert math.prod(after.shape) * (2 if nibbles else 1) == math.prod(before.shape)
            assert after.shape[-1] == before.shape[-2]


def test_every_tensor_is_described_and_mapped_and_no_name_is_used_twice(cases):
    for config, size in cases:
        manifest = at(config, size)
        assert lay_out(manifest.recipe).described().keys() >= manifest.parameters.keys()
        assert manifest.parameters.keys() - manifest.mapping.keys() <= manifest.union.ties().keys()
        assert manifest.mapping.keys() <= manifest.parameters.keys()
        names = []
        for key, value in manifest.mapping.items():
            if isinstance(value, tuple):
                assert len(value) == manifest.parameters[key].shape[0]
            names += [value] if isinstance(value, str) else value
        assert len(set(names)) == len(names)


def test_junk_in_any_field_is_refused_by_name_or_gives_a_sound_layout(models, family):
    sound = models.config(family, quantization_config={"quantization": "block_wise_fp8"}, remove_tail_layer=0)
    places = [(None, name) for name in sound]
    places += [(section, name) for section, table in sound.items() if isinstance(table, dict) for name in table]
    for section, name in places:
        for junk in JUNK:
            config = copy.deepcopy(sound)
            (config[section] if section else config)[name] = junk
            try:
                parameters = at(config, 2).parameters
            except SnapshotError as error:
                assert str(error).startswith("config.json: "), (name, junk)
            else:
                lengths = {length for item in parameters.values() for length in item.shape}
                assert all(type(length) is int and length > 0 for length in lengths), (name, junk)
