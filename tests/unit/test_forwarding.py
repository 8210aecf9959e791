"""Bulk data from host to host, over real sockets. The oracle is the order in which the hub said things."""

import asyncio
import functools
import random
import socket

import pytest

from tpu_nb._protocol import tree
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.hub.hosts import Hosts
from tpu_nb._worker.supervisor import forwarder


class Crew:
    async def begin(self, count, per_machine=1, walled_off=None):
        self.hosts, self.forwarders, self.cut_off = Hosts(count, per_machine), [], []
        self.seen, self.from_hub = [[] for _ in range(count)], [0] * count
        for member in range(count):
            ours, theirs = Channel(), Channel()
            for channel, sock in zip((ours, theirs), socket.socketpair(), strict=True):
                await asyncio.get_running_loop().create_connection(lambda it=channel: it, sock=sock)
            self.forwarders.append(forwarder.Forwarder(theirs, "secret", functools.partial(self._obey, member, theirs)))
            theirs.on_frame, ours.on_frame = self.forwarders[-1].from_hub, functools.partial(self._hear, member)
            hello = {"host": member, "address": "127.0.0.1"}
            if tree.has_children(member, count, per_machine):
                hello["port"] = await self.forwarders[-1].listen("127.0.0.1")
            if member == walled_off:
                self.forwarders[-1]._token = "another"
            self.hosts.add(hello, ours)
        await until(lambda: len(self.hosts.tree._linked) == count - (walled_off is not None))
        return self

    def _obey(self, member, hub, order, payload, source):
        self.seen[member].append((order, bytes(payload)))
        self.from_hub[member] += len(payload) * (source is hub)

    def _hear(self, member, message, payload):
        if message["type"] == "linked":
            self.hosts.tree.hear(member, message["is_linked"])
        else:
            self.cut_off.append(member)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def in_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@pytest.mark.parametrize(("seed", "count", "per_machine"), [(0, 4, 1), (1, 7, 1), (2, 13, 1), (3, 20, 4)])
@in_a_loop
async def test_every_host_gets_all_in_order_and_the_hub_sends_bulk_once(seed, count, per_machine):
    crew, dice, said = await Crew().begin(count, per_machine), random.Random(seed), []
    for number in range(120):
        kind = dice.choice(["cell", "more", "more", "write", "halt", "stop", "beat"])
        size = dice.choice([0, 10, 70_000, 250_000]) if kind in ("cell", "more", "write") else 0
        said.append(({"type": kind, "id": number}, dice.randbytes(size)))
        crew.hosts.tell(*said[-1])
        if dice.random() < 0.3:
            await asyncio.sleep(0)
    await until(lambda: all(len(seen) == len(said) for seen in crew.seen))
    for frames in crew.seen:
        assert [it for it in frames if it[0]["type"] != "beat"] == [it for it in said if it[0]["type"] != "beat"]
    assert max(crew.from_hub[1:]) < 1200 and not crew.cut_off


@in_a_loop
async def test_a_host_that_cannot_reach_its_parent_leaves_all_to_the_hub():
    crew = await Crew().begin(6, walled_off=5)
    crew.hosts.tell({"type": "cell"}, bytes(100_000))
    await until(lambda: crew.from_hub == [100_000] * 6)


@pytest.mark.parametrize("while_in_use", [False, True])
@in_a_loop
async def test_a_broken_link_matters_only_while_it_is_in_use(while_in_use, monkeypatch):
    monkeypatch.setattr(forwarder, "_BLAME_AFTER", 0)
    crew = await Crew().begin(8)
    for order in ("cell",) if while_in_use else ("cell", "beat", "halt"):
        crew.hosts.tell({"type": order}, bytes(100_000 * (order == "cell")))
    await until(lambda: all(seen and seen[-1][0]["type"] == order for seen in crew.seen))
    crew.forwarders[3]._parent.transport.abort()
    await until(lambda: len(crew.hosts.tree._linked) == 7)
    crew.hosts.tell({"type": "more"}, bytes(100_000))
    crew.hosts.tell({"type": "stop"})
    if while_in_use:
        await until(lambda: crew.cut_off)
        assert crew.seen[7][-1][0]["type"] == "cell"
        crew.hosts.tree.drop()
    await until(lambda: all(seen[-1][0]["type"] == "stop" for seen in crew.seen))
    assert set(crew.cut_off) == ({3} if while_in_use else set())
