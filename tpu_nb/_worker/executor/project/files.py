"""The host's copy of the project's files. Names are relative to the folder that cells start in."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import itertools
import json
import linecache
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tpu_nb._protocol import facts, wire
from tpu_nb._protocol.environ import COORDINATOR_VARIABLE

_FEW = 64  # files, which can be looked at after every cell
_MOST_TIME = 0.02  # for more, the share of the time that looking may take


class WorkdirError(Exception):
    """The notebook knows by this name that it must send the files again."""


class Files:
    def __init__(self, root: Path, start: Path, notice: Callable[[str], None]) -> None:
        self._root = root
        self._start = start
        self._notice = notice
        self._record = root.with_name("sent.json")  # for the Python after a restart
        self._sent: dict[str, list[int] | None] = {}  # each path's stamp as we last saw it
        self._others: dict[str, list[int] | None] = {}  # modules that a cell wrote itself
        self._next_look = 0.0
        with contextlib.suppress(OSError, ValueError):
            self._sent = json.loads(self._record.read_bytes())

    def update(self, files: list[facts.SentFile], contents: Sequence[wire.Buffer], deleted: list[str]) -> set[str]:
        """Returns the paths whose content has changed, and the folders that came or went with them."""
        changed: set[str] = set()
        if not files and not deleted:
            return changed
        for path in map(self._path, deleted):
            changed.add(str(path))
            self._sent.pop(str(path), None)
            self._delete(path)
            changed.update(_missing_folders(path))
        for (name, mode, _), content in zip(files, contents, strict=False):
            path = self._path(name)
            try:
                changed.update(_missing_folders(path))
                self._make_room(path)
                if not path.exists() or path.stat().st_size != len(content) or path.read_bytes() != content:
                    changed.add(str(path))
                    path.write_bytes(content)
                path.chmod(mode)
            except OSError as error:
                raise WorkdirError(f"{name} could not be written: {error.strerror}") from None
            self._sent[str(path)] = _stamp(str(path))
            self._others.pop(str(path), None)
        self._forget_caches(changed)
        return changed

    def once_for_all_ranks(self, cell: str, update: Callable[[], set[str]]) -> set[str]:
        """The first to come writes the files. A later one must not, since the cell may be using them by then."""
        this = [cell, os.environ[COORDINATOR_VARIABLE]]  # which tells these Pythons from earlier ones
        with open(self._root.with_name("last-update.json"), "a+") as last:
            fcntl.flock(last, fcntl.LOCK_EX)
            last.seek(0)
            if (done := json.loads(last.read() or "[null]"))[0] != this:
                done = [this, sorted(update()), self._sent]
                last.truncate(0)
                json.dump(done, last)
                return set(done[1])
        changed, sent = set(done[1]), done[2]
        # What a cell has altered, this rank has yet to notice for itself.
        self._sent = {path: stamp if path in changed else self._sent.get(path, stamp) for path, stamp in sent.items()}
        for path in changed:
            self._others.pop(path, None)
            linecache.cache.pop(path, None)
        importlib.invalidate_caches()
        return changed

    def watch(self, path: str) -> None:
        if path not in self._sent:
            self._others[path] = _stamp(path)

    def altered(self, surely: bool = False) -> tuple[set[str], list[str]]:
        """What has changed here since the last look: all its paths, and the names of those that were sent."""
        started = time.monotonic()
        if len(self._sent) + len(self._others) > _FEW and started < self._next_look and not surely:
            return set(), []
        changed = set()
        for stamps in (self._sent, self._others):
            for path, known in list(stamps.items()):
                if (now := _stamp(path)) != known:
                    stamps[path] = now
                    changed.add(path)
        self._next_look = started + (time.monotonic() - started) / _MOST_TIME
        if changed:
            self._forget_caches(changed)
        return changed, sorted(os.path.relpath(path, self._start) for path in changed if path in self._sent)

    def _path(self, name: str) -> Path:
        path = Path(os.path.normpath(self._start / name))
        if not path.is_relative_to(self._root):
            raise WorkdirError(f"{name} lies above the folders that this job was started with")
        return path

    def _delete(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            for folder in path.parents:
                if self._start.is_relative_to(folder) or set(os.listdir(folder)) - {"__pycache__"}:
                    break
                shutil.rmtree(folder)  # or Python would take it for a package

    def _make_room(self, path: Path) -> None:
        """A file may take the place of a folder that a cell wrote in, and the other way round."""
        in_the_way = [folder for folder in path.parents if folder.is_relative_to(self._root) and folder.is_file()]
        for old in [path] if path.is_dir() else in_the_way:
            aside = old.with_name(f"{old.name}.replaced")
            while aside.exists():
                aside = aside.with_name(f"{aside.name}_")
            old.rename(aside)
            self._notice(f"On the hosts, {old.relative_to(self._root)} was in the way, and is now {aside.name}.")
        path.parent.mkdir(parents=True, exist_ok=True)

    def _forget_caches(self, paths: set[str]) -> None:
        for path in paths:
            if path.endswith(".py"):
                with contextlib.suppress(OSError):  # Python trusts bytecode of the same size and second
                    os.unlink(importlib.util.cache_from_source(path))
                linecache.cache.pop(path, None)
        importlib.invalidate_caches()
        with contextlib.suppress(OSError):
            self._record.write_text(json.dumps(self._sent))


def _missing_folders(path: Path) -> Iterator[str]:
    return map(str, itertools.takewhile(lambda folder: not folder.is_dir(), path.parents))


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_size, status.st_ino]
