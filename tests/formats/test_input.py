"""Files as people really save them, and files that are broken."""

import contextlib
import hashlib
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snapshot
from snapshot.core.manifest import Recipe
from snapshot.core.patterns import count_ids, parse_ids
from snapshot.formats.manifest_reader import from_json
from snapshot.formats.upstream_text import from_text
from support import edited_example, example, manifest_of, run, view

TEXT = "a.weight\na.weight:t.weight\nstack\nstack:['e.0.w', 'e.1.w']\n"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def manifest_text(tmp_path):
    manifest_of(view({"a": [1], "stack": [2]}, {"a": "t", "stack": ("e.0.w", "e.1.w")})).save(tmp_path / "clean.json")
    return (tmp_path / "clean.json").read_text()


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_reads_like_the_clean_one(tmp_path, save):
    (tmp_path / "b.txt").write_bytes(save(TEXT))
    assert snapshot.load(tmp_path / "b.txt").mapping == {"a.weight": "t.weight", "stack": ("e.0.w", "e.1.w")}
    (tmp_path / "m.json").write_bytes(save(manifest_text(tmp_path)))
    assert snapshot.load(tmp_path / "m.json") == snapshot.load(tmp_path / "clean.json")
    (tmp_path / "config.json").write_bytes(save((example("qwen3-8b") / "config.json").read_text()))
    assert snapshot.capture_path(tmp_path, "predict") == snapshot.capture_path(example("qwen3-8b"), "predict")


def test_unsorted_lines_and_double_quotes():
    untidy = "\n".join(reversed(TEXT.replace("'", '"').splitlines())) + "\n"
    assert from_text(untidy, Path("b.txt")) == from_text(TEXT, Path("b.txt"))


def test_a_table_of_md5s_is_a_source(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"loss": "D41D8CD98F00B204E9800998ECF8427F"}))
    assert snapshot.load(tmp_path / "t.json").parameters["loss"].digest == "d41d8cd98f00b204e9800998ecf8427f"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a:b\n", "empty"),
        (TEXT[:-8], "line 4: the list is not closed"),
        ("a.weight\na.weight:a.wei", "line 2: the file is cut off"),
        (f"a\n<<<<<<< HEAD\n{TEXT}=======\n>>>>>>> other\n", "line 2: a merge-conflict marker"),
        (f"{TEXT}a.weight:other\n", "line 5: duplicate key 'a.weight'"),
        ("a\na:[__import__('os').getcwd()]\n", "line 2: expected a quoted name"),
        ("Traceback (most recent call last):\n", "line 1"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_broken_text_baseline_is_exit_2_with_file_place_and_cause(tmp_path, text, cause):
    (tmp_path / "b.txt").write_text(text)
    result = run("diff", "b.txt", "b.txt", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "b.txt" in result.stderr
    assert cause in result.stderr
    assert "a bug" not in result.stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-30], "cut off"),
        (lambda text: f"```json\n{text}```\n", "line 1, .* found '```json"),
        (lambda text: f"// from CI\n{text}", "line 1, .* found '// from CI"),
        (lambda text: text.replace("}\n  ]", "},\n  ]"), r"line \d+, column \d+: .* not JSON"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 3'), "newer than this release"),
        (lambda text: text.replace('"key": "stack"', '"key": "a"'), "duplicate key"),
        (lambda text: text.replace('    {"key": "a"', '=======\n    {"key": "a"'), "merge-conflict marker"),
        (lambda text: text.replace("0..1", "0..999999999999"), "past the limit"),
        (lambda text: text.replace("[1]", '["1"]'), r"entry 'a': shape\[0\]: Expected `int`"),
        (lambda text: text.replace('"ranks": 1', '"ranks": 1000000000'), "limits"),
        (lambda text: text.replace('"predicted": false', '"predicted": true'), "contradicts"),
        (lambda text: json.dumps(json.loads(text) | {"entries": []}), "empty"),
    ],
)
def test_a_broken_manifest_names_the_cause(tmp_path, damage, cause):
    (tmp_path / "m.json").write_text(damage(manifest_text(tmp_path)))
    with pytest.raises(snapshot.SnapshotError, match=rf"m\.json.*{cause}"):
        snapshot.load(tmp_path / "m.json")


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "b.txt").open("wb") as file:
        file.truncate((1 << 30) + 1)
    with pytest.raises(snapshot.SnapshotError, match="limit of 1 GiB"):
        snapshot.load(tmp_path / "b.txt")


@given(st.lists(st.sampled_from([*"ab.:,[]'\" \n\\\0", "\n", "['a']", "a\n", "a:"])).map("".join))
def test_any_text_is_read_or_refused_and_what_is_read_is_in_the_text(text):
    with contextlib.suppress(snapshot.SnapshotError):
        lines = {line.strip() for line in text.split("\n")}
        assert from_text(text, Path("b.txt")).parameters.keys() == {line for line in lines if line and ":" not in line}


@given(st.lists(st.sampled_from([*"0129,", "..", " x", " +", "-", " ", "\u0663"]), max_size=9).map("".join))
def test_any_range_is_refused_or_counted_rightly(text):
    with contextlib.suppress(ValueError):
        count = count_ids(text)
        assert count > 10_000 or len(parse_ids(text)) == count


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["a", "0", "0..1", "split:0", 1.0]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["key", "config"]), inner),
    max_leaves=4,
)


