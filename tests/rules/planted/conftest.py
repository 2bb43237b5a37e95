from contextlib import suppress
from functools import cache
from typing import NamedTuple

import pytest
from rules.planted.faults import Job
from rules.planted.models import VARIANTS, Model, predict
from rules.planted.seeding import EVERY_OPTION, SEED, Dice, NoPlace

import snapshot


class Healthy(NamedTuple):
    model: Model
    earlier: Model  # with other values
    manifest: snapshot.Manifest
    sent: list


@pytest.fixture(scope="package")
def healthy(tmp_path_factory):
    @cache
    def build(variant):
        model = Model(variant, SEED)
        manifest = predict(variant, tmp_path_factory.mktemp("model"))
        return Healthy(model, Model(variant, SEED + 1), manifest, model.sync())

    return build


@pytest.fixture(scope="package")
def variants_for(healthy):
    """Of each family, one of the variants that have a place for a fault."""

    def find(plant):
        variants = []
        for variant in VARIANTS:
            with suppress(NoPlace):
                plant(Job(healthy(variant), Dice()))
                variants.append(variant)
        assert variants, "no model has a place for it"
        shuffled = Dice(plant.__name__).sample(variants, len(variants))
        return variants if EVERY_OPTION else list({variant.family: variant for variant in shuffled}.values())

    return find
