"""Gathers a host's output for longer, the more hosts there are. A message costs the hub far more than a line does."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

_SECONDS_A_HOST = 0.0002  # so that the hub gets 5,000 messages a second from each stream
_SHORTEST, _LONGEST = 0.01, 0.5  # the pipe is read no more often anyway; the hub waits 1.5 s for a late host


class Batches:
    def __init__(self, send: Callable[[str], None], hosts: int) -> None:
        self._send = send
        self._wait = min(hosts * _SECONDS_A_HOST, _LONGEST)
        self._texts: list[str] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, text: str) -> None:
        if self._wait < _SHORTEST:
            self._send(text)
            return
        self._texts.append(text)
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._wait, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            text, self._texts, self._timer = "".join(self._texts), [], None
            self._send(text)
