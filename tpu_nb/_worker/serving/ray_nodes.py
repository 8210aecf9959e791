"""Ray under a service: for Ray Serve, and for vLLM, which joins the hosts of a replica through it."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from tpu_nb._protocol import environ
from tpu_nb._protocol.services import Plan, Role
from tpu_nb._worker.ray import start

_GCS_PORT = 6379
_AWAIT_HOSTS = """
import ray, sys, time
ray.init(address="auto", logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(0.5)
"""


def join(
    plan: Plan, role: Role, command: list[str], variables: dict[str, str], say: Callable[[str], None]
) -> list[str]:
    """Returns what this host is to run."""
    if plan["kind"] == "ray" or "TPU_MULTIHOST_BACKEND" in variables:
        # Ray asks the metadata server for any of these that no webhook has set.
        own = {"TPU_ACCELERATOR_TYPE": plan["pod_type"], "TPU_TOPOLOGY": plan["topology"]}
        variables.update(own | {"TPU_NAME": socket.gethostname(), "TPU_WORKER_ID": "0"} | variables)
    chips = f"--resources={json.dumps({'TPU': plan['chips_per_host']})}"
    if plan["kind"] == "ray" and "stop" not in plan:
        return ["python", "-m", __name__, *command, str(plan["port"]), str(plan["chips_per_host"] * plan["hosts"])]
    if plan["kind"] == "ray":
        head = [
            "--head",
            "--num-cpus=0",
            "--no-monitor",
            "--dashboard-host=0.0.0.0",
            f"--object-store-memory={200 << 20}",
        ]
        flags = head if role == "server" else [f"--address={variables['RAY_ADDRESS']}", chips]
        address = f"--node-ip-address={variables[environ.ADDRESS_VARIABLE]}"
        if role == "worker":
            _await_port(*variables["RAY_ADDRESS"].rsplit(":", 1))
        return start.command("python", tempfile.mkdtemp(), "--block", address, *flags)
    if plan["kind"] == "command" or plan["hosts"] == 1 or role == "gpu":
        return command
    # The image's own Ray, whose version we do not know.
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", chips]
    ray.append(f"--node-ip-address={variables[environ.ADDRESS_VARIABLE]}")
    if role == "worker":
        _await_port(leader := variables["LWS_LEADER_ADDRESS"], str(_GCS_PORT))
        return [*ray, "--block", f"--address={leader}:{_GCS_PORT}"]
    say(f"Waiting for all {plan['hosts']} hosts to join")
    for step in (
        [*ray, "--head", f"--port={_GCS_PORT}", "--include-dashboard=false"],
        [sys.executable, "-c", _AWAIT_HOSTS, str(plan["hosts"])],
    ):
        if subprocess.call(step, env=variables, stdout=subprocess.DEVNULL):
            raise OSError("Ray did not start, which joins the hosts. The image must have it")
    return command


def _await_port(host: str, port: str) -> None:
    """Its node may be minutes behind this one."""
    while True:
        try:
            return socket.create_connection((host, int(port)), timeout=5).close()
        except OSError:
            time.sleep(1)


def _serve_on_this_machine(import_path: str, port: str, chips: str) -> None:
    """One node stands for the slice, and keeps to loopback."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
    import ray
    from ray import serve
    from ray._common.utils import import_attr

    app = import_attr(import_path)
    resources = {"TPU": int(chips)}
    ray.init("local", num_cpus=4, resources=resources, include_dashboard=False, object_store_memory=200 << 20)
    serve.start(http_options={"host": environ.LOOPBACK, "port": int(port)})
    serve.run(app if isinstance(app, serve.Application) else app({}))
    signal.pause()


if __name__ == "__main__":
    _serve_on_this_machine(*sys.argv[1:])
