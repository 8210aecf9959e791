"""Pulls and downloads: who gets each answer, and pausing a loop so that a value is from one step."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from tpu_nb._protocol import messages, wire
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.hub.cell import Cell
from tpu_nb._worker.hub.hosts import Hosts
from tpu_nb._worker.tasks import spawn

_ANSWER_PATIENCE = 1.0
_COPY_PATIENCE = 60.0  # for all hosts to have copied their shards


class Pulls:
    def __init__(self, hosts: Hosts, cell: Callable[[], Cell | None]) -> None:
        self._hosts = hosts
        self._cell = cell
        self._routes: dict[str, Channel] = {}  # by the request's id
        self._latest: dict[str, str] = {}  # each asker's pull
        self._uncopied: dict[str, tuple[set[int], asyncio.Event]] = {}
        self._turn = asyncio.Lock()

    def pull(self, request: messages.Pull, asker: str, channel: Channel) -> None:
        self._routes.pop(self._latest.get(asker, ""), None)
        request["asker"], self._latest[asker] = asker, request["id"]
        self._route(request["id"], channel)
        if (cell := self._cell()) and cell.can_be_held:
            spawn(self._pull_from_a_loop(request, cell))
        else:
            self._hosts.tell(request)

    def read(self, request: messages.ReadFiles, channel: Channel) -> None:
        self._route(request["id"], channel)
        self._hosts.tell(request, only=[self._hosts.firsts[request["host"]]])

    def pass_on(self, part: messages.Value | messages.More, payload: wire.Buffer, source: Channel) -> Channel | None:
        """Returns who got it."""
        if waiting := self._uncopied.get(part["id"]):
            waiting[0].discard(part["part"])
            if not waiting[0]:
                waiting[1].set()
        if channel := self._routes.get(part["id"]):
            channel.send(part, payload, source)
        return channel

    def _route(self, request: str, channel: Channel) -> None:
        open_ones = [it for it in self._routes.items() if not it[1].closed]
        self._routes = dict(open_ones[-100:]) | {request: channel}

    async def _pull_from_a_loop(self, request: messages.Pull, cell: Cell) -> None:
        async def copy(level: bool) -> None:
            request["held"] = level
            _, copied = self._uncopied[request["id"]] = set(self._hosts.all), asyncio.Event()
            self._hosts.tell(request)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(copied.wait(), _COPY_PATIENCE if level else 0)
            del self._uncopied[request["id"]]

        question: messages.AskArrays = {"type": "arrays", "names": request["names"]}
        answers = await self._hosts.ask(question, self._hosts.all, _ANSWER_PATIENCE)
        async with self._turn:
            # Plain values need no pause, and a host that is slow to answer may hold anything.
            if cell.can_be_held and any(it is not False for it in answers.values()):
                await cell.hold(copy)
            if "held" not in request:
                self._hosts.tell(request)
