import pytest
from rules.values.tiny_models import tiny_model


@pytest.fixture
def glm(tmp_path_factory):
    return tiny_model(tmp_path_factory, "glm")
