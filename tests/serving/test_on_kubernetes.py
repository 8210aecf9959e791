"""With the real controllers, and the stand-in for vLLM."""

import contextlib
import json
import shutil
import threading
from pathlib import Path

import openai
import pytest
import requests

import tpu_nb
from tests.places import ROOT, eventually, in_background
from tests.serving.conftest import pieces, regroup, reply, with_stand_in
from tests.serving.test_any_cluster import leftovers
from tests.testbed import crds, install
from tests.testbed.util import run
from tpu_nb._manifests import rights, vllm
from tpu_nb.errors import SliceUnavailable, TpuError, WaitTimeout


def ready(service):
    return sorted(it.name for it in service._now().replicas if it.is_ready)


def test_a_model_comes_up_in_stages_and_streams_unbuffered(kube, capsys):
    weights = kube.testbed.bucket("models") / "tuned"
    weights.mkdir()
    service = with_stand_in(kube, env={"HF_TOKEN": "hush"}).serve("gs://models/tuned", args=["--max-model-len", 64])
    assert "also once this notebook has ended. It pauses after 30" in capsys.readouterr().err

    def stage():
        with pytest.raises(WaitTimeout) as waiting:
            service.wait(timeout=1)
        return str(waiting.value)

    eventually(lambda: "Compiling" in stage())
    (weights / "config.json").touch()
    service.wait(timeout=120)
    words = reply(service)
    assert "--tensor-parallel-size=4 --served-model-name=gs://models/tuned" in words and "len 64 hush" in words
    assert "hush" not in kube.kubectl("get", "all,configmaps", "-o", "yaml")
    endless = pieces(service, "600")
    assert next(endless) == ready(service)[0]
    in_background(reply, service)
    eventually(lambda: service._repr_mimebundle_()["text/plain"].splitlines()[2].split()[6:8] == ["1", "2"])
    endless.close()
    assert "service tuned" in str(tpu_nb.connect("kube://", kubeconfig=kube.testbed.kubeconfig).slices())


@pytest.mark.parametrize(
    ("model", "args", "cure"),
    [
        ("org/gated", [], r'gated.*env=\{"HF_TOKEN"'),
        ("org/heads", [], r'args=\["--tensor-parallel-size=2", "--data-parallel-size=2"\]'),
        ("org/fine", ["--max-len=1"], r"(?s)A flag is wrong.*unrecognized arguments: --max-len=1"),
    ],
)
def test_a_failure_is_told_with_its_cure(kube, model, args, cure):
    with pytest.raises(TpuError, match=cure):
        with_stand_in(kube).serve(model, args=args).wait(timeout=120)


def test_other_weights_never_pass_for_those_that_are_served(kube, capsys):
    kube.testbed.bucket("models")
    tpu = with_stand_in(kube, storage="gs://models", init_jax=False)

    def train():
        (job := tpu.submit("from tpu_nb import host; (host.storage / 'config.json').touch()", name="tune")).wait()
        return job

    job = train()
    (service := tpu.serve(job)).wait(timeout=120)
    first = ready(service)
    tpu.serve(job).wait(timeout=120)
    assert ready(service) == first and "goes on with the weights that it has loaded" in capsys.readouterr().err
    tpu.serve(train()).wait(timeout=120)
    assert ready(service) != first
    with pytest.raises(TpuError, match="has a service 'tune', which serves gs://models/tune"):
        tpu.serve("org/tune")


def test_what_the_cluster_or_the_account_lacks(kube, capsys):
    lacking = {it.name for it in kube.cluster.check() if it.ok is False and "serve" in it.needed_for}
    assert lacking == {"LeaderWorkerSet", "Managed Prometheus", "Custom Metrics Adapter"}
    with pytest.raises(SliceUnavailable, match=r'cluster.install\("lws"\)'):
        with_stand_in(kube, "v5e-8").serve("org/model")
    kube.kubectl("create", "service", "clusterip", "model--serve", "--tcp=80")
    with pytest.raises(TpuError, match="is not tpu_nb's"):
        with_stand_in(kube).serve("org/model")
    assert not leftovers(kube)
    with_stand_in(kube).serve("org/other", replicas=(1, 2))
    assert "will not scale by itself" in capsys.readouterr().err
    released = tpu_nb.connect("kube://", kubeconfig=kube.testbed.user_kubeconfig(kube.namespace, rights.IN_NAMESPACE))
    assert "refused" not in str(released)


