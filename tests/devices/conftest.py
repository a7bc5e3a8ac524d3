import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    """A pool of its own, since the simulated device cannot be taken away again."""
    pool = Ranks()
    pool(2, lambda: __import__("tests.devices.simulated") and None)
    yield pool
    pool.close()
