"""How `auto` chooses, when it asks, and what a literal check advises."""

import sys

import pytest
from trainers.published import (
    FAMILIES,
    KV_HEADS,
    Published,
    converted,
    exactly,
    fused,
    in_out,
    make_plan,
    nested,
    renamed,
)

import snapshot
from support import keys_by_rule

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def layouts(model):
    """For each format its tensors, and what its files' metadata says."""
    paddle = in_out(model.tensors)
    grouped = fused(paddle, KV_HEADS)
    ernie = renamed(fused(paddle, 1), (r"^model\.", "ernie.")) | {"lm_head.weight": paddle["lm_head.weight"].T}
    return {
        "huggingface": (model.tensors, "pt"),
        "paddleformers": (grouped, "np"),
        "paddleformers_mixed": ({name: model.tensors.get(name, array) for name, array in grouped.items()}, "pt"),
        "ernie": (ernie, "np"),
    }


def errors(report):
    return [finding for finding in report.findings if finding.level == "error"]


@pytest.mark.parametrize("form", ["huggingface", "paddleformers", "paddleformers_mixed", "ernie"])
def test_any_one_transposed_matrix_is_reported_and_changes_no_choice(tmp_path, form):
    model = Published("ernie", tmp_path)
    manifest, (tensors, metadata) = model.manifest(), layouts(model)[form]
    for name, array in tensors.items():
        if array.ndim == 2 and len({1, *array.shape}) == 3:
            plan = make_plan(manifest, model.save(tensors | {name: array.T}, metadata=metadata))
            assert plan.plan.format.name == form, name
            assert [(error.rule, len(error.keys)) for error in errors(plan.report)] == [("shape-mismatch", 1)], name


@pytest.mark.parametrize("metadata", ["np", None])
def test_one_kind_of_matrix_does_not_turn_the_square_ones(tmp_path, metadata):
    """With every down_proj transposed, a native model has the shapes of the mixed layout, but not its o_proj."""
    model = Published("qwen2", tmp_path)
    tensors = {name: a.T if "down_proj" in name else a for name, a in layouts(model)["paddleformers"][0].items()}
    report = make_plan(model.manifest(), model.save(tensors, metadata=metadata)).report
    assert report.exit_code == 1
    assert any("give --trainer_format paddleformers_mixed" in notice for notice in report.notices)


@pytest.mark.parametrize("form", ["paddleformers", "paddleformers_mixed"])
def test_two_kinds_of_matrix_do_not_turn_the_square_ones_against_the_metadata(tmp_path, form):
    model = Published("qwen3_moe", tmp_path)
    tensors, metadata = layouts(model)[form]
    tensors = {name: a.T if name.endswith(("down_proj.weight", ".gate.weight")) else a for name, a in tensors.items()}
    with pytest.raises(snapshot.SnapshotError, match=r"whether \S+o_proj.weight is transposed.*--trainer_format"):
        make_plan(model.manifest(), model.save(tensors, metadata=metadata))


def test_shapes_that_all_agree_overrule_the_metadata(tmp_path):
    model = Published("qwen2", tmp_path)
    for tensors, metadata in ((model.tensors, "np"), (in_out(model.tensors), "pt")):
        plan = make_plan(model.manifest(), model.save(tensors, metadata=metadata))
        assert exactly(converted(plan)) == exactly(model.sync(model.manifest()))


def test_a_transposed_head_does_not_make_a_qwen_an_ernie(tmp_path):
    model = Published("qwen2", tmp_path)
    tensors = layouts(model)["paddleformers"][0]
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T
    assert keys_by_rule(make_plan(model.manifest(), tensors).report) == {"shape-mismatch": {"lm_head.linear.weight"}}
    plan = make_plan(model.manifest(), tensors, settings={"trainer": {"head_orientation": "in_out"}})
    assert exactly(converted(plan)) == exactly(model.sync(model.manifest()))


