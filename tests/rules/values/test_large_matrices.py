"""Matrices are compared tile by tile. These have many tiles, and partial ones at the edges."""

import numpy as np
import pytest
from rules.values.tiny_models import BFLOAT16, CONFIGS, check_values

from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor.prediction import predict

HEAD, EMBEDDING = "lm_head.linear.weight", "qwen2.embed_tokens.embeddings.weight"


@pytest.mark.parametrize("key", [HEAD, EMBEDDING])
def test_every_value_is_looked_at_once(key):
    config = {**CONFIGS["qwen2"], "hidden_size": 1000, "vocab_size": 1984}
    manifest = predict(Recipe(config, {"tensor_parallel_size": 2}))
    words = np.random.default_rng(0).uniform(1, 2, (1984, 1000)).astype(BFLOAT16)
    trainer = {"lm_head.weight": words, "model.embed_tokens.weight": words}
    sent = [{key: (share.T if key == HEAD else share).copy()} for share in np.split(words, 2)]

    def messages():
        report = check_values(manifest, trainer, sent)
        return [finding.message for finding in report.findings if key in finding.keys]

    assert messages() == []
    sent[1][key][-1, -1] *= -1
    assert "1 of 992000 values differ" in messages()[0]
    sent[1][key][...] = 3
    assert "992000 of 992000 values differ" in messages()[0]
