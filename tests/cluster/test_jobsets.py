"""What only the Kubernetes back end does."""

import json
import subprocess
import sys

import pytest

import tpu_nb
from tests.places import CPU, HOST, SHARDED, eventually
from tpu_nb._manifests import rights
from tpu_nb.errors import SliceBusy, SliceUnavailable, TpuError, WaitTimeout

SINGLE_HOST = ["v3-8", "v4-8", "v5e-1", "v5e-4", "v5p-8", "v6e-4", "tpu7x-8"]
MULTI_HOST = ["v3-32", "v4-32", "v5e-256", "v5p-16x16x24", "v6e-8", "tpu7x-128"]
TWO_POOLS = {"pool-a": "2x4", "pool-b": "2x4"}
MESHES = """
from tpu_nb.host import mesh as make
hosts_of = np.vectorize(lambda device: device.process_index)
hosts = [hosts_of(make().devices).tolist(), hosts_of(make({"a": 2, "b": -1}, {"b": 2}).devices[:, 0]).tolist()]
make({"fsdp": 4, "tensor": 2}, {"data": -1}), make(dcn={"tensor": 2});
"""


@pytest.mark.core_on_kubernetes
def test_manifests_pass_strict_validation_and_nothing_is_pruned(kube):
    slices = [(shape, 1) for shape in SINGLE_HOST + MULTI_HOST] + [(shape, 3) for shape in MULTI_HOST[1:]]
    slices.append((tpu_nb.Shape.parse("v6e-8", chips_per_host=8), 1))
    objects = []
    for number, (shape, count) in enumerate(slices):
        tpu = kube.slice(shape, count, service_account="trainer")
        objects += tpu.manifest() + tpu.manifest("pass", name=f"{number}: a long name " * 20, retries=2)
    for network in ("host", "netdevice", "dranet"):
        objects += kube.slice("v6e-16", 2, network=network, storage="gs://runs").manifest()

    def create(items):
        arguments = ("create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-")
        return kube.kubectl(*arguments, input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    assert create(objects).count('"kind": "JobSet"') == 2 * len(slices) + 3
    assert not kube.leftovers()
    objects[0]["spec"]["noSuchField"] = 1
    with pytest.raises(Exception, match="noSuchField"):
        create(objects[:1])


@pytest.mark.core_on_kubernetes
def test_multislice_lands_on_two_pools_and_its_sum_crosses_both(kube):
    kube.see_the_cluster()
    kube.testbed.regroup(TWO_POOLS)
    tpu = kube.slice("v5e-8", 2)
    tpu.run(HOST + SHARDED + "facts = jax.device_count(), os.environ['MEGASCALE_SLICE_ID']")
    assert tpu.pull("facts", each=True) == [(16, "0"), (16, "0"), (16, "1"), (16, "1")]
    printed = tpu.run(MESHES)
    assert tpu.pull("hosts") == [[[0, 0, 0, 0, 1, 1, 1, 1], [2, 2, 2, 2, 3, 3, 3, 3]], [0, 0, 1, 1, 2, 2, 3, 3]]
    assert printed.stderr[0].count("'tensor' crosses DCN") == 1
    pods = json.loads(kube.kubectl("get", "pods", "-o", "json"))["items"]
    nodes = [pod["spec"]["nodeName"] for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"])]
    assert sorted([sorted(nodes[:2]), sorted(nodes[2:])]) == [["node0", "node1"], ["node2", "node3"]]
    assert [(it.name, it.job) for it in kube.cluster.slices()] == [(pool, tpu.job.name) for pool in TWO_POOLS]
    assert tpu.run("!df --output=fstype /dev/shm | tail -1").stdout[0] == "tmpfs\n"

    kube.kubectl("delete", "jobset", tpu.job.name)
    eventually(lambda: not kube.leftovers())


@pytest.mark.core_on_kubernetes
def test_what_a_network_needs_is_left_to_the_admin(kube):
    for kind in ("networks", "gkenetworkparamsets"):
        kube.testbed.install_crd(f"networking.gke.io_{kind}")
    admin = tpu_nb.connect("kube://", namespace=kube.namespace, kubeconfig=kube.testbed.kubeconfig)
    kinds = []
    for network in ("host", "netdevice", "dranet"):
        objects = admin.plan("v6e-16", 2, network=network, workdir=None).manifests
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        kube.testbed.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=listed)
        kinds += [item["kind"] for item in objects]
    assert kinds == ["DaemonSet", *["GKENetworkParamSet", "Network"] * 2, "ResourceClaimTemplate"]
    admin._backend._fleet.may_grow = lambda: True  # this cluster has no v6e
    for network, kind in (("netdevice", "GKENetworkParamSet"), ("dranet", "ResourceClaimTemplate")):
        with pytest.raises(SliceUnavailable, match=f"needs the {kind} tpu-nb-.*cluster.plan"):
            admin.slice("v6e-16", 2, network=network, workdir=None).run("pass")
    assert not admin.jobs()


def test_single_host_jobs_share_a_pool(kube):
    kube.see_the_cluster()
    kube.testbed.regroup({"a": "2x2", "b": "2x2"}, labels={"cloud.google.com/gke-nodepool": "one"})
    for tpu in (kube.slice("v5e-4", init_jax=False), kube.slice("v5e-4", init_jax=False)):
        assert tpu.run("print(1)").stdout == ["1\n"]
    assert [it.name for it in kube.cluster.slices() if it.job] == ["node0", "node1"]


def test_queued_multislices_do_not_deadlock(kube):
    kube.see_the_cluster()
    kube.testbed.regroup(TWO_POOLS)
    holder = kube.slice("v5e-8", init_jax=False).submit("import time; time.sleep(600)")
    eventually(lambda: holder.status == "running")
    jobs = [kube.slice("v5e-8", 2, init_jax=False).submit("pass") for _ in range(2)]
    eventually(lambda: [job.status for job in jobs] == ["queued"] * 2)
    assert [it.job for it in kube.cluster.slices()].count(None) == 1
    holder.cancel()
    assert [job.result() for job in jobs] == [{}, {}]


def test_bare_python_installs_from_a_folder_of_wheels(kube):
    kube.testbed.regroup({"pool": "2x4"})
    pins = kube.slice("v5e-8")._live_spec().worker_config(hub_address="", scratch="").pins
    kube.testbed.download_wheels(*(f"{name}=={version}" for name, version in pins.items()), "tqdm", "uv")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}
    tpu = kube.slice("v5e-8", image=kube.testbed.bare_image, env=index, pip=["tqdm"])
    printed = tpu.run(SHARDED + "import tqdm; print(jax.__version__, jax.__file__, tqdm.__file__)").stdout[1]
    version, *files = printed.split()
    assert version == pins["jax"] and all(file.startswith("/tpu-nb/scratch/") for file in files)
    tpu.run("import importlib.metadata as m; assert m.distribution('jax').read_text('INSTALLER') == 'uv'")


