"""The new log records of many hosts, over one connection to their hub. It never waits for that hub."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Collection

from tpu_nb._protocol import messages, wire
from tpu_nb._transport.stream import Stream, cut
from tpu_nb.errors import TpuError

_RETRY = 2.0
_MOST_WAITING = 8192  # messages; past them the hub sends only counts

Arrival = tuple[messages.Records, wire.Buffer]


class HubFeed:
    """`is_live` is false while the hub cannot be reached, and for one of a release that has no feed."""

    def __init__(self, connect: Callable[[], Stream], hosts: Collection[int]) -> None:
        self.is_live = False
        self._connect, self._hosts = connect, hosts
        self._arrivals: queue.Queue[Arrival] = queue.Queue(_MOST_WAITING)
        self._stream: Stream | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._stay_connected, name="tpu_nb logs", daemon=True).start()

    def take(self, timeout: float) -> list[Arrival]:
        arrivals: list[Arrival] = []
        with contextlib.suppress(queue.Empty):
            while len(arrivals) < _MOST_WAITING:
                arrivals.append(self._arrivals.get(timeout=0 if arrivals else timeout))
        return arrivals

    def close(self) -> None:
        self._closed.set()
        if stream := self._stream:
            cut(stream)
        self.take(0)  # in case the thread waits for room

    def _stay_connected(self) -> None:
        while True:
            with contextlib.suppress(OSError, TpuError), contextlib.closing(self._connect()) as self._stream:
                self._stream.sendall(wire.encode(messages.Follow(type="follow", hosts=wire.to_ranges(self._hosts))))
                if not wire.read_frame(self._stream.recv_into)[0].get("follows"):
                    return
                self.is_live = True
                while not self._closed.is_set():
                    if (frame := wire.read_frame(self._stream.recv_into))[0]["type"] == "records":
                        self._arrivals.put(frame)
            self.is_live = False
            if self._closed.wait(_RETRY):
                return
