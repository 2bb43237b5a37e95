"""Every report starts with its verdict, and says what to do about each finding and change."""

from xml.etree import ElementTree

import numpy as np
import pytest

import snapshot
from snapshot.core.changes import KINDS, REMEDIES
from snapshot.core.findings import RULES, Finding, Outcome
from snapshot.core.manifest import Parameter
from snapshot.report.reports import CheckReport, render
from support import manifest_of, view

RANK = view({"a": Parameter((2,), "float32"), "b": Parameter((3,), "float32")})
MODEL, PREDICTED = manifest_of(RANK, RANK), manifest_of(RANK, RANK, engine="predict")
TRAINER = {"a": np.ones(2, "float32"), "b": np.ones(3, "float32")}
WRONG = TRAINER | {"b": np.full(3, 2, "float32")}
PLAIN = {"layout": [{"keys": "*", "kind": "plain", "split": "none"}]}
VALUES = "the values of 2 tensors on 2 ranks"
FIRST_LINES = {
    "PASS: old -> new: no change in 2 tensors on 2 ranks": lambda: snapshot.diff(MODEL, MODEL),
    "FAIL: old -> new: 1 added, out of 2 tensors": lambda: snapshot.diff(
        manifest_of(view({"a": [2]})), manifest_of(view({"a": [2], "b": [3]}))
    ),
    "INCONCLUSIVE: old -> new (predicted): no change in 2 tensors on 2 ranks, but see the error below": lambda: (
        snapshot.diff(MODEL, PREDICTED)
    ),
    "PASS: manifest: the name mapping of 2 tensors on 2 ranks is consistent": lambda: snapshot.check(MODEL),
    f"PASS: manifest (predicted): {VALUES} match the trainer": lambda: snapshot.check(
        PREDICTED, TRAINER, [TRAINER, TRAINER], values=True, settings=PLAIN
    ),
    f"FAIL: manifest: errors in 1 key, after comparing {VALUES} with the trainer": lambda: snapshot.check(
        MODEL, TRAINER, [TRAINER, WRONG], values=True, settings=PLAIN
    ),
    f"PASS: rollout model against baseline: {VALUES} match the trainer": lambda: snapshot.assert_synced(
        [TRAINER, TRAINER], TRAINER, MODEL, settings=PLAIN
    ),
}


@pytest.mark.parametrize("line", FIRST_LINES)
def test_every_format_starts_with_the_verdict_and_what_was_compared(line):
    report = FIRST_LINES[line]()
    verdict, headline = line.split(": ", 1)
    assert verdict == ("PASS", "FAIL", "INCONCLUSIVE")[report.exit_code]
    assert str(report).splitlines()[0] == line
    assert render(report, "markdown").splitlines()[0] == f"### {verdict}: ` {headline} `"
    assert render(report, "github").split("::")[2].startswith(line)
    assert "".join(ElementTree.fromstring(render(report, "junit")).itertext()).strip().startswith(line)
    assert not report.ok or len(str(report).splitlines()) <= 3


def test_a_pass_claims_only_the_ranks_that_were_sent():
    first_line = str(snapshot.check(MODEL, sent={1: TRAINER}, allow_partial=True)).splitlines()[0]
    assert "2 ranks" not in first_line and first_line.endswith("with warnings in 2 keys")


def test_a_pass_says_that_a_known_difference_was_left_out():
    known = {"known": [{"kind": "values-differ", "keys": "b", "reason": "frozen"}]}
    report = snapshot.check(MODEL, TRAINER, [TRAINER, WRONG], values=True, settings=PLAIN | known)
    assert str(report).splitlines()[0].endswith("match the trainer, apart from what is declared as known")


@pytest.mark.parametrize("rule", RULES)
def test_a_finding_says_what_is_wrong_where_and_what_to_do(rule):
    remedy = RULES[rule].remedy
    assert remedy[0].isupper() and remedy.endswith(".")
    report = CheckReport("m", {"names": Outcome([Finding(rule, ("some.key",), "the cause", ranks=(1,))], 1)})
    for output_format in ("text", "markdown", "github", "junit"):
        text = render(report, output_format)
        assert all(part in text for part in ("on rank 1: the cause", "some.key", remedy)), text


def test_a_change_that_has_no_advice_gets_the_remedy_of_its_kind():
    assert all(REMEDIES[kind][0].isupper() and REMEDIES[kind].endswith(".") for kind in KINDS)
    text = str(snapshot.diff(snapshot.capture(TRAINER), snapshot.capture({"a": TRAINER["b"]})))
    assert "to do     Stop sending or loading these keys." in text
    assert "to do     Send or load these tensors in their new shape." in text


def test_a_model_that_differs_from_its_baseline_is_not_blamed_on_the_sender():
    wider = TRAINER | {"b": np.ones(4, "float32")}
    with pytest.raises(AssertionError, match="to do     Build every rank with the baseline's config"):
        snapshot.assert_synced([wider, wider], wider, MODEL)