def test_a_killed_replica_costs_only_the_requests_that_it_had(kube):
    service = with_stand_in(kube).serve("org/model", replicas=2)
    eventually(lambda: len(ready(service)) == 2)
    assert {reply(service).split()[0] for _ in range(8)} == set(ready(service))
    victim = next(doomed := pieces(service, "600"))
    kube.kubectl("exec", victim, "--", "sh", "-c", "kill -9 $(cat /proc/1/task/1/children)")
    with pytest.raises(Exception, match=r"closed|onnection"):
        list(doomed)
    assert all(reply(service).endswith(" hi") for _ in range(40))
    kube.kubectl("delete", "pod", victim, "--wait=false")
    assert all(reply(service).endswith(" hi") for _ in range(40))


def test_an_update_rolls_and_an_idle_model_pauses(kube):
    with_stand_in(kube).serve("org/model", replicas=2).wait(timeout=120)
    service = with_stand_in(kube, idle_timeout=15).serve("org/model", args=["--max-model-len=7"], replicas=2)
    service.wait(timeout=180)
    assert all("len=7" in reply(service) for _ in range(6))
    assert reply(service, "25").endswith("25") and service.status == "ready"
    eventually(lambda: service.status == "paused" and not kube.running())
    with pytest.raises(openai.InternalServerError, match="paused itself"):
        reply(service)


def test_the_fallback_takes_over_and_goes_with_no_notebook(kube, monkeypatch):
    def use_the_stand_in(objects):
        pod = next(it for it in objects if it["metadata"]["name"].endswith("-gpu"))["spec"]["template"]["spec"]
        assert pod["containers"][0]["image"] == vllm.GPU_IMAGE
        pod["containers"][0]["image"] = kube.testbed.image
        on_tpus = next(it for it in objects if it["kind"] == "Deployment")["spec"]["template"]["spec"]
        on_tpus["containers"][0]["startupProbe"]["initialDelaySeconds"] = 10  # the GPUs must serve until then

    def give_gpus(count):
        amounts = dict.fromkeys(("capacity", "allocatable"), {"nvidia.com/gpu": str(count)})  # noqa: RUF024
        kube.testbed.admin.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": amounts})
        kube.testbed.kubectl("label", "node", node, "cloud.google.com/gke-accelerator=nvidia-l4", "--overwrite")

    monkeypatch.setattr("tpu_nb._model.services.FALLBACK_AFTER", 4)
    node = kube.testbed.nodes[-1]
    regroup(kube, {})
    give_gpus(2)
    try:
        tpu = with_stand_in(kube, patch=use_the_stand_in)
        service = tpu.serve("org/model", args=["--tensor-parallel-size", 4], fallback="NVIDIA-L4:2")
        eventually(lambda: service.status == "ready")
        words = reply(service)
        assert "-gpu-" in words.split()[0]
        assert "--tensor-parallel-size=2" in words and "privileged" not in kube.kubectl("get", "pods", "-o", "yaml")
        regroup(kube, {"a": "2x2"})
        give_gpus(2)
        eventually(lambda: len(kube.running()) == 1 and "-gpu-" not in kube.running()[0])
        assert "--tensor-parallel-size 4" in reply(service)
        service.delete()
        eventually(lambda: not leftovers(kube))
    finally:
        give_gpus(0)


