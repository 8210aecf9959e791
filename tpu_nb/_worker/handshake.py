"""A listener's half of the handshake. Nothing that a caller sends is parsed before it has proved the job's secret."""

from __future__ import annotations

import asyncio
import hmac
import secrets
from collections.abc import Callable

from tpu_nb._protocol import wire
from tpu_nb._worker.channel import Channel

_PATIENCE = 20.0
_MOST_UNPROVEN = 512


class Handshakes:
    """Makes the protocol for each new connection, and hands over those that pass."""

    def __init__(self, token: str, admit: Callable[[Channel], None]) -> None:
        self.token = token
        self.admit = admit
        self.unproven: dict[_UnprovenChannel, None] = {}  # oldest first

    def __call__(self) -> Channel:
        # Callers that say nothing cannot use up our file descriptors: the oldest makes way.
        if len(self.unproven) >= _MOST_UNPROVEN:
            next(iter(self.unproven)).turn_away()
        return _UnprovenChannel(self)


class _UnprovenChannel(Channel):
    def __init__(self, handshakes: Handshakes) -> None:
        super().__init__()
        self._handshakes = handshakes
        self._nonce = secrets.token_bytes(wire.NONCE)
        self._answer: bytes | None = b""  # None once it has passed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._handshakes.unproven[self] = None
        self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self.turn_away)
        self.on_close = self._leave_queue
        self.write(self._nonce)

    def data_received(self, data: wire.Buffer) -> None:
        if self._answer is None:
            super().data_received(data)
            return
        self._answer += data
        if len(self._answer) < wire.NONCE + wire.PROOF:
            return
        nonces = self._nonce + self._answer[: wire.NONCE]
        expected = wire.proof(self._handshakes.token, b"caller", nonces)
        if not hmac.compare_digest(self._answer[wire.NONCE :], expected):
            self.turn_away()
            return
        self._answer = None
        self._leave_queue()
        self.write(wire.proof(self._handshakes.token, b"hub", nonces) + wire.VERSION.to_bytes(2, "big"))
        self._handshakes.admit(self)

    def turn_away(self) -> None:
        self._leave_queue()
        self.transport.abort()

    def _leave_queue(self) -> None:
        self._timer.cancel()
        self._handshakes.unproven.pop(self, None)
