"""`gke://` from end to end: pools make nodes appear, and jobs run on them as real pods."""

import pytest

import tpu_nb
from tests.notebooks import execute, text_of
from tests.places import CPU, eventually, in_background
from tpu_nb._manifests import rights
from tpu_nb.errors import SliceBusy, SliceUnavailable, TpuError, WaitTimeout

LIGHT = {"workdir": None, "init_jax": False}
CLASSES = "cloud.google.com_computeclasses"


def connect(google):
    return tpu_nb.connect(google.target, namespace=google.namespace)


def admins_pool(name, **config):
    return {
        "name": name,
        "locations": ["us-west4-a"],
        "config": {"machineType": "ct5lp-hightpu-4t", **config},
        "placementPolicy": {"type": "COMPACT", "tpuTopology": "2x4"},
        "autoscaling": {"enabled": True, "maxNodeCount": 2},
    }


def held(cluster):
    return [(it.capacity, it.job) for it in cluster.slices() if it.job]


@pytest.mark.core_on_kubernetes
def test_notebook_provisions_a_spot_multislice_and_leaves_nothing_running(testbed, start_google, tmp_path):
    google = start_google(testbed, "default")
    text = text_of(execute("04-provisioning.ipynb", tmp_path, cluster=google.target, env=CPU))
    assert "Jobs can run here" in text and text.count("gcloud container node-pools create") == 2
    assert "[hosts 0-3] chips that answered: 16\n" in text and text.count("held by live job provisioning-tour") == 2
    assert not google.pools and not testbed.kubectl("get", "nodes", "-l", "cloud.google.com/gke-nodepool", "-o", "name")
    running = "--field-selector=status.phase!=Succeeded"  # the record of the stopped job stays
    eventually(lambda: not testbed.kubectl("-n", "default", "get", "pods", running, "-o", "name"))
    testbed.kubectl("-n", "default", "delete", "jobsets", "--all")


def test_quickstart_on_autopilot(testbed, start_google, tmp_path):
    google = start_google(testbed, "default", autopilot=True)
    try:
        text = text_of(execute("01-quickstart.ipynb", tmp_path, cluster=google.target, env=CPU))
    finally:
        testbed.kubectl("-n", "default", "delete", "jobsets", "--all")
    assert "[hosts 0-3] sum: 2016.0\n" in text and "[2. 3.]" in text
    assert not [request for request in google.requests if "nodePools" in request[1]]


def test_job_takes_exactly_its_capacity_and_waits_are_explained(gke, capsys):
    gke.add_pool(admins_pool("cheap", spot=True))
    gke.add_pool(admins_pool("dear"))
    gke.act_as(gke.testbed.user_kubeconfig(gke.namespace, rights.IN_NAMESPACE, rights.TO_SEE_THE_CLUSTER))
    cluster = connect(gke)
    failed = [it.name for it in cluster.check() if not it.ok and (not it.needed_for or "Rights" in it.name)]
    assert failed == ["Rights to serve"]
    assert [(it.name, it.capacity, it.nodes) for it in cluster.slices()] == [
        ("cheap", "spot", 0),
        ("dear", "on-demand", 0),
    ]
    with pytest.raises(SliceUnavailable, match=r"cannot give 1 × v5e-8 \(flex-start\): it has 1 × v5e-8 \(spot"):
        cluster.slice("v5e-8", capacity="flex-start", **LIGHT).run("pass")

    gke.out_of_stock.add("spot")
    with cluster.slice("v5e-8", capacity="spot", name="a", **LIGHT) as tpu:
        running = in_background(tpu.run, "pass")
        eventually(lambda: "Waiting for the autoscaler to add a v5e-8" in capsys.readouterr().err)
        gke.restock()
        running.result(60)
        assert held(cluster) == [("spot", "a")] and cluster.slices()[0].chip_hours > 0
    # The Spot nodes are up and free now, and still an on-demand job leaves them alone.
    with cluster.slice("v5e-8", capacity="on-demand", name="b", **LIGHT) as tpu:
        tpu.run("pass")
        assert held(cluster) == [("on-demand", "b")] and "billed from when they start" in capsys.readouterr().err
        tpu.deprovision()
    assert "did not make them: dear" in capsys.readouterr().out and len(gke.pools) == 2


def test_tokens_renew_and_the_ip_endpoint_forwards_if_dns_does_not(gke, monkeypatch):
    gke.add_pool(admins_pool("pool"))
    gke.act_as(gke.testbed.user_kubeconfig(gke.namespace, rights.IN_NAMESPACE))
    gke.dns_forwards_ports = False
    cluster = connect(gke)
    with cluster.slice("v5e-8", **LIGHT) as tpu:
        tpu.run("a = 1")
        assert {end for end, _, path in gke.kubernetes_requests if "portforward" not in path} == {"dns"}
        gke.expire_tokens()
        tpu._session.connector.job.link.cut()
        assert tpu.pull("a") == 1 and tpu.job.status == "running" and gke.tokens_issued == 2
        assert [it.owner.split(":")[0] for it in cluster.slices()] == ["system"]
        lacking = [check for check in cluster.check() if check.name == "Rights to see the cluster"]
        assert "list nodes" in lacking[0].detail and "kind: ClusterRole" in lacking[0].cure
    gke.cluster.control_plane_endpoints_config.ip_endpoints_config.enabled = False
    monkeypatch.setattr("tpu_nb._session.live_job.NO_WAY_PATIENCE", 1)
    with pytest.raises(SliceUnavailable, match="--enable-ip-access"), connect(gke).slice("v5e-8", **LIGHT) as tpu:
        tpu.run("pass")


