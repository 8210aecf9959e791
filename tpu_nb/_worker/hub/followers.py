"""Passes the hosts' new log records to those who follow them. One who is slow misses some, and holds nobody up."""

from __future__ import annotations

from collections.abc import Callable

from tpu_nb._protocol import messages, wire
from tpu_nb._worker.channel import Channel


class Followers:
    """Here a host is a machine, since its executors share one log."""

    def __init__(self, firsts: range, send: Callable[..., None]) -> None:
        self._firsts, self._send = firsts, send
        self._wanted: dict[Channel, set[int]] = {}
        self._missed: dict[Channel, dict[int, messages.Records]] = {}

    def add(self, channel: Channel, hosts: set[int]) -> None:
        self._wanted[channel], self._missed[channel] = hosts, {}
        channel.on_close, channel.on_drain = lambda: self._remove(channel), lambda: self._tell_missed(channel)
        channel.send(messages.FollowReply(type="reply", follows=True))
        self._order(hosts, True)

    def host_came(self, member: int) -> None:
        if member in self._firsts and any(self._firsts.index(member) in hosts for hosts in self._wanted.values()):
            self._order({self._firsts.index(member)}, True)

    def pass_on(self, member: int, head: messages.Records, records: wire.Buffer) -> None:
        head["host"] = host = self._firsts.index(member)
        for channel, hosts in self._wanted.items():
            if host in hosts and channel.congested:
                self._missed[channel][host] = {**head, "first": head["count"]}
            elif host in hosts:
                channel.send(head, records)

    def beat(self) -> None:
        for channel in self._wanted:
            channel.send(messages.Beat(type="beat"))

    def _tell_missed(self, channel: Channel) -> None:
        missed, self._missed[channel] = self._missed[channel], {}
        for head in missed.values():
            channel.send(head)

    def _remove(self, channel: Channel) -> None:
        del self._missed[channel]
        self._order(self._wanted.pop(channel).difference(*self._wanted.values()), False)

    def _order(self, hosts: set[int], on: bool) -> None:
        self._send(messages.FeedLog(type="follow", on=on), only=[host * self._firsts.step for host in hosts])
