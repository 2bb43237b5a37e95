"""Every public function documents its arguments, its examples run, and the API reference is made from them."""

import doctest
import inspect
import runpy
import shutil
from types import SimpleNamespace

import griffe
import pytest
from safetensors.numpy import load_file

import snapshot
from support import ROOT

SCRIPT = runpy.run_path(ROOT / "scripts/api_reference.py")
FUNCTIONS = [name for name in snapshot.__all__ if inspect.isfunction(getattr(snapshot, name))]
FUNCTIONS += [f"{owner}.{method}" for owner, methods in SCRIPT["METHODS"].items() for method in methods]


@pytest.fixture(scope="module")
def package():
    return griffe.load("snapshot", search_paths=[ROOT], docstring_parser="google")


def test_the_reference_is_current():
    assert (ROOT / "docs/reference/library.md").read_text() == SCRIPT["reference"]()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_documents_its_arguments_result_and_errors(package, name):
    function = package[name]
    sections = {section.kind.value: section.value for section in function.docstring.parsed}
    arguments = [parameter.name for parameter in function.parameters if parameter.name != "self"]
    assert [parameter.name.lstrip("*") for parameter in sections["parameters"]] == arguments
    assert ("returns" in sections) == (str(function.returns) != "None")
    assert sections["raises"] and sections["examples"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_its_example_runs(package, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples/tiny-moe", "examples/tiny-moe")
    runpy.run_path(ROOT / "examples/make_trainer.py")["main"](tmp_path / "examples/tiny-moe", tmp_path / "checkpoint")
    baseline = snapshot.capture_path("examples/tiny-moe", engine="predict")
    snapshot.accept("tiny", baseline, reason="First baseline")
    tensors = {key: array.copy() for key, array in snapshot.plan("tiny", "checkpoint").apply("checkpoint", 0)}
    tensors |= {key: tensors[one.same_as] for key, one in baseline.parameters.items() if one.same_as}
    rollout_model = SimpleNamespace(
        state_dict=lambda: tensors, get_name_mappings_to_training=lambda trainer_degree=None: dict(baseline.mapping)
    )
    names = {"snapshot": snapshot, "rollout_model": rollout_model, "trainer": load_file("checkpoint/model.safetensors")}
    example = doctest.DocTestParser().get_doctest(package[name].docstring.value, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
