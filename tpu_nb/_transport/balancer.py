"""A port on this machine's loopback that leads to a service. Each connection goes to the next ready replica."""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from tpu_nb._transport.stream import Stream, cut
from tpu_nb.errors import TpuError

_SPARE_LIFE = 30.0  # for which an unused connection is kept, since opening one through the API server is slow
_NEWS_OF_AN_END = 2.0  # seconds for which a port-forward may outlast its pod
_MOST_RESENT = 8 << 20
_PIECE = 1 << 16

Ways = Callable[[], Mapping[str, Callable[[], Stream]]]  # how to dial each ready replica, by its name


class Balancer:
    def __init__(self, ways: Ways, why_none: Callable[[], str]) -> None:
        self.ways, self.why_none = ways, why_none
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._turns = itertools.count()
        self._spares: list[_Upstream] = []
        self._lock = threading.Lock()
        _in_thread(self._accept)

    def close(self) -> None:
        cut(self._listener)
        self._listener.close()
        self.drop_spares()

    def drop_spares(self) -> None:
        while spare := self._take_spare():
            spare.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                _in_thread(self._relay, self._listener.accept()[0])
            except OSError:
                time.sleep(0.1)

    def _relay(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not (request := bytearray(client.recv(_PIECE))):
                return
            sender = _Sender(client, request)
            try:
                for upstream in self._upstreams():
                    with contextlib.closing(upstream):
                        if not sender.send_to(upstream):
                            continue
                        if upstream.answer_to(client, sender.forget) or not sender.can_resend:
                            _in_thread(self._make_spare)
                            return cut(client)
                reason = self.why_none()
            except TpuError as error:
                reason = str(error)
            client.sendall(_unavailable(reason))
            client.shutdown(socket.SHUT_WR)
            sender.drain()

    def _upstreams(self) -> Iterator[_Upstream]:
        if spare := self._take_spare():
            spare.in_doubt_until = time.monotonic() + _NEWS_OF_AN_END
            yield spare
        ways = sorted(self.ways().items())
        first = next(self._turns) % max(1, len(ways))
        for _, dial in ways[first:] + ways[:first]:
            try:
                upstream = _Upstream(dial())
            except OSError:
                continue
            yield upstream

    def _take_spare(self, only: _Upstream | None = None) -> _Upstream | None:
        with self._lock:
            return self._spares.pop() if self._spares and only in (None, self._spares[-1]) else None

    def _make_spare(self) -> None:
        with contextlib.suppress(TpuError):
            if self._spares or not (spare := next(self._upstreams(), None)):
                return
            with self._lock:
                if self._spares:
                    return spare.close()
                self._spares.append(spare)
            spare.has_spoken.wait(_SPARE_LIFE)
            if self._take_spare(spare):
                spare.close()


class _Upstream:
    """A connection to a replica. It listens from the start, so that it knows of an end that came before its use."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.has_spoken = threading.Event()
        self.in_doubt_until = 0.0  # whether its replica was still there, after it had lain idle
        self._buffer = memoryview(bytearray(_PIECE))
        self._count, self._was_refused = 0, False
        stream.settimeout(None)
        _in_thread(self._listen)

    def answer_to(self, client: socket.socket, on_answer: Callable[[], None]) -> bool:
        """False if the request is taken never to have reached a server."""
        self.has_spoken.wait()
        if self._count:
            on_answer()
        elif time.monotonic() < self.in_doubt_until:
            return False
        with contextlib.suppress(OSError):
            while self._count:
                client.sendall(self._buffer[: self._count])
                self._count = self.stream.recv_into(self._buffer)
        return not self._was_refused

    def close(self) -> None:
        cut(self.stream)
        self.stream.close()

    def _listen(self) -> None:
        try:
            self._count = self.stream.recv_into(self._buffer)
        except OSError as error:  # a port-forward opens before it knows whether it can
            self._was_refused = any(sign in str(error) for sign in ("refused", "not found", "not running", "closed"))
        self.has_spoken.set()


class _Sender:
    """Reads the client, and keeps what it has sent until a replica answers."""

    def __init__(self, client: socket.socket, request: bytearray) -> None:
        self._client, self._kept = client, request
        self._upstream: _Upstream | None = None
        self._lock = threading.Lock()
        self._reading: threading.Thread | None = None
        self.can_resend = True

    def send_to(self, upstream: _Upstream) -> bool:
        if upstream.has_spoken.is_set():
            return False
        with self._lock, contextlib.suppress(OSError):
            self._upstream = upstream
            upstream.stream.sendall(bytes(self._kept))
        self._reading = self._reading or _in_thread(self._read)
        return True

    def forget(self) -> None:
        self.can_resend = False

    def drain(self) -> None:
        """Closing on an unread request would lose the answer."""
        self._upstream = None
        (self._reading or _in_thread(self._read)).join(5)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._client.recv(_PIECE):
                with self._lock, contextlib.suppress(OSError):
                    self.can_resend = self.can_resend and len(self._kept) < _MOST_RESENT
                    self._kept += data if self.can_resend else b""
                    if self._upstream:
                        self._upstream.stream.sendall(data)
        self.can_resend = False
        if self._upstream:
            cut(self._upstream.stream)  # so that the server stops generating


def _unavailable(reason: str) -> bytes:
    body = json.dumps({"error": {"message": reason, "type": "service_unavailable", "code": 503}}).encode()
    head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"HTTP/1.1 503 Service Unavailable\r\n{head}\r\n\r\n".encode() + body


def _in_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="tpu_nb service", daemon=True)
    thread.start()
    return thread
