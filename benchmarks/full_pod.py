"""A job of 9,216 chips. Its nodes and pods are objects in a real API server, and its hosts light simulated ones."""

import contextlib
import copy
import io
import math
import queue
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from measuring import duration, head, row, seconds
from proxy import Proxy

import tpu_nb
from tests.stand_ins import light_hosts
from tests.testbed import Testbed, gke_nodes, webhooks
from tpu_nb._transport.stream import dial_loopback
from tpu_nb._worker.hub.line_merge import LineMerger

HOSTS, LINES = 2304, 2000
SHAPE, PODS = "tpu7x-16x24x24", "/api/v1/namespaces/default/pods"
LABELS = {
    gke_nodes.ACCELERATOR: "tpu7x",
    gke_nodes.TOPOLOGY: "16x24x24",
    gke_nodes.POOL: "pod",
    gke_nodes.MACHINE_TYPE: "tpu7x-standard-4t",
}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
# As many as a node of GKE lists, which makes it 6 KB.
IMAGES = [{"names": [f"registry.test/system/image-{it}@sha256:{it:064x}", f"image-{it}:v1"]} for it in range(25)]


def run(workdir):
    with Testbed.start() as bed:
        cluster = tpu_nb.connect("kube://", kubeconfig=bed.kubeconfig)
        one_round = round_of_reads(cluster)
        spec = cluster.slice(SHAPE, name="large", workdir=None)._live_spec()
        fill(bed, lambda: cluster._backend.start(spec))
        config = spec.worker_config(hub_address="", scratch="")
        with light_hosts.running(config, spec.token) as (port, hub), contextlib.redirect_stderr(io.StringIO()):
            type(cluster._backend).dial = lambda *_: dial_loopback(port)  # the pods have no kubelet to tunnel through
            tpu = cluster.slice(SHAPE, name="large", workdir=None)
            tpu.run("pass")
            cells(tpu, hub)
            logs(tpu, one_round)
            listings(bed, Proxy(bed, workdir))


def fill(bed, start_job):
    """The nodes and pods have no kubelet, so the controllers that would notice are stopped."""
    admin, jobs = bed.admin, "/apis/batch/v1/namespaces/default/jobs"
    bed.halt("controller-manager")
    bed.halt("scheduler")

    def add_node(number):
        status = READY | {"capacity": {gke_nodes.TPU: "4"}, "allocatable": {gke_nodes.TPU: "4"}, "images": IMAGES}
        admin.call("POST", "/api/v1/nodes", {"metadata": {"name": f"tpu-{number}", "labels": LABELS}, "status": status})

    def add_pod(number):
        pod, name = copy.deepcopy(template), f"large-slice-0-{number}-abcde"
        pod["metadata"]["name"], pod["spec"]["nodeName"] = name, f"tpu-{number}"
        for marks in ("labels", "annotations"):
            pod["metadata"][marks]["batch.kubernetes.io/job-completion-index"] = str(number)
        admin.call("POST", PODS, pod)
        worker = {"name": "worker", "state": {"running": {}}, "ready": True, "restartCount": 0}
        status = READY | {"phase": "Running", "containerStatuses": [worker | {"image": "", "imageID": ""}]}
        admin.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_node, range(HOSTS)))
        start_job()
        while not admin.succeeds("GET", f"{jobs}/large-slice-0"):
            time.sleep(0.2)
        template = admin.call("GET", f"{jobs}/large-slice-0")["spec"]["template"]
        assert f"large-slice-0-{HOSTS - 1}." in str(template)
        for collection in (webhooks.MUTATING, webhooks.VALIDATING):
            admin.delete(collection)
        bed.halt("jobset")
        list(pool.map(add_pod, range(HOSTS)))
    set_ready(bed, 1)


def set_ready(bed, slices):
    status = {"name": "slice", "ready": slices, "active": 1, "succeeded": 0, "failed": 0, "suspended": 0}
    jobset = "/apis/jobset.x-k8s.io/v1alpha2/namespaces/default/jobsets/large"
    bed.admin.call("PATCH", f"{jobset}/status", {"status": {"replicatedJobsStatus": [status]}})


