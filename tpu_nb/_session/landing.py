"""Writes downloaded files: each appears whole or not at all, and never outside the target."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tpu_nb._protocol import wire
from tpu_nb._session.call import Call, Interrupt
from tpu_nb._worker.folders import Entry
from tpu_nb._worker.units import size_text
from tpu_nb.errors import TpuError

Arriving = Iterable[tuple[Entry, Iterable[wire.Buffer]]]
AnyPath = str | os.PathLike[str]


def path_text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)).strip() or "\0" in text:
        raise TpuError(f"{name} must be the path of a file or a folder, not {path!r}.")
    return str(text)


class Progress:
    def __init__(self, call: Call, doing: str, total: int | None) -> None:
        self.done = 0
        self._call, self._doing, self._total = call, doing, total
        self._shown = 0.0

    def add(self, size: int) -> None:
        self.done += size
        if time.monotonic() - self._shown > 1:
            self._shown = time.monotonic()
            whole = f" of {size_text(self._total)}" if self._total else ""
            self._call.waiting(f"{self._doing}: {size_text(self.done)}{whole}")


def land(files: Arriving, remote: str, local: AnyPath | None, progress: Progress) -> Path:
    """Returns the file or folder. A file goes into a folder that is given, and a folder takes the name that is."""
    name, given = PurePosixPath(remote).name, None if local is None else path_text("local", local)
    if given is None and name in ("", ".."):
        raise TpuError(f"{remote!r} has no name of its own. Say where it should go: download({remote!r}, 'fetched')")
    target, count = Path(given or name).expanduser(), 0
    try:
        for entry, chunks in files:
            if not entry.name and given and (target.is_dir() or given.endswith("/")):
                target /= name
            if entry.name and not (target / entry.name).parent.resolve().is_relative_to(target.resolve()):
                raise TpuError(f"{entry.name!r} would land outside {target}, so it was not written.")
            _write(target / entry.name, entry, chunks, progress)
            count += 1
    except OSError as error:
        raise TpuError(f"Downloading {remote} to {target} failed: {error.strerror or error}.") from None
    except KeyboardInterrupt:
        raise Interrupt(f"The download of {remote} was stopped. Only whole files were kept.") from None
    if not count:
        raise TpuError(f"{remote} holds no files.")
    return target


def _write(path: Path, entry: Entry, chunks: Iterable[wire.Buffer], progress: Progress) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".download-{secrets.token_hex(6)}"
    try:
        with open(partial, "xb") as file:
            for chunk in chunks:
                progress.add(file.write(chunk))
            if file.tell() != entry.size:
                raise OSError(0, f"{entry.name or 'it'} was cut short, or has changed meanwhile")
        if entry.mode & 0o100:
            partial.chmod(partial.stat().st_mode | 0o100)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
