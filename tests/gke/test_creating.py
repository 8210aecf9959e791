"""From an empty project to a first cell, and back to no bill."""

import functools
import itertools
import json
import re

import pytest
from google.cloud import compute_v1

import tpu_nb
from tests.gke.test_on_pods import LIGHT
from tests.places import eventually
from tests.testbed import jobset_release
from tpu_nb._backends.google import Google
from tpu_nb._backends.kubernetes import bundles
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._manifests.releases import JOBSET
from tpu_nb.errors import SliceBusy, SliceUnavailable, TpuError

PODS = (
    "principal://iam.googleapis.com/projects/123456789012/locations/global/workloadIdentityPools/"
    "test-project.svc.id.goog/subject/ns/default/sa/default"
)


@pytest.fixture
def project(start_google):
    """With no Kubernetes behind it."""
    (google := start_google()).start_empty()
    return google


@pytest.fixture
def empty(testbed, namespace, start_google, monkeypatch):
    """Its cluster will come with the test cluster's JobSet."""
    (google := start_google(testbed, "default")).start_empty()
    monkeypatch.setattr("tpu_nb._backends.gke.provisioning.LONGEST_PAUSE", 0.01)
    return google


@pytest.fixture
def manifest(testbed, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_NB_MANIFESTS", str(tmp_path))
    return jobset_release.write_manifest(testbed, tmp_path / f"jobset-{JOBSET.version}.yaml", JOBSET.version)


@pytest.fixture
def interrupted(monkeypatch):
    """Call it with a number and a function. It tells whether Ctrl-C came, after that many requests."""
    left = [-1]

    def counting(send):
        def wrapper(*arguments, **options):
            try:
                return send(*arguments, **options)
            finally:
                left[0] -= 1
                if left[0] == 0:
                    raise KeyboardInterrupt

        return wrapper

    monkeypatch.setattr(Google, "send", counting(Google.send))
    monkeypatch.setattr(Api, "call", counting(Api.call))

    def interrupted(requests, work):
        left[0] = requests
        try:
            work()
        except KeyboardInterrupt:
            return True
        finally:
            left[0] = -1
        return False

    return interrupted


def changes(google):
    reads = (":testIamPermissions", ":getIamPolicy")
    return [path for method, path in google.requests if method != "GET" and not path.endswith(reads)]


def assert_whole(google):
    [account], [network] = google.accounts, google.networks
    assert google.has_cluster and google.cluster.status.name == "RUNNING" and google.cluster.network == network
    assert google.policy.roles_of(f"serviceAccount:{account}") == {
        "roles/container.defaultNodeServiceAccount",
        "roles/artifactregistry.reader",
    }
    assert google.bucket_policies["runs"].roles_of(PODS) == {"roles/storage.objectUser"}


def assert_gone(google):
    assert not (google.has_cluster or google.pools or google.accounts or google.networks or google.policies)
    assert google.policy.bindings == type(google.policy)(google).bindings and "runs" in google.bucket_records


def test_an_empty_project_reaches_a_cell_and_is_empty_again(empty, manifest, capsys):
    with jobset_release.awaited(empty.testbed, manifest):
        cluster = tpu_nb.create_cluster(empty.target, bucket="gs://runs/")
        assert_whole(empty)
        assert "about $171 a month" in capsys.readouterr().out
        needed = ("JobSet", "DNS endpoint", "Workload Identity", "Cloud Storage FUSE")
        assert [check.ok for check in cluster.check() if check.name in needed] == [True] * 4
        assert empty.cluster.network_config.datapath_provider.name == "ADVANCED_DATAPATH"
        tpu = cluster.provision("v5e-8", name="first", storage="gs://runs", **LIGHT)
        assert tpu.run("from tpu_nb import host; print((host.storage / 'a').write_text('hi'))").stdout == ["2\n"] * 2
        assert [pool.config.service_account for pool in empty.pools.values()] == list(empty.accounts)
        cluster.provision("tpu7x-32", **LIGHT)

        before = changes(empty)
        tpu_nb.create_cluster(empty.target, bucket="runs")
        with pytest.raises(SliceBusy, match=r"still holds:\n  live job 'first' of \S+, in namespace default\n[^ ]"):
            cluster.delete()
        assert changes(empty) == before
        tpu.stop()
        cluster.delete()
        assert_gone(empty)
        said = capsys.readouterr().out
        assert "all job records" in said and "still billed: your buckets (gs://runs)" in said
        assert (empty.bucket("runs") / "first/a").read_text() == "hi"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("autopilot", [False, True])
def test_an_interrupt_after_any_request_is_mended_by_running_again(empty, interrupted, autopilot):
    create = functools.partial(tpu_nb.create_cluster, empty.target, bucket="runs", autopilot=autopilot)
    for requests in itertools.count(1, 1 + 4 * autopilot):
        empty.start_empty()
        cut_short = [interrupted(requests, create)]
        cluster = create()
        assert_whole(empty)
        assert empty.cluster.autopilot.enabled == autopilot
        cut_short.append(interrupted(requests, cluster.delete))
        cluster.delete()
        assert_gone(empty)
        if not any(cut_short):
            break
    assert requests > 30


def test_an_install_that_is_interrupted_goes_on_and_a_job_then_runs(kube, manifest, interrupted, monkeypatch, capsys):
    monkeypatch.setattr(bundles, "read_bundle", functools.cache(bundles.read_bundle))  # which takes seconds
    admin = tpu_nb.connect("kube://", kubeconfig=kube.testbed.kubeconfig)
    admin.install()
    assert "installed by other means" in capsys.readouterr().out
    with jobset_release.awaited(kube.testbed, manifest):
        assert 'cluster.install("jobset")' in next(it.cure for it in admin.check() if it.name == "JobSet")
        with pytest.raises(SliceUnavailable, match=r'cluster\.install\("jobset"\)'):
            kube.slice().run("pass")
        with pytest.raises(TpuError, match="Only a cluster's admin can install JobSet"):
            kube.cluster.install("JobSet")
        assert sum(itertools.takewhile(bool, (interrupted(n, admin.install) for n in itertools.count(1)))) > 20
        with kube.slice(init_jax=False) as tpu:
            assert tpu.run("print(1)").stdout == ["1\n"] * 4
        capsys.readouterr()
        admin.install(manifest)
        admin.install(jobset_release.write_manifest(kube.testbed, manifest.with_name("new.yaml"), "v0.99.0"))
        admin.install(" jobset ")
        assert capsys.readouterr().out.splitlines() == [
            f"JobSet {JOBSET.version} is there already.",
            "Installed JobSet v0.99.0.",
            "JobSet v0.99.0 is newer, and was left as it is.",
        ]


def test_ray_is_gkes_add_on(gke):
    cluster = tpu_nb.connect(gke.target)
    assert all('cluster.install("ray")' in it.cure for it in cluster.check() if it.needed_for == "submit_ray")
    cluster.install("ray")
    assert all(it.ok for it in cluster.check() if it.needed_for == "submit_ray")


def test_delete_names_all_that_would_be_lost(empty, namespace):
    cluster = tpu_nb.create_cluster(empty.target)
    empty.testbed.claim(namespace, "data")
    empty.testbed.kubectl("-n", namespace, "create", "deployment", "web", "--image=web.invalid/web")
    empty.testbed.kubectl("-n", namespace, "create", "service", "clusterip", "web", "--tcp=80")
    eventually(lambda: json.loads(empty.testbed.kubectl("-n", namespace, "get", "pods", "-o", "json"))["items"])
    with pytest.raises(SliceBusy) as refusal:
        cluster.delete()
    assert re.findall(f"  (.*), in namespace {namespace}", str(refusal.value)) == [
        "Deployment web",
        "Service web",
        "volume claim data",
    ]
    assert empty.has_cluster
    empty.testbed.kubectl("-n", namespace, "delete", "deployments,services,pvc", "--all")
    cluster.delete()
    assert not empty.has_cluster


def test_an_interrupt_says_that_the_cluster_still_comes(project, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("tpu_nb._backends.gke.provisioning.time", type("Clock", (), {"sleep": interrupt}))
    with pytest.raises(KeyboardInterrupt, match=r"bills for it.*\.delete\(\)"):
        tpu_nb.create_cluster(project.target)


def test_the_default_network_is_used_and_left(empty):
    empty.networks["default"] = compute_v1.Network(name="default", auto_create_subnetworks=True)
    tpu_nb.create_cluster(empty.target).delete()
    assert empty.cluster.network == "default" and list(empty.networks) == ["default"]


def test_a_cluster_that_failed_is_replaced(empty):
    empty.next_operation("stockout")
    with pytest.raises(TpuError, match=r"(?s)could not be created.*GCE_STOCKOUT.*Run create_cluster again"):
        tpu_nb.create_cluster(empty.target, bucket="runs")
    tpu_nb.create_cluster(empty.target, bucket="runs")
    assert_whole(empty)


class TestNothingIsChanged:
    def test_of_a_cluster_that_is_not_ours(self, google, monkeypatch):
        monkeypatch.setattr("tpu_nb._backends.kubernetes.api._RETRIES", False)
        with pytest.raises(TpuError, match="tpu_nb did not make it"):
            tpu_nb.create_cluster(google.target, bucket="runs")
        with pytest.raises(TpuError, match="will not delete it"):
            tpu_nb.connect(google.target).delete()
        assert not changes(google)

    def test_without_billing(self, project):
        project.billing = False
        project.disabled.discard("cloudbilling")
        with pytest.raises(TpuError, match="has no billing account"):
            tpu_nb.create_cluster(project.target)
        assert not changes(project)

    def test_without_a_permission(self, project):
        project.disabled.discard("cloudresourcemanager")
        project.denied.update(["iam.serviceAccounts.actAs", "container.clusterRoles.create"])
        with pytest.raises(TpuError, match=r"(?s)dry_run=True.*roles/iam\.serviceAccountUser.*roles/container\.admin"):
            tpu_nb.create_cluster(project.target)
        assert not changes(project)

    def test_but_free_apis_if_permissions_can_be_seen_only_then(self, project):
        project.denied.add("container.clusters.create")
        with pytest.raises(TpuError, match=r"lacks container\.clusters\.create"):
            tpu_nb.create_cluster(project.target)
        assert [path.rpartition(":")[2] for path in changes(project)] == ["batchEnable"]

    @pytest.mark.parametrize(("name", "words"), [("taken", "somebody else's"), ("old", "lacks uniform access")])
    def test_if_the_bucket_will_not_do(self, project, name, words):
        project.others_buckets.add("taken")
        project.bucket("old")
        with pytest.raises(TpuError, match=words):
            tpu_nb.create_cluster(project.target, bucket=name)
        assert not changes(project)


def test_offers_have_the_projects_quota_and_only_warn(google, capsys):
    google.regional_quotas["us-west4"] = {"TPU_LITE_PODSLICE_V5": 8, "PREEMPTIBLE_TPU_LITE_PODSLICE_V5": 64}
    here = {it.capacity: it.quota for it in tpu_nb.offers("v5e-16", project=" Test-Project ") if "west4-a" in it.zone}
    assert here == {"on-demand": 8, "spot": 64, "flex-start": 64} and not capsys.readouterr().err
    family = {"tpu_family": "CT6E"}
    google.quotas["TPUS-PER-TPU-FAMILY-per-project-region"] = [
        ({}, 0),
        (family | {"region": "us-east5"}, 4),
        (family, 0),
    ]
    found = tpu_nb.offers("v6e-16", project="test-project")
    assert {(it.zone, it.quota) for it in found if it.quota is not None} == {("us-east5-a", 4), ("us-east5-b", 4)}
    assert "No quota that was read allows 16 chips" in capsys.readouterr().err
    google.disabled.add("cloudquotas")
    assert tpu_nb.offers("v6e-16", project="test-project") == tpu_nb.offers("v6e-16")
    assert "services enable cloudquotas" in capsys.readouterr().err
