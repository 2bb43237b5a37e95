"""Laws that hold for any two manifests."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

import snapshot
from snapshot.core.manifest import Parameter, View
from support import manifest_of

MIRRORED = {"added": "removed", "removed": "added", "merged": "split", "split": "merged"}
FIELDS = {"reshaped": "shape", "retyped": "dtype", "resharded": "placement", "revalued": "digest"}

# Few words, so that the two sides often share keys, training names and rewrites.
keys = st.builds(
    "{}layers.{}.{}.{}".format,
    st.sampled_from(["", "model."]),
    st.integers(0, 1),
    st.sampled_from(["q_proj", "k_proj", "v_proj", "qkv_proj", "gate", "mlp.gate", "mlp_gate"]),
    st.sampled_from(["weight", "weight_scale", "bias"]),
)
names = st.sampled_from([None, "itself", "itself", "t.0", "t.1", "t.2", ("t.0", "t.1"), ("t.1", "t.0"), ("t.2",)])
parameters = st.builds(
    Parameter,
    shape=st.sampled_from([(2,), (2,), (6,)]),
    dtype=st.sampled_from(["int8", "int8", "float32"]),
    placement=st.sampled_from(["replicated", "split:0"]),
    global_shape=st.none(),
    same_as=st.none(),
    digest=st.sampled_from(["a" * 32, "b" * 32]),
)


@st.composite
def views(draw):
    entries = draw(st.dictionaries(keys, st.tuples(parameters | parameters | st.none(), names), max_size=14))
    tensors = {key: parameter for key, (parameter, _) in entries.items() if parameter}
    tensors["anchor"] = Parameter((1,), "int8", "replicated", digest="a" * 32)
    for key in draw(st.sets(st.sampled_from(sorted(tensors)), max_size=2)) - {"anchor"}:
        tensors[key] = tensors[key]._replace(same_as="anchor")
    return View(tensors, {key: key if name == "itself" else name for key, (_, name) in entries.items() if name})


def manifest(*ranks):
    return manifest_of(*ranks, holds=("shapes", "mapping", "ties", "digests"))


manifests = st.lists(views(), min_size=1, max_size=2).map(lambda ranks: manifest(*ranks))


def outline(report, mirrored=False):
    def impact(change):  # an alias may come, but a sender may still use one that goes
        return "breaking" if "alias" in change.reason else change.impact

    if mirrored:
        return Counter((MIRRORED.get(c.kind, c.kind), impact(c), c.new_keys, c.old_keys) for c in report.changes)
    return Counter((c.kind, impact(c), c.old_keys, c.new_keys) for c in report.changes)


def applied(changes, old, new):
    """Only an entry that the changes call new is taken from `new`; the rest is `old` with the changes' values."""
    tensors, mapping = dict(old.parameters), dict(old.mapping)
    moves = [change for change in changes if change.kind in ("renamed", "merged", "split", "removed")]
    for change in moves:
        for key in change.old_keys:
            tensors.pop(key, None)
            if "mapping stays" not in change.detail:
                mapping.pop(key, None)
    for change in changes:
        if change.kind in ("renamed", "merged", "split", "added"):
            source = old if change.kind == "renamed" else new
            for key in change.new_keys:
                origin = change.old_keys[0] if change.kind == "renamed" else key
                if origin in source.parameters:
                    tensors[key] = source.parameters[origin]
                if origin in source.mapping and "mapping was there" not in change.detail:
                    mapping[key] = source.mapping[origin]
    for change in changes:
        if change.kind in FIELDS:
            tensors[change.new_keys[0]] = tensors[change.new_keys[0]]._replace(**{FIELDS[change.kind]: change.new})
        elif change.kind in ("remapped", "reordered"):
            mapping[change.new_keys[0]] = change.new
    return View(tensors, {key: value for key, value in mapping.items() if value is not None})


def without_ties(view):
    return View({key: value._replace(same_as=None) for key, value in view.parameters.items()}, view.mapping)


@given(views(), views())
def test_the_changes_turn_the_old_manifest_into_the_new(old, new):
    report = snapshot.diff(manifest(old), manifest(new))
    assert without_ties(applied(report.changes, old, new)) == without_ties(new)


@given(st.lists(st.tuples(views(), views()), min_size=1, max_size=2), st.booleans())
def test_only_equal_manifests_pass(pairs, same_first_rank):
    old, new = map(list, zip(*pairs, strict=True))
    if same_first_rank:
        new[0] = old[0]
    assert snapshot.diff(manifest(*old), manifest(*new)).ok == (old == new)


@given(manifests)
def test_a_manifest_has_no_change_against_itself(one):
    assert snapshot.diff(one, one).changes == []


@given(manifests, manifests)
def test_reversing_the_arguments_mirrors_the_result(old, new):
    assert outline(snapshot.diff(old, new)) == outline(snapshot.diff(new, old), mirrored=True)


@given(views(), views(), st.randoms())
def test_input_order_does_not_matter(old, new, random):
    def shuffled(view):
        return manifest(View(*(dict(random.sample(list(table.items()), len(table))) for table in view[:2])))

    first, second = snapshot.diff(manifest(old), manifest(new)), snapshot.diff(shuffled(old), shuffled(new))
    assert first.changes == second.changes
    assert str(first) == str(second)