def listings(bed, proxy):
    def measure(work):
        proxy.received.clear()
        return seconds(work), sum(proxy.received)

    def connect():
        return tpu_nb.connect("kube://", kubeconfig=proxy.kubeconfig)

    def slices(cluster):
        assert [(it.nodes, it.job) for it in cluster.slices() if it.name == "pod"] == [(HOSTS, "large")]

    def health(cluster):
        text = cluster.job("large").health()._repr_mimebundle_()["text/plain"]
        assert "does not answer" not in text, text

    def wait(cluster):
        assert "is not ready" in cluster._backend.why_waiting(cluster._backend.find("large"))

    def lose_a_node():
        bed.admin.call("PATCH", f"{PODS}/large-slice-0-777-abcde/status", {"status": {"conditions": [lost]}})
        set_ready(bed, 0)

    lost = {"type": "Ready", "status": "False"}
    plain = measure(lambda: connect()._backend._api.items(PODS))
    head(
        f"With {HOSTS:,} nodes and pods", "First time", "Received", "A refresh", "Received", "A plain list ÷ first time"
    )
    row("A plain list of the pods", duration(plain[0]), megabytes(plain[1]), "", "", "")
    for title, work in (("`slices()`", slices), ("Drawing health", health), ("Why it waits, with one node lost", wait)):
        if work is wait:
            lose_a_node()
        figures = []
        for _ in range(3):
            cluster = connect()
            figures.append([*measure(lambda: work(cluster)), *measure(lambda: work(cluster))])  # noqa: B023
        first, size, again, changes = map(statistics.median, zip(*figures, strict=True))
        ratios = f"{plain[0] / first:.1f} in time, {plain[1] / size:.0f} in bytes"
        row(title, duration(first), megabytes(size), duration(again), megabytes(changes), ratios)


def megabytes(size):
    return f"{size / 1e6:.3g} MB"


def cells(tpu, hub):
    def hub_time(code, times=1):
        before = sum(hub.cpu_times()[:2])
        with contextlib.redirect_stdout(io.StringIO()) as screen:
            taken = statistics.median(seconds(lambda: tpu.run(code)) for _ in range(times))
        return taken, (sum(hub.cpu_times()[:2]) - before) / times, screen.getvalue()

    head(f"{HOSTS:,} light hosts", "Time", "The hub's CPU time", "Lines in a second of that", "÷ line by line")
    row("No-op cell", *map(duration, hub_time("pass", 20)[:2]), "", "")
    merger, text = LineMerger(HOSTS), "".join(f"step {step}\n" for step in range(200))
    by_line = 200 / seconds(
        lambda: [[merger.add(host, "stdout", text, 0) for host in range(HOSTS)], merger.take(math.inf)]
    )
    for title, options in (("identical lines", ""), ("such lines, and more from host 0", ", True")):
        taken, cpu, shown = hub_time(f"emit({LINES}, 1{options})", 5)
        assert shown.count(f"[hosts 0-{HOSTS - 1}] step") > 4 * LINES  # the screen leaves out some of a flood
        figures = duration(taken), duration(cpu), f"{LINES / cpu:,.0f}", f"{LINES / cpu / by_line:.1f}"
        row(f"{LINES:,} {title}, printed within a second", *figures)


def round_of_reads(cluster):
    """Of as many logs as the large job has, from real pods."""
    with cluster.slice("v5e-16", init_jax=False, workdir=None) as tpu, contextlib.redirect_stdout(io.StringIO()):
        tpu.run("print('a line')")
        api, paths = cluster._backend._api, [it["metadata"]["name"] for it in cluster._backend._api.items(PODS)]

        def read(number):
            with api.stream("GET", f"{PODS}/{paths[number % 4]}/log", None, {}) as response:
                assert b"a line" in response.read()

        with ThreadPoolExecutor(16) as pool:
            return seconds(lambda: list(pool.map(read, range(HOSTS))))


def logs(tpu, one_round):
    def follow():
        for line in tpu.job.logs(follow=True):
            delays.put(time.time() - line.time.timestamp())
            if line.text == "step 1":
                return

    def longest(code, count):
        with contextlib.redirect_stdout(io.StringIO()):
            tpu.run(code)
        return max(delays.get(timeout=60) for _ in range(count))

    delays = queue.SimpleQueue()
    (follower := threading.Thread(target=follow, daemon=True)).start()
    longest("emit(1, logged=True)", HOSTS)
    head("Following all their logs", "The longest delay of 10", "Reading each log once ÷ that")
    for title, hosts, count in (("One host prints a line", [777], 1), ("Every host prints one", None, HOSTS)):
        delay = max(longest(f"emit(1, hosts={hosts}, logged=True)", count) for _ in range(10))
        row(title, duration(delay), f"{one_round / delay:.0f}")
    longest("emit(2, hosts=[0], logged=True)", 2)
    follower.join()