def test_unreachable_index_is_named(kube):
    index = {"PIP_INDEX_URL": "http://user:hush@127.0.0.1:9/simple", "PIP_RETRIES": "1"}
    with pytest.raises(SliceUnavailable, match="package index cannot be reached") as caught:
        kube.slice(image=kube.testbed.bare_image, env=index).run("pass")
    assert "hush" not in str(caught.value) and not kube.cluster.jobs()


def test_pods_never_fall_back_to_the_cpu(kube, tmp_path):
    """This cluster has no TPU. An empty libtpu keeps the hosts from installing one."""
    kube.testbed.regroup({"pool": "2x2"})
    (kube.testbed.wheels / "empty").mkdir(exist_ok=True)
    (kube.testbed.wheels / "empty/libtpu.py").write_text("def get_library_path(): return '/nowhere'")
    with pytest.raises(SliceUnavailable, match=r"(?s)backend 'tpu'.*JAX_PLATFORMS"):
        kube.cluster.slice("v5e-4", env={"PYTHONPATH": "/wheels/empty"}, workdir=None).run("pass")


def test_user_with_rights_in_one_namespace(kube, monkeypatch):
    monkeypatch.setattr("tpu_nb._backends.kubernetes.waits.AUTOSCALER_PATIENCE", 1)
    cluster = kube.cluster
    options = {"env": CPU, "workdir": None, "init_jax": False}
    with cluster.slice("v5e-16", name="mine", **options) as tpu:
        assert tpu.run("print(1)").stdout == ["1\n"] * 4
        assert [it.job for it in cluster.slices()] == ["mine"]
        with pytest.raises(SliceBusy, match="'mine'"):
            cluster.slice("v5e-16", **options).run("pass")
        assert cluster.jobs() == [tpu.job]
    with cluster.slice("v6e-16", **options) as tpu, pytest.raises(WaitTimeout, match="No node is a v6e-16"):
        tpu.run("pass", timeout=4)


