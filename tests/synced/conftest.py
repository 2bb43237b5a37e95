import copy

import pytest
from command_site import shared_site, site  # noqa: F401 - fixtures
from sync.tiny_moe import TinyMoe
from synced.threads import Ranks


@pytest.fixture(scope="session")
def _moe(tmp_path_factory):
    return TinyMoe(tmp_path_factory.mktemp("moe"))


@pytest.fixture
def moe(_moe):
    """With tensors of its own, which a test may change."""
    return copy.deepcopy(_moe)


@pytest.fixture
def ranks():
    return Ranks()
