"""The hub's side of a live job: the notebook's connection and its requests."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Collection
from typing import assert_never

from tpu_nb._protocol import messages, wire
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.hub.events import EventLog
from tpu_nb._worker.hub.hosts import grouped
from tpu_nb._worker.hub.job import Job
from tpu_nb._worker.hub.recall import CellFrame, Recall
from tpu_nb._worker.hub.recorder import Extras
from tpu_nb._worker.hub.replies import reply_later
from tpu_nb._worker.tasks import spawn

_IDLE_GRACE = 3.0
_ANSWER_PATIENCE = 600.0
_NOTEBOOK_PATIENCE = 60.0
_KNOWN = messages.types_of(messages.NotebookToHub)


class _Upload:
    """A cell on its way to the hosts. It counts as received, and starts, only with its last byte."""

    def __init__(self, cell: messages.Cell, job: Job) -> None:
        self.cell = cell
        self.refusal = job.refusal(cell["generation"])
        self.missing = sum(cell["sizes"])
        self.frames: list[CellFrame] = []  # kept for setup cells only


def _dismiss(channel: Channel) -> None:
    channel.send(messages.Replaced(type="replaced"))
    channel.close()


class Notebook:
    """One notebook at a time: the newest to connect takes over."""

    document = None

    def __init__(self, job: Job) -> None:
        self._job = job
        self._events = EventLog()
        self._recall = Recall()
        self._channel: Channel | None = None
        self._client = ""
        self._replaced: set[str] = set()
        self._last_cell: dict[str, str] = {}  # by client, so that one who reconnects knows whether to send it again
        self._upload: _Upload | None = None
        self._transfers: set[str] = set()  # of files, which the client has begun and not ended
        self._active = self._present = time.monotonic()

    @property
    def attended(self) -> bool:
        return self._channel is not None and self._channel.silence < wire.HEARTBEAT

    def extras(self, outputs: int) -> Extras:
        return Extras()

    def connect(self, channel: Channel, hello: messages.NotebookHello) -> None:
        client = hello["client"]
        welcome: messages.Welcome = {
            "type": "welcome",
            "state": self._job.state(),
            "last_cell": self._last_cell.get(client),
            "shown": self._events.acknowledged,
            "sent": self._events.furthest_sent,
            "events": self._events.count,
        }
        if client in self._replaced:  # a cut kept the news from it, and its link is only mending itself
            channel.send(welcome)
            _dismiss(channel)
            return
        if self._channel:
            _dismiss(self._channel)
        if client != self._client:
            self._replaced.add(self._client)
            self._abandon_transfers()
        self._channel, self._client, self._upload = channel, client, None
        self._present = time.monotonic()
        channel.on_frame, channel.on_close, channel.on_drain = self._request, self._disconnect, self._events.pump
        channel.send(welcome)
        self._events.attach(channel, hello["received"])

    def state_changed(self) -> None:
        self._active = time.monotonic()
        self._send({"type": "state", "state": self._job.state()})

    def event(self, event: messages.Event, payload: bytes = b"") -> None:
        if event["type"] == "end":
            self._active = time.monotonic()
            self._recall.cell_ended(event)
        self._events.add(event, payload)

    def value(self, part: messages.Value | messages.More, payload: wire.Buffer, source: Channel) -> None:
        if self._job.pulls.pass_on(part, payload, source) is self._channel is not None:
            self._active = time.monotonic()

    def tick(self) -> None:
        """Sends a heartbeat, and ends the job when one of its clocks has run out."""
        job, now = self._job, time.monotonic()
        if self._channel and self._channel.silence > _NOTEBOOK_PATIENCE:
            self._channel.transport.abort()
        elif self._channel:
            self._present = now
            self._send({"type": "beat"})
        if job.cell and not (job.cell.announced or job.cell.prompts.waiting):
            self._active = now
        # However short the timeouts, the notebook that made the job must get the chance to reach it.
        least = 0 if self._client else _NOTEBOOK_PATIENCE
        if now - self._present > max(job.config.orphan_timeout, least):
            job.end({"reason": "orphaned", "after": job.config.orphan_timeout, **job.cell_cut_short()})
        elif now - self._active > max(job.config.idle_timeout, least):
            job.end({"reason": "idle", "after": job.config.idle_timeout}, _IDLE_GRACE)

    def _send(self, message: messages.HubToNotebook, payload: wire.Buffer = b"", source: Channel | None = None) -> None:
        if self._channel:
            self._channel.send(message, payload, source)

    def _disconnect(self) -> None:
        self._channel = self._upload = None
        self._events.attach(None)

    def _abandon_transfers(self) -> None:
        """Only the client that began one can go on with it."""
        while self._transfers:
            name = self._transfers.pop()
            end: messages.EndTransfer = {"type": "transferred", "upload": name, "over": True, "fetched": []}
            spawn(self._answers(end, self._job.hosts.firsts))

    def _request(self, request: messages.NotebookToHub, payload: wire.Buffer) -> None:
        job, channel = self._job, self._channel
        if not channel or request["type"] not in _KNOWN:
            return
        if request["type"] != "ack" or request["waiting"]:
            self._active = time.monotonic()
        match request["type"]:
            case "ack":
                self._events.acknowledge(request["shown"])
            case "cell":
                self._upload = _Upload(request, job)
                self._receive(request, payload)
            case "more":
                self._receive(request, payload)
            case "pull":
                job.pulls.pull(request, "notebook", channel)
            case "typed":
                if job.cell:
                    job.cell.prompts.typed(request)
                channel.send(messages.Reply(type="reply", id=request["id"]))
            case "debug":
                reply_later(channel, request["id"], self._debug(request))
            case "list":
                reply_later(channel, request["id"], self._answers(request, [job.hosts.firsts[request["host"]]]))
            case "read":
                job.pulls.read(request, channel)
            case "write":
                self._transfers.add(request["upload"])
                job.hosts.tell(request, payload, only=job.hosts.firsts, source=channel)
            case "transferred":
                if request["over"]:
                    self._transfers.discard(request["upload"])
                job.fetched.update(map(os.path.normpath, request["fetched"]))
                reply_later(channel, request["id"], self._answers(request, job.hosts.firsts))
            case "interrupt":
                if job.cell:
                    job.cell.interrupt(request["reason"])
                reply_later(channel, request["id"], self._status(request["wait"]))
            case "status":
                reply_later(channel, request["id"], self._status(0))
            case "keep":
                reply_later(channel, request["id"], self._keep(request))
            case "restart":
                if request["generation"] == job.executors.generation and job.executors.phase == "ready":
                    job.executors.restart({"kind": "restart"})
                reply_later(channel, request["id"], self._status(0))
            case "recall":
                for frame in self._recall.answer(request["id"]):
                    channel.send(*frame)
            case _:
                assert_never(request)

    def _receive(self, head: messages.Cell | messages.More, payload: wire.Buffer) -> None:
        upload = self._upload
        if upload is None:
            return
        upload.missing -= len(payload)
        upload.refusal = upload.refusal or self._job.refusal(upload.cell["generation"])
        if not upload.refusal:
            self._job.hosts.tell(head, payload, source=self._channel)
            if "setup" in upload.cell:
                upload.frames.append((head, payload))
        if upload.missing:
            return
        self._upload = None
        self._last_cell[self._client] = upload.cell["id"]
        if upload.refusal:
            self._events.add({"type": "end", "id": upload.cell["id"], "refused": upload.refusal})
        else:
            self._recall.cell_began(upload.cell, upload.frames)
            self._job.begin_cell(upload.cell)

    async def _status(self, wait: float) -> messages.StatusReply:
        cell = self._job.cell
        deadline = time.monotonic() + wait
        while cell and cell.busy and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if not cell:
            return {"type": "reply", "places": [], "broken": False}
        reply: messages.StatusReply = {"type": "reply", "label": cell.label, "broken": cell.broken}
        return wire.with_fields(reply, await cell.whereabouts())

    async def _answers(
        self, question: messages.Debug | messages.ListFiles | messages.EndTransfer, hosts: Collection[int]
    ) -> messages.AnswersReply:
        return {"type": "reply", "answers": grouped(await self._job.hosts.ask(question, hosts, _ANSWER_PATIENCE))}

    async def _debug(self, request: messages.Debug) -> messages.AnswersReply:
        cell, hosts = self._job.cell, set(wire.from_ranges(request["hosts"]))
        asked = (hosts or cell.prompts.move()) if cell else ()  # with no cell, the Python that had stopped is gone
        reply, cell = await self._answers(request, asked), self._job.cell
        return {**reply, "stopped": wire.to_ranges(cell.prompts.stopped if cell else ())}

    async def _keep(self, request: messages.Keep) -> messages.KeepReply:
        hosts = self._job.hosts
        return {"type": "reply", "answers": grouped(await hosts.ask(request, hosts.all, request["timeout"]))}
