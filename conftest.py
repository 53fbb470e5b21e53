"""Set-up for the tests and the doctests."""

import os
from importlib.util import find_spec

import pytest
import torch

from mlp_torch.cli import main
from tests.gpu.simulation.patches import NAME, simulated_gpus

# The processes that tests start must find this checkout too, whether or not it is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported: the kernels then run on the CPU

# Property tests draw the same cases on every run. To search further: pytest --hypothesis-profile search
if find_spec("hypothesis"):  # which `make gpu` does without
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.register_profile(
        "search", settings.get_profile("seeded"), derandomize=False, max_examples=2000, phases=["generate"]
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`make gpu` runs only the CUDA tests, and must work without the packages that only other tests import."""
    others = ("test_malformed.py", "test_export.py", "cli/test_clouds.py")
    return (config.getoption("markexpr") == "cuda" and any(map(collection_path.match, others))) or None


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="K/N", help="run only the Kth of N equal parts of the tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("--shard").split("/"))
    items[:] = items[part - 1 :: parts]


def pytest_itemcollected(item):
    if "gpu" in item.fixturenames:
        item.add_marker("cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu(request):
    """The machine's GPU, or else a simulated one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("simulated")


@pytest.fixture
def simulated():
    """Four simulated GPUs, for what cannot be arranged on a real one. Gives the simulated machine."""
    if torch.cuda.is_available():
        pytest.skip("the simulation runs only where there is no GPU")
    with simulated_gpus(4) as machine:
        torch.manual_seed(0)
        yield machine


@pytest.fixture(params=["cpu", *([pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else [])])
def device(request):
    if (
        request.param == "cuda"
        and request.node.get_closest_marker("not_simulated")
        and torch.cuda.get_device_name() == NAME
    ):
        pytest.skip("this needs a real GPU")
    return request.param


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(folder, capsys):
    """Runs a command line in an empty folder, checks its exit status and returns what it printed."""

    def run(line, status=0):
        try:
            found = main(line.split() if isinstance(line, str) else line)
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
