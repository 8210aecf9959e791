"""The hosts of a job on machines, as host 0's keeper sees them. Each other machine's follower dials it once.

That connection carries orders one way, and the host's state and log the other. When it ends, the machine is lost:
nothing would start its follower again.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time

from tpu_nb._keeper.seat import Seat, State
from tpu_nb._keeper.store import JobFolder, Record
from tpu_nb._protocol import contract, wire
from tpu_nb._protocol.wording import hosts_phrase

_JOIN_PATIENCE = 120.0  # for the notebook to reach every machine
_END_PATIENCE = 30.0
_SILENCE = 120  # seconds. A machine that has rebooted shows sooner, since it refuses the next probe.


def keep_alive(connection: socket.socket) -> None:
    """The systems answer for their machines, however busy those are."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_KEEPIDLE: 3, socket.TCP_KEEPINTVL: 3, socket.TCP_USER_TIMEOUT: 1000 * _SILENCE}
    for option, value in {**options, socket.TCP_NODELAY: 1}.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class _Follower:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.state: State = {"waiting": "Preparing", "lost": "", "code": None}
        self.is_gone = False
        self._orders = self._obeyed = 0

    @property
    def has_obeyed(self) -> bool:
        return self._obeyed == self._orders or self.is_gone

    def order(self, kind: str, **fields: object) -> None:
        self._orders += 1
        with contextlib.suppress(OSError):
            self._connection.sendall(wire.encode({"type": kind, **fields}))

    def listen(self, folder: JobFolder, host: int) -> None:
        try:
            while True:
                message, log = wire.read_frame(self._connection.recv_into)
                with contextlib.suppress(OSError), open(folder.log(host), "ab") as file:  # the disk may be full
                    file.write(log)
                self.state, self._obeyed = message["state"], message["obeyed"]
        except OSError as error:
            how = "its machine restarted, or the job's processes there were killed"
            if not isinstance(error, ConnectionError):
                how = f"its machine has not answered for {_SILENCE} s"
            self.state = {**self.state, "lost": self.state["lost"] or how}
            self.is_gone = True


class MachineCrew:
    def __init__(self, folder: JobFolder, hub: socket.socket, door: socket.socket) -> None:
        self._folder = folder
        self._record: Record = folder.read() or {}
        self._token = (folder.path / contract.TOKEN_FILE).read_text()
        self._seat = Seat(folder, self._record, hub.fileno())
        self._others = range(1, self._record["hosts"])
        self._followers: dict[int, _Follower] = {}
        self._deadline = time.monotonic() + _JOIN_PATIENCE
        self._is_preparing = self._is_running = False
        self._door = door
        if self._others:
            threading.Thread(target=self._admit_all, daemon=True).start()
        else:
            door.close()

    def prepare(self) -> str:
        if absent := self._absent():
            return f"Waiting for {hosts_phrase(absent)} to join"
        if not self._is_preparing:
            self._is_preparing = True
            self._seat.prepare()
            self._order("prepare")
        waits = {host: state["waiting"] for host, state in self._states().items() if state["waiting"]}
        reason = max(waits.values(), key=lambda words: words != "Preparing", default="")
        return reason and f"On {hosts_phrase(host for host in waits if waits[host] == reason)}: {reason}"

    def lost(self) -> dict[int, str]:
        late = self._absent() if time.monotonic() > self._deadline else []
        causes = dict.fromkeys(late, "the notebook did not finish starting it")
        return causes | {host: state["lost"] for host, state in self._states().items() if state["lost"]}

    def start(self, attempt: int) -> None:
        self._is_running = True
        self._order("start", attempt=attempt)
        self._seat.start(attempt)

    def codes(self) -> list[int | None]:
        if not self._is_running:
            return []
        codes = [self._seat.state()["code"]]
        for follower in map(self._followers.__getitem__, self._others):
            code = follower.state["code"] if follower.has_obeyed else None
            codes.append(-9 if follower.is_gone and code is None else code)
        return codes

    def terminate(self) -> None:
        self._order("terminate")
        self._seat.terminate()

    def end(self) -> None:
        self._is_running = False
        self._order("end")
        self._seat.end()
        self._await_followers()

    def close(self) -> None:
        self._order("close")
        self._seat.close()
        self._await_followers()

    def _absent(self) -> list[int]:
        return [host for host in self._others if host not in self._followers]

    def _states(self) -> dict[int, State]:
        return {0: self._seat.state()} | {host: it.state for host, it in sorted(self._followers.copy().items())}

    def _order(self, kind: str, **fields: object) -> None:
        for follower in self._followers.copy().values():
            follower.order(kind, **fields)

    def _await_followers(self) -> None:
        deadline = time.monotonic() + _END_PATIENCE
        while not all(it.has_obeyed for it in self._followers.copy().values()) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _admit_all(self) -> None:
        with self._door, contextlib.suppress(OSError):  # it is shut once all have come
            while True:
                threading.Thread(target=self._admit, args=(self._door.accept()[0],), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(20)
            wire.challenge(connection, self._token)
            host = wire.read_frame(connection.recv_into)[0]["host"]
            keep_alive(connection)
            own = connection.getsockname()[0].removeprefix("::ffff:")
            self._seat.addresses = own, own
            self._followers[host] = follower = _Follower(connection)
            if not self._absent():
                with contextlib.suppress(OSError):
                    self._door.shutdown(socket.SHUT_RDWR)
            follower.listen(self._folder, host)