def test_job_waits_for_a_stopped_jobs_pods_though_the_autoscaler_says_no(gke, monkeypatch):
    def slow_to_leave(objects):
        pod = objects[0]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
        # As its container's first process, it is deaf to SIGTERM.
        code = f"import os, time\nwhile not os.path.exists('/wheels/{gke.namespace}'): time.sleep(0.1)"
        sidecar = {"name": "slow", "image": pod["containers"][0]["image"], "command": ["python3", "-c", code]}
        pod.update(containers=[*pod["containers"], sidecar], terminationGracePeriodSeconds=120)

    monkeypatch.setattr("tpu_nb._backends.kubernetes.waits.AUTOSCALER_PATIENCE", 600)
    gke.add_pool(admins_pool("pool"))
    cluster = connect(gke)
    with cluster.slice("v5e-8", patch=slow_to_leave, **LIGHT) as tpu:
        tpu.run("pass")
    with cluster.slice("v5e-8", **LIGHT) as tpu:
        with pytest.raises(WaitTimeout):
            tpu.run("pass", timeout=1)
        eventually(lambda: "NotTriggerScaleUp" in gke.testbed.kubectl("-n", gke.namespace, "get", "events"))
        with pytest.raises(WaitTimeout, match="still leaving it"):
            tpu.run("pass", timeout=1)
        (gke.testbed.wheels / gke.namespace).touch()
        assert tpu.run("print(1)", timeout=90).stdout == ["1\n"] * 2


def test_deprovision_refuses_while_another_job_is_there(gke):
    gke.cluster.control_plane_endpoints_config.dns_endpoint_config.allow_external_traffic = False
    cluster = connect(gke)
    mine = cluster.provision("v5e-8", scale_to_zero=False, **LIGHT)
    theirs = cluster.slice("v5e-8", name="theirs", **LIGHT)
    theirs.run("pass")
    with pytest.raises(SliceBusy, match=r"(?s)Nothing was removed.*'theirs'"):
        mine.deprovision()
    with pytest.raises(SliceBusy, match=f"theirs of namespace {gke.namespace}"):
        tpu_nb.connect(gke.target).slice("v5e-8", **LIGHT).deprovision()
    assert len(gke.pools) == 1 and {end for end, _, _ in gke.kubernetes_requests} == {"ip"}
    theirs.deprovision()
    assert not gke.pools and [job.status for job in cluster.jobs()] == ["cancelled"]

    large = cluster.provision("tpu7x-64", **LIGHT)
    assert len(gke.policies) == 1
    selector = large.manifest()[0]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["nodeSelector"]
    assert selector["cloud.google.com/placement-policy-name"] in gke.policies
    large.deprovision()
    assert not gke.pools and not gke.policies


def test_list_of_capacities_falls_back(gke):
    gke.install_crd(CLASSES)
    cluster = connect(gke)
    choices = ["spot", "on-demand"]
    with pytest.raises(SliceUnavailable, match="needs a ComputeClass"):
        cluster.slice("v5e-8", capacity=choices, **LIGHT).run("pass")
    gke.out_of_quota.add("spot")
    tpu = cluster.provision("v5e-8", capacity=choices, name="a", **LIGHT)
    tpu.run("pass")
    assert held(cluster) == [("on-demand", "a")] and cluster.plan("v5e-8", capacity=choices).gcloud == ""

    tpu.deprovision()
    assert not gke.testbed.kubectl("get", "computeclasses", "-o", "name")

    # The real CRD takes every kind of priority.
    booked = "reservation:projects/other/reservations/r/reservationBlocks/b/reservationSubBlocks/s"
    for shape in ("v5e-4", "v5p-4x4x4", "tpu7x-32"):
        every = [booked, "flex-start", "spot", "on-demand"]
        cluster.provision(shape, zone="us-west4-a", capacity=every, boot_disk="projects/p/global/images/i")
    assert len(gke.testbed.kubectl("get", "computeclasses", "-o", "name").split()) == 3


def test_download_from_a_bucket_needs_no_pod(gke, tmp_path):
    gke.bucket("runs")
    cluster = connect(gke)
    tpu = cluster.provision("v5e-8", storage="gs://runs", **LIGHT)
    code = "from tpu_nb import host\nfor name in 'ab': (host.storage / name).mkdir(exist_ok=True)\n"
    job = tpu.submit(f"{code}(host.storage / f'a/é {{host.index}}').write_text('x'); (host.storage / 'ab').touch()")
    job.wait()
    before = len(gke.kubernetes_requests)
    assert {it.name: it.read_text() for it in job.download("a", tmp_path / "a").iterdir()} == {"é 0": "x", "é 1": "x"}
    assert "POST" not in {method for _, method, _ in gke.kubernetes_requests[before:]}
    with pytest.raises(TpuError, match="No such file"):
        job.download("nothing", tmp_path / "never")
