"""Services on this machine. Each is a folder and a launcher, and has one replica, on CPUs."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from tpu_nb._backends import folders
from tpu_nb._backends.base import Progress
from tpu_nb._keeper.store import locked, make_private
from tpu_nb._model.records import LogLine, parse_log_line
from tpu_nb._model.services import Replica, ServiceInfo, ServiceRecord, ServiceSpec
from tpu_nb._model.spec import JobSpec
from tpu_nb._model.volumes import Volume
from tpu_nb._protocol import contract, environ, services
from tpu_nb._protocol.names import resource_name
from tpu_nb._transport.stream import Stream, dial_loopback
from tpu_nb._worker.archive import worker_zip
from tpu_nb.errors import TpuError

_RECORD, _START, _STATE, _PROCESS, _LOG = "record.json", "start.json", "state.json", "process.json", "log"
_ENGINE = ("transformers", "torch", "accelerate", "fastapi", "uvicorn", "openai")
_SIMULATED = (
    "The local cluster runs one replica on CPUs, with no fallback. Of vLLM's settings it heeds only "
    "--served-model-name, so it asks for no key."
)
_FOR_THE_HUB = ("HF_", "XDG_CACHE_HOME")  # so that the notebook's downloads serve


class LocalServices:
    def __init__(
        self, root: Path, folder_of: Callable[[Volume], Path], volumes: Callable[[JobSpec], dict[str, Any]]
    ) -> None:
        self._root, self._folder_of, self._volumes = root, folder_of, volumes

    def apply(self, spec: ServiceSpec, progress: Progress) -> None:
        folder = self._folder(spec.job.name)
        command, variables = self._command(spec), {"JAX_PLATFORMS": "cpu", **spec.job.env}
        paths = self._volumes(spec.job)
        config = folders.config_of(spec.job, hub_address="", scratch=str(folder / "scratch"), **paths).to_json()
        seen = json.dumps([command, variables, config, spec.port, spec.what, spec.made_by]).encode() + spec.files
        record = spec.record(hashlib.sha256(seen).hexdigest()[:12], None)
        if spec.most > 1 or spec.fallback or (spec.kind == "model" and (spec.args or "VLLM_API_KEY" in variables)):
            print(_SIMULATED, file=sys.stderr)
        make_private(self._root)
        with locked(self._root / ".lock"):
            old = self.find(spec.job.name)
            if not (old and old.record.revision == record.revision and old.replicas):
                self._stop(folder, progress)
                _refuse_if_taken(spec.port if spec.kind == "command" else 0)
                shutil.rmtree(folder, ignore_errors=True)
                make_private(folder / "files")
                (folder / "files/0").write_bytes(spec.files)
                (folder / contract.WORKER_FILE).write_bytes(worker_zip())
                (folder / contract.CONFIG_FILE).write_text(config)
                plan = spec.plan(
                    spec.port if spec.kind == "command" else 0, True, f"{folder}/files", f"{folder}/{_STATE}"
                )
                variables |= {services.REVISION_VARIABLE: record.revision, environ.ADDRESS_VARIABLE: environ.LOOPBACK}
                _write(folder / _START, json.dumps({"plan": plan, "command": command, "env": variables}))
                self._start(folder)
            _write(folder / _RECORD, record.to_json())

    def find(self, name: str) -> ServiceInfo | None:
        return self._read(self._folder(name))

    def all(self) -> list[ServiceInfo]:
        return [info for folder in sorted(self._root.glob("[a-z]*")) if (info := self._read(folder))]

    def ready(self, record: ServiceRecord) -> list[Replica]:
        return [it for it in info.replicas if it.is_ready] if (info := self.find(record.name)) else []

    def scale(self, info: ServiceInfo, replicas: int, progress: Progress) -> None:
        folder = self._folder(info.record.name)
        with locked(self._root / ".lock"):
            if not replicas:
                self._stop(folder, progress)
                _write(folder / _STATE, json.dumps({"paused": ""}))
            elif not _launcher(folder):
                _refuse_if_taken(json.loads((folder / _START).read_text())["plan"]["port"])
                self._start(folder)
        if replicas > 1:
            print(_SIMULATED, file=sys.stderr)

    def tend(self, info: ServiceInfo) -> None:
        pass

    def delete(self, info: ServiceInfo, progress: Progress) -> None:
        with locked(self._root / ".lock"):
            self._stop(folder := self._folder(info.record.name), progress)
            shutil.rmtree(folder, ignore_errors=True)

    def dial(self, record: ServiceRecord, replica: Replica) -> Stream:
        return dial_loopback(json.loads((self._folder(record.name) / _STATE).read_text()).get("port", 0))

    def lines(self, info: ServiceInfo, most: int) -> list[LogLine]:
        with (
            contextlib.suppress(FileNotFoundError),
            open(self._folder(info.record.name) / _LOG, errors="replace") as log,
        ):
            return [line for raw in deque(log, most) if (line := parse_log_line(raw.rstrip("\n"), 0, info.created))]
        return []

    def why_waiting(self, info: ServiceInfo) -> str:
        return ""

    def _command(self, spec: ServiceSpec) -> list[str]:
        if spec.kind != "model":
            return list(spec.args)
        paths = [*filter(None, spec.job.env.get("PYTHONPATH", "").split(os.pathsep))]
        lacking = [
            it for it in _ENGINE if not importlib.util.find_spec(it) and not any(Path(p, it).exists() for p in paths)
        ]
        if lacking:
            raise TpuError(
                f"The local cluster serves a model with transformers, and this Python lacks {', '.join(lacking)}. "
                'Install them: pip install "tpu_nb[serve]"'
            )
        model = str(self._folder_of(spec.weights)) if spec.weights else spec.model
        if spec.weights and not Path(model, "config.json").exists():
            raise TpuError(f"{model} has no config.json. Serve a folder that save_pretrained has written.")
        return [sys.executable, "-m", "tpu_nb._worker.serving.cpu_engine", model, spec.what]

    def _start(self, folder: Path) -> None:
        start = json.loads((folder / _START).read_text())
        plan, command = start["plan"], start["command"]
        if not plan["port"]:
            with socket.create_server((environ.LOOPBACK, 0)) as probe:
                plan["port"] = probe.getsockname()[1]
        shutil.rmtree(folder / "scratch", ignore_errors=True)
        _write(folder / services.PLAN_FILE, json.dumps(plan))
        _write(folder / _STATE, json.dumps({"active": time.time()}))
        for_the_hub = {name: value for name, value in os.environ.items() if name.startswith(_FOR_THE_HUB)}
        variables = {**folders.inherited_variables(), **for_the_hub, "RAY_USAGE_STATS_ENABLED": "0", **start["env"]}
        if plan["kind"] == "model":
            command = [*command, str(plan["port"])]
            paths = [str(folder / contract.WORKER_FILE), variables.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        launcher = [sys.executable, str(folder / contract.WORKER_FILE), str(folder), "serve", "server", *command]
        with open(folder / _LOG, "wb") as log:
            # Through a shell that ends at once, so that it is no child of this kernel.
            detached = ["sh", "-c", '"$@" >&2 & echo $!', "sh", *launcher]
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": log, "start_new_session": True}
            pid = int(subprocess.check_output(detached, env=variables, cwd=folder, **options))
        with contextlib.suppress(psutil.Error):
            _write(folder / _PROCESS, json.dumps([pid, psutil.Process(pid).create_time()]))

    def _stop(self, folder: Path, progress: Progress) -> None:
        if launcher := _launcher(folder):
            with contextlib.suppress(psutil.NoSuchProcess):
                launcher.terminate()
        while _launcher(folder):
            progress("Waiting for the server to end")
            time.sleep(0.05)

    def _read(self, folder: Path) -> ServiceInfo | None:
        try:
            record = ServiceRecord.from_json((folder / _RECORD).read_text())
            launcher = _launcher(folder)
            state: services.State = json.loads((folder / _STATE).read_text())
            created = datetime.fromtimestamp((folder / _START).stat().st_mtime, UTC)
        except (FileNotFoundError, NotADirectoryError):
            return None
        failure = state.get("failure")
        if launcher and not failure and not state.get("paused"):
            since = datetime.fromtimestamp(launcher.create_time(), UTC)
            return ServiceInfo(record, created, 1, (Replica("local", bool(state.get("port")), since),))
        info = ServiceInfo(record, created, 0, (), failure, state.get("paused", ""))
        if failure or "paused" in state:
            return info
        lines = [line.text for line in self.lines(info, 20)]
        return ServiceInfo(record, created, 0, (), {"revision": record.revision, "how": "It has ended", "lines": lines})

    def _folder(self, name: str) -> Path:
        return self._root / resource_name(name)


def _launcher(folder: Path) -> psutil.Process | None:
    with contextlib.suppress(FileNotFoundError, psutil.Error):
        pid, born = json.loads((folder / _PROCESS).read_text())
        process = psutil.Process(pid)
        return process if abs(process.create_time() - born) < 2 and process.status() != psutil.STATUS_ZOMBIE else None
    return None


def _refuse_if_taken(port: int) -> None:
    """Whatever listens there would pass for the server."""
    with socket.socket() as probe:
        if port and not probe.connect_ex((environ.LOOPBACK, port)):
            raise TpuError(f"Port {port} is in use on this machine. Give the command and port= another.")


def _write(file: Path, text: str) -> None:
    file.with_suffix(".new").write_text(text)
    file.with_suffix(".new").replace(file)
