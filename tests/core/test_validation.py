from typing import Annotated, Literal

import msgspec
import pytest

from snapshot import SnapshotError
from snapshot.core.validation import checked


class Part(msgspec.Struct, forbid_unknown_fields=True):
    size: Annotated[int, msgspec.Meta(ge=1)]
    mode: Literal["rows", "columns"] | None = None
    tags: tuple[str, ...] | None = ()


def test_data_that_fits_is_converted():
    assert checked({"a": {"size": 2, "tags": ["x"]}}, dict[str, Part], "f") == {"a": Part(2, None, ("x",))}


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"size": 1, "mood": 1}, ": unknown field 'mood'; the known ones are size, mode, tags"),
        ({}, ": the field 'size' is missing"),
        ({"size": "2"}, ".size: must be a whole number, not '2'"),
        ({"size": True}, ".size: must be a whole number, not true"),
        ({"size": 0}, ".size: must be a whole number of at least 1, not 0"),
        ({"size": 1, "mode": "row"}, ".mode: must be one of 'rows', 'columns', not 'row'"),
        ({"size": 1, "tags": ["x", None]}, ".tags[1]: must be a string, not null"),
        ({"size": 1, "tags": "x"}, ".tags: must be a list or null, not 'x'"),
        ([[]], ": must be a table, not a list"),
    ],
)
def test_an_error_names_the_place_and_the_cause(part, message):
    with pytest.raises(SnapshotError) as raised:
        checked({"good": {"size": 1}, "bad": part}, dict[str, Part], "parts.json")
    assert str(raised.value) == "parts.json: ['bad']" + message
