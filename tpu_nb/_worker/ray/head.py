"""A RayJob's head pod: installs Ray, runs its head, and tells KubeRay how the job ended."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tpu_nb._protocol import contract, environ, facts
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._worker.handshake import Handshakes
from tpu_nb._worker.hub.ledger import Ledger
from tpu_nb._worker.hub.recorder import SAVE_PATIENCE, Recorder
from tpu_nb._worker.processes import describe_exit
from tpu_nb._worker.ray import start
from tpu_nb._worker.ray.attempts import Attempts
from tpu_nb._worker.supervisor.environment import Environment, InstallError, why_not_started
from tpu_nb._worker.supervisor.output import Log
from tpu_nb._worker.tasks import spawn

_HUB_DELAY = 3.0  # the hub also writes the ledger when it loses a host, and must not have the last word


async def serve(config: WorkerConfig, token: str) -> int:
    """Returns only if Ray's head dies. KubeRay then replaces the pod."""
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, os._exit, 0)
    attempt = 0
    try:
        earlier = await _earlier_outcome(config)
        attempt = earlier.get("attempt", -1) + 1
        ray = await _start_ray(config)
    except Exception as error:  # of any kind, or KubeRay would replace this pod for ever while the slice is held
        print(note := f"Ray's head could not start. {why_not_started(error)}", flush=True)
        await _record_failure(config, attempt, note)
        threading.Thread(target=ThreadingHTTPServer(("", contract.RAY_DASHBOARD_PORT), _Failed).serve_forever).start()
        await asyncio.Event().wait()
    attempts = Attempts(config.hosts, config.retries, attempt)
    if earlier.get("reason") == "succeeded":  # and the head was lost before KubeRay had heard
        attempts.result.set_result((0, ""))
    await loop.create_server(Handshakes(token, attempts.admit), port=contract.RAY_ATTEMPTS_PORT, backlog=4096)
    concluding = spawn(_conclude(config, attempts))
    code = await ray.wait()
    concluding.cancel()
    return code or contract.EXIT_FAILED


async def _start_ray(config: WorkerConfig) -> asyncio.subprocess.Process:
    environment = Environment(config, 0)
    await environment.prepare(Log(0, 0), lambda note: None)
    folder = Path(config.scratch) / "ray"
    folder.mkdir(exist_ok=True)
    variables = environment.variables()
    flags = ["--head", "--block", "--num-cpus=0", "--no-monitor", "--dashboard-host=0.0.0.0"]
    flags += [f"--node-ip-address={os.environ[environ.ADDRESS_VARIABLE]}", f"--object-store-memory={200 << 20}"]
    ray = await asyncio.create_subprocess_exec(*start.command(environment.python, folder, *flags), env=variables)
    while ray.returncode is None:
        with socket.socket() as probe:
            if not probe.connect_ex((environ.LOOPBACK, contract.RAY_DASHBOARD_PORT)):
                return ray
        await asyncio.sleep(0.1)
    raise InstallError(f"`ray start` {describe_exit(ray.returncode)}. The image, or pip=, may have an unsuitable Ray.")


async def _conclude(config: WorkerConfig, attempts: Attempts) -> None:
    code, reason = await attempts.result
    if reason:
        await asyncio.sleep(_HUB_DELAY)
        await _record_failure(config, attempts.attempt, reason)
    (Path(config.scratch) / contract.RAY_VERDICT_FILE).write_text(str(code))


async def _earlier_outcome(config: WorkerConfig) -> facts.Outcome:
    """Without it, a job that has succeeded might run again. If it cannot be read, the job fails."""
    for _ in range(int(SAVE_PATIENCE)):
        with contextlib.suppress(OSError):
            return Ledger(config).read()
        await asyncio.sleep(1)
    return Ledger(config).read()


async def _record_failure(config: WorkerConfig, attempt: int, note: str) -> None:
    await Recorder(config, attempt).save({"reason": "failed", "note": note}, patience=SAVE_PATIENCE)


class _Failed(BaseHTTPRequestHandler):
    """Answers in the place of a Ray that cannot start. KubeRay would wait for it, and hold the slice, for ever."""

    def do_GET(self) -> None:
        body = json.dumps({"status": "FAILED", "message": "Ray's head could not start."}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
