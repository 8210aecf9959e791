"""A host's part in passing bulk data on; see `_protocol/tree.py`. All the hub's orders go through it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from tpu_nb._protocol import messages, tree, wire
from tpu_nb._worker.channel import Channel, parts
from tpu_nb._worker.handshake import Handshakes
from tpu_nb._worker.tasks import spawn

_DIAL_PATIENCE = 10.0
_BLAME_AFTER = 2.0  # by when the hub has noticed a parent that died, and the verdict names that one

Obey = Callable[[messages.HubToSupervisor, wire.Buffer, Channel], None]  # an order, and the way that it came


class Forwarder:
    def __init__(self, hub: Channel, token: str, obey: Obey) -> None:
        self._hub, self._token, self._obey = hub, token, obey
        self._parent = hub  # for host 0 it stays so
        self._children: list[Channel] = []
        self._orders: deque[wire.Frame] = deque()  # that wait for data
        self._pieces: deque[wire.Frame] = deque()  # that wait for orders
        self._gate = Channel()  # which holds the parent back meanwhile
        self._uses_tree = self._is_dropped = False

    async def listen(self, address: str) -> int:
        """Returns the port for its children, or 0 if it cannot have one."""
        try:
            admit = Handshakes(self._token, self._children.append)
            self._server = await asyncio.get_running_loop().create_server(admit, address, 0)
        except OSError:
            return 0
        return int(self._server.sockets[0].getsockname()[1])

    def beat(self, silence: float) -> None:
        """Firewalls forget a connection that is idle."""
        for child in self._children:
            child.send(messages.Beat(type="beat"))
        if self._parent is not self._hub and self._parent.silence > silence + 2 * wire.HEARTBEAT:
            self._parent.transport.abort()

    def from_hub(self, order: messages.HubToHost, payload: wire.Buffer) -> None:
        if order["type"] == "piece":
            self._from_parent(order, payload)
        elif order["type"] == "link":
            spawn(self._link(order["address"], order["port"]))
        elif order["type"] == "drop_tree":
            self._drop()
        elif order["type"] == "use_tree" or (self._uses_tree and order["type"] not in tree.AT_ONCE):
            self._orders.append((order, payload))
            self._go_on()
        else:
            self._obey(order, payload, self._hub)

    def _from_parent(self, piece: messages.Piece | messages.Beat, payload: wire.Buffer) -> None:
        if piece["type"] == "piece" and not self._is_dropped:
            self._pieces.append((piece, payload))
            self._go_on()

    def _go_on(self) -> None:
        while waiting := self._pieces if self._uses_tree else self._orders:
            header, payload = waiting.popleft()
            if header["type"] == "piece":
                self._pass_on(header, payload)
            elif header["type"] == "use_tree":
                self._uses_tree = not self._is_dropped
            else:
                self._obey(header, payload, self._hub)
        if self._pieces:
            self._gate.hold(self._parent)
        else:
            self._gate.release()
        if self._uses_tree and self._parent.closed:
            asyncio.get_running_loop().call_later(_BLAME_AFTER, self._tell_cut_off)

    def _pass_on(self, piece: Any, payload: wire.Buffer) -> None:
        encoded = parts(piece, payload)
        for child in self._children:
            child.relay((piece, payload), encoded, self._parent)
        if "order" in piece:
            self._obey(piece["order"], payload, self._parent)
        else:
            self._uses_tree = False

    def _drop(self) -> None:
        self._is_dropped, self._uses_tree = True, False
        self._pieces.clear()
        while self._children:
            self._children.pop().transport.abort()
        self._go_on()

    def _tell_cut_off(self) -> None:
        if not self._is_dropped:
            self._hub.send(messages.CutOff(type="cut_off"))

    async def _link(self, address: str, port: int) -> None:
        def dial() -> socket.socket:
            sock = socket.create_connection((address, port), timeout=_DIAL_PATIENCE)
            wire.prove(sock, self._token)
            return sock

        def closed() -> None:
            self._hub.send(messages.Linked(type="linked", is_linked=False))
            self._go_on()

        with contextlib.suppress(OSError):  # then the hub sends everything itself
            sock, parent = await asyncio.to_thread(dial), Channel()
            parent.on_frame, parent.on_close = self._from_parent, closed
            await asyncio.get_running_loop().create_connection(lambda: parent, sock=sock)
            self._parent = parent
            self._hub.send(messages.Linked(type="linked", is_linked=not parent.closed))
