"""Folded rows stand for exactly the keys that went in."""

import re

from hypothesis import given
from hypothesis import strategies as st

from snapshot.core.patterns import fold, split_indices
from snapshot.report.folding import key_rows


def choices(text):
    parts = text.split(",")
    runs = [[int(end) for end in part.split("..")] if re.fullmatch(r"[\d.]*\d", part) else part for part in parts]
    for place, run in enumerate(runs):
        if run == "...":
            first, second, last = runs[place - 2], runs[place - 1], runs[place + 1]
            for start in range(second[0] * 2 - first[0], last[0], second[0] - first[0]):
                yield from range(start, start + first[-1] - first[0] + 1)
        else:
            yield from [run] if isinstance(run, str) else range(run[0], run[-1] + 1)


def expand(pattern):
    braces = re.search(r"\{([^}]*)\}", pattern)
    if not braces:
        return [pattern]
    rests = expand(pattern[braces.end() :])
    return [f"{pattern[: braces.start()]}{choice}{rest}" for choice in choices(braces[1]) for rest in rests]


words = st.sampled_from(["q_proj", "k_proj", "proj", "norm", "up_gate_proj", "w"])
keys = st.builds("layers.{}.{}.{}".format, st.integers(0, 30), words | st.integers(0, 3), words)
strided = st.builds(
    lambda step, run: {f"e.{start + n}.w" for start in range(0, 40, step + run) for n in range(run)},
    st.integers(1, 9),
    st.integers(1, 3),
)


@given(st.sets(keys, max_size=80), strided)
def test_rows_expand_to_the_keys(scattered, regular):
    rows = key_rows(scattered | regular)
    assert sorted(key for row in rows for key in expand(row.text)) == sorted(scattered | regular)
    assert all(row.size == len(expand(row.text)) for row in rows)


def test_an_exception_stays_visible():
    names = [f"layers.{n}.experts.{e}.w" for n in range(1, 46) for e in range(8) if (n, e) != (7, 3)]
    assert [pattern.text for pattern in fold(names)] == [
        "layers.{1..6,8..45}.experts.{0..7}.w",
        "layers.7.experts.{0..2,4..7}.w",
    ]


@given(st.text("01a.\n", max_size=12))
def test_an_index_is_a_whole_segment_that_int_gives_back(name):
    expected = [int(part) for part in name.split(".") if part.isdigit() and str(int(part)) == part]
    assert list(split_indices(name)[1]) == expected
