"""A host's half of `upload` and `download`. The supervisor serves them, so they need no idle executor."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpu_nb._protocol import messages, wire
from tpu_nb._worker.folders import MOST_FILES, files_in

_NOT_RESULTS = ("__pycache__", "build")
_MOST_UNFETCHED = 50


class _Upload:
    def __init__(self, name: str) -> None:
        self.name = name
        self.next = 0
        self.problem = ""
        self.file: IO[bytes] | None = None

    def abandon(self) -> None:
        if file := self.file:
            self.file = None
            with contextlib.suppress(OSError):
                os.unlink(file.name)
            with contextlib.suppress(OSError):
                file.close()


class Transfers:
    def __init__(self, root: Path, start: Path) -> None:
        """`root` holds all that is sent, and paths begin in `start`."""
        self._root, self._start = root, start
        self._uploads: dict[str, _Upload] = {}
        self._have_copies: dict[str, int] = {}  # uploaded files, with the time of their last change

    def write(self, piece: messages.WriteFile, data: wire.Buffer) -> None:
        upload = self._uploads.setdefault(piece["upload"], _Upload(piece["upload"]))
        if piece["number"] != upload.next or upload.problem:
            return
        path = Path(os.path.normpath(self._start / piece["name"]))
        try:
            if not path.is_relative_to(self._root):
                raise OSError(0, "it lies outside the working folder")
            if not upload.file:
                path.parent.mkdir(parents=True, exist_ok=True)
                upload.file = path.with_name(f".upload-{upload.name}").open("wb")
            upload.file.write(data)
            if piece.get("goes_on"):
                return
            if "mode" in piece:
                upload.file.close()
                os.chmod(upload.file.name, piece["mode"])
                os.replace(upload.file.name, path)
                upload.file = None
                self._note_copy(path)
            upload.next += 1
        except OSError as error:
            upload.problem = f"{piece['name']} could not be written: {error.strerror}"
            upload.abandon()

    def end(self, request: messages.EndTransfer) -> dict[str, Any]:
        upload = self._uploads.get(request["upload"], _Upload(""))
        if request["over"]:
            upload.abandon()
            self._uploads.pop(request["upload"], None)
        return {"next": upload.next, "problem": upload.problem}

    def list(self, path: str) -> dict[str, Any]:
        try:
            return {"files": files_in(self._start / path)}
        except OSError as error:
            return {"problem": error.strerror}

    def read(self, request: messages.ReadFiles) -> tuple[messages.Pulled, Any]:
        pieces, sizes = [], {}
        for name, changed, offset, size in request["pieces"]:
            try:
                with open(Path(self._start, request["path"], name), "rb", buffering=0) as file:
                    pieces.append(os.pread(file.fileno(), size, offset))
                    if (now := os.fstat(file.fileno())).st_mtime_ns != changed or len(pieces[-1]) != size:
                        sizes[name] = now.st_size if len(pieces[-1]) == size else 0
            except OSError as error:
                return {"problem": f"{Path(request['path'], name)} could not be read: {error.strerror}"}, []
        return {"changed": sizes}, pieces

    def unfetched(self) -> Any:
        """Files that the code has made or changed, and that would go with this host."""
        sent: dict[str, object] = {}
        with contextlib.suppress(OSError, ValueError):
            sent = json.loads(self._root.with_name("sent.json").read_bytes())
        own = (it for it in itertools.islice(self._walk(), MOST_FILES) if it not in sent)
        new = (it for it in own if self._have_copies.get(it, -1) != _changed(it))
        return [os.path.relpath(it, self._start) for it in itertools.islice(new, _MOST_UNFETCHED)]

    def _walk(self) -> Iterator[str]:
        for folder, folders, names in os.walk(self._root):
            folders[:] = sorted(
                it for it in folders if not (it[0] == "." or it in _NOT_RESULTS or it.endswith(".egg-info"))
            )
            yield from (os.path.join(folder, name) for name in sorted(names) if name[0] != ".")

    def _note_copy(self, path: Path) -> None:
        self._have_copies[os.path.normpath(path)] = _changed(str(path))


def _changed(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return -1
