"""What a notebook asks of a machine: directly for `here`, and otherwise through `calls.py`."""

from __future__ import annotations

import contextlib
import io
import json
import os
import secrets
import shutil
import socket
import sys
import time
import zipfile
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict

from tpu_nb._keeper import chips, follower, idle, pythons, survey, volumes
from tpu_nb._keeper.registry import Refusal, Registry, cannot_start, share_task, start_keeper
from tpu_nb._keeper.seat import KEEPER_FILE, SETUP_FILE, Setup
from tpu_nb._keeper.store import JobFolder, Record, Store, locked, machine_home, make_private, workload_of
from tpu_nb._protocol import contract, environ
from tpu_nb._protocol.names import resource_name
from tpu_nb.errors import TpuError

_SHARING_PATIENCE = 5.0  # for a file server to show one machine what another wrote

Volume = tuple[str, str]  # a bucket and a path in it, or no bucket and a folder


class Kit(TypedDict):
    """All that one machine needs for a job."""

    record: Record
    config: dict[str, Any]  # the worker's, but for this machine's paths
    files: dict[str, bytes]
    env: dict[str, str]
    python: str
    storage: Volume | None
    mounts: dict[str, Volume]
    claim: str


class Agent(Registry):
    def __init__(self, environment: Mapping[str, str]) -> None:
        """Jobs inherit the `environment`."""
        super().__init__(Store(machine_home() / "jobs"))
        self._environment = environment
        self._mounted: list[str] = []

    def facts(self) -> survey.Facts:
        return survey.facts()

    def holder(self) -> tuple[str, str]:
        """The job that has this machine or, with none, what else keeps a job from the chips."""
        job = chips.claimant()
        return job, chips.obstacle() if chips.count() and not job else ""

    def pythons(self, path: str | None) -> tuple[list[pythons.Python], bool]:
        """The machine's own, and whether it has been given pip."""
        return pythons.own(path or self._environment.get("PATH")), (pythons.tools() / "pip").is_dir()

    def give_pip(self, archive: bytes) -> None:
        make_private(machine_home())
        with locked(machine_home() / ".python.lock"):
            if not (pythons.tools() / "pip").is_dir():
                zipfile.ZipFile(io.BytesIO(archive)).extractall(partial := pythons.tools() / ".partial")
                (partial / "pip").rename(pythons.tools() / "pip")

    def permissions(self, url: str, wanted: list[str]) -> list[str]:
        """Those that the VM's own account has, by the `testIamPermissions` at this address."""
        return list(idle.call("POST", url, {"permissions": wanted}).get("permissions", ()))

    def leave_mark(self, folder: str) -> str:
        """Makes the folder, with a file in it that machines which share it will see."""
        mark = Path(folder, f".tpu-nb-probe-{secrets.token_hex(4)}")
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        return str(mark)

    def sees(self, path: str) -> bool:
        deadline = time.monotonic() + _SHARING_PATIENCE
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.2)
        return os.path.exists(path)

    def remove_mark(self, mark: str) -> None:
        os.unlink(mark)

    def lead(self, kit: Kit, task_holder: str | None) -> Refusal | Record:
        """Creates the job as its host 0. The others `follow` at the port that its record has as `door`."""
        record = kit["record"]
        record["created"] = datetime.now(timezone.utc).isoformat(timespec="microseconds")  # one clock orders the queue

        def launch(folder: JobFolder) -> None:
            with _listen(record["hosts"]) as hub, _listen(record["hosts"]) as door:
                record["port"], record["door"] = hub.getsockname()[1], door.getsockname()[1]
                if task_holder:
                    share_task(folder, task_holder)
                self._start(folder, kit, "lead", [hub, door])

        return self.add(record, lambda other: workload_of(record).queues, launch) or record

    def follow(self, kit: Kit, addresses: list[str]) -> None:
        record, guests = kit["record"], machine_home() / "guests"
        folder, token = JobFolder(guests / f"{record['uid']}-{record['host']}"), kit["files"][contract.TOKEN_FILE]
        with follower.dial(addresses, record["door"], token.decode(), record["host"]) as leader, Store(guests).locked():
            for left in filter(lambda path: not JobFolder(path).is_kept(), guests.glob("[!.]*")):  # as by a reboot
                shutil.rmtree(left, ignore_errors=True)
            try:
                folder.path.mkdir(mode=0o700)
                self._start(folder, kit, "follow", [leader])
            except OSError as error:
                raise cannot_start(error, guests) from None

    def mount(self, bucket: str, inside: str) -> str:
        """For reading, until `unmount` or the end of this agent."""
        if not shutil.which("gcsfuse"):
            raise TpuError(f"It has no gcsfuse. Fetch the files with: gcloud storage cp -r gs://{bucket}/{inside} .")
        volumes.mount(bucket, inside, place := str(volumes.mount_point(secrets.token_hex(8))), True)
        self._mounted.append(place)
        return place

    def unmount(self, place: str) -> None:
        volumes.unmount(place)
        with contextlib.suppress(ValueError):  # another session mounted it
            self._mounted.remove(place)

    def close(self) -> None:
        for place in self._mounted.copy():
            self.unmount(place)

    def _start(self, folder: JobFolder, kit: Kit, role: str, sockets: list[socket.socket]) -> None:
        record = kit["record"]
        setup: Setup = {"python": kit["python"], "buckets": [], "claim": kit["claim"]}

        def path_of(volume: Volume, read_only: bool) -> str:
            if not volume[0]:
                return volume[1]
            place = str(volumes.mount_point(f"{record['uid']}-{record.get('host', 0)}-{len(setup['buckets'])}"))
            setup["buckets"].append((*volume, place, read_only))
            return place

        storage = kit["storage"]
        config = kit["config"] | {
            "hub_port": record["port"],
            "scratch": str(folder.scratch),
            "outcome_file": str(folder.outcome),
            "kept_packages": str(machine_home() / "packages"),
            "tools": str(pythons.tools()),
            "storage": storage and f"{path_of(storage, False)}/{resource_name(record['name'])}",
            "bucket": (storage and storage[0]) or None,
            "links": {name: path_of(volume, True) for name, volume in kit["mounts"].items()},
        }
        folder.fill(
            {**kit["files"], contract.CONFIG_FILE: json.dumps(config).encode(), SETUP_FILE: json.dumps(setup).encode()}
        )
        command = [sys.executable, "-I", "-S", str(folder.path / KEEPER_FILE), role]
        ours = {"TPU_NB_HOME": str(machine_home().parent)}
        start_keeper(folder, record, command, {**self._environment, **kit["env"], **ours}, sockets)


def _listen(hosts: int) -> socket.socket:
    """On a free port, which is open to other machines only if there are any."""
    if hosts > 1 and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("" if hosts > 1 else environ.LOOPBACK, 0), backlog=4096)
