import pytest
from rules.values.tiny_models import tiny_model


@pytest.fixture
def glm(tmp_path_factory):
    """12 experts and 4 KV heads."""
    return tiny_model(tmp_path_factory, "glm")


@pytest.fixture
def qwen2(tmp_path_factory):
    """Dense, with 2 KV heads."""
    return tiny_model(tmp_path_factory, "qwen2")
