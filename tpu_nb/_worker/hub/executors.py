"""The life of the executors as a group. They start together and end together; each start is a generation."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any, assert_never

from tpu_nb._protocol import facts, messages
from tpu_nb._protocol.contract import EXIT_RESTART, WorkerConfig
from tpu_nb._worker.frameworks.base import startup
from tpu_nb._worker.frameworks.chips import says_chips_are_busy
from tpu_nb._worker.hub.hosts import Hosts

_KEPT_LINES = 400


class Executors:
    def __init__(
        self,
        config: WorkerConfig,
        hosts: Hosts,
        on_change: Callable[[], None],
        on_loss: Callable[[facts.Loss], None],
    ) -> None:
        self.phase: facts.Phase = "starting"
        self.note = "Waiting for the other hosts" if config.hosts > 1 else "Preparing Python"
        self.generation = 0
        self.loss: facts.Loss | None = None  # what ended the generation before
        # Each host's JAX process index. Those of ranks are known from the start.
        self.processes = [rank // config.ranks_per_host for rank in hosts.all if config.ranks_per_host > 1]
        self.joined = False  # until then those are the hosts' own numbers
        self.python: list[int] = []
        self.are_going = False  # to make way for the next generation
        self.failing = False  # the job is ending because its code failed
        self.has_started = False  # every host has been told to, so each has its packages
        self.trial: messages.TrialStart | None = None
        self._config = config
        self._hosts = hosts
        self._on_change = on_change
        self._on_loss = on_loss
        self._indices: dict[int, int] = {}  # of hosts whose code has joined JAX by itself
        self._deaths: list[facts.PythonDied] = []
        self._awaited = "installed"  # the message that every host must give before `_then`
        self._heard: dict[int, Any] = {}
        self._then: Callable[[], object] = self._start

    @property
    def are_installing(self) -> bool:
        return self._awaited == "installed" and self.note.startswith("Installing")

    def follow(self, earlier: Executors) -> None:
        """On the hosts of a trial that has ended."""
        self.generation, self._heard, self.has_started = earlier.generation + 1, earlier._heard, True
        if gone := [host for host in self._hosts.all if host not in self._hosts.channels]:
            self.pod_lost(gone[0], "its connection closed")
        else:
            self._start_again()

    def hear(self, host: int, message: messages.Lifecycle) -> None:
        starting = self.phase == "starting"
        match message["type"]:
            case "installed" | "ready" | "stopped":
                if message["type"] == self._awaited:
                    self._heard[host] = message
                    self._go_on_if_all_heard()
            case "note":
                if starting and message["text"] != self.note:
                    self._enter("starting", message["text"])
            case "failed":
                if starting:
                    self._failed_to_start(host, message["text"])
            case "died":
                how, tail = message["how"], message["tail"]
                if starting and self._awaited == "ready":
                    self._failed_to_start(host, "\n  ".join([f"Python {how} while starting.", *tail]))
                elif self.phase == "ready":
                    if not self._deaths:
                        asyncio.get_running_loop().call_later(self._config.timeouts.deaths, self._mourn, self._deaths)
                    self._deaths.append({"kind": "executor", "host": host, "how": how, "tail": tail})
            case _:
                assert_never(message)

    def note_index(self, host: int, process: int) -> None:
        self._indices[host] = process
        if self.phase == "ready" and sorted(self._indices.values()) == list(self._hosts.all):
            self.processes, self.joined = [self._indices[host] for host in self._hosts.all], True
            self._hosts.tell({"type": "peers", "processes": self.processes})
            self._on_change()

    def restart(self, loss: facts.Loss) -> None:
        self.loss, self._deaths, self.are_going = loss, [], True
        self.generation += 1
        self._enter("starting", "Ending the old Python processes")  # first, or a notebook's next cell would be stale
        self._on_loss(loss)
        if self.phase == "starting":  # a detached job ends instead
            self.stop(0, self._start_again)

    def stop(self, grace: float, then: Callable[[], object]) -> None:
        self._hosts.tell({"type": "stop", "grace": grace, "last": self.phase == "ending"})
        self._await("stopped", then)

    def last_lines(self) -> list[list[Any]]:
        """Each host's part of the end of the log, once they have stopped: host, time, stream and text."""
        share = max(1, _KEPT_LINES // len(self._hosts.all))
        lines = [
            [host // self._config.ranks_per_host, *line]
            for host, said in self._heard.items()
            for line in said.get("log", [])[-share:]
        ]
        return sorted(lines, key=lambda line: line[1])[-_KEPT_LINES:]

    def unfetched(self) -> set[str]:
        """Once they have stopped."""
        return {name for said in self._heard.values() for name in said.get("unfetched", ())}

    def pod_lost(self, host: int, how: str, certain: bool = False) -> None:
        """Unless the cause is `certain`, the cluster may know it better."""
        # The other hosts can raise before a lost one is missed. That is not the code's fault.
        if self.phase == "ending" and not (self.failing and self._awaited and host not in self._heard):
            self._go_on_if_all_heard()
            return
        if self.phase != "lost":
            self.loss = {"kind": "pod", "host": host // self._config.ranks_per_host, "how": how, "certain": certain}
            self._awaited = ""
            self.phase = "lost"
            self._on_loss(self.loss)
            self._enter("lost", "")
        self._hosts.tell({"type": "peer_lost", "still_there": len(self._hosts.channels) == len(self._hosts.all)})

    def _mourn(self, deaths: list[facts.PythonDied]) -> None:
        if deaths is self._deaths and self.phase == "ready":
            self.restart({**deaths[0], "others": deaths[1:]} if deaths[1:] else deaths[0])

    def _await(self, kind: str, then: Callable[[], object]) -> None:
        self._awaited, self._heard, self._then = kind, {}, then

    def _go_on_if_all_heard(self) -> None:
        needed = self._hosts.channels if self.phase == "ending" else self._hosts.all
        if self._awaited and len(self._heard) >= len(needed) and all(host in self._heard for host in needed):
            self._awaited = ""
            self._then()

    def _enter(self, phase: facts.Phase, note: str) -> None:
        self.phase, self.note = phase, note
        self._on_change()

    def _start_again(self) -> None:
        if stuck := [host for host, said in self._heard.items() if not said["gone"]]:
            self._need_new_pods(stuck[0])
        else:
            self._start()

    def _start(self) -> None:
        self.are_going, self.has_started = False, True
        with socket.socket() as probe:
            probe.bind(("" if self._config.own_machine and self._config.hosts > 1 else "127.0.0.1", 0))
            port = probe.getsockname()[1]
        start: messages.Start = {"type": "start", "port": port}
        if self._config.framework == "torch":
            start["addresses"] = [self._hosts.addresses[host] for host in self._hosts.firsts]
        self._hosts.tell({**start, "trial": self.trial} if self.trial else start)
        self._await("ready", self._ready)
        self._enter(
            "starting", f"Joining {startup(self._config.framework).TITLE}" if self._config.joins else "Starting Python"
        )

    def _ready(self) -> None:
        self.processes = [self._heard[host]["process"] for host in self._hosts.all]
        self.joined, self._indices = self._config.joins and self._config.workload.takes_cells, {}
        self.python = self._heard[0]["python"]
        self._hosts.tell({"type": "peers", "processes": self.processes})
        self._enter("ready", "")

    def _failed_to_start(self, host: int, text: str) -> None:
        if self.generation and says_chips_are_busy(text):
            self._need_new_pods(host)
        else:
            self._awaited = ""
            self._enter("failed", f"Host {host // self._config.ranks_per_host} could not start. {text}")

    def _need_new_pods(self, host: int) -> None:
        self.pod_lost(host, "its chips stayed busy after Python had ended, so the pods are being replaced", True)
        self._hosts.tell({"type": "exit", "code": EXIT_RESTART}, only=[host])
