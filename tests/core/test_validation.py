from typing import Annotated, Literal

import msgspec
import pytest

from snapshot import SnapshotError
from snapshot.core.validation import Text, checked


class Part(msgspec.Struct, forbid_unknown_fields=True):
    size: Annotated[int, msgspec.Meta(ge=1)]
    mode: Literal["rows", "columns"] | None = None
    tags: tuple[str, ...] | None = ()


def test_data_that_fits_is_converted():
    assert checked({"a": {"size": 2, "tags": ["x"]}}, dict[str, Part], "f") == {"a": Part(2, None, ("x",))}


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"size": 1, "mood": 1}, ": Object contains unknown field `mood`; the known fields are size, mode, tags"),
        ({}, ": Object missing required field `size`"),
        ({"size": "2"}, ".size: Expected `int`, got `str` (the value is '2')"),
        ({"size": True}, ".size: Expected `int`, got `bool` (the value is True)"),
        ({"size": 0}, ".size: Expected `int` >= 1 (the value is 0)"),
        ({"size": 1, "mode": "row"}, ".mode: must be one of 'rows', 'columns', not 'row'"),
        ({"size": 1, "tags": ["x", None]}, ".tags[1]: Expected `str`, got `null` (the value is None)"),
        ({"size": 1, "tags": "x"}, ".tags: Expected `array | null`, got `str` (the value is 'x')"),
        ([[]], ": Expected `object`, got `array` (the value is [[]])"),
    ],
)
def test_an_error_names_the_place_and_the_cause(part, message):
    with pytest.raises(SnapshotError) as raised:
        checked({"good": {"size": 1}, "bad": part}, dict[str, Part], "parts.json")
    assert str(raised.value) == "parts.json: ['bad']" + message


@pytest.mark.parametrize("kind", [Text, Text | None])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_blank_text_is_refused(kind, blank):
    assert checked({"reason": " a "}, dict[str, kind], "f") == {"reason": " a "}
    with pytest.raises(SnapshotError, match=r"\['reason'\]: is required, as text that is not empty"):
        checked({"reason": blank}, dict[str, kind], "f")
