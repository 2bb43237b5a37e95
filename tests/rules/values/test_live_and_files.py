"""The same check on Paddle's own tensors, on a model after a sync, and on files through the command."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import as_bits, in_fp8, sync
from rules.values.tiny_models import check_values, compared, only_finding, rules_and_keys

import snapshot
from support import run

UP_GATE = "model.layers.0.mlp.up_gate_proj.weight"
UP_GATES = "model.layers.1.mlp.experts.up_gate_proj_weight"


@pytest.fixture(scope="module")
def paddle():
    import paddle

    return paddle


def on_paddle(paddle, arrays):
    tensors = {key: paddle.to_tensor(array) for key, array in as_bits(arrays).items()}
    return {key: one.view("float8_e4m3fn") if one.dtype == paddle.int8 else one for key, one in tensors.items()}


class Model:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors


def test_a_rollout_model_after_a_sync(glm, paddle):
    trainer = Model(paddle.load(str(glm.folder / "trainer.pdparams")))
    rollouts = [Model(on_paddle(paddle, tensors)) for tensors in sync(glm, 2)]
    report = snapshot.check(glm.predict(2), trainer, rollouts, values=True)
    assert (report.ok, compared(report)) == (True, len(rollouts[0].tensors))
    rollouts[1].tensors[UP_GATE] = paddle.concat(rollouts[1].tensors[UP_GATE].chunk(2, axis=1)[::-1], axis=1)
    finding = only_finding(snapshot.check(glm.predict(2), trainer, rollouts, values=True))
    assert (finding.rule, finding.keys, finding.ranks) == ("halves-swapped", (UP_GATE,), (1,))


def test_a_rollout_model_is_both_the_manifest_and_what_was_sent(glm, paddle):
    """It is described from the config that its `fd_config` points to."""
    rollout = Model(on_paddle(paddle, sync(glm, 1)[0]))
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    rollout.tensors["model.layers.1.mlp.experts.gate_correction_bias"] = rollout.tensors[bias]
    rollout.get_name_mappings_to_training = lambda trainer_degree=None: dict(glm.predict().mapping)
    rollout.fd_config = SimpleNamespace(
        model_config=SimpleNamespace(model=str(glm.folder)), parallel_config=SimpleNamespace(tensor_parallel_size=1)
    )
    report = snapshot.check(snapshot.capture(rollout), glm.trainer, rollout, values=True)
    assert (report.ok, compared(report)) == (True, len(rollout.tensors)), str(report)
    key = "model.layers.0.self_attn.qkv_proj.weight"
    rollout.tensors[key] = on_paddle(paddle, glm.trainer)[key]
    report = snapshot.check(snapshot.capture(rollout), glm.trainer, rollout, values=True)
    assert rules_and_keys(report) == {"qkv-order": {key}}


def test_a_transposed_view_is_read_in_its_logical_order(glm, paddle):
    trainer, sent = on_paddle(paddle, glm.trainer), on_paddle(paddle, sync(glm, 1)[0])
    sent["lm_head.linear.weight"] = trainer["lm_head.weight"].T
    assert check_values(glm.predict(), trainer, sent).ok
    key = "model.layers.0.self_attn.o_proj.weight"
    sent[key] = trainer[key].T  # the same memory
    assert rules_and_keys(check_values(glm.predict(), trainer, sent)) == {"transposed": {key}}


def test_live_fp8(glm, paddle):
    sent = on_paddle(paddle, in_fp8(sync(glm, 1)[0], (128, 128)))
    assert sent[UP_GATE].dtype == paddle.float8_e4m3fn
    assert check_values(glm.predict(quantization="block_wise_fp8"), glm.trainer, sent).ok


def test_a_lazy_tensor_is_an_error(glm, paddle):
    with paddle.LazyGuard():
        lazy = paddle.nn.Layer().create_parameter([32, 96], dtype="bfloat16")
    with pytest.raises(snapshot.SnapshotError, match=f"{UP_GATE}: .*lazy"):
        check_values(glm.predict(), glm.trainer, sync(glm, 1)[0] | {UP_GATE: lazy})
    with pytest.raises(snapshot.SnapshotError, match=f"the trainer's {UP_GATE}: .*lazy"):
        check_values(glm.predict(), glm.trainer | {UP_GATE: lazy}, sync(glm, 1))


def test_files_through_the_command(glm, paddle, tmp_path):
    def check(sent, *options):
        for rank, tensors in enumerate(sent):
            file = tmp_path / "sent" / f"model_state.tp{rank}.{rank}.pdparams"
            paddle.save(on_paddle(paddle, tensors), str(file), safetensors=True)
        arguments = ("--trainer", glm.folder / "trainer.pdparams", "--sent", "sent", "--values")
        return run("check", "rollout.json", *arguments, *options, cwd=tmp_path)

    glm.predict(2).save(tmp_path / "rollout.json")
    sent = sync(glm, 2)
    passed = check(sent)
    assert passed.returncode == 0, passed.stdout + passed.stderr
    assert f"the values of {len(sent[0])} tensors" in passed.stdout

    sent[1][UP_GATES][[2, 10]] = sent[1][UP_GATES][[10, 2]]
    failed = check(sent, "--format", "json")
    assert failed.returncode == 1, failed.stderr
    (finding,) = json.loads(failed.stdout)["findings"]
    assert (finding["rule"], finding["level"], finding["keys"]) == ("experts-permuted", "error", [UP_GATES])
    assert "expert 2 on rank 1 has expert 10" in finding["message"]


def test_each_shard_of_a_distributed_checkpoint_holds_its_own_gate_and_up(glm, paddle, tmp_path):
    """A trainer at tensor-parallel size 2 holds gate and up as a rollout model of that size does."""
    from paddle.distributed.flex_checkpoint.dcp.metadata import LocalTensorIndex, LocalTensorMetadata, Metadata

    shards = [tensors[UP_GATE] for tensors in sync(glm, 2)]
    whole = glm.trainer | {UP_GATE: np.hstack(shards)}
    files = [glm.trainer | {UP_GATE: shards[0]}, {UP_GATE: shards[1]}]
    metadata = Metadata({}, {}, {})
    for rank, tensors in enumerate(files):
        paddle.save(on_paddle(paddle, tensors), str(tmp_path / f"{rank}_0.distcp"))
        for name, array in tensors.items():
            offset = (0, 48) if rank else (0,) * array.ndim
            part = LocalTensorMetadata(offset, array.shape, array.dtype.name, whole[name].shape)
            metadata.state_dict_metadata.setdefault(name, []).append(part)
            metadata.storage_metadata[LocalTensorIndex(name, offset)] = f"{rank}_0.distcp"
    paddle.save(metadata, str(tmp_path / "0.metadata"))

    for size in (1, 2, 4):
        report = check_values(glm.predict(size), tmp_path, sync(glm, size))
        assert report.ok, str(report)
        assert "its own gate and up" in str(report)
    finding = only_finding(check_values(glm.predict(), tmp_path, sync(glm, 1)[0] | {UP_GATE: whole[UP_GATE]}))
    assert (finding.rule, finding.keys) == ("wrong-shard", (UP_GATE,))
    assert "without regrouping" in finding.message
