"""What is the same on the local cluster and on Kubernetes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import requests

import tpu_nb
from tests.places import eventually
from tests.serving import engine
from tests.serving.conftest import free_port, pieces
from tpu_nb._backends.local.services import _launcher
from tpu_nb.errors import TpuError


@pytest.fixture(params=["local", "kube"])
def place(request):
    return request.getfixturevalue(request.param)


def get(service, path="/"):
    return requests.get(service.url + path, timeout=60)


def leftovers(place):
    if not place.testbed:
        return place.leftovers()
    kinds = "all,secrets,configmaps,roles,rolebindings"
    return place.kubectl("get", kinds, "-o", "name", "-l", "app.kubernetes.io/managed-by=tpu-nb").split() + [
        it for it in place.leftovers() if it.startswith("pod/")
    ]


def test_a_replica_ends_whichever_thread_gets_the_signal(local, project):
    port = free_port()
    service = local.slice("v5e-4", workdir=project, env={"KEY": ""}).serve(["python", "server.py", port], port=port)
    try:
        service.wait(timeout=120)
        launcher = _launcher(service._services._folder(service.name))
        os.kill(launcher.threads()[-1].id, signal.SIGTERM)  # Linux then prefers that thread
        eventually(lambda: service.status != "ready")
    finally:
        service.delete()


def test_a_command_is_served_found_updated_paused_and_deleted(place, project, monkeypatch):
    port = free_port()
    tpu = place.slice("v5e-4", workdir=project, init_jax=False, env={"KEY": "hush"})

    def serve():
        service = tpu.serve(["python", "server.py", port], args=["$(KEY)", "$$"], port=port, name="My server")
        service.wait(timeout=120)
        return service

    first = get(service := serve()).text
    assert first.startswith("one ['$(KEY)', '$$'] hush") and service.url.count("/") == 2
    assert get(serve()).text == first
    (project / "words.py").write_text("WORD = 'two'")
    assert serve().url == service.url and get(service).text.startswith("two")
    assert "listening" in [line.text for line in service.logs()]
    shown = service._repr_mimebundle_()["text/plain"]
    assert (
        "My server is ready" in shown and " ms" in shown and "hush" not in shown and "My server" in str(place.cluster)
    )

    other = place.kernel("import requests; print(requests.get(cluster.service('my  SERVER').url).text)")
    assert other.communicate()[0].startswith("two")
    service.scale(0)
    assert service.status == "paused" and "scale(1) starts it again" in get(service).json()["error"]["message"]
    eventually(lambda: not place.running())
    service.scale(1)
    service.wait(timeout=120)
    assert get(service).text.startswith("two")

    for name, value in {**place.variables, "TPU_NB_CLUSTER": place.target}.items():
        monkeypatch.setenv(name, value)
    terminal = [sys.executable, "-m", "tpu_nb"]
    [listed] = json.loads(subprocess.check_output([*terminal, "services", "--json"]))
    assert (listed["name"], listed["status"], listed["replicas"]) == ("My server", "ready", 1)
    subprocess.run([*terminal, "delete", "my server"], check=True)
    assert service.status == "deleted" and get(service).status_code == 503 and place.cluster.services() == []
    eventually(lambda: not leftovers(place))


def test_a_command_that_fails_says_how_and_can_be_mended(place, project):
    port = free_port()
    tpu = place.slice("v5e-4", workdir=project, init_jax=False)
    (project / "words.py").write_text("1 / 0")
    service = tpu.serve(["python", "server.py", port], port=port)
    with pytest.raises(TpuError, match=r"(?s)has failed.*code 1.*words.py.*ZeroDivisionError"):
        service.wait(timeout=120)
    assert service.status == "failed" and service.name == f"server-{port}"
    (project / "words.py").write_text("WORD = 'mended'")
    tpu.serve(["python", "server.py", port], port=port).wait(timeout=120)
    assert get(service).text.startswith("mended")


@pytest.mark.slow
def test_requests_keep_it_up_and_looking_does_not(place, project):
    port = free_port()
    tpu = place.slice("v5e-4", workdir=project, init_jax=False, idle_timeout=8)
    service = tpu.serve(["python", "server.py", port], port=port, replicas=2)
    service.wait(timeout=120)
    for _ in range(24):
        assert get(service).ok
        time.sleep(0.5)
    eventually(
        lambda: get(service, "/health") is not None and service._repr_mimebundle_() and service.status == "paused"
    )
    with pytest.raises(TpuError, match=r"paused itself, since it had no request for 8"):
        service.wait()
    eventually(lambda: not place.running())


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_openai_client_streams_from_a_real_model(place):
    tpu = place.slice("v5e-4", init_jax=False, env=engine.variables(place))
    command, model = engine.command() if place.testbed else (engine.MODEL, engine.MODEL)
    service = tpu.serve(command, port=8000 if place.testbed else None)
    service.wait()
    reply = list(pieces(service, "What is the capital of France?", model, temperature=0, max_tokens=20))
    assert "Paris" in "".join(reply) and len(reply) > 3


@pytest.mark.slow
def test_the_local_cluster_serves_a_bucket_under_its_url_and_says_what_is_missing(local):
    with pytest.raises(TpuError, match=r'lacks transformers.*pip install "tpu_nb\[serve\]"'):
        local.slice("v5e-4").serve(engine.MODEL)
    tpu = local.slice("v5e-4", env=engine.variables())
    with pytest.raises(TpuError, match=r"has no config\.json"):
        tpu.serve("gs://runs/tuned")
    (local.home / "volumes/gs/runs").mkdir(parents=True)
    (local.home / "volumes/gs/runs/tuned").symlink_to(engine.prefix() / "model")
    tpu.serve("gs://runs/tuned").wait()
    assert "Paris" in "".join(tpu_nb.connect("local").service("tuned")._ask("What is the capital of France?"))


@pytest.mark.slow
def test_a_paused_service_is_not_answered_by_whatever_has_taken_its_port(local, project):
    port, tpu = free_port(), local.slice("v5e-4", workdir=project, init_jax=False)
    (paused := tpu.serve(["server.py", port], port=port, name="first")).scale(0)
    tpu.serve(["server.py", port], port=port, name="second").wait()
    with pytest.raises(TpuError, match=f"Port {port} is in use"):
        paused.scale(1)
    with pytest.raises(TpuError, match="That is a service"):
        local.cluster.job("second")
    wrong = tpu.serve(["server.py", free_port()], port=(other := free_port()))
    eventually(lambda: f"listen on port {other}. It last said: listening" in wrong._repr_mimebundle_()["text/plain"])
