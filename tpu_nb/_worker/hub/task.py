"""The hub's side of a detached job: it plays the stored requests that a notebook would have sent."""

from __future__ import annotations

import glob
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from tpu_nb._protocol import cells, messages, wire
from tpu_nb._protocol.contract import DOCUMENT_PART, FILES_PART
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.folders import Entry, files_in
from tpu_nb._worker.hub.document import Document
from tpu_nb._worker.hub.job import Job
from tpu_nb._worker.hub.recorder import Extras
from tpu_nb._worker.hub.stalls import Stalls
from tpu_nb._worker.tasks import spawn
from tpu_nb._worker.units import size_text

_EXIT_GRACE = 600.0  # for what a script leaves to do at exit, such as a checkpoint that a thread still writes
_NOBODY = "Nobody can type in a detached job."


class Task:
    """The requests are cells, and then one pull if the job has outputs."""

    attended = False

    def __init__(self, job: Job, frames: Iterable[wire.Frame]) -> None:
        self._job = job
        self._frames = deque(frames)
        first = self._frames[0][0]
        self.document = Document(first.pop("document", {"cells": [], "metadata": {}}), job.config.outputs_limit // 2)
        self._patterns: list[str] = first.pop("keep_files", [])
        job.recorder.journal.inputs = first.pop("inputs", {})
        self._stalls = Stalls(job)
        self._outputs: list[bytes] = []
        self._missing: dict[int, int] = {}  # bytes of outputs still to come, by host

    def connect(self, channel: Channel, hello: messages.NotebookHello) -> None:
        channel.close()  # it takes no cells

    def state_changed(self) -> None:
        executors = self._job.executors
        if executors.phase == "ready" and not self._job.cell:
            self._next()
        elif executors.phase == "failed":
            self._job.end({"reason": "failed", "note": executors.note})

    def event(self, event: messages.Event, payload: bytes = b"") -> None:
        job = self._job
        if event["type"] == "output":
            self.document.add(event, payload)
        elif event["type"] == "prompt" and job.cell:
            text = f"{_NOBODY} Give it the value with inputs= or env=."
            job.cell.prompts.typed({"type": "typed", "key": event["key"], "text": text, "refused": True})
        elif event["type"] == "break" and job.cell:
            text = f'{_NOBODY} Remove the breakpoint, or pass over it with env={{"PYTHONBREAKPOINT": "0"}}.'
            order: messages.Debug = {"type": "debug", "hosts": [], "line": text, "post_mortem": False, "refused": True}
            spawn(job.hosts.ask(order, job.cell.prompts.move(), 0))
        elif event["type"] == "end" and not cells.lost_a_pod(event):
            if cells.succeeded(event):
                self._next()
            else:
                job.end({"reason": "failed", "end": event}, job.config.workload.flush_time)

    def value(self, header: messages.Value | messages.More, payload: wire.Buffer, source: Channel) -> None:
        host = header["part"]
        self._outputs.append(wire.encode(header, payload))
        if header["type"] == "value":
            self._missing[host] = sum(header["sizes"])
        self._missing[host] -= len(payload)
        if header["type"] == "value" and "problem" in header and header["leads"]:
            self._job.end({"reason": "failed", "note": f"The code ran, but: {header['problem']}"})
        elif len(self._missing) == self._job.config.members and not any(self._missing.values()):
            self._job.end({"reason": "succeeded"}, _EXIT_GRACE, b"".join(self._outputs))

    def tick(self) -> None:
        self._stalls.tick()

    def extras(self, outputs: int) -> Extras:
        """Given the bytes of its outputs. The hosts have stopped, so the files are complete."""
        document = _part(DOCUMENT_PART, {}, [self.document.stored()])
        try:
            files = self._chosen_files()
            if (size := outputs + sum(it.size for it in files)) > (limit := self._job.config.outputs_limit):
                raise OSError(0, f"they and the outputs take {size_text(size)}, and the limit is {size_text(limit)}")
            contents = [(self._start / it.name).read_bytes() for it in files]
        except OSError as error:
            return Extras(document, problem=f"its files could not be kept: {error.strerror}. Write them to storage.")
        kept = _part(FILES_PART, {"files": [(it.name, it.mode) for it in files]}, contents) if files else b""
        return Extras(document, kept, [it.name for it in files])

    @property
    def _start(self) -> Path:
        return Path(self._job.config.scratch, "host-0", "work", self._job.config.folder)

    def _chosen_files(self) -> list[Entry]:
        found = {}
        for pattern in self._patterns:
            exact = (self._start / pattern).exists()
            if not (matches := [pattern] if exact else glob.glob(pattern, root_dir=self._start, recursive=True)):
                self._job.notify(f"files={pattern!r} matches nothing that host 0 has left.")
            for match in matches:
                for entry in files_in(self._start / match):
                    name = os.path.normpath(os.path.join(match, entry.name))
                    found[name] = entry._replace(name=name)
        return list(found.values())

    def _next(self) -> None:
        if not self._frames:
            self._job.end({"reason": "succeeded"}, _EXIT_GRACE)
            return
        header, payload = self._frames.popleft()
        if header["type"] == "pull":
            header["limit"] = self._job.config.outputs_limit
            self._job.hosts.tell(header)
            return
        self._job.hosts.tell(header, payload)
        while self._frames and self._frames[0][0]["type"] == "more":
            self._job.hosts.tell(*self._frames.popleft())
        self._job.begin_cell(header)
        self.document.begin(header["id"])


def _part(number: int, head: messages.Pulled, buffers: list[bytes]) -> bytes:
    frames = wire.cut_message({"type": "value", "id": "", "leads": False, **head}, buffers)
    return b"".join(wire.encode({**header, "part": number}, payload) for header, payload in frames)
