"""One breaking change of every kind, at a random place in each family's manifest. No option lets one pass."""

from typing import NamedTuple

import pytest
from rules.planted import faults
from rules.planted.faults import Job
from rules.planted.models import VARIANTS
from rules.planted.seeding import SEED, Dice, options_in_turn

import snapshot
from snapshot.core.changes import KINDS
from snapshot.core.manifest import Manifest, View

OPTIONS = ["none", "allow_partial", "another key declared", "other kinds declared", "every key renamed"]


def a_new_tensor(job):
    job.parameters["adapter.gain"] = job.parameters[job.pick(job.mapped("norm"))]
    job.mapping["adapter.gain"] = "adapter.gain"


def another_dtype(job):
    key = job.pick(job.parameters)
    job.parameters[key] = job.parameters[key]._replace(dtype="float16")


def another_placement(job):
    key = job.pick(key for key, parameter in job.parameters.items() if parameter.placement != "replicated")
    job.parameters[key] = job.parameters[key]._replace(placement="replicated")


def another_digest(job):
    key = job.pick(job.mapped("norm"))
    job.parameters[key] = job.parameters[key]._replace(digest="1" * 32)


def a_tie_undone(job):
    key = job.pick(key for key, parameter in job.parameters.items() if parameter.same_as)
    job.parameters[key] = job.parameters[key]._replace(same_as=None)


def two_keys_become_one(job):
    key = job.pick(job.mapped("input_layernorm"))
    keys, joined = (key, key.replace("input", "post_attention")), key.replace("input_", "")
    job.parameters[joined] = job.parameters[key]._replace(shape=(2, job.model.hidden))
    job.mapping[joined] = tuple(job.mapping[one] for one in keys)
    job.remove(keys)


def one_key_becomes_several(job):
    key = job.pick(job.stacks())
    for expert, name in enumerate(job.mapping[key]):
        part = key.replace(".experts.", f".experts.{expert}.")
        job.parameters[part] = job.parameters[key]._replace(shape=job.parameters[key].shape[1:])
        job.mapping[part] = name
    del job.parameters[key], job.mapping[key]


def a_rename_that_also_reshapes(job):
    key = job.pick(job.mapped("norm"))
    job.parameters[f"{key}_v2"] = job.parameters.pop(key)._replace(shape=(1,))
    job.mapping[f"{key}_v2"] = job.mapping.pop(key)


def layers_in_reverse(job):
    root = job.pick(job.mapped(r"layers\.0\.")).partition(".")[0]
    for kind in ("input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.o_proj.weight"):
        first, last = f"{root}.layers.0.{kind}", f"{root}.layers.2.{kind}"
        job.mapping[first], job.mapping[last] = job.mapping[last], job.mapping[first]


class Change(NamedTuple):
    kind: str
    plant: object


CHANGES = [
    Change("added", a_new_tensor),
    Change("removed", faults.a_tensor_that_the_rollout_model_lacks),
    Change("removed", faults.a_layer_that_the_rollout_model_lacks),
    Change("resharded", faults.a_part_that_one_rank_lacks),
    Change("merged", two_keys_become_one),
    Change("split", one_key_becomes_several),
    Change("remapped", faults.a_key_without_a_name),
    Change("remapped", faults.a_misspelled_name),
    Change("remapped", faults.two_keys_fed_from_one),
    Change("remapped", faults.the_head_fed_from_the_embedding),
    Change("remapped", faults.any_two_names_crossed),
    Change("remapped", faults.two_names_crossed_in_every_layer),
    Change("remapped", faults.the_head_and_the_embedding_crossed),
    Change("remapped", faults.two_layers_crossed),
    Change("remapped", layers_in_reverse),
    Change("remapped", faults.an_expert_listed_twice),
    Change("remapped", faults.an_expert_not_listed),
    Change("reordered", faults.experts_listed_out_of_order),
    Change("reshaped", faults.a_rollout_tensor_of_another_shape),
    Change("reshaped", a_rename_that_also_reshapes),
    Change("retyped", another_dtype),
    Change("resharded", another_placement),
    Change("retied", faults.one_tensor_for_two_that_are_trained_apart),
    Change("retied", a_tie_undone),
    Change("revalued", another_digest),
]


def with_digests(manifest, prefix=""):
    """Every tensor has the same digest, so that none helps to pair keys."""
    views = [
        View(
            {
                prefix + key: one._replace(digest=one.digest or "0" * 32, same_as=one.same_as and prefix + one.same_as)
                for key, one in view.parameters.items()
            },
            {prefix + key: names for key, names in view.mapping.items()},
        )
        for view in manifest.views
    ]
    return Manifest(views, {*manifest.holds, "digests"}, manifest.provenance, manifest.recipe)


def diff(job, option, kind=None):
    old, new = with_digests(job.predicted), with_digests(job.manifest(), "policy." * (option == "every key renamed"))
    known = []
    if option == "allow_partial" and kind != "revalued":  # with something for it to excuse
        new = job.manifest()
    if option == "another key declared":
        untouched = [key for key in job.mapped(r"\.norm\.") if old.parameters.get(key) == new.parameters.get(key)]
        others = [key for key in untouched if old.mapping[key] == new.mapping[key] and kind != "retied"]
        known = [{"kind": one, "keys": key, "reason": "x"} for one in KINDS for key in [*others, "weigh", "layer"]]
    elif option == "other kinds declared":
        known = [{"kind": one, "keys": "**", "reason": "x"} for one in KINDS if one != kind]
    partial = option == "allow_partial"
    return snapshot.diff(old, new, fail_on="breaking", allow_partial=partial, settings={"known": known})


def test_every_kind_that_can_break_is_planted():
    assert {change.kind for change in CHANGES} == set(KINDS) - {"renamed"}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_same_model_passes(healthy, variant):
    job = Job(healthy(variant), Dice(variant))
    assert diff(job, "none").ok
    # A scale has no training name, by which its rename could be known to be compatible.
    if not variant.quantization:
        report = diff(job, "every key renamed")
        assert report.ok, str(report)


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.plant.__name__)
def test_no_breaking_change_passes(healthy, variants_for, change):
    variants, name = variants_for(change.plant), change.plant.__name__
    for variant in variants:
        for option in options_in_turn(OPTIONS, name, variant, variants):
            change.plant(job := Job(healthy(variant), Dice(variant, option, name)))
            report = diff(job, option, change.kind)
            kinds = {one.kind for one in report.changes if one.impact == "breaking"}
            assert report.exit_code == 1, f"seed {SEED}, {variant}, {option}:\n{report}"
            assert change.kind in kinds or option == "every key renamed", f"seed {SEED}, {variant}, {option}:\n{report}"
