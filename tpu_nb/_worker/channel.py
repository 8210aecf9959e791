"""Frames over an asyncio connection, with flow control for relays."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from tpu_nb._protocol import wire

_SMALL = 32 << 10  # a larger payload is read straight into a buffer of its own, and written with no copy
_scratch = memoryview(bytearray(2 * _SMALL))  # a process has one event loop, which reads one connection at a time
_spares: deque[bytearray] = deque(maxlen=8)


def parts(header: wire.Header, payload: wire.Buffer) -> tuple[wire.Buffer, ...]:
    """A frame, in the pieces that are cheapest to write."""
    if len(payload) <= _SMALL:
        return (wire.encode(header, payload),)
    return wire.encode_head(header, len(payload)), memoryview(payload)


class Channel(asyncio.BufferedProtocol):
    """Its owner sets the three callbacks."""

    def __init__(self) -> None:
        self.on_frame: Callable[[Any, wire.Buffer], None] = lambda header, payload: None
        self.on_close: Callable[[], None] = lambda: None
        self.on_drain: Callable[[], None] = lambda: None
        self.congested = False
        self.closed = False
        self._heard = time.monotonic()
        self._received = bytearray()
        self._large: wire.Frame | None = None
        self._unfilled = memoryview(b"")  # the rest of its payload
        self._holding: set[Channel] = set()  # sources that wait for this channel to drain
        self._held_by: set[Channel] = set()

    @property
    def silence(self) -> float:
        """Seconds since the other end was last heard, not counting time when we did not listen."""
        return 0.0 if self._held_by else time.monotonic() - self._heard

    def send(self, header: wire.Header, payload: wire.Buffer = b"", source: Channel | None = None) -> None:
        for part in parts(header, payload):
            self.write(part, source)

    def write(self, data: wire.Buffer, source: Channel | None = None) -> None:
        """While this channel is congested, `source` is not read, so bulk data never piles up in a relay."""
        if self.transport.is_closing():
            return
        self.transport.write(data)
        self._hold_if_congested(source)

    def relay(self, frame: wire.Frame, encoded: Iterable[wire.Buffer], source: Channel | None) -> None:
        """For a frame that goes to many, and is encoded once."""
        for part in encoded:
            self.write(part, source)

    def close(self) -> None:
        """Sends what is queued first. `on_close` is not called."""
        self.on_close = lambda: None
        self.transport.close()
        self.release()

    def hold(self, source: Channel) -> None:
        """`source` is not read until `release`."""
        if not source.closed:
            self._holding.add(source)
            source._held_by.add(self)
            source._pause_reading()

    def release(self) -> None:
        for source in self._holding:
            source._held_by.discard(self)
            if not source._held_by and not source.closed:
                source._heard = time.monotonic()
                source._resume_reading()
        self._holding.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(2 * wire.PIECE)
        if (sock := transport.get_extra_info("socket")).family == socket.AF_UNIX:  # TCP sizes its own
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * wire.PIECE)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or _scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._heard = time.monotonic()
        if not self._large:
            self.data_received(_scratch[:nbytes])
            return
        self._unfilled = self._unfilled[nbytes:]
        if not self._unfilled:
            frame, self._large = self._large, None
            self.on_frame(*frame)

    def data_received(self, data: wire.Buffer) -> None:
        received = self._received
        received += data
        while len(received) >= wire.LENGTHS.size and not self.transport.is_closing():
            header_size, payload_size = wire.LENGTHS.unpack_from(received)
            payload_start = wire.LENGTHS.size + header_size
            end = payload_start + payload_size
            try:
                wire.check_lengths(header_size, payload_size)
                if len(received) < (end if payload_size <= _SMALL else payload_start):
                    return
                header = wire.decode_header(received[wire.LENGTHS.size : payload_start])
            except wire.WireError:
                self.transport.abort()
                return
            payload = received[payload_start:end]
            del received[:end]
            if len(payload) < payload_size:
                whole = _large_buffer()[:payload_size]
                whole[: len(payload)] = payload
                self._large, self._unfilled = (header, whole), whole[len(payload) :]
                return
            self.on_frame(header, payload)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self.release()
        self.on_drain()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.release()
        self.on_close()

    def _hold_if_congested(self, source: Channel | None) -> None:
        if self.congested and source is not None:
            self.hold(source)

    def _pause_reading(self) -> None:
        self.transport.pause_reading()

    def _resume_reading(self) -> None:
        self.transport.resume_reading()


def _large_buffer() -> memoryview:
    """One that has been used before if no view of it is left, since fresh memory is slow to touch."""
    for spare in _spares:
        with contextlib.suppress(BufferError):
            spare.append(spare.pop())  # which Python refuses while there is a view
            return memoryview(spare)
    _spares.append(bytearray(wire.PIECE))
    return memoryview(_spares[-1])
