"""`snapshot convert`, `plan.apply` and the example sender, held against the tests' independent sender."""

import runpy
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from rules.values.reference_sync import FLOAT8, in_fp8, in_integers, sync
from safetensors.numpy import save_file
from sync.tiny_moe import TinyMoe, command, exactly, paddle_loaded
from synced.planted import trainer_rank

import snapshot
from snapshot.core.manifest import Parameter, View
from snapshot.sending import converting
from snapshot.weights import file_reading, numbers, threads
from support import ROOT, manifest_of, run

DOWN = "model.layers.1.mlp.experts.3.down_proj.weight"
FILES = ["model_state.tp0.0.pdparams", "model_state.tp1.1.pdparams"]


@pytest.fixture
def tiny(tmp_path):
    return TinyMoe(tmp_path)


@pytest.fixture
def convert(tiny, monkeypatch, capsys):
    def convert(*options, size=2, output=tiny.folder / "out", trainer=tiny.checkpoint, **settings):
        manifest = tiny.manifest_file(size, **settings)
        return command(monkeypatch, capsys, "convert", manifest, "--trainer", trainer, "-o", output, *options)

    return convert


def written(tiny):
    return {path.name: path.read_bytes() for path in sorted((tiny.folder / "out").glob("[!.]*"))}


def loaded(tiny, size):
    return [paddle_loaded(tiny.folder / "out" / f"model_state.tp{rank}.{rank}.pdparams") for rank in range(size)]


