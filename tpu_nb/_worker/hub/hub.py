"""Host 0's server. It admits the hosts and the callers, and keeps the time."""

from __future__ import annotations

import asyncio
import functools
import socket
import zlib
from typing import assert_never

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.handshake import Handshakes
from tpu_nb._worker.hub.job import Job
from tpu_nb._worker.hub.notebook import Notebook
from tpu_nb._worker.hub.observer import Observer
from tpu_nb._worker.hub.shortcut import Shortcut
from tpu_nb._worker.hub.task import Task

_TICKS_A_BEAT = 4
_SAVE_EVERY = 60  # ticks, which is half a minute
_ROLES = ("host", "notebook", "observer", "cancel")


class Hub:
    def __init__(self, config: WorkerConfig, attempt: int, task: bytes | None) -> None:
        self._loop = asyncio.get_running_loop()
        frames = None if task is None else wire.stored_frames(zlib.decompress(task))
        self._job = Job(config, attempt, Notebook if frames is None else functools.partial(Task, frames=frames))

    async def listen(self, listener: socket.socket, token: str) -> Channel:
        """Starts serving, and returns the channel by which host 0's own supervisor connects."""
        await self._begin()
        self._server = await self._loop.create_server(Handshakes(token, self.admit), sock=listener, backlog=4096)
        self.admit(ours := Shortcut())
        self._tick()
        return ours.other

    def admit(self, channel: Channel) -> None:
        """For a caller that has proved the job's secret."""
        channel.on_frame = lambda hello, payload: self._greet(channel, hello)

    async def _begin(self) -> None:
        await self._job.recorder.begin()

    def _cancel(self, hello: messages.CancelHello) -> None:
        self._loop.call_later(hello["delay"], self._job.end, facts.Ending(reason="cancelled"), hello["grace"])

    def _greet(self, channel: Channel, hello: messages.Hello) -> None:
        job = self._job
        if hello.get("role") not in _ROLES:
            channel.close()
            return
        match hello["role"]:
            case "host":
                self._add_host(hello, channel)
            case "notebook":
                job.driver.connect(channel, hello)
            case "observer":
                Observer(job, channel)
            case "cancel":
                self._cancel(hello)
                channel.send(messages.Reply(type="reply"))
            case _:
                assert_never(hello)

    def _add_host(self, hello: messages.HostHello, channel: Channel) -> None:
        job, host = self._job, hello["host"]
        channel.on_frame = lambda message, payload: None
        if job.executors.phase == "ending":
            channel.send(messages.Exit(type="exit", code=0))
        elif job.executors.phase == "lost" or host in job.hosts.channels:
            channel.send(messages.PeerLost(type="peer_lost", still_there=False))
        else:
            channel.on_frame = functools.partial(job.hear, host)
            channel.on_close = functools.partial(self._drop_host, host, "its connection closed")
            job.hosts.add(hello, channel)

    def _drop_host(self, host: int, how: str) -> None:
        self._job.hosts.channels.pop(host).close()
        self._job.executors.pod_lost(host, how)
        self._job.hosts.tree.drop()

    def _tick(self, count: int = 0) -> None:
        job = self._job
        self._loop.call_later(wire.HEARTBEAT / _TICKS_A_BEAT, self._tick, count + 1)
        job.driver.tick()
        job.check_time_limit()
        if job.cell:
            job.cell.check_stall()
        # Also with no news, since later attempts need the time. Pods that are being taken away may go at any moment.
        is_urgent = job.executors.phase == "lost" and job.recorder.journal.changed and not job.recorder.is_behind
        if (count % _SAVE_EVERY == _SAVE_EVERY // 6 or is_urgent) and job.executors.phase != "ending":
            job.save_journal()
        if count % _TICKS_A_BEAT:
            return
        job.hosts.tell({"type": "beat"})
        job.hosts.followers.beat()
        for host, channel in list(job.hosts.channels.items()):
            if channel.silence > (limit := job.config.timeouts.silence):
                self._drop_host(host, f"it has not answered for {limit:.0f} s")
