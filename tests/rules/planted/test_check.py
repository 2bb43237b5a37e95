"""One fault of every kind, at a random place in each family's mapping, trainer and sync. No option lets one pass."""

import pickle

import numpy as np
import pytest
from rules.planted.faults import FAULTS, VALUE_RULES, Job, add_adapter
from rules.planted.models import ARCHITECTURES, VARIANTS
from rules.planted.seeding import SEED, Dice, options_in_turn
from rules.values.reference_sync import as_bits
from safetensors.numpy import save_file

import snapshot
from snapshot.core.findings import LEVELS
from snapshot.engines.fastdeploy.predictor.families import FAMILIES
from snapshot.rules.receivers import STRATEGIES

ONLY_OF_A_TRACED_LOADER = {"partly-filled", "rejected-by-loader"}
PLANTED_ELSEWHERE = {"config-mismatch", "missing-on-rank", "stale"}  # in test_defaults.py and test_stale.py
OPTIONS = [
    "none",
    "allow_partial",
    "format auto",
    "format auto, exported",
    *STRATEGIES,
    "one rank sent",
    "one rank's manifest",
    "another key declared",
    "other rules declared",
]


def job_for(healthy, option, fault=None):
    dice = Dice(healthy.model.variant, option, fault)
    job = Job(healthy, dice, exported_trainer="exported" in option, as_checkpoint=option == "load_weights")
    if option == "format auto":  # with PaddleFormers' own root; under `ernie.` a trainer has another layout
        job.trainer = {name.replace("ernie.", "model."): array for name, array in job.trainer.items()}
    return job


def check(job, option, folder, rules=(), keys=None, values=True):
    manifest, sent, arguments = job.manifest(), job.sent, {}
    if values and job.model.variant.family.startswith("ernie"):  # auto would go by the names, which start with `ernie.`
        arguments["trainer_format"] = "paddleformers"
    if job.pickled or option == "ipc_snapshot":
        sent = saved(job, folder())
    if option in STRATEGIES:
        arguments["strategy"] = option
        sent = job.received if option == "load_weights" else sent
    elif option.startswith("format auto"):
        arguments["trainer_format"] = "auto"
    elif option == "one rank sent":
        sent = {job.rank: job.received}
    elif option == "one rank's manifest":
        manifest, sent = manifest.rank(job.rank), [job.received]
    elif option == "another key declared":
        # A key of the model, and the faulty ones without their last letter.
        others = [job.pick(key for key in job.mapped() if key not in keys), keys[0][:-1]] if keys else ["norm.weigh"]
        job.settings["known"] = [{"kind": rule, "keys": key, "reason": "x"} for rule in LEVELS for key in others]
    elif option == "other rules declared":
        own = {*rules, "unused-by-rollout"} if "left-behind" in rules else rules
        job.settings["known"] = [{"kind": rule, "keys": "**", "reason": "x"} for rule in LEVELS if rule not in own]
    partial = option == "allow_partial" or option.startswith("one rank")
    return snapshot.check(
        manifest, job.trainer, sent, values, allow_partial=partial, settings=job.settings, **arguments
    )


def saved(job, folder):
    for rank, tensors in enumerate(job.sent):
        if job.pickled and rank == job.rank:
            (folder / f"model_state.tp{rank}.{rank}.part0.pdparams").write_bytes(pickle.dumps(as_bits(tensors), 4))
        elif tensors:
            save_file(tensors, folder / f"model_state.tp{rank}.{rank}.pdparams")
    return folder


def can_meet(fault, option):
    if option == "load_weights":
        return fault.rules_of_loader is not None
    if fault.rules == ["unreadable-by-receiver"]:  # the others open no files
        return option not in ("ipc", "rsync") and not option.startswith("one rank")
    return not (fault.needs_ranks and option == "one rank's manifest")


def test_every_family_and_every_error_rule_is_planted():
    assert {ARCHITECTURES[variant.family] for variant in VARIANTS if variant.quantization} == set(FAMILIES)
    assert {ARCHITECTURES[variant.family] for variant in VARIANTS if not variant.quantization} == set(FAMILIES)
    errors = {rule for rule, level in LEVELS.items() if level == "error"}
    assert {fault.rules[0] for fault in FAULTS if fault.rules} == errors - ONLY_OF_A_TRACED_LOADER - PLANTED_ELSEWHERE


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_healthy_sync_passes(healthy, variant, tmp_path):
    for option in OPTIONS[:-2]:  # a declaration can only hide
        if option == "load_weights" and variant.quantization:  # the export is not quantized, so it is not healthy
            continue
        report = check(job_for(healthy(variant), option), option, lambda: tmp_path)
        assert report.ok, f"seed {SEED}, {option}:\n{report}"
        if not option.startswith("one rank"):
            assert report.outcomes["values"].compared == len(healthy(variant).model.parts), option


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_merged_sync_of_a_lora_trainer_passes(healthy, variant):
    option = Dice(variant).choice(["none", "format auto", "format auto, exported"])
    key, added = add_adapter(job := job_for(healthy(variant), option))
    base = job.model.trainer[key]
    for tensors, part in zip(job.sent, np.split((base + added).astype(base.dtype), variant.size), strict=True):
        tensors |= job.model.stored(key, part)
    report = check(job, option, None)
    assert report.ok, f"seed {SEED}, {option}:\n{report}"


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_no_fault_passes(healthy, variants_for, fault, tmp_path_factory):
    variants, options = variants_for(fault.plant), [option for option in OPTIONS if can_meet(fault, option)]
    for variant in variants:
        for option in options_in_turn(options, fault.name, variant, variants):
            job = job_for(healthy(variant), option, fault.name)
            keys = fault.plant(job)
            rules = fault.rules_of_loader if job.as_checkpoint else fault.rules
            if option == "one rank's manifest" and set(rules) & set(VALUE_RULES):
                rules = [*rules, "values-differ"]  # without the rank's number, a mistake is not always named
            # What names and shapes can show, they must show without the values.
            values = not rules or any(rule in VALUE_RULES for rule in rules)
            try:
                report = check(job, option, lambda: tmp_path_factory.mktemp("sent"), rules, keys, values)
            except snapshot.SnapshotError as error:
                assert not rules, f"seed {SEED}, {variant}, {option}, in {keys}: {error}"
                continue
            named = {key for finding in report.findings if finding.rule in rules for key in finding.keys}
            is_found = named.intersection(keys or named) if rules else True
            assert is_found and not report.ok, f"seed {SEED}, {variant}, {option}, in {keys}:\n{report}"
