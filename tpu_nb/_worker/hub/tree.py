"""The hub's part in passing bulk data from host to host; see `_protocol/tree.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tpu_nb._protocol import messages, tree, wire
from tpu_nb._worker.channel import Channel

_LARGE = 64 << 10  # bytes; less arrives sooner straight from the hub
_PART = 256 << 10  # a host passes on only whole frames, so each level of the tree adds the time of two


class Tree:
    """It carries nothing until every host has reached its parent, which a firewall may prevent."""

    def __init__(self, members: int, per_machine: int, send: Callable[..., None]) -> None:
        self._members, self._per_machine, self._send = members, per_machine, send
        self._listeners: dict[int, tuple[str, int]] = {}
        self._linked = {0}
        self._is_in_use = self._is_dropped = False

    def host_came(self, hello: messages.HostHello, all_have: bool) -> None:
        if "port" in hello:
            self._listeners[hello["host"]] = hello["address"], hello["port"]
        for member in range(1, self._members) if all_have and self._listeners else ():
            if listener := self._listeners.get(tree.parent_of(member, self._per_machine)):
                self._send(messages.LinkTo(type="link", address=listener[0], port=listener[1]), only=[member])

    def hear(self, member: int, is_linked: bool) -> None:
        (self._linked.add if is_linked else self._linked.discard)(member)

    def drop(self) -> None:
        """A host is lost, so those below it must stop waiting for it."""
        if self._listeners and not self._is_dropped:
            self._is_dropped, self._is_in_use = True, False
            self._send(messages.DropTree(type="drop_tree"))

    def carries(self, order: messages.HubToHost, payload: wire.Buffer, source: Channel | None) -> bool:
        """If not, the order can go straight to the hosts."""
        kind = order["type"]
        is_bulk = len(payload) >= _LARGE or kind == "write" or (kind == "more" and self._is_in_use)
        if is_bulk and len(self._linked) == self._members > 1 and not self._is_dropped:
            if not self._is_in_use:
                self._is_in_use = True
                self._send(messages.UseTree(type="use_tree"))
            for part, data in _in_parts(dict(order), memoryview(payload)):
                self._send(messages.Piece(type="piece", order=part), data, only=[0], source=source)
            return True
        # Also at a heartbeat: a link that breaks while nobody is listening to it costs nothing.
        if self._is_in_use and (kind not in tree.AT_ONCE or kind == "beat"):
            self._is_in_use = False
            self._send(messages.Piece(type="piece"), only=[0])
        return False


def _in_parts(order: dict[str, Any], payload: memoryview) -> Iterator[tuple[dict[str, Any], memoryview]]:
    for start in range(0, len(payload) or 1, _PART):
        if order["type"] == "write":
            part = {**order, "goes_on": True} if start + _PART < len(payload) else order
        else:
            part = {"type": "more", "id": order["id"]} if start else order
        yield part, payload[start : start + _PART]
