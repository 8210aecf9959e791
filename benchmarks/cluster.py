"""tpu_nb on the test cluster, beside what one would write by hand."""

import contextlib
import statistics
import time

import numpy as np
import training
from measuring import duration, head, in_turns, medians, row, seconds
from proxy import Proxy

import tpu_nb
from tests.testbed import Testbed, jobset
from tpu_nb._backends.kubernetes.tunnel import _connect

CPU = {"JAX_PLATFORMS": "cpu"}
MEGABYTES = 64
DELAY = 0.05
JOIN = """
import os, jax
peers = os.environ["TPU_WORKER_HOSTNAMES"].split(",")
jax.config.update("jax_num_cpu_devices", 4)
host = int(os.environ["TPU_WORKER_ID"])
jax.distributed.initialize(f"{peers[0]}:1234", 4, host, cluster_detection_method="deactivate")
print("devices:", jax.device_count(), flush=True)
"""
SINK = f"""
import socket, threading
data = bytearray({MEGABYTES} * 10**6)
def serve(peer):
    while order := peer.recv(1):
        peer.sendall(data) if order == b"<" else (peer.recv_into(data, len(data), socket.MSG_WAITALL), peer.send(b"."))
for peer, _ in iter(socket.create_server(("", 9000)).accept, None):
    threading.Thread(target=serve, args=[peer]).start()
"""


def run(workdir):
    with Testbed.start() as bed:
        cluster = tpu_nb.connect("kube://", kubeconfig=bed.kubeconfig)
        head("On the test cluster", "By hand", "tpu_nb", "By hand ÷ us")
        starting(bed, cluster)
        with cluster.slice("v5e-16", env=CPU, workdir=None) as tpu:
            moving(tpu)
        with_delay(bed, workdir)
        bed.regroup({"pool": "2x2"})
        with cluster.slice("v5e-4", env=CPU, workdir=None) as tpu:
            moving(tpu)
            training.run(bed, tpu)


def show(title, figures, form=duration):
    row(title, form(figures["hand"]), form(figures["us"]), f"{figures['hand'] / figures['us']:,.2f}")


def by_hand(bed, name, code, until):
    container = {"name": "main", "image": bed.image, "command": ["python3", "-c", code]}
    container |= {"env": [{"name": "JAX_PLATFORMS", "value": "cpu"}], "resources": {"limits": {"google.com/tpu": 4}}}
    pod = {"restartPolicy": "Never", "containers": [container], "terminationGracePeriodSeconds": 0}
    pod["tolerations"] = [{"operator": "Exists"}]
    job = {"spec": {"parallelism": 4, "completions": 4, "backoffLimit": 0, "template": {"spec": pod}}}
    metadata = {
        "name": name,
        "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
    }
    body = {"apiVersion": f"{jobset.GROUP}/v1alpha2", "kind": "JobSet", "metadata": metadata}
    path, started = f"{jobset.API}/namespaces/default/jobsets", time.perf_counter()
    bed.admin.call("POST", path, body | {"spec": {"replicatedJobs": [{"name": "a", "template": job}]}})
    while not until(f"{path}/{name}"):
        time.sleep(0.1)
    taken = time.perf_counter() - started
    clear_away(bed)
    return taken


def clear_away(bed):
    """A job that has ended keeps its pods, for their logs."""
    bed.admin.delete(f"{jobset.API}/namespaces/default/jobsets")
    while bed.admin.items("/api/v1/namespaces/default/pods"):
        time.sleep(0.2)


