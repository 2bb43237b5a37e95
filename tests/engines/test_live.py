"""`snapshot.capture` on plain objects. Real Paddle models are in test_live_ranks.py."""

import gc
from types import SimpleNamespace

import pytest

import snapshot


def tensor(*shape):
    return SimpleNamespace(shape=shape, dtype="float32")


class Model:
    def __init__(self, answer):
        self.answer = answer

    def state_dict(self):
        return {"a": tensor(2, 3)}

    def get_name_mappings_to_training(self):
        return self.answer


class Caching(Model):
    """Keeps its first answer, as FastDeploy does."""

    def __init__(self):
        self.infer_to_train_mapping, self._mappings_built = {}, False

    def get_name_mappings_to_training(self, trainer_degree=None):
        if not self._mappings_built:
            self._mappings_built = True
            self.infer_to_train_mapping["a"] = [f"degree.{trainer_degree}"]
        return self.infer_to_train_mapping


def test_a_mapping_of_tensors_gives_shapes_and_ties_but_no_training_names():
    shared = tensor(4)
    manifest = snapshot.capture({"z": shared, "b": shared, "c": tensor(4)})

    assert {key: item.same_as for key, item in manifest.parameters.items()} == {"b": None, "c": None, "z": "b"}
    assert manifest.parameters["c"][:3] == ((4,), "float32", None)
    assert manifest.holds == {"shapes", "ties"}


@pytest.mark.parametrize("enabled", [True, False])
def test_many_tensors_start_no_garbage_collection_and_the_collector_is_left_as_it_was(enabled):
    model = {f"layer.{index}": tensor(2, 3) for index in range(10_000)}
    snapshot.capture({"a": tensor(1)})  # for its imports
    gc.collect()
    (gc.enable if enabled else gc.disable)()
    try:
        before = gc.get_stats()[1:]
        snapshot.capture(model)
        assert gc.get_stats()[1:] == before  # the older generations, which are slow to search
        with pytest.raises(snapshot.SnapshotError):
            snapshot.capture({})
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_lists_keep_their_order_and_are_copied():
    model = Model({"a": ["e.2", "e.10", "e.1"]})
    manifest = snapshot.capture(model)
    model.answer["a"].clear()

    assert manifest.mapping == {"a": ("e.2", "e.10", "e.1")}


def test_a_degree_that_the_method_cannot_take_is_noted():
    assert "trainer_degree=2 had no effect" in snapshot.capture(Model({"a": "a"}), trainer_degree=2).provenance.notes[0]


def test_a_wrapper_whose_model_has_no_mapping_gives_an_empty_one():
    class Wrapper(Model):
        rollout_model = object()

        def get_name_mappings_to_training(self, trainer_degree=None):
            return (lambda: {})(trainer_degree)  # noqa: PIE807 - FastDeploy's fallback takes no argument

    manifest = snapshot.capture(Wrapper(None))

    assert manifest.mapping == {}
    assert "the mapping is empty" in manifest.provenance.notes[0]


def test_a_cached_mapping_is_seen_past_and_kept():
    model = Caching()
    cached = model.get_name_mappings_to_training(4)

    assert snapshot.capture(model).mapping["a"] == ("degree.4",)
    assert snapshot.capture(model, trainer_degree=2).mapping["a"] == ("degree.2",)
    assert model.get_name_mappings_to_training() is cached
    assert cached == {"a": ["degree.4"]}


def test_the_guard_refuses_a_model_that_would_hand_out_another_degrees_mapping():
    baseline = snapshot.capture(Caching(), trainer_degree=2)
    model = Caching()
    snapshot.assert_matches(model, baseline, trainer_degree=2)
    model.get_name_mappings_to_training(4)

    with pytest.raises(snapshot.SnapshotError, match="has cached a mapping other than that of trainer_degree=2"):
        snapshot.assert_matches(model, baseline, trainer_degree=2)


@pytest.mark.parametrize("place", ["infer_to_train_mapping", "another name", "its class", "a helper", "by degree"])
def test_a_mapping_that_grows_with_each_call_is_refused_and_not_made_to_grow(place):
    table = {"a": []}

    class Growing(Model):
        def get_name_mappings_to_training(self):
            table["a"] += ["e.0", "e.1"]
            return table

    model = Growing(None)
    kept = {"a helper": SimpleNamespace(table=table), "by degree": {None: table}}.get(place, table)
    setattr(Growing if place == "its class" else model, place, kept)
    baseline = snapshot.capture(Model({"a": ["e.0", "e.1"]}))

    with pytest.raises(snapshot.SnapshotError, match="the mapping is unstable"):
        snapshot.capture(model)
    with pytest.raises(snapshot.SnapshotError, match="the mapping is unstable"):
        snapshot.assert_matches(model, baseline)
    assert table == {"a": []}


def test_a_cache_of_another_name_stays_free_for_the_trainers_degree():
    class Keeping(Model):
        def get_name_mappings_to_training(self, trainer_degree=None):
            self.answer.setdefault("a", f"degree.{trainer_degree}")
            return self.answer

    model = Keeping({})

    assert snapshot.capture(model).mapping == {"a": "degree.None"}
    assert model.get_name_mappings_to_training(4) == {"a": "degree.4"}


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({}, {}, "the model is empty"),
        ([1], {}, "must have a state_dict"),
        ({1: tensor(1)}, {}, "keys must be text"),
        ({"a": "text"}, {}, "tensor 'a'"),
        (Model(None), {}, "must return a dict"),
        (Model({"a": ""}), {}, "malformed entry"),
        (Model({"a": ["b", 3]}), {}, "malformed entry"),
        (Model({"a": {"b", "c"}}), {}, "a set of names has no order"),
        (Model({"a": type("Names", (set,), {})("bc")}), {}, "a set of names has no order"),
        (Model({3: "a"}), {}, "malformed entry"),
        (Model({}), {"trainer_degree": 0}, "trainer_degree: Expected `int` >= 1"),
        (Model({}), {"group": "world"}, "must be a Paddle or torch process group"),
    ],
)
def test_bad_input_is_refused(model, options, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        snapshot.capture(model, **options)
