"""The rows of the manual's table of trainers that need torch."""

import pytest
from project.test_trainer_table import assert_row_is_current

pytest.importorskip("torch")


@pytest.mark.parametrize(("library", "module"), [("transformers", "transformers"), ("megatron-core", "megatron")])
def test_the_row_is_current(library, module):
    pytest.importorskip(module)
    assert_row_is_current(library)
