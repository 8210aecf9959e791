"""Passes connections on to a server that has no metrics which we know, and notes when it was last used.

It reads no more than how a request begins, so it carries any protocol, and buffers nothing.
"""

from __future__ import annotations

import contextlib
import re
import socket
import threading
import time

from tpu_nb._protocol import services
from tpu_nb._protocol.environ import LOOPBACK

_NO_USE = re.compile(rb"(GET|HEAD) /(health\w*|metrics|-/healthz)[ ?]")
_OURS = re.compile(rb"GET (/\.tpu-nb/\w+)[ ?]")


class Front:
    def __init__(self, listener: socket.socket, port: int) -> None:
        self.is_ready = False
        self._port = port
        self._used = 0.0
        self._asked: dict[socket.socket, float] = {}  # when, by the clients that have no answer yet
        self._looking: set[socket.socket] = set()  # clients whose last request was a probe
        self._answered, self._seconds = 0, 0.0
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def last_use(self) -> float:
        return time.time() if self._asked else self._used

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                threading.Thread(target=self._pass_on, args=(listener.accept()[0],), daemon=True).start()
            except OSError:  # out of descriptors, until some connections end
                time.sleep(0.1)

    def _pass_on(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            data = client.recv(1 << 16)
            if own := _OURS.match(data):
                client.sendall(self._own_answer(own[1].decode()))
            elif data:
                with socket.create_connection(("localhost", self._port)) as server:
                    for it in (client, server):
                        it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    requests = threading.Thread(target=self._requests, args=(client, server, data), daemon=True)
                    requests.start()
                    try:
                        self._answers(server, client)
                    finally:
                        with contextlib.suppress(OSError):
                            client.shutdown(socket.SHUT_RDWR)
                        requests.join()
        self._asked.pop(client, None)
        self._looking.discard(client)

    def _requests(self, client: socket.socket, server: socket.socket, data: bytes) -> None:
        with contextlib.suppress(OSError):
            while data:
                if _NO_USE.match(data):
                    self._looking.add(client)
                else:
                    self._looking.discard(client)
                    self._used = time.time()
                    self._asked.setdefault(client, self._used)
                server.sendall(data)
                data = client.recv(1 << 16)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_WR)

    def _answers(self, server: socket.socket, client: socket.socket) -> None:
        while data := server.recv(1 << 16):
            if client not in self._looking:
                self._used = time.time()
            if asked := self._asked.pop(client, None):
                self._answered, self._seconds = self._answered + 1, self._seconds + self._used - asked
            client.sendall(data)

    def _own_answer(self, path: str) -> bytes:
        status = "200 OK" if self.is_ready or path != services.READY_PATH else "503 Service Unavailable"
        text = (
            f"# TYPE {services.FRONT_WAITING} gauge\n{services.FRONT_WAITING} {len(self._asked)}\n"
            f"# TYPE {services.FRONT_LATENCY} summary\n{services.FRONT_LATENCY}_count {self._answered}\n"
            f"{services.FRONT_LATENCY}_sum {self._seconds}\n"
        )
        head = f"Content-Type: text/plain; version=0.0.4\r\nContent-Length: {len(text)}\r\nConnection: close"
        return f"HTTP/1.1 {status}\r\n{head}\r\n\r\n{text}".encode()


def listen(in_cluster: bool) -> socket.socket:
    if not in_cluster:
        return socket.create_server((LOOPBACK, 0), backlog=1024)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", services.FRONT_PORT), family=family, backlog=1024, dualstack_ipv6=both)
