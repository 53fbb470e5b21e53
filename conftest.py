"""Set-up for the tests and the doctests."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from mlp_torch.cli import main

# The processes that tests start must find this checkout too, whether or not it is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported: the kernels then run on the CPU

# Property tests draw the same cases on every run. To search further: pytest --hypothesis-profile search
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "search", settings.get_profile("seeded"), derandomize=False, max_examples=2000, phases=["generate"]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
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