@contextlib.contextmanager
def metrics_adapter(kube):
    bed = kube.testbed
    module = "github.com/GoogleCloudPlatform/prometheus-engine@v0.19.4"
    source = Path(json.loads(run(install._find_go(), "mod", "download", "-json", module, cwd="/"))["Dir"])
    bed.kubectl("create", "-f", source / "charts/operator/crds/monitoring.googleapis.com_podmonitorings.yaml")
    bed.kubectl("label", "crd", "podmonitorings.monitoring.googleapis.com", f"{crds.ADDED}=true")
    shutil.copy(ROOT / "tests/stand_ins/metrics_adapter.py", bed.wheels)
    keys = [f"/wheels/{Path(shutil.copy(it, bed.wheels)).name}" for it in (bed._files.certificate, bed._files.key)]
    kube.kubectl("create", "serviceaccount", "adapter")
    account = f"--serviceaccount={kube.namespace}:adapter"
    kube.kubectl("create", "rolebinding", "adapter", "--clusterrole=cluster-admin", account)
    command = ["--command", "--", "python3", "/wheels/metrics_adapter.py", *keys]
    kube.kubectl(
        "run", "adapter", f"--image={bed.image}", '--overrides={"spec":{"serviceAccountName":"adapter"}}', *command
    )
    address = eventually(lambda: kube.kubectl("get", "pod", "adapter", "-o", "jsonpath={.status.podIP}"))
    kube.kubectl("create", "service", "externalname", "adapter", f"--external-name={address}")
    spec = {"group": "custom.metrics.k8s.io", "version": "v1beta2", "insecureSkipTLSVerify": True}
    spec |= {"service": {"namespace": kube.namespace, "name": "adapter", "port": 8443}}
    spec |= {"groupPriorityMinimum": 100, "versionPriority": 100}
    services, name = "/apis/apiregistration.k8s.io/v1/apiservices", "v1beta2.custom.metrics.k8s.io"
    bed.admin.call("POST", services, {"metadata": {"name": name}, "spec": spec})
    try:
        eventually(lambda: all(it.ok for it in kube.cluster.check() if "range" in it.needed_for))
        yield
    finally:  # one that is down would stall the deletion of namespaces
        bed.admin.delete(f"{services}/{name}")


@pytest.mark.timeout(600)
def test_load_adds_a_replica(kube):
    def load():
        while not enough.is_set():
            served_by.add(reply(service, "0.3").split()[0])

    enough, served_by = threading.Event(), set()
    with metrics_adapter(kube):
        service = with_stand_in(kube).serve("org/model", replicas=(1, 2))
        service.wait(timeout=120)
        eventually(lambda: "ValidMetricFound" in kube.kubectl("get", "hpa", "-o", "yaml"), 120)
        assert len(ready(service)) == 1
        clients = [in_background(load) for _ in range(12)]
        try:
            eventually(lambda: len(served_by) == 2, 180)
        finally:
            enough.set()
        assert [client.result() for client in clients] == [None] * 12
        service.scale(0)
        eventually(lambda: "ScalingDisabled" in kube.kubectl("get", "hpa", "-o", "yaml"))
        service.delete()
        eventually(lambda: not leftovers(kube)[1:] and not kube.kubectl("get", "hpa,podmonitorings", "-o", "name"))


@pytest.mark.timeout(600)
def test_a_two_host_group_comes_up(testbed, kube):
    regroup(kube, {"a": "2x4"})
    with testbed.add_on("lws"):
        tpu = with_stand_in(kube, "v5e-8")
        with pytest.raises(TpuError, match="The model is gated"):
            tpu.serve("org/gated", name="big").wait(timeout=240)
        service = tpu.serve("org/model", name="big")
        service.wait(timeout=240)
        assert "--tensor-parallel-size=8" in reply(service) and len(kube.running()) == 2
        service.scale(0)
        eventually(lambda: not kube.running())
        service.delete()
        eventually(lambda: not leftovers(kube) and not kube.leftovers())


@pytest.mark.timeout(900)
def test_ray_serve(testbed, kube, project):
    with testbed.add_on("kuberay"):
        service = kube.slice("v5e-4", workdir=project, env={"KEY": "hush"}, idle_timeout=60).serve("app:app", ray=True)
        service.wait(timeout=400)
        assert requests.get(service.url, timeout=60).text == "one hush"
        eventually(lambda: service.status == "paused" and not kube.running(), 240)
        service.scale(1)
        assert service.status == "starting" and kube.kubectl("get", "rayservices", "-o", "name")
        service.delete()
        eventually(lambda: not leftovers(kube) and not kube.leftovers())
