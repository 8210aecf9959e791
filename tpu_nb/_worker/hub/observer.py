"""A connection that only looks, for the views."""

from __future__ import annotations

import asyncio
from typing import assert_never

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.folders import some_names
from tpu_nb._worker.hub.hosts import LOOK_PATIENCE
from tpu_nb._worker.hub.job import Job
from tpu_nb._worker.hub.replies import reply_later
from tpu_nb._worker.tasks import spawn

_LAYOUT_PATIENCE = 8.0
_KNOWN = messages.types_of(messages.ViewToHub)


class Observer:
    def __init__(self, job: Job, channel: Channel) -> None:
        self._job = job
        self._channel = channel
        channel.on_frame = self._hear
        channel.send(messages.Reply(type="reply"))

    def _hear(self, question: messages.ViewToHub | messages.Pull | messages.Follow, payload: wire.Buffer) -> None:
        if question["type"] == "pull":
            self._job.pulls.pull(question, "observer " + question["id"].partition("-")[0], self._channel)
            spawn(self._beat())
        elif question["type"] == "follow":
            self._job.hosts.followers.add(self._channel, set(wire.from_ranges(question["hosts"])))
        else:
            reply_later(self._channel, "", self._answer(question))

    async def _beat(self) -> None:
        """A pull may wait for a slow loop, and its Python may die meanwhile."""
        while not self._channel.closed:
            self._channel.send(messages.StateChanged(type="state", state=self._job.state()))
            await asyncio.sleep(wire.HEARTBEAT / 4)

    async def _answer(self, question: messages.ViewToHub) -> messages.ViewReply:
        job = self._job
        reply: messages.ViewReply = {"type": "reply"}
        first = [0] if job.executors.phase == "ready" else []
        if question["type"] in _KNOWN:
            match question["type"]:
                case "state":
                    pass
                case "displays":
                    if (document := job.driver.document) and document.version != question["known"]:
                        reply["displays"] = document.version, document.latest_displays()
                case "journal":
                    reply = wire.with_fields(reply, job.recorder.journal.stored())
                case "storage":
                    reply["stored"] = await asyncio.to_thread(some_names, job.config.storage)
                case "layout":
                    reply["layout"] = (await job.hosts.ask(question, first, _LAYOUT_PATIENCE)).get(0)
                case "names":
                    reply["names"] = (await job.hosts.ask(question, first, _LAYOUT_PATIENCE)).get(0)
                case "vitals":
                    reply = await self._vitals()
                case _:
                    assert_never(question)
        reply["state"] = job.state()
        return reply

    async def _vitals(self) -> messages.ViewReply:
        job = self._job
        connected, cell = list(job.hosts.channels), job.cell
        pythons = job.executors.phase, job.executors.generation
        # A cell that holds Python's lock silences the executor, but not its supervisor.
        usage, vitals = await asyncio.gather(
            job.hosts.ask({"type": "usage"}, connected, LOOK_PATIENCE),
            job.hosts.ask({"type": "vitals"}, connected if job.executors.phase == "ready" else [], LOOK_PATIENCE),
        )
        if pythons != (job.executors.phase, job.executors.generation):  # or those that were not asked would seem silent
            return await self._vitals()
        account: facts.CellEnd = {}
        if cell and cell is job.cell:
            account = wire.with_fields(cell.so_far(), cell.standing(vitals))
        cell = job.cell
        return {
            "cell": account,
            "type": "reply",
            "hosts": [(host, usage[host], vitals.get(host)) for host in connected],
            "busy": wire.to_ranges(cell.busy if cell else ()),
            "stuck": bool(cell and cell.announced),
        }
