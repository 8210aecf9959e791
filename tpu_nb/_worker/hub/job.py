"""The job as the hub runs it: its hosts, its current cell and its end. A driver tells it what to run."""

from __future__ import annotations

import asyncio
import re
import secrets
import sys
import zlib
from collections.abc import Callable
from typing import Literal, Protocol, assert_never

from tpu_nb._protocol import cells, facts, logformat, messages, wire
from tpu_nb._protocol.contract import EXIT_FAILED, LOGGED_OUTPUTS, WorkerConfig, final_status, has_failed
from tpu_nb._worker import verdict
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.folders import some_names
from tpu_nb._worker.hub.cell import Cell
from tpu_nb._worker.hub.document import Document
from tpu_nb._worker.hub.executors import Executors
from tpu_nb._worker.hub.hosts import Hosts
from tpu_nb._worker.hub.output import MergedOutput
from tpu_nb._worker.hub.pulls import Pulls
from tpu_nb._worker.hub.recorder import SAVE_PATIENCE, Extras, Recorder
from tpu_nb._worker.tasks import spawn

_STATUS_DELAY = 3.0  # for the kubelets to report that the other pods have finished, so that none is deleted
_MOST_NOTICES = 50
_MOST_LOGGED = LOGGED_OUTPUTS + (1 << 20)
_ONLY_INSTALLS = re.compile(r"(\s*+[%!](python3? -m )?pip3? install\b.*+)++\s*")
_PHASE_NAMES = {"starting": "starting", "ready": "running"}


class Driver(Protocol):
    """A live job's notebook, or a detached job's task."""

    @property
    def attended(self) -> bool: ...

    @property
    def document(self) -> Document | None: ...

    def extras(self, outputs: int) -> Extras: ...

    def connect(self, channel: Channel, hello: messages.NotebookHello) -> None: ...

    def state_changed(self) -> None: ...

    def event(self, event: messages.Event, payload: bytes = b"") -> None: ...

    def value(self, part: messages.Value | messages.More, payload: wire.Buffer, source: Channel) -> None: ...

    def tick(self) -> None: ...


