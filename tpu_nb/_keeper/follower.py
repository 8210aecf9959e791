"""The keeper of a host other than host 0. It does as host 0's says, and sends it the host's state and log."""

from __future__ import annotations

import contextlib
import select
import shutil
import socket

from tpu_nb._keeper.crew import keep_alive
from tpu_nb._keeper.keeper import POLL
from tpu_nb._keeper.seat import Seat
from tpu_nb._keeper.store import JobFolder
from tpu_nb._protocol import wire
from tpu_nb.errors import SliceUnavailable


def dial(addresses: list[str], port: int, token: str, host: int) -> socket.socket:
    """Host 0's keeper, at the first of its addresses that leads there."""
    failures = []
    for address in addresses:
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(socket.create_connection((address, port), timeout=4))
                connection.settimeout(30)  # for a keeper that is still starting
                wire.prove(connection, token)
                connection.sendall(wire.encode({"type": "hello", "host": host}))
            except OSError as error:
                failures.append(f"{address}: {error.strerror or error}")
            else:
                stack.pop_all()
                return connection
    raise SliceUnavailable(
        f"It cannot reach host 0 on TCP port {port} ({'; '.join(failures) or 'host 0 has no address'}). The machines "
        "must reach each other on all TCP ports, so put them on one network, and check its firewall."
    )


def follow(folder: JobFolder, leader: socket.socket) -> None:
    keep_alive(leader)
    seat = Seat(folder, record := folder.read() or {})
    seat.addresses = leader.getsockname()[0], leader.getpeername()[0]
    obeyed, told = 0, None
    try:
        with open(folder.log(record["host"]), "rb") as log, contextlib.suppress(OSError):
            while True:
                news = {"type": "state", "state": seat.state(), "obeyed": obeyed}
                while len(lines := log.read(wire.PIECE)) == wire.PIECE and told:  # an exit comes after its last words
                    leader.sendall(wire.encode(told, lines))
                if lines or news != told:
                    leader.sendall(wire.encode(told := news, lines))
                if select.select([leader], [], [], POLL)[0]:
                    order = wire.read_frame(leader.recv_into)[0]
                    if order["type"] == "close":
                        break
                    _obey(seat, order)
                    obeyed += 1
    finally:
        seat.end()
        seat.close()
        shutil.rmtree(folder.path, ignore_errors=True)


def _obey(seat: Seat, order: wire.Header) -> None:
    match order["type"]:
        case "prepare":
            seat.prepare()
        case "start":
            seat.start(order["attempt"])
        case "terminate":
            seat.terminate()
        case "end":
            seat.end()
