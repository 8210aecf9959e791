"""Makes this host a node of the job's Ray cluster. It runs in the executor, whose end is also the node's."""

from __future__ import annotations

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tpu_nb._protocol import environ
from tpu_nb._protocol.facts import RayNode
from tpu_nb._worker.frameworks.chips import keep_off_the_chips
from tpu_nb._worker.ray import start
from tpu_nb._worker.ray.worker_logs import WorkerLogs

_ATTEMPT_LABEL = "tpu-nb/attempt"
_SIMULATED = ("--num-cpus=4", f"--object-store-memory={200 << 20}", "--min-worker-port=0", "--max-worker-port=0")


def start_node(facts: RayNode, workdir: Path, start_folder: Path) -> None:
    address = os.environ[environ.ADDRESS_VARIABLE]
    folder = workdir.parent / "ray"
    folder.mkdir()
    for name, value in _tpu_variables(facts).items():
        os.environ.setdefault(name, value)
    os.environ["RAY_TMPDIR"] = short = _short_path(folder)
    os.environ["SPT_NOENV"] = "1"  # or a worker's title overwrites the variable by which it is found and ended
    os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")  # or what a trainer prints shows on both streams
    flags = [f"--node-ip-address={address}", f"--resources={json.dumps({'TPU': facts['chips']})}"]
    if address == environ.LOOPBACK:
        flags += _share_machine(workdir.parents[1] / "ray-head.json")
    else:
        flags.append(f"--address={os.environ['RAY_ADDRESS']}")  # KubeRay sets it
        flags.append(f"--labels={_ATTEMPT_LABEL}={os.environ[environ.ATTEMPT_VARIABLE]}")
    paths = [*(str(start_folder / name) for name in facts["import_from"]), os.environ.get("PYTHONPATH")]
    # A file, because the node's processes would hold a pipe open.
    with open(folder / "start.log", "w+", errors="replace") as log:
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        if subprocess.call(start.command(sys.executable, short, *flags), env=variables, stdout=log, stderr=log):
            log.seek(0)
            raise RuntimeError("Ray did not start. Its last output:\n" + "".join(log.readlines()[-20:]))
    WorkerLogs(folder / "session_latest" / "logs", has_dashboard=address != environ.LOOPBACK).follow()
    if address != environ.LOOPBACK and os.environ[environ.HOST_VARIABLE] == "0":
        _await_end_of_earlier_nodes()
    keep_off_the_chips()  # they are for Ray's workers


def _await_end_of_earlier_nodes() -> None:
    """A RayJob's head outlasts an attempt, and takes a while to miss its nodes. The driver would count their chips."""
    if (attempt := os.environ[environ.ATTEMPT_VARIABLE]) == "0":
        return
    from ray._raylet import GcsClient

    head = GcsClient(address=os.environ["RAY_ADDRESS"])
    while any(
        node.state == node.ALIVE and node.labels.get(_ATTEMPT_LABEL, attempt) != attempt
        for node in head.get_all_node_info().values()
    ):
        time.sleep(0.5)


def _tpu_variables(facts: RayNode) -> dict[str, str]:
    """Ray makes its TPU labels and resources from these, and asks the metadata server for any that is missing."""
    return {
        "TPU_ACCELERATOR_TYPE": facts["pod_type"],
        "TPU_TOPOLOGY": facts["topology"],
        "TPU_NAME": f"tpu-{os.environ[environ.SLICE_VARIABLE]}",
        "TPU_WORKER_ID": os.environ[environ.HOST_IN_SLICE_VARIABLE],
    }


def _short_path(folder: Path) -> str:
    """Ray keeps sockets in it, and their paths can have about 100 bytes."""
    if os.path.isdir("/proc/self/fd"):
        return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
    link = Path(tempfile.mkdtemp(dir="/tmp")) / "ray"
    link.symlink_to(folder)
    return str(link)


def _share_machine(note: Path) -> list[str]:
    """The flags for the local cluster, where host 0 is also the head, and leaves a `note` of how to reach it."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray to loopback
    os.environ["RAY_prestart_worker_first_driver"] = "0"  # noqa: SIM112
    os.environ["RAY_enable_worker_prestart"] = "0"  # noqa: SIM112
    flags = [*_SIMULATED, "--dashboard-agent-listen-port=0"]
    if os.environ[environ.HOST_VARIABLE] == "0":
        with socket.create_server((environ.LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        address = f"{environ.LOOPBACK}:{port}"
        head = {"RAY_ADDRESS": address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        note.with_suffix(".partial").write_text(json.dumps(head))
        note.with_suffix(".partial").replace(note)
        os.environ.update(head)
        return [*flags, "--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    while not note.exists():
        time.sleep(0.05)
    os.environ.update(json.loads(note.read_text()))
    return [*flags, f"--address={os.environ['RAY_ADDRESS']}"]
