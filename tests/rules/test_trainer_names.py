"""Missing names fold into their cause, and the suggestion mends them."""

import re

import pytest

import snapshot
from snapshot.core.manifest import Parameter
from support import keys_by_rule, manifest_of, view


def check(wanted, held, **options):
    tensors = held if isinstance(held, dict) else dict.fromkeys(held, (2,))
    trainer = manifest_of(view(tensors, {}), holds=["shapes", "ties"])
    return snapshot.check(manifest_of(view(dict.fromkeys(wanted, (2,)))), trainer, **options)


def errors(report):
    return [finding.message for finding in report.findings if finding.level == "error"]


@pytest.mark.parametrize(
    ("wanted", "held"),
    [
        (["model.a.w", "model.b.w", "head.w"], ["module.model.a.w", "module.model.b.w", "module.head.w"]),
        (["visual.a.w", "visual.b.w", "head.w"], ["model.visual.a.w", "model.visual.b.w", "head.w"]),
        (["qwen2.a.w", "qwen2.b.w", "head.w"], ["model.a.w", "model.b.w", "head.w"]),
        (["attn.qk_norm.q_norm.w", "attn.qk_norm.k_norm.w"], ["attn.q_norm.w", "attn.k_norm.w"]),
    ],
)
def test_the_suggested_rewrite_makes_the_check_pass(wanted, held):
    ((_, _, line, _),) = [finding.paste for finding in check(wanted, held).findings if finding.level == "error"]
    rewrite = re.search(r'mapping = "(?P<mapping>.*)", trainer = "(?P<trainer>.*)"', line).groupdict()
    assert check(wanted, held, settings={"trainer": {"rewrites": [rewrite]}}).findings == []


def test_an_embedding_that_is_tied_to_the_head_shares_the_cause_of_the_others():
    held = {"lm_head.w": (2,), "model.embed.w": Parameter((2,), "bfloat16", same_as="lm_head.w"), "model.norm.w": (2,)}
    assert len(errors(check(["lm_head.w", "ernie.embed.w", "ernie.norm.w"], held))) == 1


def test_a_hugging_face_export_has_separate_projections():
    report = check(["attn.qkv_proj.weight"], [f"attn.{part}_proj.weight" for part in "qkv"])
    assert "separate q_proj, k_proj, v_proj" in errors(report)[0]


def test_an_unrelated_name_gets_no_suggestion():
    report = check(["a.w", "router.bias"], ["a.w", "value_head.weight"])
    assert "none like it" in errors(report)[0]
    assert keys_by_rule(report)["unused-by-rollout"] == {"value_head.weight"}


def test_only_a_rewrite_that_matches_is_a_notice():
    settings = {"trainer": {"rewrites": [{"mapping": "gate", "trainer": "router"}]}}
    assert "rewrite" not in str(check(["gate_up.w"], ["gate_up.w"], settings=settings))
    assert "`gate` -> `router` renames 1" in str(check(["gate.w"], ["router.w"], settings=settings))


def test_a_doubled_name_is_printed():
    settings = {"trainer": {"rewrites": [{"mapping": "model", "trainer": "model.language_model"}]}}
    doubled, right = "model.language_model.language_model.x", "model.language_model.x"
    for report in (check([doubled], [right]), check([right], [right], settings=settings)):
        assert f"has `language_model.` twice, as in `{doubled}`" in errors(report)[0]
