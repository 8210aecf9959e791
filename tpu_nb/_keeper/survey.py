"""What a machine can tell of itself. It changes nothing."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
from pathlib import Path
from typing import TypedDict

from tpu_nb._keeper import chips, idle
from tpu_nb._keeper.store import machine_home


class Facts(TypedDict):
    identity: str  # the same by whatever name the machine is reached
    chips: dict[str, int]
    tpu: dict[str, str]  # Google's words for its place in a slice, such as ACCELERATOR_TYPE and WORKER_ID
    peers: str  # the same on all hosts of one slice
    addresses: list[str]  # the likeliest for other machines first
    home: str  # the user's
    folder: str  # ours
    has_gcsfuse: bool


def facts() -> Facts:
    found = chips.count()
    tpu, peers = _place_in_slice() if found else ({}, "")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return {
        "identity": f"{boot} {os.readlink('/proc/self/ns/net')}",
        "chips": found,
        "tpu": tpu,
        "peers": peers,
        "addresses": _addresses(peers),
        "home": str(Path.home()),
        "folder": str(machine_home()),
        "has_gcsfuse": bool(shutil.which("gcsfuse")),
    }


def metadata(path: str) -> str:
    """Of this VM, from where JAX reads it too. It is empty if there is no answer."""
    with contextlib.suppress(*idle.FAILURES):
        return idle.metadata(path)
    return ""


def _place_in_slice() -> tuple[dict[str, str], str]:
    if "TPU_SKIP_MDS_QUERY" in os.environ:  # as in Colab, and wherever a host is set up to work alone
        return {}, ""
    tpu = dict(re.findall(r"^(\w+): *'?(.*?)'?\s*$", metadata("attributes/tpu-env"), re.MULTILINE))
    if not tpu:
        return {}, ""
    if number := metadata("attributes/agent-worker-number").strip():
        tpu["WORKER_ID"] = number
    return tpu, metadata("attributes/worker-network-endpoints").strip()


def _addresses(peers: str) -> list[str]:
    own = re.findall(r"-- ([\d.]+)\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    reached = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    in_slice = [address for address in own if address in re.split("[,:]", peers)]
    found = dict.fromkeys([*in_slice, *reached, *own, socket.gethostname()])
    return [address for address in found if not address.startswith(("127.", "::1"))]
