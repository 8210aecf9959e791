#!/usr/bin/env python3
"""Deletes this TPU slice once it has had no job, no process on its chips and no login for a while.

tpu_nb gives it to the VMs that it makes as their start-up script, so it runs as root after each boot, and stands alone.
Each VM tells the others for how long it has been idle, and the first of each slice decides. Its settings are the
VM's attribute `tpu-nb-idle`. Without that it deletes nothing.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import socket
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any

ATTRIBUTE = "tpu-nb-idle"
PORT = 8492
_LOOK_EVERY = 2.0
FAILURES = (OSError, ValueError, KeyError, http.client.HTTPException)


def metadata(path: str) -> str:
    server = os.environ.get("GCE_METADATA_IP") or "metadata.google.internal"
    url = f"http://{server}/computeMetadata/v1/instance/{path}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers={"Metadata-Flavor": "Google"}), timeout=5) as answer:
        return str(answer.read().decode())


def call(method: str, url: str, body: object = None) -> Any:
    """One of Google's APIs, as the VM's own account."""
    token = json.loads(metadata("service-accounts/default/token"))["access_token"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), timeout=30) as answer:
        return json.load(answer)


def is_in_use() -> bool:
    names, parents, commands = {}, {}, {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name, _, rest = (process / "stat").read_text().partition("(")[2].rpartition(")")
            names[process.name], parents[process.name] = name, rest.split()[1]
            commands[process.name] = command = (process / "cmdline").read_bytes()
            if b"/keeper.zip\0" in command or any(map(_is_a_chip, (process / "fd").iterdir())):
                return True
    # A notebook that only looks is no login.
    ours = [pid for pid, command in commands.items() if b"tpu_nb._keeper" in command]
    started = (pid for pid in commands if names.get(parents[pid], "").startswith("sshd") and commands[pid])
    return any(pid not in ours and not names[pid].startswith("sshd") for pid in started)


class Watch:
    def __init__(self) -> None:
        self._used = time.monotonic()

    def run(self) -> None:
        threading.Thread(target=self._tell, daemon=True).start()
        next_check = 0.0
        while True:
            time.sleep(_LOOK_EVERY)
            if is_in_use():
                self._used = time.monotonic()
            elif time.monotonic() > next_check:
                try:
                    pause = self._delete_if_idle()
                except FAILURES as error:
                    print(f"tpu_nb could not delete this slice, or see whether it should: {error}", flush=True)
                    pause = 30
                next_check = time.monotonic() + min(pause, 30)  # the settings may change

    def _idle(self) -> float:
        return time.monotonic() - self._used

    def _delete_if_idle(self) -> float:
        """Returns the seconds until it could be due."""
        settings = json.loads(metadata("attributes/?recursive=true")).get(ATTRIBUTE)
        if not settings or metadata("attributes/agent-worker-number").strip() != "0":
            return 30
        settings = json.loads(settings)
        if (left := settings["seconds"] - self._idle()) <= 0:
            nodes = [call("GET", url) for url in settings["nodes"]]
            others = (it["ipAddress"] for node in nodes for it in node["networkEndpoints"])
            left = settings["seconds"] - min(map(_idle_at, others))
        if left <= 0:
            call("DELETE", settings["delete"])
        return float(left if left > 0 else 30)

    def _tell(self) -> None:
        with socket.create_server(("", PORT)) as listener:
            while True:
                with contextlib.suppress(OSError), listener.accept()[0] as caller:
                    caller.sendall(f"{self._idle():.1f}".encode())


def _idle_at(address: str) -> float:
    """A VM that does not answer must not keep the others billed."""
    with contextlib.suppress(*FAILURES), socket.create_connection((address, PORT), timeout=5) as peer:
        return float(peer.recv(100))
    return float("inf")


def _is_a_chip(link: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(re.fullmatch(r"/dev/(accel|vfio/)\d+", os.readlink(link)))
    return False


if __name__ == "__main__" and os.fork() == 0:  # the VM's start waits for its script
    os.setsid()
    sys.stdout = sys.stderr = open("/var/log/tpu-nb-idle.log", "a")  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(sys.stdout.fileno(), stream)
    Watch().run()
