"""This machine's TPU chips, and who has them. Nothing here opens one."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import socket
import threading
from pathlib import Path

_GOOGLE = "0x1ae0"
_GENERATIONS = {"0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "tpu7x"}
_GENERATIONS |= {"0x0083": "tpu8i", "0x007c": "tpu8t"}
_BY_SUBSYSTEM = {"0x004e": "v2", "0x004f": "v3"}  # these two share the device 0x0027
_DEVICE = re.compile(r"/dev/(accel|vfio/)\d+")
_LIBTPU_LOCK = Path("/tmp/libtpu_lockfile")
# It is in no file system, so all users see it, and it goes with its process.
_CLAIM = "\0tpu_nb-machine"


def count() -> dict[str, int]:
    """By generation. Google's disks and network cards have the same vendor."""
    found: dict[str, int] = {}
    for folder in Path("/sys/bus/pci/devices").glob("*.0"):  # a chip may have further functions
        with contextlib.suppress(OSError):
            vendor, device = ((folder / name).read_text().strip() for name in ("vendor", "device"))
            generation = _GENERATIONS.get(device)
            if device == "0x0027":
                generation = _BY_SUBSYSTEM.get((folder / "subsystem_device").read_text().strip())
            if vendor == _GOOGLE and generation:
                found[generation] = found.get(generation, 0) + 1
    return found


def holders() -> list[int]:
    """Only root sees other users' processes."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if any(_DEVICE.fullmatch(_target(link)) for link in (process / "fd").iterdir()):
                found.append(int(process.name))
    return sorted(found)


def obstacle() -> str:
    """A clause that says what keeps a job from the chips. It is empty if nothing does."""
    for pid in holders() or _lock_holders():
        return f"its chips are held by {_described(pid)}"
    with contextlib.suppress(OSError):
        if os.getuid() not in (0, owner := _LIBTPU_LOCK.stat().st_uid) and not os.access(_LIBTPU_LOCK, os.W_OK):
            return f"{_user(owner)} has left {_LIBTPU_LOCK}, which blocks the chips until they or root remove it"
    return ""


def claim(words: str) -> socket.socket | None:
    """Takes the whole machine for one job, until the socket is closed. Whoever asks is told the `words`."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_CLAIM)
    except OSError:
        listener.close()
        return None
    listener.listen()

    def answer() -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller, contextlib.suppress(OSError):
                    caller.sendall(words.encode(errors="replace"))

    threading.Thread(target=answer, daemon=True).start()
    return listener


def claimant() -> str:
    """The words of the job that has this machine, if one has."""
    with socket.socket(socket.AF_UNIX) as caller, contextlib.suppress(OSError):
        caller.settimeout(5)
        caller.connect(_CLAIM)
        return caller.recv(1000).decode(errors="replace")
    return ""


def _lock_holders() -> list[int]:
    """Anybody may see who has locked a file."""
    with contextlib.suppress(OSError):
        file = _LIBTPU_LOCK.stat()
        name = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
        return [int(pid) for pid in re.findall(rf" (\d+) {name} ", Path("/proc/locks").read_text())]
    return []


def _target(link: Path) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(link)
    return ""


def _described(pid: int) -> str:
    """Its program and script alone, since later words may be secrets."""
    with contextlib.suppress(OSError):
        process = Path(f"/proc/{pid}")
        program, *words = (process / "cmdline").read_bytes().decode(errors="replace").split("\0")
        script = next((word for before, word in zip(["", *words], words, strict=False) if _is_code(before, word)), "")
        what = " ".join(filter(None, [os.path.basename(program), script]))
        return f"process {pid} ({what[:200]}) of {_user(process.stat().st_uid)}"
    return f"process {pid}"


def _is_code(before: str, word: str) -> bool:
    return before == "-m" or (word.endswith(".py") and before != "-c" and not word.startswith("-"))


def _user(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"
