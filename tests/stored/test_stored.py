"""What earlier releases stored must open for good. Each numbered folder has one format's files, and never changes."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import tpu_nb
from tests.notebooks import outputs_of, text_of
from tpu_nb._backends.kubernetes import KubernetesBackend
from tpu_nb._keeper import idle
from tpu_nb._model.records import LogScope
from tpu_nb.errors import RemoteError

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))
RERUNS = sorted(Path(__file__).parent.glob("reruns/[0-9]*"))
MACHINES = sorted(Path(__file__).parent.glob("machines/[0-9]*"))
SERVICES = sorted(Path(__file__).parent.glob("services/[0-9]*"))
SWEEPS = sorted(Path(__file__).parent.glob("sweeps/[0-9]*"))


class StandInApi(SimpleNamespace):
    """Serves objects that a real API server gave, for a job whose pods have gone."""

    namespace = "default"

    def path(self, plural, api_version="v1"):
        return plural

    def find(self, path):
        return self.objects.get(path.rpartition(f"/{self.namespace}/")[2])

    def items(self, path, **query):
        return [item for name, item in self.objects.items() if name.startswith(f"{path}/")]


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request):
    return request.param


@pytest.fixture(params=["local", "kubernetes"])
def cluster(request, stored, tmp_path, monkeypatch):
    if request.param == "local":
        monkeypatch.setenv("TPU_NB_HOME", str(shutil.copytree(stored / "local", tmp_path / "home")))
        return tpu_nb.connect("local")
    items = [item for file in (stored / "kubernetes").iterdir() for item in json.loads(file.read_text())]
    api = StandInApi(objects={f"{item['kind'].lower()}s/{item['metadata']['name']}": item for item in items})
    return tpu_nb.Cluster(KubernetesBackend("kube://", api, LogScope("default")))


def test_jobs_open_whole(cluster):
    assert [(job.name, job.status) for job in cluster.jobs()] == [("Run 1", "succeeded"), ("broken", "failed")]
    job = cluster.job("run 1")
    assert job.result()["weights"]["w"].tolist() == [0, 1, 2]
    assert sorted((line.host, line.stream, line.text) for line in job.logs()) == [
        (n, "stdout", "héllo") for n in range(4)
    ]
    assert [phase.name for phase in job.history()] == ["pending", "starting", "running", "succeeded"]
    assert [(metric.name, metric.step, metric.value) for metric in job.metrics()] == [("loss", 1, 0.5)]
    assert job.usage().chip_hours > 0 and 0 < job.usage().goodput < 1
    with pytest.raises(RemoteError, match=r"(?s)ZeroDivisionError.*line 1"):
        cluster.job("broken").wait()


@pytest.mark.parametrize("stored", RERUNS, ids=lambda path: path.name)
def test_each_run_of_a_name_has_its_result_notebook_and_files(cluster, tmp_path):
    runs = cluster.jobs()
    assert [(run.name, run.result()) for run in runs] == [("again", {"score": 1}), ("again", {"score": 2})]
    for number, run in enumerate(runs, 1):
        assert run.download("out.txt", tmp_path / f"{number}.txt").read_text() == str(number)
        assert f"run {number}\n" in text_of(outputs_of(run.notebook(tmp_path / f"{number}.ipynb")))


@pytest.mark.parametrize("stored", SWEEPS, ids=lambda path: path.name)
def test_a_sweep_opens_whole(cluster):
    sweep = cluster.sweep("rates")
    assert sweep.results() == [
        {"rate": 0, "status": "failed"},
        {"rate": 2, "score": 0.5, "status": "succeeded"},
        {"rate": 4, "status": "cancelled"},
    ]
    failed, succeeded, _ = sweep.jobs
    assert [(it.run, it.name, it.value) for it in succeeded.metrics()] == [("warm-up", "loss", 2), (None, "loss", 0.5)]
    assert [line.text for line in succeeded.logs(host=0)] == ["rate 2"] and succeeded.usage().cost > 0
    assert "ZeroDivisionError" in str(sweep) and failed.usage().seconds["starting"] > 0


@pytest.mark.parametrize("stored", SERVICES, ids=lambda path: path.name)
def test_a_paused_service_opens_whole(cluster):
    [service] = cluster.services()
    assert (service.name, service.status, cluster.service("chat BOT").name) == ("Chat bot", "paused", "Chat bot")
    assert all(word in str(cluster.services()) for word in ("v5e-4", "user@notebook"))


@pytest.mark.core_on_machines
@pytest.mark.parametrize("stored", MACHINES, ids=lambda path: path.name)
def test_a_job_on_machines_opens_whole(ssh, yard, stored):
    home = yard.machines[0].home_of("researcher") / ".tpu_nb"
    shutil.copytree(stored / "jobs", home / "machine/jobs", dirs_exist_ok=True)
    for path in (home, *home.rglob("*")):
        os.chown(path, home.parent.stat().st_uid, home.parent.stat().st_gid, follow_symlinks=False)
    job = tpu_nb.connect(yard.target(0, 1)).job("night")
    assert (job.status, job.result()) == ("succeeded", {"score": 3})
    assert sorted((line.host, line.text) for line in job.logs()) == [(0, "héllo"), (1, "héllo")]


@pytest.mark.parametrize("stored", MACHINES, ids=lambda path: path.name)
def test_a_tpu_vm_heeds_its_stored_settings(stored, monkeypatch):
    attributes, calls = (stored / "attributes.json").read_text(), []
    monkeypatch.setattr(idle, "metadata", lambda path: attributes if "recursive" in path else "0")
    monkeypatch.setattr(idle, "call", lambda *call: calls.append(call) or {"networkEndpoints": [{"ipAddress": "peer"}]})
    monkeypatch.setattr(idle, "_idle_at", lambda address: 1801)
    watch = idle.Watch()
    assert watch._delete_if_idle() > 1700 and not calls
    watch._used -= 1801
    watch._delete_if_idle()
    assert calls[-1][0] == "DELETE" and "/queuedResources/" in calls[-1][1]
