"""The newest records of a host's log, for those who follow it through the hub. They read the rest from the pod."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

from tpu_nb._protocol import messages

_EVERY = 0.25
_FOR_ALL_HOSTS, _FOR_ONE = 16 << 20, 256 << 10  # bytes at a time

Tell = Callable[[messages.Records, bytes], None]


class LogFeed:
    def __init__(self, attempt: int, hosts: int) -> None:
        self._attempt = attempt
        self._room = min(_FOR_ONE, _FOR_ALL_HOSTS // hosts)
        self._newest: deque[tuple[int, bytes]] = deque()  # each with the number of its first record
        self._count = self._sent = 0
        self._tell: Tell | None = None
        self._timer: asyncio.TimerHandle | None = None

    def add(self, count: int, records: bytes) -> None:
        self._newest.append((self._count, records))
        self._count += count
        self._room -= len(records)
        while self._room < 0:
            self._room += len(self._newest.popleft()[1])
        if self._tell and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_EVERY, self._send)

    def follow(self, tell: Tell | None) -> None:
        """It gets all that is kept, and then what comes."""
        self._tell, self._sent = tell, 0
        self._send()

    def _send(self) -> None:
        self._timer = None
        if self._tell:
            new = [it for it in self._newest if it[0] >= self._sent]
            first, self._sent = new[0][0] if new else self._count, self._count
            head: messages.Records = {"type": "records", "attempt": self._attempt, "first": first, "count": self._count}
            self._tell(head, b"".join(records for _, records in new))
