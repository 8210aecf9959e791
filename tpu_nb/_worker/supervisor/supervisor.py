"""Carries out the hub's orders for one executor, and relays between the two."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, assert_never

from tpu_nb._protocol import contract, environ, messages, tree, wire
from tpu_nb._protocol.contract import EXIT_RESTART, WorkerConfig
from tpu_nb._protocol.environ import SUPERVISOR_VARIABLE
from tpu_nb._protocol.tracebacks import frame_lines, headline
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.frameworks.base import Seat, startup
from tpu_nb._worker.processes import is_frozen
from tpu_nb._worker.supervisor.child import Child
from tpu_nb._worker.supervisor.environment import Environment
from tpu_nb._worker.supervisor.forks import Forks
from tpu_nb._worker.supervisor.forwarder import Forwarder
from tpu_nb._worker.supervisor.output import Log, Output, RankLog
from tpu_nb._worker.supervisor.reports import Reports
from tpu_nb._worker.supervisor.transfers import Transfers
from tpu_nb._worker.supervisor.usage import usage
from tpu_nb._worker.tasks import spawn

# An evicted pod is deleted as soon as it exits, and the reason with it. The notebook needs a moment to read that.
_LINGER = 2.0
_LAST_WORDS = 0.5  # seconds for the cause of a crash to reach the notebook and the ledger


class Shared(NamedTuple):
    """By all the supervisors of a host."""

    host: int
    log: Log
    environment: Environment
    forks: Forks
    transfers: Transfers
    leave: Callable[[int], None]  # all of them


class Supervisor:
    def __init__(self, config: WorkerConfig, shared: Shared, local_rank: int) -> None:
        self._config = config
        self._host, log, self._environment, self._forks, self._transfers, self._leave_together = shared
        self._local_rank = local_rank
        self.member = self._host * config.ranks_per_host + local_rank
        self._log = RankLog(log, self.member if config.ranks_per_host > 1 else None)
        self._startup = startup(config.framework)
        self._loop = asyncio.get_running_loop()
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        self._output = Output(self._log, self.tell, config.members, config.workload.takes_cells)
        self._hub: Channel | None = None
        self._hub_address = ""
        self._child: Child | None = None
        self._turn = asyncio.Lock()  # starts and stops happen in the order that the hub gave them
        self._terminating = False
        self._hopeless = False  # a host is gone, so no checkpoint can be finished
        self._reports: Reports | None = None
        self._untold: list[messages.HostToHub] = []  # until the hub is reached

    async def serve(self, connection: socket.socket | Channel, hub_address: str, token: str) -> None:
        self._hub_address = f"[{hub_address}]" if ":" in hub_address else hub_address
        hub = connection if isinstance(connection, Channel) else Channel()
        hello: messages.HostHello = {"type": "hello", "role": "host", "host": self.member, "address": self._address}
        forwarder = Forwarder(hub, token, self._obey)
        has_children = tree.has_children(self.member, self._config.members, self._config.ranks_per_host)
        if has_children and (port := await forwarder.listen(self._address)):
            hello["port"] = port
        hub.on_frame, hub.on_close = forwarder.from_hub, self._peer_lost
        if isinstance(connection, socket.socket):
            await self._loop.create_connection(lambda: hub, sock=connection)
        self._hub = hub
        hub.send(hello)
        for message in self._untold:
            self.tell(message)
        while hub.silence < self._config.timeouts.silence:
            await asyncio.sleep(wire.HEARTBEAT)
            self.tell({"type": "beat"})
            forwarder.beat(self._config.timeouts.silence)
        if not hub.closed:
            self.leave(EXIT_RESTART)

    def terminate(self) -> None:
        """SIGTERM: the pod is being taken away."""
        self._terminating = True
        self.tell({"type": "terminating"})
        spawn(self._wind_down_and_leave())

    def crash(self, how: str) -> None:
        self.tell({"type": "crashed", "how": how})
        self._loop.call_later(_LAST_WORDS, self.leave, contract.EXIT_CRASHED)

    def leave(self, code: int) -> None:
        if not self.exit_code.done():
            self.exit_code.set_result(code)  # first, so that it leaves even if the rest fails
        if self._child:
            self._child.kill()
        self._output.flush()

    async def _wind_down_and_leave(self) -> None:
        linger = spawn(asyncio.sleep(_LINGER if self._hub and not self._hopeless else 0))
        if self._child and self._config.workload.checkpoints:
            with contextlib.suppress(TimeoutError):  # leaving before the SIGKILL keeps our exit code
                await asyncio.wait_for(self._child.wind_down(), self._config.grace - _LINGER)
        elif self._child:
            self._child.terminate()
        await linger
        self.leave(EXIT_RESTART)

    def _peer_lost(self, still_there: bool = False) -> None:
        """While the peer that must go is `still_there`, all hosts can checkpoint together."""
        if self._child:
            spawn(self._child.wind_down())
        if not still_there:
            self._hopeless = True
            self._loop.call_later(_LINGER, lambda: self._child and self._child.kill())
        self._loop.call_later(
            max(self._config.timeouts.peer, self._config.grace if still_there else 0), self.leave, EXIT_RESTART
        )

    def tell(self, header: messages.HostToHub, payload: wire.Buffer = b"", source: Channel | None = None) -> None:
        if self._hub:
            self._hub.send(header, payload, source)
        else:
            self._untold.append(header)

    def _obey(self, header: messages.HubToSupervisor, payload: wire.Buffer, source: Channel) -> None:
        match header["type"]:
            case "beat":
                pass
            case "start":
                spawn(self._start(header))
            case "stop":
                spawn(self._stop(header["grace"], header["last"]))
            case "peer_lost":
                self._peer_lost(header["still_there"])
            case "usage":
                spawn(self._tell_usage(header["question"]))
            case "log" if header["failure"]:
                self._log.write_failure(header["lines"])
            case "log":
                self._log.write("stderr", header["lines"])
            case "where" | "vitals" if self._child and is_frozen(self._child.pid):
                self.tell({"type": "answer", "question": header["question"], "answer": {"frozen": True}})
            case "follow":
                self._log.whole.feed.follow(self.tell if header["on"] else None)
            case "write":
                if not self._local_rank:
                    self._transfers.write(header, payload)
            case "transferred":
                self.tell({"type": "answer", "question": header["question"], "answer": self._transfers.end(header)})
            case "list":
                spawn(self._tell_listing(header))
            case "read":
                spawn(self._tell_files(header))
            case "exit" if header["code"]:
                self._leave_together(header["code"])
            case "exit":
                self.leave(header["code"])
            case "cell":
                self._output.begin_cell()
                self._to_executor(header, payload, source)
            case "more" | "pull" | "peers" | "decided" | "typed" | "halt" | "hold" | "step" | "raise" | "resume":
                self._to_executor(header, payload, source)
            case "where" | "vitals" | "layout" | "names" | "arrays" | "keep" | "debug":
                self._to_executor(header, payload, source)
            case _:
                assert_never(header)

    def _to_executor(self, message: messages.ToExecutor, payload: wire.Buffer, source: Channel) -> None:
        if self._child:
            self._child.channel.send(message, payload, source)

    def _from_executor(self, message: messages.FromExecutor, payload: wire.Buffer) -> None:
        assert self._child
        if message["type"] in ("display", "notice", "raised", "done", "asking", "at_break"):
            self._output.flush()  # what was printed before it comes before it
            if self._reports:
                self._reports.flush()
        if message["type"] == "display":
            self._output.display(message["display"])
            self._child.channel.send(messages.Displayed(type="displayed"))
            return
        if message["type"] == "raised":
            error = message["error"]
            if "tail" in message["details"]:
                message["details"]["tail"] = self._output.tail()
            self._log.write_failure("\n".join([headline(error), *frame_lines(error)]).split("\n"))
        self.tell(message, payload, self._child.channel)

    async def _tell_usage(self, question: int) -> None:
        answer = await usage(self._child.pid if self._child else None)
        self.tell({"type": "answer", "question": question, "answer": answer})

    async def _tell_listing(self, request: messages.ListFiles) -> None:
        answer = await asyncio.to_thread(self._transfers.list, request["path"])
        self.tell({"type": "answer", "question": request["question"], "answer": answer})

    async def _tell_files(self, request: messages.ReadFiles) -> None:
        head, pieces = await asyncio.to_thread(self._transfers.read, request)
        for frame in wire.cut_message({"type": "value", "id": request["id"], **head}, pieces):
            self.tell(*frame)

    def listen_to_reports(self) -> None:
        self._reports = Reports(self._reports_pipe, self.tell)

    def variables(self, port: int, addresses: list[str]) -> dict[str, str]:
        config = self._config
        seat = Seat(self._host, self._local_rank, f"{self._hub_address}:{port}", addresses)
        return {
            **self._startup.variables(config, seat),
            **self._environment.variables(),
            **self._startup.overrides(config, seat),
            environ.ADDRESS_VARIABLE: self._address,
            environ.COORDINATOR_VARIABLE: seat.coordinator,
            environ.HOST_VARIABLE: str(self._host),
            environ.HOSTS_VARIABLE: str(config.hosts),
            environ.MEMBER_VARIABLE: str(self.member),
            environ.REPORTS_VARIABLE: str(self._reports_pipe),
            SUPERVISOR_VARIABLE: str(os.getpid()),
        }

    @property
    def _address(self) -> str:
        return os.environ[environ.ADDRESS_VARIABLE] if self._config.own_machine else environ.LOOPBACK

    @property
    def _reports_pipe(self) -> Path:
        return self._environment.folder / f"reports-{self._local_rank}"

    async def _start(self, order: messages.Start) -> None:
        async with self._turn:
            child = Child(self._output, self._from_executor, self._startup.SIGTERM_GOES_TO_ALL)
            try:
                await self._environment.make_ready(order["port"], order.get("trial"), self._log.whole)
                await child.start(self._forks, self.variables(order["port"], order.get("addresses", [])), self._begin())
            except OSError as error:
                died = f"Python died while it imported IPython and {self._startup.TITLE}"
                cause = died if isinstance(error, ConnectionError) else error
                self.tell({"type": "failed", "text": f"{cause}. The image, or pip=, may have a broken package."})
                return
            self._child = child
        death = await child.death()
        if death and not self._terminating:
            self._log.write_failure([f"Python {death}."])
            self.tell({"type": "died", "how": death, "tail": self._output.tail()})

    def _begin(self) -> messages.Begin:
        config = self._config
        declared = [*config.pip, *config.constraints, *(f"{name}[default,train]" for name in config.workload.packages)]
        declared += self._startup.preloads(config)
        return {
            "type": "begin",
            # A detached job's first step says whether to join: a command line does so by itself.
            "joins": config.joins and config.workload.takes_cells,
            "has_siblings": config.ranks_per_host > 1,
            "folder": config.folder,
            "declared": declared if config.borrows and self.member == 0 else None,
        }

    async def _stop(self, grace: float, last: bool) -> None:
        # When a local job ends, its keeper looks through all processes once, so each host need not.
        daemons = self._config.own_machine or self._config.is_lane or not last
        async with self._turn:
            gone = await self._child.stop(grace, daemons) if self._child else True
            self._child = None
            if self._reports:
                self._reports.flush()
            unfetched = self._transfers.unfetched() if last else []
            self.tell({"type": "stopped", "gone": gone, "log": self._log.last(), "unfetched": unfetched})
