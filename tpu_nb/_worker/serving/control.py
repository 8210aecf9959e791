"""How a replica reads and changes its own service. Every failure is an `OSError`."""

from __future__ import annotations

import base64
import json
import os
import signal
from pathlib import Path
from typing import Any, cast

from tpu_nb._protocol.services import Plan, State
from tpu_nb._worker import kube


def encoded(state: State) -> dict[str, str]:
    return {key: base64.b64encode(json.dumps(value).encode()).decode() for key, value in state.items()}


def decoded(secret: dict[str, Any]) -> State:
    return cast(State, {key: json.loads(base64.b64decode(text)) for key, text in secret.get("data", {}).items()})


class InCluster:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def read(self) -> State:
        return decoded(kube.call("GET", kube.secret_path(self._plan["state"])))

    def write(self, state: State) -> None:
        kube.call("PATCH", kube.secret_path(self._plan["state"]), {"data": encoded(state)})

    def stop(self) -> None:
        self.scale_gpus(0)
        if self._plan["kind"] == "ray":  # KubeRay heeds no change to its replicas
            kube.call("DELETE", self._plan["stop"])
        else:
            kube.call("PATCH", self._plan["stop"], {"spec": {"replicas": 0}})

    def release_gpus(self) -> None:
        """A server gets requests only once its pod is ready, which is some probes after it begins to answer."""
        if path := self._plan.get("tpu_servers"):
            pods = (it for it in kube.call("GET", path)["items"] if "deletionTimestamp" not in it["metadata"])
            conditions = (it for pod in pods for it in pod["status"].get("conditions", ()))
            if any((it["type"], it["status"]) == ("Ready", "True") for it in conditions):
                self.scale_gpus(0)

    def scale_gpus(self, count: int) -> None:
        if (path := self._plan.get("gpu_scale")) and kube.call("GET", path)["spec"].get("replicas", 0) != count:
            kube.call("PATCH", path, {"spec": {"replicas": count}})


class OnThisMachine:
    def __init__(self, plan: Plan) -> None:
        self._file = Path(plan["state"])

    def read(self) -> State:
        return cast(State, json.loads(self._file.read_text()))

    def write(self, state: State) -> None:
        self._file.with_suffix(".partial").write_text(json.dumps(self.read() | state))
        self._file.with_suffix(".partial").replace(self._file)

    def stop(self) -> None:
        os.kill(os.getpid(), signal.SIGTERM)

    def release_gpus(self) -> None:
        pass
