import os

import pytest

from tests.places import kubernetes_place, local_place, ssh_place
from tpu_nb._protocol.contract import Timeouts

pytest_plugins = ["tests.testbed.fixtures", "tests.machines.fixtures", "tests.tiers"]

# Left to itself, JAX looks for a TPU, and asks the metadata server about it.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.pop("TPU_NB_CLUSTER", None)


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, metavar="N", help="how many faults each campaign causes")
    parser.addoption("--schedules", type=int, metavar="N", help="how many scripted schedules to play")
    parser.addoption("--seed", type=int, default=0, help="of the campaigns, and of the first schedule")
    parser.addoption("--real-gke", metavar="TARGET", help="a real cluster to provision in, which costs money")


@pytest.fixture
def timeouts(monkeypatch):
    """Call it with some of the worker's `Timeouts`, to shorten them for the jobs that the test starts."""
    return lambda **seconds: monkeypatch.setattr("tpu_nb._model.spec.TIMEOUTS", Timeouts(**seconds))


@pytest.fixture
def local(tmp_path_factory):
    with local_place(tmp_path_factory) as place:
        yield place


@pytest.fixture
def kube(testbed):
    with kubernetes_place(testbed) as place:
        yield place


@pytest.fixture
def ssh(yard):
    with ssh_place(yard) as place:
        yield place


@pytest.fixture(params=["local", "kube"])
def place(request):
    """Each back end in turn."""
    return request.getfixturevalue(request.param)