def resave(tiny, tensors):
    save_file(tensors, tiny.checkpoint / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("size", [1, 2, 8])
def test_the_files_hold_what_the_independent_sender_sends(tiny, convert, size):
    code, output, notices = convert(size=size)
    verdict, *paths = output.splitlines()
    assert (code, len(paths)) == (0, size)
    assert verdict.startswith("PASS: ") and "(predicted): converted " in verdict
    assert "the layout is predicted" in notices
    assert list(map(exactly, loaded(tiny, size))) == list(map(exactly, sync(tiny, size)))


@pytest.mark.parametrize("elements", [50, 1000])
def test_tiles_that_cut_rows_sections_and_padding_give_the_same_files(tiny, convert, elements, monkeypatch):
    monkeypatch.setattr(converting, "_TILE", elements)
    monkeypatch.setattr(threads, "_SMALL_BYTES", 0)
    assert convert()[0] == 0
    assert list(map(exactly, loaded(tiny, 2))) == list(map(exactly, sync(tiny, 2)))


@pytest.mark.parametrize("elements", [50, 1000])
def test_files_that_are_summed_a_few_rows_at_a_time_show_one_wrong_element(tiny, convert, elements, monkeypatch):
    monkeypatch.setattr(type(numbers.NUMPY), "tile_elements", elements)
    monkeypatch.setattr(threads, "_SMALL_BYTES", 0)
    assert convert()[0] == 0
    arguments = tiny.predict(2), tiny.checkpoint, tiny.folder / "out"
    assert snapshot.check(*arguments, values=True).ok
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    changed = tiny.export[name].copy()
    changed[-1, -1] += 1
    resave(tiny, tiny.export | {name: changed})
    errors = [one for one in snapshot.check(*arguments, values=True).findings if one.level == "error"]
    assert [(one.keys, one.ranks) for one in errors] == [(("model.layers.1.mlp.experts.down_proj_weight",), (1,))]


def test_each_rank_gets_its_own_experts(tiny, convert):
    assert convert(enable_expert_parallel=True)[0] == 0
    key = "model.layers.1.mlp.experts.up_gate_proj_weight"
    for found, wanted in zip(loaded(tiny, 2), sync(tiny, 2, expert_ranks=2), strict=True):
        assert exactly(found)[key] == exactly(wanted)[key]


@pytest.mark.parametrize("method", ["wint8", "wint4"])
def test_integers_are_what_paddles_quantizer_gives(tiny, convert, method):
    assert convert(quantization=method)[0] == 0
    assert list(map(exactly, loaded(tiny, 2))) == [exactly(in_integers(rank, method)) for rank in sync(tiny, 2)]


def test_fp8_opens_as_float8(tiny, convert):
    assert convert(quantization="block_wise_fp8")[0] == 0
    for found, rank in zip(loaded(tiny, 2), sync(tiny, 2), strict=True):
        wanted = in_fp8(rank, (128, 128))
        assert {key: one.dtype for key, one in found.items()} == {key: one.dtype for key, one in wanted.items()}
        for key, array in wanted.items():
            if array.dtype == FLOAT8:  # one multiplies where the other divides, which can tip a tie
                steps = np.abs(found[key].view(np.uint8).astype(int) - array.view(np.uint8))
                assert steps.max() <= 1, key
                assert steps.mean() < 0.02, key
            else:
                np.testing.assert_allclose(found[key].astype(float), array.astype(float), rtol=1e-6)


@pytest.mark.parametrize("method", [None, "wint4"])
def test_apply_gives_arrays_of_their_own(tiny, method):
    plan = snapshot.plan(tiny.predict(2, **({"quantization": method} if method else {})), tiny.export)
    arrays, wanted = dict(plan.apply(tiny.export, 1)), sync(tiny, 2)[1]
    assert exactly(arrays) == exactly(in_integers(wanted, method) if method else wanted)
    assert not any(np.may_share_memory(one, other) for one in arrays.values() for other in tiny.export.values())


def test_apply_reads_a_checkpoint_and_holds_it_to_account(tiny):
    plan = snapshot.plan(tiny.predict(2), tiny.export)
    for path in (tiny.checkpoint, str(tiny.checkpoint)):
        assert exactly(dict(plan.apply(path, 1))) == exactly(sync(tiny, 2)[1])
    resave(tiny, tiny.export | {"model.layers.0.self_attn.o_proj.bias": tiny.export["model.norm.weight"]})
    with pytest.raises(snapshot.SnapshotError, match="left-behind"):
        plan.apply(tiny.checkpoint, 1)
    with pytest.raises(snapshot.SnapshotError, match="a manifest has none"):
        snapshot.capture(tiny.export).save(tiny.folder / "names.json")
        plan.apply(tiny.folder / "names.json", 1)


def test_apply_holds_live_tensors_to_account(tiny):
    plan = snapshot.plan(tiny.predict(2), tiny.export)
    with pytest.raises(snapshot.SnapshotError, match="left-behind"):
        plan.apply(tiny.export | {"model.layers.0.self_attn.o_proj.bias": -tiny.export["model.norm.weight"]}, 1)


def test_apply_does_not_take_whole_tensors_for_the_shards_that_were_planned(tiny):
    fused = {name: array for name, (array, _) in trainer_rank(tiny.export, 1, 0).items()}
    whole, name = snapshot.capture(fused).union, "model.layers.0.mlp.up_gate_proj.weight"
    rows, columns = fused[name].shape
    half = whole.parameters[name]._replace(shape=(rows, columns // 2), placement="split:1")
    sharded = whole._replace(parameters={**whole.parameters, name: half})
    settings = {"trainer": {"fused_shards": 1}}  # without it, they might have been concatenated from the shards
    plan = snapshot.plan(tiny.predict(2), manifest_of(sharded, sharded, holds=["shapes"]), settings=settings)

    assert plan.copies(1) != snapshot.plan(tiny.predict(2), fused).copies(1)
    assert exactly(dict(plan.apply(fused, 1))) == exactly(sync(tiny, 2)[1])


def test_matrices_larger_than_a_tile_of_the_transposition(tmp_path):
    tiny = TinyMoe(tmp_path, hidden_size=1100, intermediate_size=300, moe_intermediate_size=8)
    assert exactly(dict(snapshot.plan(tiny.predict(1), tiny.export).apply(tiny.export, 0))) == exactly(sync(tiny, 1)[0])


def test_the_example_sender_on_paddle_tensors(tiny):
    sender = runpy.run_path(str(ROOT / "examples" / "sender.py"))
    sender["main"](tiny.manifest_file(8), tiny.checkpoint / "model.safetensors", tiny.folder / "out")
    assert list(map(exactly, loaded(tiny, 8))) == list(map(exactly, sync(tiny, 8)))


def test_each_tensor_is_read_once_for_all_ranks(tiny, convert, monkeypatch):
    reads = Counter()

    def read_bits(tensor, box, read=file_reading.read_bits):
        reads[id(tensor)] += box == tuple((0, length) for length in tensor.shape)
        return read(tensor, box)

    monkeypatch.setattr(file_reading, "read_bits", read_bits)
    assert convert(size=4)[0] == 0
    assert Counter(reads.values()) == {1: len(tiny.export) - 1, 2: 1}  # the router's bias has two keys


def test_a_stack_is_never_held_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(threads, "_WAITING_BYTES", 1 << 19)  # in proportion to this small model
    tiny = TinyMoe(tmp_path, n_routed_experts=32, moe_intermediate_size=2048)
    arguments = ("convert", tiny.manifest_file(1), "--trainer", tiny.checkpoint, "-o", tmp_path / "out")
    command(monkeypatch, capsys, *arguments)  # imports take memory too
    tracemalloc.start()
    try:
        assert command(monkeypatch, capsys, *arguments)[0] == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 * 2048 * 64 * 2 / 2  # half of the smaller stack


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--gpus", "4, 6"], ["tp0.4", "tp1.6"]),
        (["--rank", 1], ["tp1.1"]),
        (["--rank", 1, "--gpus", "4,6"], ["tp1.6"]),
        (["--rank", 1, "--rank", 1, "--gpus", "7"], ["tp1.7"]),
    ],
)
def test_ranks_and_gpus_name_the_files(tiny, convert, options, names):
    assert convert(*options)[0] == 0
    assert list(written(tiny)) == [f"model_state.{name}.pdparams" for name in names]
    last = tiny.folder / "out" / list(written(tiny))[-1]
    assert exactly(paddle_loaded(last)) == exactly(sync(tiny, 2)[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--rank", 2], "--rank is 2, but the manifest has 2"),
        (["--rank", -1], "--rank is -1"),
        (["--gpus", "0"], "one for each of the 2"),
        (["--rank", 1, "--rank", 0, "--gpus", "4,5"], "give --rank in ascending order"),
        (["--gpus", "0,../1"], "must be GPU ids"),
        (["--trainer_format", "other"], "unknown trainer format"),
    ],
)
def test_bad_options_write_nothing(tiny, convert, options, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        convert(*options)
    assert not written(tiny)


def test_a_plan_with_an_error_writes_nothing(tiny, convert):
    resave(tiny, {name: array for name, array in tiny.export.items() if name != DOWN})
    code, output, _ = convert()
    assert code == 1
    assert "missing-in-trainer" in output
    assert not (tiny.folder / "out").exists()


def test_a_plan_with_a_gap_writes_nothing(tiny, convert):
    code, output, _ = convert(size=4, quantization="wint8")
    assert code == 2
    assert "tiles of 64 inputs" in output
    assert not (tiny.folder / "out").exists()


def test_a_late_failure_leaves_every_old_file(tiny, convert):
    convert()
    before = written(tiny)
    tiny.export[DOWN][-1, -1] = np.nan
    resave(tiny, tiny.export)
    with pytest.raises(snapshot.SnapshotError, match=r"down_proj_weight, for rank 1: the trainer's .* contains NaN"):
        convert(quantization="block_wise_fp8")
    assert written(tiny) == before
    assert list(before) == FILES


def test_the_input_is_never_overwritten(tiny, convert):
    trainer = (tiny.checkpoint / "model.safetensors").rename(tiny.checkpoint / FILES[0])
    before = trainer.read_bytes()
    (tiny.folder / "link").symlink_to(tiny.checkpoint)
    with pytest.raises(snapshot.SnapshotError, match="is an input"):
        convert(trainer=trainer, output=tiny.folder / "link")
    assert [path.read_bytes() for path in tiny.checkpoint.iterdir()] == [before]


def test_the_trainers_own_folder_takes_the_files_with_a_warning(tiny, convert):
    assert "now contains two checkpoints" in convert(output=tiny.checkpoint)[2]
    assert convert(output=tiny.checkpoint, trainer=tiny.checkpoint / "model.safetensors")[0] == 0
    assert exactly(paddle_loaded(tiny.checkpoint / FILES[1])) == exactly(sync(tiny, 2)[1])


def test_a_trainer_without_values_is_refused(tiny, convert):
    snapshot.capture(tiny.export).save(tiny.folder / "trainer.json")
    with pytest.raises(snapshot.SnapshotError, match="convert needs the trainer's tensors"):
        convert(trainer=tiny.folder / "trainer.json")


@pytest.mark.parametrize("name", ["model_state.tp1.1.part0.pdparams", "model_state.tp01.pdparams"])
def test_other_files_that_the_receiver_could_load_are_refused(tiny, convert, name):
    (tiny.folder / "out").mkdir()
    (tiny.folder / "out" / name).touch()
    with pytest.raises(snapshot.SnapshotError, match=f"not the new files; remove {name}"):
        convert("--rank", 0)
    assert list(written(tiny)) == [name]


def test_an_output_that_is_a_file(tiny):
    manifest = tiny.manifest_file(2)
    result = run("convert", manifest, "--trainer", tiny.checkpoint, "-o", manifest)
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot be written" in result.stderr
    assert len(snapshot.load(manifest).views) == 2


@pytest.mark.parametrize(
    ("dtype", "bits"), [("bfloat16", "int16"), ("float8_e4m3fn", "int8"), ("int8", "float8_e4m3fn")]
)
def test_bits_are_not_cast_for_a_key_without_a_description(dtype, bits):
    rollout = manifest_of(View({"w": Parameter((4,), dtype)}, {"w": "w"}))

    assert snapshot.plan(rollout, {"w": np.ones(4, dtype)}).ok
    assert snapshot.plan(rollout, {"w": np.ones(4, bits)}).report.exit_code == 2


def test_bits_that_are_stored_as_integers_are_not_cast(tiny, convert):
    resave(tiny, tiny.export | {DOWN: tiny.export[DOWN].view(np.int16)})
    code, output, _ = convert()
    assert code == 2
    assert "as integers" in output
    assert not written(tiny)
    plan = snapshot.plan(tiny.predict(2), tiny.export)
    with pytest.raises(snapshot.SnapshotError, match="as integers"):
        list(plan.apply(tiny.export | {DOWN: tiny.export[DOWN].view(np.int16)}, 0))


@pytest.mark.parametrize(
    ("source", "dtype", "value"),
    [("bfloat16", "float16", 1e5), ("float32", "float16", 1e5), ("float32", "bfloat16", 3.4e38)],
)
def test_a_value_beyond_the_dtype_is_not_written_as_infinity(tiny, convert, source, dtype, value):
    tiny.export[DOWN] = tiny.export[DOWN].astype(source)
    tiny.export[DOWN][0, 0] = value
    resave(tiny, tiny.export)
    with pytest.raises(snapshot.SnapshotError, match=f"3.down_proj.weight has values that overflow {dtype}"):
        convert(dtype=dtype)
    assert not written(tiny)


def test_ranks_that_list_only_their_own_experts(tiny):
    whole = tiny.predict(2, enable_expert_parallel=True)
    views = []
    for rank, view in enumerate(whole.views):
        lists = {key: names for key, names in view.mapping.items() if not isinstance(names, str)}
        own = {key: tuple(np.split(np.array(names), 2)[rank].tolist()) for key, names in lists.items()}
        views.append(view._replace(mapping={**view.mapping, **own}))
    plan = snapshot.plan(snapshot.Manifest(views, whole.holds, whole.provenance, whole.recipe), tiny.export)
    assert exactly(dict(plan.apply(tiny.export, 1))) == exactly(sync(tiny, 2, expert_ranks=2)[1])


@pytest.mark.parametrize("fused", ["none", "gate_up"])
def test_a_declared_layout_without_the_trainers_parts(tiny, fused):
    layout = {"keys": "qkv_proj.weight", "kind": "linear", "split": "outputs", "fused": fused}
    report = snapshot.plan(tiny.predict(2), tiny.export, settings={"layout": [layout]}).report
    assert report.exit_code == 1
    assert "model.layers.0.self_attn.qkv_proj.weight" in report.findings[0].keys
    assert "the layout declared for `qkv_proj.weight` overrides the built-in layout" in " ".join(report.notices)