@given(st.data(), json_values)
def test_a_manifest_with_any_one_wrong_field_is_refused_or_usable(tmp_path, data, value):
    document = json.loads(manifest_text(tmp_path))
    table = data.draw(st.sampled_from([document, document["provenance"], *document["entries"]]))
    table[data.draw(st.sampled_from([*table, "ranks", "tensor", "same_as", "placement", "recipe"]))] = value
    with contextlib.suppress(snapshot.SnapshotError):
        manifest = from_json(document, Path("m.json"))
        manifest.save(tmp_path / "again.json")
        assert snapshot.load(tmp_path / "again.json") == manifest


def test_a_long_baseline_that_is_cut_inside_a_name_is_refused():
    lines = [f"layers.{n}.self_attn.weight{tail}" for n in range(8) for tail in ("", f":t.{n}.attention.weight")]
    whole = "\n".join(lines)
    assert len(from_text(whole, Path("b.txt")).mapping) == 8
    start = whole.rindex("layers.7", 0, whole.rindex("\n"))
    for end in range(start + 1, len(whole)):
        if not whole[:end].endswith(("weight", "\n")):
            with pytest.raises(snapshot.SnapshotError, match="cut off"):
                from_text(whole[:end], Path("b.txt"))


LOSS, GRADIENT = (hashlib.md5(np.float32(value).tobytes()).hexdigest() for value in (1, 2))
PYTHON_TABLE = f"{{\n    'loss': '{LOSS}',  # step 1\n    'grad': \"{GRADIENT}\",\n}}\n"


@pytest.mark.parametrize("name", ["t.py", "t.json", "t.txt"])
@pytest.mark.parametrize(
    "text",
    [
        PYTHON_TABLE,
        repr({"loss": LOSS, "grad": GRADIENT}),
        f'"""Of run 7."""\n# on one card\nEXPECTED: dict[str, str] = {PYTHON_TABLE}',
        f"self.expected = {PYTHON_TABLE}".replace("\n", "\n    ").join(["    ", ""]),
    ],
    ids=["commented", "printed", "module", "indented"],
)
def test_a_table_of_md5s_as_a_python_literal(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    parameters = snapshot.load(tmp_path / name).parameters
    assert {key: parameter.digest for key, parameter in parameters.items()} == {"loss": LOSS, "grad": GRADIENT}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PYTHON_TABLE[:-8], "cut off"),
        (PYTHON_TABLE.replace("grad", "loss"), "line 3: duplicate key 'loss'"),
        (f"a = {PYTHON_TABLE}b = {PYTHON_TABLE}", "line 5: .* one dict"),
        (f"a = {PYTHON_TABLE}a['loss'] = ''", "line 5: .* one dict"),
        (PYTHON_TABLE.replace("'loss'", "open('made', 'w')"), "line 2: .* nothing is evaluated"),
        (PYTHON_TABLE.replace("'loss'", "7"), "must be text"),
    ],
)
def test_a_python_table_that_is_unclear_is_refused(tmp_path, text, cause):
    (tmp_path / "t.py").write_text(text)
    with pytest.raises(snapshot.SnapshotError, match=cause):
        snapshot.load(tmp_path / "t.py")


def test_a_dict_of_md5s_is_a_baseline():
    snapshot.assert_matches({"loss": np.float32(1)}, {"loss": LOSS})
    with pytest.raises(AssertionError, match="revalued"):
        snapshot.assert_matches({"loss": np.float32(2)}, {"loss": LOSS})
    assert not snapshot.diff({"loss": LOSS}, {"loss": GRADIENT}).ok


def test_a_small_file_takes_little_memory(tmp_path):
    (tmp_path / "b.txt").write_text(TEXT)
    snapshot.load(tmp_path / "b.txt")  # so that imports do not count
    tracemalloc.start()
    snapshot.load(tmp_path / "b.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_deeply_nested_config_is_refused(tmp_path):
    folder = edited_example("qwen3-8b", tmp_path, x=json.loads("[" * 600 + "]" * 600))
    with pytest.raises(snapshot.SnapshotError, match=r"config\.json: .*nested too deeply"):
        snapshot.capture_path(folder, "predict")


def test_a_config_with_nan_gives_strict_json_and_comes_back(tmp_path):
    recipe = Recipe({"limits": [-math.inf, math.inf], "x": math.nan}, {})
    manifest_of(view({"a": [1]}), recipe=recipe).save(path := tmp_path / "m.json")
    json.loads(text := path.read_text(), parse_constant=pytest.fail)
    assert str(snapshot.load(path).recipe.config) == "{'limits': [-inf, inf], 'x': nan}"
    older = json.loads(text)
    older["provenance"]["recipe"]["config"] = recipe.config  # bare NaN, as the first release wrote it
    path.write_text(json.dumps(older))
    assert str(snapshot.load(path).recipe.config) == "{'limits': [-inf, inf], 'x': nan}"


def test_a_tilde_is_the_home_folder_and_an_empty_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    manifest = manifest_of(view({"a": [1]}))
    manifest.save("~/m.json")
    (tmp_path / "home" / "s.toml").write_text('[tool.snapshot]\nbaselines_dir = "~/store"\n')
    snapshot.accept("g", "~/m.json", "first", baselines_dir="~/store")
    assert snapshot.load("g", baselines_dir="~/store") == manifest
    assert snapshot.diff("g", manifest, settings="~/s.toml").ok
    for call in (
        lambda: manifest.save(""),
        lambda: snapshot.accept("g", manifest, "first", baselines_dir=""),
        lambda: snapshot.diff(manifest, manifest, settings=""),
        lambda: snapshot.capture_path("", "predict"),
    ):
        with pytest.raises(snapshot.SnapshotError, match="is empty"):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