def starting(bed, cluster):
    def is_complete(path):
        return bed.admin.call("GET", path).get("status", {}).get("terminalState")

    def has_printed(path):
        pods = "/api/v1/namespaces/default/pods"
        started = [pod["metadata"]["name"] for pod in bed.admin.items(pods) if pod["status"]["phase"] != "Pending"]
        return len(started) == 4 and "devices: 16" in bed.admin.call("GET", f"{pods}/{started[0]}/log")

    first, later = {"hand": [], "us": []}, {"hand": [], "us": []}
    for number in range(15):
        first["hand"].append(by_hand(bed, f"first-{number}", JOIN, has_printed))
        later["hand"].append(by_hand(bed, f"later-{number}", "pass", is_complete))
        with cluster.slice("v5e-16", env=CPU, workdir=None) as tpu:
            first["us"].append(seconds(lambda: tpu.run("import jax; jax.device_count();")))
            later["us"] += [seconds(lambda: tpu.run("pass")) for _ in range(50)]
        clear_away(bed)
    show("A no-op cell; by hand, a JobSet that does nothing", medians(later))
    show("First cell; by hand, a JobSet that joins JAX and prints", medians(first))


def moving(tpu):
    """By hand, websocket-client reaches a bare socket in host 0's pod. So does our own tunnel, which is quicker."""
    array, hosts = np.ones(MEGABYTES * 10**6, np.uint8), tpu.shape.hosts
    tpu.run(f"import subprocess, sys, time; subprocess.Popen([sys.executable, '-c', {SINK!r}]); time.sleep(2)")
    pod = tpu._backend._store.first_pod(tpu.job._refresh())["metadata"]["name"]
    bare = _connect(tpu._backend._api, f"/api/v1/namespaces/default/pods/{pod}/portforward?ports=9000")
    bare.recv(), bare.recv()  # each channel opens with the port's number
    tunnel = tpu._backend.dial(tpu.job._refresh(), 9000)

    def send():
        bare.send_binary(b"\0>")
        for start in range(0, len(array), 1 << 20):
            bare.send_binary(b"\0" + array.data[start : start + (1 << 20)])
        bare.recv()

    def send_through_our_tunnel():
        tunnel.sendall(b">")
        tunnel.sendall(array.data)
        tunnel.recv_into(memoryview(bytearray(1)))

    def receive():
        bare.send_binary(b"\0<")
        rest = np.empty_like(array).data
        while rest:
            data = memoryview(bare.recv())[1:]
            rest[: len(data)], rest = data, rest[len(data) :]

    def receive_through_our_tunnel():
        tunnel.sendall(b"<")
        rest = np.empty_like(array).data
        while rest:
            rest = rest[tunnel.recv_into(rest) :]

    def speed(taken):
        return f"{MEGABYTES / taken:,.0f} MB/s"

    with contextlib.closing(bare), contextlib.closing(tunnel):
        works = {"hand": send, "tunnel": send_through_our_tunnel, "us": lambda: tpu.push(array=array)}
        pushes = medians(in_turns(works, rounds=31))
        show(f"Push {MEGABYTES} MB to {hosts}; by hand, a bare websocket to one", pushes, speed)
        show("That push; by hand, our tunnel alone to one", {**pushes, "hand": pushes["tunnel"]}, speed)
        if hosts == 1:
            works = {"hand": receive, "tunnel": receive_through_our_tunnel, "us": lambda: tpu.pull("array")}
            pulls = medians(in_turns(works, rounds=31))
            show(f"Pull {MEGABYTES} MB; by hand, a bare websocket", pulls, speed)
            show("That pull; by hand, our tunnel alone", {**pulls, "hand": pulls["tunnel"]}, speed)


def with_delay(bed, workdir):
    for number in range(2000):
        (folder := workdir / f"package{number // 50}").mkdir(exist_ok=True)
        (folder / f"module{number}.py").write_text(f"VALUE = {number}\n")
    proxy = Proxy(bed, workdir.parent, DELAY)
    with tpu_nb.connect("kube://", kubeconfig=proxy.kubeconfig).slice("v5e-16", env=CPU, workdir=workdir) as tpu:
        tpu.run("pass")
        cell = statistics.median(seconds(lambda: tpu.run("pass")) for _ in range(60))
        show("A cell over a 50 ms link, with 2,000 files; by hand, one round trip", {"hand": DELAY, "us": cell})
        proxy.sent.clear()
        tpu.push(array=np.ones(10**7, np.uint8))
        show("Bytes that a push of 10 MB to 4 sends", {"hand": 10**7, "us": sum(proxy.sent)}, "{:,}".format)
    clear_away(bed)
