"""The RayJob's manifest, its log filter, and how its head starts and counts attempts."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime

import pytest

from tests.places import eventually
from tpu_nb._hardware import Shape
from tpu_nb._manifests.log_filter import host_of_pod, log_filter
from tpu_nb._model.records import JobInfo, JobStatus, LogScope
from tpu_nb._protocol import environ
from tpu_nb._protocol.contract import EXIT_FAILED, EXIT_RESTART, WorkerConfig
from tpu_nb._protocol.workloads import RAY
from tpu_nb._worker.hub.ledger import Ledger
from tpu_nb._worker.ray.attempts import Attempts
from tpu_nb.errors import TpuError


def test_importing_tpu_nb_does_not_load_ray():
    code = "import sys, tpu_nb; tpu_nb.connect('local').slice('v5e-8', workdir=None).manifest('pass', ray=True)"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; print('ray' in sys.modules)"]) == b"False\n"


@pytest.mark.parametrize(
    ("shape", "hosts", "topology"), [("v5e-8", 2, "2x4"), ("v6e-16", 4, "4x4"), ("tpu7x-4x4x4", 16, "4x4x4")]
)
def test_the_workers_are_as_the_tpu_webhook_wants_them(local, shape, hosts, topology):
    tpu = local.slice(shape, 3, queue="research", priority="high", env={"TOKEN": "s3cret"})
    rayjob = (objects := tpu.manifest("pass", ray=True))[0]
    cluster = rayjob["spec"]["rayClusterSpec"]
    [group] = cluster["workerGroupSpecs"]
    pod = group["template"]["spec"]
    assert (group["replicas"], group["numOfHosts"]) == (3, hosts)
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == topology
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": 4}
    assert "google.com" not in json.dumps(cluster["headGroupSpec"])
    assert {"research", "high"} <= set(rayjob["metadata"]["labels"].values()) and rayjob["spec"]["suspend"]
    assert not any(word in json.dumps(objects) for word in ("s3cret", "MEGASCALE", "restart-attempt"))


def test_dynamic_slices_are_refused(local):
    with pytest.raises(TpuError, match="cannot run on dynamic slices"):
        local.slice("tpu7x-4x4x4", dynamic_slicing=True).manifest("pass", ray=True)


def test_logs_are_filtered_by_kuberays_labels():
    job = JobInfo("fit", "u", RAY, Shape.parse("v5e-8"), 2, None, "me", datetime.now(UTC), JobStatus.RUNNING)
    labels = {"k8s-pod/ray_io/worker-group-replica-index": "1", "k8s-pod/ray_io/replica-host-index": "0"}
    lines = log_filter(job, LogScope("default"), host=2).splitlines()
    assert lines[-2:] == [f'labels."{key}"="{value}"' for key, value in labels.items()]
    assert host_of_pod(job, "fit-abcde-tpu-worker-fghij", labels) == 2


class ChannelStandIn:
    def __init__(self, attempts, host):
        self.got = []
        attempts.admit(self)
        self.on_frame({"type": "hello", "host": host, "address": f"10.0.0.{host}"}, b"")

    def send(self, header):
        self.got.append(header)

    def exit(self, code):
        self.on_frame({"type": "exit", "code": code}, b"")
        self.on_close()


def test_only_the_codes_own_failures_count_against_retries():
    async def play():
        attempts = Attempts(hosts=2, retries=1, first=0)

        def begin():
            return [ChannelStandIn(attempts, host) for host in range(2)]

        first, second = begin()
        second.exit(EXIT_RESTART)
        assert first.got == [{"type": "start", "attempt": 0, "hub": "10.0.0.0"}, {"type": "stop"}]
        first.exit(EXIT_FAILED)  # only because its peer went
        first, second = begin()
        second.exit(0)
        first.exit(EXIT_FAILED)
        assert not attempts.result.done()
        first, second = begin()
        assert second.got[0]["attempt"] == 2
        second.on_close()
        return attempts.result.result()

    assert asyncio.run(play()) == (EXIT_FAILED, "Host 1 was killed, which usually means that memory ran out.")


HEAD = """
import asyncio, sys
from tpu_nb._protocol import contract
from tpu_nb._worker.ray import head, start

contract.RAY_DASHBOARD_PORT = int(sys.argv[2])
start.command = lambda *arguments: 1 / 0
asyncio.run(head.serve(contract.WorkerConfig.from_json(sys.argv[1].encode()), "token"))
"""


def test_a_head_gets_as_far_as_ray_and_any_error_there_fails_the_job(tmp_path):
    config = WorkerConfig(
        name="fit",
        kind=RAY.name,
        num_slices=1,
        hosts_per_slice=1,
        devices_per_host=1,
        joins=False,
        idle_timeout=60,
        orphan_timeout=60,
        pip=[],
        pins={},
        hub_address="",
        scratch=str(tmp_path),
        outcome_file=str(tmp_path / "outcome"),
        own_machine=False,
    )
    with socket.create_server((environ.LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex((environ.LOOPBACK, port))

    command = [sys.executable, "-c", HEAD, config.to_json(), str(port)]
    with subprocess.Popen(command, env={**os.environ, environ.ADDRESS_VARIABLE: environ.LOOPBACK}) as head:
        try:
            eventually(lambda: head.poll() is not None or listens())
            with urllib.request.urlopen(f"http://{environ.LOOPBACK}:{port}/api/jobs/fit") as answer:
                assert json.load(answer)["status"] == "FAILED"
        finally:
            head.kill()
    assert Ledger(config).read()["note"] == "Ray's head could not start. ZeroDivisionError: division by zero"
