import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3, function, *args)` runs `function` on three processes and returns their results."""
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(params=["shared memory", "gloo"])
def transport(request, ranks):
    """Runs a test with `ranks` as on one host, and again as on several."""
    ranks.environment = {"SAMESTEP_SHARED_MEMORY": str(int(request.param != "gloo"))}
    yield request.param
    ranks.environment = {}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
