"""What a trainer holds twice, and the rollout model once: a tied head, and a tensor in every rank's file."""

import pickle

import numpy as np
import pytest
from rules.values.reference_sync import as_bits, sync
from sync.tiny_moe import TinyMoe, command
from synced.planted import EMBEDDING, HEAD, NORM, trainer_rank

import snapshot
from snapshot.core.manifest import Manifest, View
from support import keys_by_rule

OWN_HEAD = "lm_head.weight"


@pytest.fixture
def moe(tmp_path):
    model = TinyMoe(tmp_path, tie_word_embeddings=True)
    model.export[OWN_HEAD] = model.export["model.embed_tokens.weight"].copy()
    return model


@pytest.fixture
def tied(moe):
    """The manifest and the tensors of a rollout model that has no head."""
    whole = moe.predict(2)

    def headless(table):
        return {key: value for key, value in table.items() if key != HEAD}

    views = [View(headless(view.parameters), headless(view.mapping)) for view in whole.views]
    return Manifest(views, whole.holds, whole.provenance, whole.recipe), list(map(headless, sync(moe, 2)))


def save_ranks(moe, folder, doubled=None):
    folder.mkdir()
    for rank in (0, 1):
        tensors = {name: array for name, (array, _) in trainer_rank(moe.export, 2, rank).items()}
        if rank and doubled:
            tensors[doubled] = tensors[doubled] * 2
        (folder / f"model_state.tp0{rank}.pdparams").write_bytes(pickle.dumps(as_bits(tensors)))
    return folder


@pytest.mark.parametrize("turned", [False, True])
def test_a_head_that_the_trainer_has_untied(moe, tied, turned):
    (manifest, sent), head = tied, moe.export[OWN_HEAD]
    trainer = moe.export | {OWN_HEAD: head.T if turned else head}
    assert snapshot.check(manifest, trainer, sent, True, trainer_format="auto").ok
    assert snapshot.assert_synced(sent, trainer, manifest).ok
    head[-1, -1] += 1  # a step later, and with the same plan
    report = snapshot.check(manifest, trainer, sent, True, trainer_format="auto")
    assert keys_by_rule(report)["left-behind"] == {OWN_HEAD}
    with pytest.raises(snapshot.MismatchError) as raised:
        snapshot.assert_synced(sent, trainer, manifest)
    assert keys_by_rule(raised.value.report)["left-behind"] == {OWN_HEAD}


def test_a_wrong_embedding_is_not_blamed_on_the_head(moe, tied):
    manifest, sent = tied
    sent[0][EMBEDDING] = np.zeros_like(sent[0][EMBEDDING])
    with pytest.raises(snapshot.MismatchError) as raised:
        snapshot.assert_synced(sent, moe.export, manifest)
    assert [one.keys for one in raised.value.report.findings if one.level == "error"] == [(EMBEDDING,)]


def test_a_head_that_is_untied_in_one_ranks_file(moe, tied, tmp_path):
    assert snapshot.plan(tied[0], save_ranks(moe, tmp_path / "tied")).ok
    plan = snapshot.plan(tied[0], save_ranks(moe, tmp_path / "untied", OWN_HEAD))
    assert keys_by_rule(plan.report)["left-behind"] == {OWN_HEAD}


def test_ranks_files_that_disagree_on_what_each_holds_whole(moe, tmp_path, monkeypatch, capsys):
    manifest, sent = moe.predict(2), sync(moe, 2)
    assert snapshot.check(manifest, save_ranks(moe, tmp_path / "alike"), sent, True, trainer_format="auto").ok
    unlike = save_ranks(moe, tmp_path / "unlike", NORM)
    with pytest.raises(
        snapshot.SnapshotError, match=r"norm\.weight: several ranks' files contain it, with different values"
    ):
        snapshot.check(manifest, unlike, sent, True, trainer_format="auto", allow_partial=True)
    with pytest.raises(snapshot.SnapshotError, match="with different values"):
        command(monkeypatch, capsys, "convert", moe.manifest_file(2), "--trainer", unlike, "-o", tmp_path / "out")
