"""The notebook's half of `upload` and `download`. Both go on from where they were after a cut connection."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from tpu_nb._protocol import messages, wire
from tpu_nb._protocol.members import hosts_of
from tpu_nb._protocol.wording import hosts_phrase
from tpu_nb._session.call import POLL, Call, Interrupt, notice
from tpu_nb._session.landing import AnyPath, Progress, land
from tpu_nb._session.requests import ask
from tpu_nb._transport.link import Link, Mailbox
from tpu_nb._worker.folders import Entry, files_in
from tpu_nb._worker.units import listed
from tpu_nb.errors import TpuError

_BATCH = 4 * wire.PIECE - 1  # bytes of one request
_BATCH_FILES = 500
_AHEAD = 8  # requests, so that the way there and back costs nothing
_CHECK_EVERY = 256  # pieces, so that a full disk shows before the end
_TIDYING = 3.0  # seconds

_Pieces = list[tuple[str, int, int, int]]


def upload(link: Link, source: Path, files: Sequence[Entry], remote: str, call: Call) -> None:
    name, number = link.new_id(), 0
    progress = Progress(call, f"Uploading {source.name}", sum(it.size for it in files))
    count = sum(max(1, -(-it.size // wire.PIECE)) for it in files)
    end: messages.EndTransfer = {"type": "transferred", "upload": name, "over": False, "fetched": []}
    try:
        while number < count:
            epoch = link.epoch
            pieces = itertools.islice(_pieces(source, files, number, progress), _CHECK_EVERY)
            for offset, (entry, is_last, data) in enumerate(pieces):
                path = posixpath.join(remote, entry.name) if entry.name else remote
                head: messages.WriteFile = {"type": "write", "upload": name, "number": number + offset, "name": path}
                link.send([wire.encode({**head, "mode": entry.mode} if is_last else head, data)], epoch)
            number = min(it["next"] for it in _answers(link, end, call, "Uploading"))
    except OSError as error:
        raise TpuError(f"Uploading {source} failed: {error.strerror}.") from None
    except KeyboardInterrupt:
        raise Interrupt(f"The upload of {source.name} was stopped. Only whole files were kept.") from None
    finally:
        # Ctrl-C during a write cuts the connection, so this waits for the next one.
        with contextlib.suppress(TpuError), Call(_TIDYING) as tidying:
            ask(link, {**end, "over": True}, tidying, "Ending the upload")


def listing(source: Path) -> list[Entry]:
    try:
        files = files_in(source)
    except OSError as error:
        raise TpuError(f"{source} cannot be uploaded: {error.strerror}.") from None
    if not files:
        raise TpuError(f"{source} holds no files.")
    return files


def download(link: Link, host: int, remote: str, local: AnyPath | None, call: Call) -> tuple[Path, list[str]]:
    """The file or folder here, and the names of the files from there."""
    [answer] = _answers(link, {"type": "list", "host": host, "path": remote}, call, f"Downloading {remote}")
    files = [Entry(*it) for it in answer["files"]]
    changed: dict[str, int] = {}
    sizes = {it.name: it.size for it in files}

    def check(now: dict[str, int]) -> None:
        """A file that has only grown, as a log does, is still worth having."""
        changed.update(now)
        for name in (name for name, size in now.items() if size <= sizes[name]):
            raise TpuError(
                f"On host {host}, {Path(remote, name)} has changed meanwhile. Wait until it is complete, "
                "or copy it in a cell."
            )

    with contextlib.closing(_read(link, host, remote, _batches(files), call, check)) as pieces:
        arriving = ((it, itertools.islice(pieces, -(-it.size // _BATCH))) for it in files)
        target = land(arriving, remote, local, Progress(call, f"Downloading {remote}", sum(it.size for it in files)))
    names = [os.path.join(remote, it.name) for it in files]
    _answers(link, {"type": "transferred", "upload": "", "over": True, "fetched": names}, call, "Downloading")
    if changed:
        growing = listed(str(Path(remote, name)) for name in changed)
        notice(f"Host {host} is still writing {growing}, so the copy ends where that stood when the download began.")
    return target, [it.name for it in files]


def _pieces(
    source: Path, files: Sequence[Entry], first: int, progress: Progress
) -> Iterator[tuple[Entry, bool, bytes]]:
    progress.done = 0
    for entry in files:
        offsets = range(0, entry.size or 1, wire.PIECE)
        progress.done += min(entry.size, first * wire.PIECE)
        rest, first = offsets[first:], max(0, first - len(offsets))
        if not rest:
            continue
        with open(source / entry.name, "rb", buffering=0) as file:
            for offset in rest:
                data = os.pread(file.fileno(), wire.PIECE, offset)
                if os.fstat(file.fileno()).st_mtime_ns != entry.changed:
                    raise OSError(0, f"{entry.name or 'it'} has changed meanwhile")
                progress.add(len(data))
                yield entry, offset == offsets[-1], data


def _batches(files: Sequence[Entry]) -> Iterator[_Pieces]:
    batch: _Pieces = []
    room = _BATCH
    for entry in files:
        for offset in range(0, entry.size, _BATCH):
            size = min(_BATCH, entry.size - offset)
            if size > room or len(batch) == _BATCH_FILES:
                yield batch
                batch, room = [], _BATCH
            batch.append((entry.name, entry.changed, offset, size))
            room -= size
    if batch:
        yield batch


def _read(
    link: Link, host: int, path: str, batches: Iterator[_Pieces], call: Call, check: Callable[[dict[str, int]], None]
) -> Generator[wire.Buffer, None, None]:
    asked: deque[tuple[_Pieces, int, str, Mailbox]] = deque()

    def request(pieces: _Pieces) -> tuple[_Pieces, int, str, Mailbox]:
        return pieces, link.epoch, *link.ask({"type": "read", "host": host, "path": path, "pieces": pieces})

    def first_answer() -> wire.Message[Any] | None:
        part = next(iter(asked[0][3].parts.values()), None)  # only one executor answers for the host
        return part if part and part.complete else None

    try:
        asked.extend(map(request, itertools.islice(batches, _AHEAD)))
        while asked:
            while not (part := link.wait(first_answer, POLL)):
                if link.failure:
                    raise link.failure
                call.waiting(f"Reconnecting to the hosts: {link.trouble}" if link.trouble else f"Downloading {path}")
                for place, (pieces, epoch, old, _) in enumerate(list(asked)):
                    if epoch != link.epoch:
                        link.forget(old)
                        asked[place] = request(pieces)
            link.forget(asked.popleft()[2])
            asked.extend(map(request, itertools.islice(batches, 1)))
            if "problem" in part.header:
                raise TpuError(f"On host {host}, {part.header['problem']}.")
            check(part.header.get("changed", {}))
            yield from part.buffers
    finally:
        for _, _, request_id, _ in asked:
            link.forget(request_id)


def _answers(link: Link, request: messages.ListFiles | messages.EndTransfer, call: Call, doing: str) -> list[Any]:
    reply: messages.AnswersReply = ask(link, request, call, doing).reply
    for hosts, answer in reply["answers"]:
        if problem := answer.get("problem") if answer else "it does not answer":
            failed = hosts_of(wire.from_ranges(hosts), link.state["processes"])
            raise TpuError(f"{doing} failed on {hosts_phrase(failed)}: {problem}.")
    return [answer for _, answer in reply["answers"]]