@pytest.mark.core_on_kubernetes
def test_slice_held_by_another_job_is_busy(kube):
    kube.see_the_cluster()
    holder = kube.slice(name="holder", init_jax=False)
    holder.run("a = 1")
    for start in (kube.slice().run, holder.submit):
        with pytest.raises(SliceBusy, match=r"(?s)'holder' of .* since .*name='holder'.*cancel\(\)"):
            start("pass")
    elsewhere = tpu_nb.connect("kube://", namespace="default", kubeconfig=kube.testbed.kubeconfig)
    with pytest.raises(SliceBusy, match=f"holder of namespace {kube.namespace} has held pool since"):
        elsewhere.slice("v5e-16", workdir=None).run("pass")
    assert holder.pull("a") == 1 and kube.cluster.jobs() == [holder.job]


class TestErrorsHaveTheirCure:
    @pytest.mark.parametrize(("shape", "count"), [("v6e-16", 1), ("v5e-16", 2)])
    def test_shape_that_the_cluster_lacks(self, kube, shape, count):
        kube.see_the_cluster()
        with pytest.raises(SliceUnavailable, match=r"it has 1 × v5e-16 \(on-demand\). .*cluster.provision"):
            kube.slice(shape, count).run("pass")
        assert not kube.leftovers()

    @pytest.mark.parametrize("lacking", ["jobsets", "secrets", "pods/portforward"])
    def test_forbidden_call(self, kube, lacking):
        rules = [
            rule | {"resources": [it for it in rule["resources"] if it != lacking] or ["nothing"]}
            for rule in rights.IN_NAMESPACE
        ]
        cluster = tpu_nb.connect("kube://", kubeconfig=kube.testbed.user_kubeconfig(kube.namespace, rules))
        cure = rf'Role in namespace .* resources: \["{lacking}"\]'
        with pytest.raises(TpuError, match=cure), cluster.slice("v5e-16", workdir=None, init_jax=False) as tpu:
            tpu.run("pass")
        assert not kube.cluster.jobs()

    def test_missing_jobset_controller(self, kube):
        with kube.testbed.without_jobset(), pytest.raises(SliceUnavailable, match=r"(?s)no JobSet .*kubectl apply"):
            kube.slice().run("pass")

    def test_missing_namespace(self, testbed):
        cluster = tpu_nb.connect("kube://", namespace=" Nowhere", kubeconfig=testbed.kubeconfig)
        with pytest.raises(TpuError, match="kubectl create namespace nowhere"):
            cluster.slice("v5e-16", workdir=None).run("pass")

    def test_unreachable_server(self, kube):
        with kube.testbed.unreachable(), pytest.raises(TpuError, match="Cannot reach the cluster at https://127"):
            kube.cluster.jobs()

    @pytest.mark.parametrize(
        ("options", "words"),
        [({"image": "Not/An:Image!"}, "InvalidImageName"), ({"service_account": "nobody"}, '"nobody" not found')],
    )
    def test_job_that_can_never_start_fails_at_once(self, kube, options, words):
        with pytest.raises(SliceUnavailable, match=words):
            kube.slice(**options).run("pass", timeout=60)
        job = kube.slice(**options).submit("pass")
        with pytest.raises(SliceUnavailable, match=words):
            job.wait(timeout=60)
        assert all(it.job is None for it in kube.cluster.slices())

    def test_field_that_the_schema_would_prune(self, kube):
        refused = kube.slice(patch=lambda objects: objects[0]["spec"].update(retries=3))
        with pytest.raises(TpuError, match="unknown field"):
            refused.run("pass")
        kube.slice(init_jax=False).submit("answer = 42", name="nightly", outputs="answer").wait()
        with pytest.raises(TpuError, match="unknown field"):
            refused.submit("pass", name="nightly")
        assert kube.cluster.job("nightly").result() == {"answer": 42}


def test_connecting_changes_no_global_setting(testbed):
    code = (
        f"import tpu_nb, kubernetes; tpu_nb.connect('kube://', kubeconfig={str(testbed.kubeconfig)!r}).jobs()\n"
        "print(kubernetes.client.Configuration.get_default_copy().api_key)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{}\n"
