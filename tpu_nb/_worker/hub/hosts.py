"""The hub's connections to the hosts: telling all of them, and asking all of them."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._worker.channel import Channel, parts
from tpu_nb._worker.hub.followers import Followers
from tpu_nb._worker.hub.tree import Tree

T = TypeVar("T")

LOOK_PATIENCE = 2.0  # for a host to say where it is
_FOR_EXECUTORS = messages.types_of(messages.ExecutorQuestion)


class _Question(NamedTuple):
    kind: str
    expected: int
    answers: dict[int, Any]
    complete: asyncio.Event


class Hosts:
    """To the hub each executor is a host, also where several share a machine; see `_protocol/members.py`."""

    def __init__(self, count: int, per_machine: int = 1) -> None:
        self.all = range(count)
        self.firsts = range(0, count, per_machine)  # of each machine, which looks after its files
        self.addresses: dict[int, str] = {}
        self.channels: dict[int, Channel] = {}
        self.tree = Tree(count, per_machine, self._send)
        self.followers = Followers(self.firsts, self._send)
        self._numbers = itertools.count()
        self._questions: dict[int, _Question] = {}

    def add(self, hello: messages.HostHello, channel: Channel) -> None:
        self.addresses[hello["host"]], self.channels[hello["host"]] = hello.get("address", ""), channel
        self.tree.host_came(hello, all_have=len(self.channels) == len(self.all))
        self.followers.host_came(hello["host"])

    def tell(
        self,
        header: messages.HubToHost,
        payload: wire.Buffer = b"",
        *,
        only: Iterable[int] | None = None,
        source: Channel | None = None,
    ) -> None:
        if not self.tree.carries(header, payload, source):
            self._send(header, payload, only=only, source=source)

    def _send(
        self,
        header: messages.HubToHost,
        payload: wire.Buffer = b"",
        *,
        only: Iterable[int] | None = None,
        source: Channel | None = None,
    ) -> None:
        frame, encoded = (header, payload), parts(header, payload)
        for host in list(self.channels) if only is None else only:
            if channel := self.channels.get(host):
                channel.relay(frame, encoded, source)

    async def ask(
        self, question: messages.ExecutorQuestion | messages.SupervisorQuestion, hosts: Collection[int], timeout: float
    ) -> dict[int, Any]:
        """Asks the executors' side threads. A host that does not answer in time has None."""
        number = next(self._numbers)
        answers: dict[int, Any] = {}
        complete = asyncio.Event()
        self._questions[number] = _Question(question["type"], len(hosts), answers, complete)
        question["question"] = number
        self.tell(question, only=hosts)
        timer = asyncio.get_running_loop().call_later(timeout if hosts else 0, complete.set)
        try:
            await complete.wait()
        finally:
            timer.cancel()
            del self._questions[number]
        return {host: answers.get(host) for host in sorted(hosts)}

    def answered(self, host: int, header: messages.Answer) -> None:
        if question := self._questions.get(header["question"]):
            question.answers[host] = header["answer"]
            if len(question.answers) == question.expected:
                question.complete.set()

    def executors_are_gone(self) -> None:
        """So what they have been asked is not waited for."""
        for question in self._questions.values():
            if question.kind in _FOR_EXECUTORS:
                question.complete.set()


def grouped(by_host: Mapping[int, T]) -> list[tuple[facts.Ranges, T]]:
    """Each distinct value with its hosts, in order of first appearance."""
    groups: dict[str, list[int]] = {}
    for host, value in by_host.items():
        groups.setdefault(json.dumps(value), []).append(host)
    return [(wire.to_ranges(hosts), by_host[hosts[0]]) for hosts in groups.values()]
