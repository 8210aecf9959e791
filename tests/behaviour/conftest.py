"""These tests run on the local cluster, on Kubernetes and over SSH.

A module that uses `tpu` shares one live job, and uses no other.
"""

import pytest

from tests.places import HOST, SHARDED, ipython, kubernetes_place, local_place, ssh_place


@pytest.fixture(scope="module")
def workdir(shared_place, tmp_path_factory):
    """One for each back end, or a later one would get the files of an earlier one's tests."""
    return tmp_path_factory.mktemp("workdir")


@pytest.fixture(params=["local", "kube", "ssh"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["local", "kube", "ssh"])
def shared_place(request, tmp_path_factory):
    make, needs = {
        "local": (local_place, "tmp_path_factory"),
        "kube": (kubernetes_place, "testbed"),
        "ssh": (ssh_place, "yard"),
    }[request.param]
    with make(request.getfixturevalue(needs)) as place:
        yield place


@pytest.fixture(scope="module")
def tpu(shared_place, workdir):
    pip = ["grain", "tqdm"] if shared_place.yard else []  # which the bare machine lacks
    tpu = shared_place.slice(workdir=workdir, pip=pip, env={"A_TOKEN": "hush $(HOME)"})
    tpu.run(HOST + SHARDED, setup="basics")
    return tpu


@pytest.fixture
def shell(tpu):
    with ipython() as shell:
        shell.user_ns["tpu"] = tpu
        yield shell
