"""Buckets as folders, through the machine's own gcsfuse and with its own credentials."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tpu_nb._keeper.store import machine_home
from tpu_nb.errors import TpuError

# A cached "no such file" could make another host's checkpoint look unfinished. Orbax renames whole folders.
_SHARED = ("--metadata-cache-ttl-secs=0", "--metadata-cache-negative-ttl-secs=0", "--rename-dir-limit=200000")
_READ_ONLY = ("-o", "ro")


def mount_point(name: str) -> Path:
    """Apart from jobs' folders, which are removed with all that is in them."""
    return machine_home() / "mounts" / name


def mount(bucket: str, inside: str, place: str, read_only: bool) -> None:
    os.makedirs(place, mode=0o700, exist_ok=True)
    flags = ["--implicit-dirs", *([f"--only-dir={inside}"] if inside else []), *(_READ_ONLY if read_only else _SHARED)]
    with tempfile.TemporaryFile("w+", errors="replace") as said:  # its daemon would hold a pipe open
        if subprocess.call(["gcsfuse", *flags, bucket, place], stdin=subprocess.DEVNULL, stdout=said, stderr=said):
            unmount(place)
            said.seek(0)
            raise TpuError(
                f"gcsfuse could not mount gs://{bucket}: {' '.join(said.read().split())[-500:]}\n"
                "The bucket must exist, and the machines' own account needs roles/storage.objectUser on it"
            )


def unmount(place: str) -> None:
    if program := shutil.which("fusermount3") or shutil.which("fusermount"):
        subprocess.run([program, "-u", "-z", place], capture_output=True)
    with contextlib.suppress(OSError):
        os.rmdir(place)
