"""Installs that outlast their job, on a machine that does. A layer is made once, and never changed."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import sys
import sysconfig
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

_UNUSED_DAYS = 30
_BY_NAME = re.compile(
    r"[\w.-]+\s*(\[[\w\s,.-]*\])?\s*([<>=!~][^@/]*)?(;.*)?(\s+--hash\S+)*|(-i|--(extra-)?index-url)\b.*"
)
_A_FILE = re.compile(r"\S+\.(whl|zip|gz|tgz|bz2)\b")


def can_be_kept(requirements: Sequence[str]) -> bool:
    """What is at a path or a URL may be something else tomorrow."""
    return all(_BY_NAME.fullmatch(line) and line[0] != "." and not _A_FILE.match(line) for line in requirements)


class Layer:
    def __init__(self, kept: Path, requirements: Sequence[str], below: Sequence[str]) -> None:
        """It holds only what the folders `below` lack, so it is another layer once they change."""
        present = [sorted(path.name for path in Path(folder).glob("*-info")) for folder in below]
        settings = sorted(item for item in os.environ.items() if item[0].startswith("PIP_"))
        key = repr([sys.executable, sys.version, list(requirements), list(below), present, settings])
        self._folder = kept / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]
        self._seal = self._folder / "installed-by"
        self.packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(self._folder)}))

    @property
    def is_whole(self) -> bool:
        return self._seal.exists()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Machines may share their home."""
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self._folder.with_suffix(".lock"), "wb") as lock:  # whose time is that of its last use
            await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            yield

    def clear(self) -> str:
        """Removes what an interrupted install left, and layers that nobody uses any more."""
        for lock in self._folder.parent.glob("*.lock"):
            with contextlib.suppress(OSError):
                if time.time() - lock.stat().st_mtime > _UNUSED_DAYS * 24 * 3600:
                    lock.with_suffix("").joinpath(self._seal.name).unlink(missing_ok=True)
                    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                    lock.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        return str(self._folder)

    def seal(self, python: Path) -> None:
        self._seal.write_bytes(bytes(python))

    def copy_scripts(self, python: Path) -> None:
        """They name the Python of the job that installed them."""
        for script in self._folder.glob("bin/*"):
            if (copy := python.with_name(script.name)).exists() or not script.is_file():
                continue
            with open(script, "rb") as file:
                text = file.read() if file.peek(2).startswith(b"#!") else None
            if text is None:
                copy.symlink_to(script)
            else:
                copy.write_bytes(text.replace(self._seal.read_bytes(), bytes(python)))
                copy.chmod(0o755)