def test_where_every_matrix_is_square_the_metadata_decides_or_it_asks(tmp_path, monkeypatch):
    monkeypatch.setattr("trainers.published.INNER", 32)
    monkeypatch.setattr("trainers.published.KV_HEADS", 8)
    model = Published("qwen2", tmp_path, intermediate_size=32, num_key_value_heads=8)
    manifest = model.manifest()
    for tensors, metadata in ((model.tensors, "pt"), (in_out(model.tensors), "np")):
        plan = make_plan(manifest, model.save(tensors, metadata=metadata))
        assert exactly(converted(plan)) == exactly(model.sync(manifest))
        assert f"metadata says '{metadata}'" in " ".join(plan.report.notices)
    with pytest.raises(snapshot.SnapshotError, match=r"both paddleformers and huggingface.*--trainer_format"):
        make_plan(manifest, model.tensors)
    plan = make_plan(manifest, model.tensors, settings={"trainer": {"format": "huggingface"}})
    assert exactly(converted(plan)) == exactly(model.sync(manifest))


@pytest.mark.parametrize(("groups", "order"), [(1, "blocks"), (KV_HEADS, "grouped")])
def test_a_fused_qkv_that_is_out_in_has_no_known_order(tmp_path, groups, order):
    model = Published("qwen2", tmp_path)
    manifest, checkpoint = model.manifest(), model.save(in_out(fused(in_out(model.tensors), groups)))
    with pytest.raises(snapshot.SnapshotError, match="Declare qkv_order"):
        make_plan(manifest, checkpoint)
    plan = make_plan(manifest, checkpoint, settings={"trainer": {"qkv_order": order}})
    assert exactly(converted(plan)) == exactly(model.sync(manifest))


def test_a_wrong_format_is_an_error_and_an_unknown_one_is_refused(tmp_path):
    model = Published("qwen2", tmp_path)
    assert snapshot.check(model.manifest(), model.tensors, trainer_format="paddleformers").exit_code == 1
    with pytest.raises(snapshot.SnapshotError, match="choose from auto, paddleformers, huggingface"):
        snapshot.check(model.manifest(), model.tensors, trainer_format="caffe")


@pytest.mark.parametrize("form", ["huggingface", "paddleformers_mixed"])
def test_a_literal_check_says_when_the_option_would_mend_it(tmp_path, form):
    model = Published("qwen3_moe", tmp_path)
    tensors, metadata = layouts(model)[form]
    report = snapshot.check(model.manifest(), model.save(tensors, metadata=metadata))
    assert report.exit_code == 1
    assert sum(f"--trainer_format auto the trainer is read as {form}," in one.message for one in errors(report)) == 1
    del tensors["model.norm.weight"]
    assert "--trainer_format" not in str(snapshot.check(model.manifest(), model.save(tensors, metadata=metadata)))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_rewrites_table_mends_the_names_when_it_is_pasted(tmp_path, family, wrapped):
    model = Published(family, tmp_path)
    tensors = fused(in_out(model.tensors, routers=family not in ("glm", "ernie_vl")), KV_HEADS)
    tensors = nested(tensors) if family.startswith("qwen") and "_vl" in family else tensors
    if wrapped:
        tensors = renamed(tensors, ("^", "base_model.model."), (r"o_proj\.", "o_proj.base_layer."))
    manifest = model.manifest(1)
    (table,) = [finding.paste for finding in snapshot.check(manifest, tensors).findings if finding.paste]
    settings = tomllib.loads("\n".join(table))["tool"]["snapshot"]
    report = snapshot.check(manifest, tensors, model.sync(manifest), values=True, settings=settings)
    assert report.ok, str(report)


def test_the_table_keeps_what_was_declared(tmp_path):
    model = Published("qwen2", tmp_path)
    settings = {"trainer": {"rewrites": [{"mapping": "qwen2", "trainer": "model"}]}}
    (error,) = errors(snapshot.check(model.manifest(), layouts(model)["paddleformers"][0], settings=settings))
    assert error.paste[2:] == (
        '  { mapping = "qwen2", trainer = "model" },',
        '  { mapping = "gate_up_fused_proj", trainer = "up_gate_proj" },',
        "]",
    )
