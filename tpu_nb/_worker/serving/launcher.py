"""Starts a replica's server, keeps why it failed, and pauses the service once no replica has had a request."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import tarfile
import threading
import time
from collections import deque
from pathlib import Path

from tpu_nb._protocol import contract, services
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._protocol.services import Plan, Role
from tpu_nb._worker import kube
from tpu_nb._worker.processes import describe_exit, kill_group
from tpu_nb._worker.serving import front, ray_nodes
from tpu_nb._worker.serving.control import InCluster, OnThisMachine
from tpu_nb._worker.supervisor.environment import Environment, why_not_started
from tpu_nb._worker.supervisor.output import Log
from tpu_nb._worker.units import duration_text

_KEPT_LINES = 400  # vLLM follows the cause with two long tracebacks
_LOOK_EVERY = 30.0


def main(folder: Path, role: Role, *command: str) -> int:
    plan: Plan = json.loads((folder / services.PLAN_FILE).read_bytes())
    if role == "watcher":
        return _fall_back(plan)
    return Launcher(plan, WorkerConfig.from_json((folder / contract.CONFIG_FILE).read_bytes()), role).run(list(command))


class Launcher:
    def __init__(self, plan: Plan, config: WorkerConfig, role: Role) -> None:
        self._plan, self._config, self._role = plan, config, role
        self._control = InCluster(plan) if "stop" in plan else OnThisMachine(plan)
        self._log, self._last = Log(0, 0), deque[str](maxlen=_KEPT_LINES)
        self._server: subprocess.Popen[str] | None = None
        self._front: front.Front | None = None
        self._is_stopping = self._was_ready = False
        self._used = time.time() + services.STARTUP_LIMIT  # until it is ready
        self._tokens = 0.0

    def run(self, command: list[str]) -> int:
        signal.signal(signal.SIGTERM, self._terminate)
        try:
            variables, start = self._prepare()
            command = ray_nodes.join(self._plan, self._role, command, variables, self._say)
            how = f"It {describe_exit(self._serve(command, variables, start))}"
        except Exception as error:  # of any kind, or nobody would hear of it, and the service would never pause
            self._log.write("stderr", [how := f"It could not be started: {why_not_started(error)}"])
        follows_its_leader = self._role == "worker" and self._plan["kind"] == "model"
        starts_again = self._was_ready and isinstance(self._control, InCluster)
        if not (self._is_stopping or starts_again or follows_its_leader):
            with contextlib.suppress(OSError):
                revision, lines = os.environ[services.REVISION_VARIABLE], [line[:500] for line in self._last]
                self._control.write({"failure": {"revision": revision, "how": how, "lines": lines}})
                self._pause_if_idle(0, "it kept failing")  # or it would start again and again, on chips that are billed
        return 0 if self._is_stopping else 1

    def _prepare(self) -> tuple[dict[str, str], Path | None]:
        if self._plan["kind"] == "model":
            return {"PYTHONUNBUFFERED": "1", **os.environ}, None
        environment = Environment(self._config, 0)
        shutil.rmtree(environment.folder, ignore_errors=True)  # a container that starts again finds it as it was
        archive = b"".join(part.read_bytes() for part in sorted(Path(self._plan["files"]).glob("[0-9]*")))
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extraction_filter = lambda member, path: member  # the user's own
            files.extractall(environment.workdir)
        asyncio.run(environment.prepare(self._log, self._say))
        variables = environment.variables()
        paths = [*(str(environment.start / it) for it in self._plan["import_from"]), variables.get("PYTHONPATH")]
        return variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}, environment.start

    def _serve(self, command: list[str], variables: dict[str, str], start: Path | None) -> int:
        port = 0
        if self._plan["has_front"] and self._role != "worker":
            listener = front.listen(isinstance(self._control, InCluster))
            self._front, port = front.Front(listener, self._plan["port"]), listener.getsockname()[1]
        if self._plan["kind"] == "command" and self._role != "worker":
            self._log.write("stdout", [f"{services.AWAITS_PORT} {self._plan['port']}"])
        self._server = server = subprocess.Popen(
            command,
            env=variables,
            cwd=start,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        (copying := threading.Thread(target=self._copy_output, daemon=True)).start()
        if self._role != "worker":
            threading.Thread(target=self._watch, args=(port,), daemon=True).start()
        # A plain wait would sleep through a SIGTERM that another thread has caught.
        while (code := server.poll()) is None:
            time.sleep(0.1)
        kill_group(server.pid)
        copying.join(2)
        return code

    def _copy_output(self) -> None:
        assert self._server and self._server.stdout
        for line in self._server.stdout:
            self._say(line.rstrip("\n"))

    def _say(self, line: str) -> None:
        self._last.append(line)
        self._log.write("stdout", [line])

    def _terminate(self, *signal_: object) -> None:
        self._is_stopping = True
        if not self._server:
            os._exit(0)
        with contextlib.suppress(OSError):
            os.killpg(self._server.pid, signal.SIGTERM)
        (deadline := threading.Timer(self._config.grace, kill_group, [self._server.pid])).daemon = True
        deadline.start()

    def _watch(self, port: int) -> None:
        every, next_look = min(_LOOK_EVERY, self._plan["idle_timeout"] / 4), 0.0
        while not self._is_stopping:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if not self._was_ready and self._answers():
                    self._used, self._was_ready, next_look = time.time(), True, 0
                    if self._front:
                        self._front.is_ready = True
                    self._control.write({"failure": None, "port": port})
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + every
                with contextlib.suppress(OSError, http.client.HTTPException):
                    if self._was_ready and self._role == "server":
                        self._control.release_gpus()
                    self._pause_if_idle(self._last_use(), "it had no request")
            time.sleep(every if self._was_ready else 0.2)

    def _answers(self) -> bool:
        if self._plan["kind"] == "command":
            socket.create_connection(("localhost", self._plan["port"]), timeout=5).close()
            return True
        return self._get("/-/routes" if self._plan["kind"] == "ray" else "/health") != "{}"

    def _last_use(self) -> float:
        if self._was_ready and self._front:
            self._used = max(self._used, self._front.last_use())
        elif self._was_ready:
            now = services.sums(self._get("/metrics"))
            tokens = now.get(services.VLLM_TOKENS)
            # With no metrics, as under --disable-log-stats, it cannot be told from one that is in use.
            if tokens != self._tokens or now.get(services.VLLM_RUNNING) or now.get(services.VLLM_WAITING):
                self._used, self._tokens = time.time(), tokens or 0
        return min(self._used, time.time())

    def _pause_if_idle(self, used: float, why: str) -> None:
        active, limit = self._control.read().get("active", 0), self._plan["idle_timeout"]
        if used > active:
            self._control.write({"active": used})
        elif time.time() - active > limit:
            self._say(f"Pausing the service, since {why} for {duration_text(limit)}.")
            self._control.write({"paused": f"{why} for {duration_text(limit)}"})
            self._control.stop()

    def _get(self, path: str) -> str:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._plan["port"], timeout=10)) as server:
            server.request("GET", path)
            if (answer := server.getresponse()).status != 200:
                raise OSError(f"{path} answered {answer.status}")
            return answer.read().decode(errors="replace")


def _fall_back(plan: Plan) -> int:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    control, deadline = InCluster(plan), time.monotonic() + plan["fallback_after"]
    while True:
        with contextlib.suppress(OSError):
            pods = [
                it for it in kube.call("GET", plan["tpu_pods"])["items"] if "deletionTimestamp" not in it["metadata"]
            ]
            is_paused = not kube.call("GET", plan["stop"])["spec"].get("replicas")
            if is_paused or sum("nodeName" in pod["spec"] for pod in pods) >= plan["hosts"]:
                return 0
            if time.monotonic() > deadline:
                control.write({"active": time.time()})
                control.scale_gpus(plan["gpu_replicas"])
                return 0
        time.sleep(min(5, plan["fallback_after"] / 4))
