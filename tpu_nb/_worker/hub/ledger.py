"""Where the job's journal and outcome outlast its pods: a file, or a Secret that the JobSet owns."""

from __future__ import annotations

import base64
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from tpu_nb._protocol import facts, wire
from tpu_nb._protocol.contract import LEDGER_KEY, LEDGER_LIMIT, TASK_FILE, WorkerConfig
from tpu_nb._worker import kube

_RESERVE = 32 << 10


class Ledger:
    def __init__(self, config: WorkerConfig) -> None:
        self._file = Path(config.outcome_file) if config.outcome_file else None
        self._secret = config.outcome_secret
        self._task_secrets = config.task_secrets if self._secret else []  # the right to them comes with that to this
        self._reserve = self._file.with_suffix(".reserve") if self._file and config.has_keeper else None

    def read(self) -> facts.Outcome:
        """What the attempt before left. It is empty only if there is surely nothing; a failure is an `OSError`."""
        if self._file:
            return self._read_file(self._file)
        if self._secret and (stored := self._call("GET", self._secret).get("data", {}).get(LEDGER_KEY)):
            return cast(facts.Outcome, next(wire.stored_frames(zlib.decompress(base64.b64decode(stored))))[0])
        return {}

    def write(self, versions: Iterator[bytes]) -> None:
        """The first that there is room for."""
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            partial = self._file.with_suffix(".partial")
            try:
                partial.write_bytes(next(versions))
                partial.replace(self._file)
            finally:
                partial.unlink(missing_ok=True)
        elif self._secret:
            for data in map(zlib.compress, versions):
                if len(data) <= LEDGER_LIMIT:
                    break
            self._call("PATCH", self._secret, {"data": {LEDGER_KEY: base64.b64encode(data).decode()}})

    def make_reserve(self) -> None:
        """Room on the disk, for saying that there is none."""
        if self._reserve:
            self._reserve.write_bytes(bytes(_RESERVE))

    def free_reserve(self) -> None:
        if self._reserve:
            self._reserve.unlink(missing_ok=True)

    def empty_task_secrets(self) -> None:
        for secret in self._task_secrets:
            self._call("PATCH", secret, {"data": {TASK_FILE: ""}})

    def read_key(self, secret: str, key: str) -> bytes:
        return base64.b64decode(self._call("GET", secret).get("data", {}).get(key, ""))

    def _read_file(self, path: Path) -> facts.Outcome:
        try:
            with open(path, "rb") as file:
                return cast(facts.Outcome, wire.read_frame(file.readinto)[0])
        except FileNotFoundError:
            return {}
        except (wire.WireError, ConnectionResetError):  # garbled or cut short, which no later try would mend
            path.replace(path.with_suffix(".damaged"))
            print("The history of this job's earlier attempts is damaged, and was set aside.", file=sys.stderr)
            return {}

    def _call(self, method: str, secret: str, body: object = None) -> Any:
        return kube.call(method, kube.secret_path(secret), body)
