"""Bytes to and from host 0, however a back end gets them there."""

from __future__ import annotations

import contextlib
import socket
from typing import Any, Protocol

from tpu_nb._protocol import messages, wire
from tpu_nb.errors import TpuError

SILENCE_LIMIT = 6 * wire.HEARTBEAT


class Stream(Protocol):
    """As a TCP socket. One thread may send while another receives.

    Every failure is an `OSError`, and a `TimeoutError` if nothing moved for as long as `settimeout` allows.
    """

    def sendall(self, data: bytes | memoryview, /) -> None: ...

    def recv_into(self, buffer: memoryview, /) -> int:
        """Returns 0 at the end of the stream."""

    def settimeout(self, seconds: float | None, /) -> None: ...

    def shutdown(self, how: int, /) -> None:
        """Wakes any thread that is blocked on the stream."""

    def close(self) -> None: ...


class Unreachable(TpuError):
    """The cluster does not answer. That may pass by itself, so a wait goes on."""


class NoWayIn(ConnectionRefusedError):
    """Something on the way to a host, which may be well, refuses the connection. `advice` is for when that lasts."""

    advice = "Check any proxy or firewall: it must pass websockets to the cluster's API server."


class HostDown(ConnectionRefusedError):
    """The cluster knows that there is nothing to connect to."""


class OtherVersion(TpuError):
    def __init__(self, name: str, version: int) -> None:
        super().__init__(
            f"Job {name!r} was started by another release of tpu_nb (wire version {version}, not {wire.VERSION}). "
            f"Use that release, or end the job: cluster.job({name!r}).cancel()"
        )


def greet(stream: Stream, name: str, token: str, hello: messages.Hello) -> Any:
    """Returns the first answer of the hub of the job of this `name`. If it fails, the stream is closed."""
    try:
        stream.settimeout(SILENCE_LIMIT)
        if (version := wire.prove(stream, token)) != wire.VERSION:
            raise OtherVersion(name, version)
        stream.sendall(wire.encode(hello))
        return wire.read_frame(stream.recv_into)[0]
    except BaseException:
        stream.close()
        raise


def cut(stream: Stream) -> None:
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


def dial_loopback(port: int) -> Stream:
    stream = socket.create_connection(("127.0.0.1", port), timeout=10)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return stream
