import gc
import os
import runpy
import signal
import tempfile
from pathlib import Path

import pytest

from tests.ranks import Ranks
from tests.warm import warm_python

STARTUP = Path(__file__).parent / "startup"


def pytest_configure():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
    # `nohup` and a shell's `&` ignore these, and so would the runs that tests send them to.
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(STARTUP)]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"ranks", "python"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection, and every search of the heap, walks all the libraries.


@pytest.fixture(scope="session")
def python():
    """The path of an interpreter that has already imported torch."""
    # Not under tmp_path, whose name can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, warm_python(Path(folder)) as interpreter:
        yield interpreter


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
    if item.get_closest_marker("torchscript"):
        import torch

        if not hasattr(torch.jit, "script"):
            pytest.skip("torch 2.16 has removed TorchScript")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
