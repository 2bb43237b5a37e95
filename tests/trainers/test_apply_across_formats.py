"""A plan that was made for one trainer, applied to the same weights in another's format."""

from itertools import permutations

import pytest
from trainers.published import KV_HEADS, Published, converted, exactly, fused, in_out, make_plan, renamed


@pytest.mark.parametrize(("planned", "given"), list(permutations(["huggingface", "paddleformers", "ernie"], 2)))
def test_the_tensors_are_read_in_their_own_format(tmp_path, planned, given):
    model = Published("ernie", tmp_path, tie_word_embeddings=True)
    tensors = {name: array for name, array in model.tensors.items() if "lm_head" not in name}
    forms = {
        "huggingface": tensors,
        "paddleformers": fused(in_out(tensors), KV_HEADS),
        "ernie": renamed(fused(in_out(tensors), 1), (r"^model\.", "ernie.")),
    }
    wanted = model.sync(model.manifest(), tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})

    assert exactly(converted(make_plan(model.manifest(), forms[planned]), forms[given])) == exactly(wanted)


@pytest.mark.parametrize("inner", [32, 48], ids=["square", "oblong"])
def test_the_planned_files_metadata_does_not_speak_for_other_tensors(tmp_path, monkeypatch, inner):
    monkeypatch.setattr("trainers.published.INNER", inner)
    model = Published("qwen3", tmp_path, intermediate_size=inner)
    plan = make_plan(model.manifest(), model.save(model.tensors, metadata="pt"))

    assert exactly(converted(plan, fused(in_out(model.tensors), KV_HEADS))) == exactly(model.sync(model.manifest()))