class Job:
    def __init__(
        self, config: WorkerConfig, attempt: int, make_driver: Callable[[Job], Driver], hosts: Hosts | None = None
    ) -> None:
        self.config = config
        self.hosts = hosts or Hosts(config.members, config.ranks_per_host)
        self.cell: Cell | None = None
        self.stall = ""  # where a detached job's hosts stand, while they print nothing
        self.executors = Executors(config, self.hosts, self._state_changed, self._lose_variables)
        self.pulls = Pulls(self.hosts, lambda: self.cell)
        self.fetched: set[str] = set()  # files, from any host
        self.recorder = Recorder(config, attempt)
        self.driver = make_driver(self)
        self._output = MergedOutput(config.members, self._running_cell, self._emit_output)
        self._printer = 0  # the generation whose output is coming in
        self._incarnation, self._attempt = secrets.token_hex(8), attempt
        self._notices: dict[str, None] = {}  # of a live job's current cell, or of all a task's
        self._widgets: dict[str, int] = {}  # each with the one host that is heard about it
        self._ending: facts.Ending | None = None

    def state(self) -> facts.HubState:
        executors = self.executors
        return {
            "incarnation": self._incarnation,
            "attempt": self._attempt,
            "generation": executors.generation,
            "phase": executors.phase,
            "note": executors.note,
            "loss": executors.loss,
            "processes": executors.processes,
            "framework": self.config.framework,
            "python": executors.python,
            "used": self.cell is not None,
            "running": self._running_cell(),
            "outcome": self._ending,
            "folder": self.config.folder,
            "joined": executors.joined,
            "interactive": True,
            "attended": self.driver.attended,
            "stall": self.stall,
            "pip": zlib.crc32("\n".join(self.config.pip).encode()),
        }

    def refusal(self, generation: int) -> Literal["stale", "busy"] | None:
        """Why a cell meant for this generation cannot start now."""
        if self.executors.phase != "ready" or generation != self.executors.generation:
            return "stale"
        return "busy" if self.cell and (self.cell.busy or self.cell.broken) else None

    def begin_cell(self, request: messages.Cell) -> None:
        self._output.flush(self._running_cell())
        if self.config.workload.takes_cells:
            self._notices.clear()
        self.recorder.journal.spend(_activity_of(request))
        self.cell = Cell(request, self.hosts, lambda: self.executors.processes, self.config.timeouts, self._emit)

    def hear(self, host: int, message: messages.HostToHub, payload: wire.Buffer) -> None:
        cell = self.cell
        match message["type"]:
            case "done" | "raised" | "paused" | "left" | "proposed" | "asking" | "at_break":
                if cell:
                    cell.hear(host, message)
            case "output":
                if cell:
                    cell.note_progress()
                self._output.add(host, message["stream"], wire.text_of(message, payload))
            case "comm":
                owner = (
                    self._widgets.setdefault(message["comm"], host)
                    if message["kind"] == "open"
                    else self._widgets.get(message["comm"])
                )
                if owner == host:
                    self.driver.event({"type": "comm", "id": self._running_cell(), "message": message})
                if cell:
                    cell.note_progress()
            case "joined":
                if cell and host in cell.busy:  # the next Python of a command
                    cell.finished.pop(host, None)
                self.executors.note_index(host, message["process"])
            case "value" | "more":
                message["part"] = host
                self.driver.value(message, payload, self.hosts.channels[host])
            case "reports":
                if cell and not self.config.workload.takes_cells:
                    cell.note_progress()
                if text := self.recorder.journal.add_reports(host, message["reports"]):
                    self.notify(text)
            case "notice":
                self.notify(message["text"])
            case "answer":
                self.hosts.answered(host, message)
            case "records":
                self.hosts.followers.pass_on(host, message, payload)
            case "linked":
                self.hosts.tree.hear(host, message["is_linked"])
            case "cut_off":
                self.executors.pod_lost(host, "it was cut off from the host that passes data on to it")
                self.hosts.tree.drop()
            case "terminating":
                how = "it was told to terminate, as in a preemption, an eviction or maintenance"
                self.executors.pod_lost(host, how)
            case "crashed":
                self.executors.pod_lost(host, message["how"], certain=True)
            case "note" | "installed" | "ready" | "failed" | "died" | "stopped":
                self.executors.hear(host, message)
            case "beat":
                pass
            case _:
                assert_never(message)

    def end(self, ending: facts.Ending, grace: float = 0, outputs: bytes = b"") -> None:
        """Ends the job. Executors that are idle get `grace` seconds to exit by themselves."""
        if self.executors.phase in ("ending", "lost"):
            return
        idle = self.executors.phase == "ready" and not (self.cell and self.cell.busy)
        self._ending = ending
        found = self._judge(ending)
        if found.kind in (verdict.Kind.FAILED, verdict.Kind.HUNG):  # no host has logged these itself
            standing = verdict.standing(ending.get("end", {}), self.executors.processes)
            self.log("\n".join([found.logged, *standing]), failure=True)
        self.recorder.journal.enter(final_status(ending), found.headline)
        self.executors.phase, self.executors.failing = "ending", ending["reason"] == "failed"
        self._output.flush(self._running_cell())
        self.driver.state_changed()
        self.executors.stop(grace if idle else 0, lambda: spawn(self._exit(ending, outputs)))

    def check_time_limit(self) -> None:
        limit = self.config.time_limit
        if limit is not None and self.recorder.journal.ran >= limit:
            self.end({"reason": "time_limit", "after": limit, "stall": self.stall, **self.cell_cut_short()})

    def cell_cut_short(self) -> facts.Ending:
        return {"end": {"label": self.cell.label}} if self.cell and not self.cell.announced else {}

    def log(self, text: str, *, failure: bool) -> None:
        self.hosts.tell({"type": "log", "lines": text.split("\n"), "failure": failure}, only=[0])

    def save_journal(self) -> None:
        spawn(self.recorder.save({"processes": self.executors.processes}))

    def _judge(self, ending: facts.Ending) -> verdict.Verdict:
        return verdict.judge(verdict.Evidence(self.executors.processes, ending=ending))

    def _running_cell(self) -> str | None:
        return self.cell.id if self.cell and not self.cell.announced else None

    def _state_changed(self) -> None:
        if (name := _PHASE_NAMES.get(self.executors.phase)) and not self.executors.are_going:
            self.recorder.journal.enter(name)
            if name == "starting":
                self.recorder.journal.spend("installing" if self.executors.are_installing else "starting")
            elif not self._running_cell() and self.config.workload.takes_cells:
                self.recorder.journal.spend("idle")
        loss = self.executors.loss
        if self.executors.phase == "ready" or (loss and loss["kind"] == "restart"):
            self._output.flush(self._running_cell())
            self._printer = self.executors.generation
        self.driver.state_changed()

    def _emit_output(self, event: messages.OutputEvent, payload: bytes) -> None:
        if event["id"] is None:
            event["generation"] = self._printer
        self.driver.event(event, payload)

    def _emit(self, event: messages.Event) -> None:
        if event["type"] == "end" and self.config.workload.takes_cells and self.executors.phase == "ready":
            self.recorder.journal.spend("idle")
        self._output.flush(event["id"])
        self.driver.event(event)

    def notify(self, text: str) -> None:
        if text not in self._notices and len(self._notices) < _MOST_NOTICES:
            self._notices[text] = None
            self._emit({"type": "notice", "id": self._running_cell(), "text": text})

    def _lose_variables(self, loss: facts.Loss) -> None:
        cell, self.cell = self.cell, None
        self.recorder.journal.reports.forget_hosts()
        self._widgets.clear()
        self.hosts.executors_are_gone()
        goes_on = loss["kind"] == "pod" or self.config.workload.takes_cells
        if goes_on:
            cause = self._judge({"end": {"lost": loss}}).headline or "Python was restarted on request."
            self.recorder.journal.enter("restarting", cause)
            if loss["kind"] == "pod":
                self.log(cause, failure=True)
            self.save_journal()
        was_running = cell and not cell.announced
        if cell:
            cell.end({"lost": loss})
        if not was_running and not goes_on:
            self.end({"reason": "failed", "end": {"lost": loss}})

    def _conclude(self, ending: facts.Ending, outputs: bytes) -> tuple[facts.Outcome, bytes, Extras]:
        """All that is to be stored, now that the executors have stopped."""
        self._output.flush(None)
        extras = self.driver.extras(len(outputs))
        if extras.problem and ending["reason"] == "succeeded":
            ending, outputs = {"reason": "failed", "note": f"The code ran, but {extras.problem}"}, b""
            self.recorder.journal.amend("failed", ending["note"])
        elif extras.problem:
            self.notify(f"Besides, {extras.problem}")
        outcome: facts.Outcome = {"processes": self.executors.processes, "log": self.executors.last_lines()}
        outcome = wire.with_fields(outcome, ending)
        if unfetched := self.executors.unfetched() - self.fetched - set(extras.names):
            outcome["unfetched"] = sorted(unfetched)[:_MOST_NOTICES]
        if self._notices and not self.config.workload.takes_cells:
            outcome["notices"] = list(self._notices)
        if self.config.workload.takes_cells and (stored := some_names(self.config.storage)):
            outcome["stored"] = stored
        return outcome, outputs, extras

    async def _exit(self, ending: facts.Ending, outputs: bytes) -> None:
        config = self.config
        outcome, outputs, extras = self._conclude(ending, outputs)
        failed = has_failed(outcome)
        problem = await self.recorder.save(
            outcome, outputs, 0 if config.workload.takes_cells else SAVE_PATIENCE, extras
        )
        if problem and config.has_keeper and not config.workload.takes_cells:  # which has no other copy
            failed = True
            await self.recorder.save_failure(outcome, problem, len(outputs))
        if not config.has_keeper:
            too_large = len(outputs) + len(extras.files) > _MOST_LOGGED
            failed = failed or (too_large and problem is not None)  # rather than succeed and lose the outputs
            for stored in self.recorder.frames(outcome, outputs, extras):
                if len(stored) <= _MOST_LOGGED + (1 << 20):
                    break
            sys.stdout.buffer.write(logformat.encode_outcome(stored))
            sys.stdout.buffer.flush()
        has_retries = self.recorder.journal.count("failed") <= config.retries
        if has_retries and outcome["reason"] in ("time_limit", "orphaned"):
            failed = False  # only a clean exit keeps the cluster from trying again; the outcome says how it ended
        if not (failed and has_retries):
            await self.recorder.remove_task()
        await self.dismiss_hosts(failed)

    async def dismiss_hosts(self, failed: bool) -> None:
        config = self.config
        self.hosts.tell({"type": "exit", "code": 0}, only=self.hosts.all[1:])
        await asyncio.sleep(_STATUS_DELAY if failed and not config.has_keeper and config.hosts > 1 else 0.01)
        self.hosts.tell({"type": "exit", "code": EXIT_FAILED if failed else 0}, only=[0])


def _activity_of(request: messages.Cell) -> facts.Activity:
    if "document" in request or "ray" in request:  # a detached job's files, and joining JAX or Ray
        return "starting"
    if "restore" in request:
        return "restarting"
    installs = request["label"] == cells.INSTALL or _ONLY_INSTALLS.fullmatch(request.get("code", ""))
    return "installing" if installs else "working"
