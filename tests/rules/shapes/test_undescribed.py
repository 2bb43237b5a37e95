"""Without a description, a shape that some conversion could explain is not checked, and is not passed."""

import pytest

import snapshot
from snapshot.core.manifest import Manifest, Parameter, View
from support import manifest_of, view


def check(shape, sources, ranks):
    names = {f"e.{index}": source for index, source in enumerate(sources)}
    mapping = {"w": tuple(names) if len(names) > 1 else "e.0"}
    report = snapshot.check(manifest_of(*[view({"w": shape}, mapping)] * ranks), manifest_of(view(names)))
    outcome = report.outcomes["trainer shapes"]
    return [finding.rule for finding in outcome.findings], outcome.compared


@pytest.mark.parametrize(("shape", "sources"), [((4, 6), [(4, 6)]), ((2, 4, 6), [(4, 6), (4, 6)])])
def test_a_copy_or_a_stack_on_one_rank_passes(shape, sources):
    assert check(shape, sources, 1) == ([], 1)


@pytest.mark.parametrize(
    ("shape", "sources", "ranks"),
    [
        ((4, 6), [(4, 6)], 2),
        ((4, 3), [(4, 6)], 2),
        ((6, 4), [(4, 6)], 1),
        ((1, 6), [(6,)], 1),
        ((64, 4), [(50, 4)], 1),
        ((4, 10), [(4, 6), (4, 2), (4, 2)], 1),
        (Parameter((3, 4), "int8"), [Parameter((4, 6), "int8")], 1),
    ],
)
def test_what_a_conversion_could_explain_is_not_checked(shape, sources, ranks):
    assert check(shape, sources, ranks) == (["not-checked"], 0)


@pytest.mark.parametrize(
    ("shape", "sources", "ranks"),
    [
        ((3, 8), [(4, 6)], 1),
        ((4, 3), [(4, 6)], 1),
        ((4, 2), [(4, 6)], 2),
        ((3, 4, 6), [(4, 6), (4, 6)], 1),
        ((2, 4, 6), [(4, 6), (6, 4)], 1),
    ],
)
def test_what_no_conversion_explains_is_a_mismatch(shape, sources, ranks):
    assert check(shape, sources, ranks) == (["shape-mismatch"], 1)


def test_a_key_that_the_familys_description_lacks(glm):
    known = glm.predict(2)
    extra = View(
        {**known.parameters, "new": Parameter((16,), "bfloat16")}, {**known.mapping, "new": "model.norm.weight"}
    )
    (finding,) = snapshot.check(
        Manifest([extra, extra], known.holds, known.provenance, known.recipe), glm.trainer
    ).findings
    assert (finding.rule, finding.keys) == ("not-checked", ("new",))
