"""One cell on all hosts, from its start until the last of them is idle again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import assert_never

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.contract import Timeouts
from tpu_nb._protocol.members import members_of, only_indices
from tpu_nb._worker.hub.halt import Halt
from tpu_nb._worker.hub.hosts import LOOK_PATIENCE, Hosts, grouped
from tpu_nb._worker.hub.prompts import Prompts
from tpu_nb._worker.tasks import spawn
from tpu_nb._worker.verdict import Evidence, Kind, judge

_HOLD_PATIENCE = 15.0  # for one iteration
_LOOK_EVERY = 1.0
_LEFT_OUT_PATIENCE = 3.0  # for work that spans hosts which the cell does not run on


class Cell:
    """The notebook hears the cell's end once: when all hosts are idle, or soon after an error or an interrupt.

    So a cell can be `announced` and still have `busy` hosts. No other cell starts until it has none, because a
    collective left queued would pair with the next cell's.
    """

    def __init__(
        self,
        request: messages.Cell,
        hosts: Hosts,
        processes: Callable[[], list[int]],
        timeouts: Timeouts,
        emit: Callable[[messages.Event], None],
    ) -> None:
        self.id = request["id"]
        self.label = request["label"]
        self.busy = set(hosts.all)
        self.broken = False  # a collective failed, and later ones would too
        self.announced = False
        self.progressed = time.monotonic()  # when a host last printed or reported
        self.finished: dict[int, float] = {}  # when each host's code ended
        self.blocked_for: dict[int, float] = {}  # seconds, at the last look
        self._hosts = hosts
        self._processes = processes
        self.prompts = Prompts(self.id, hosts, self.busy, emit)
        self._only = (
            wire.to_ranges(members_of(wire.from_ranges(request["hosts"]), processes())) if "hosts" in request else None
        )
        self._size = len(wire.from_ranges(self._only)) if self._only else len(hosts.all)
        self._decisions: dict[int, float] = {}
        self._timeouts = timeouts
        self._emit = emit
        self._errors: dict[int, facts.Error] = {}  # in order of arrival, so the first cause is first
        self._details: dict[int, facts.ErrorDetails] = {}
        self._installs: list[str] = []
        self._altered: set[str] = set()
        self._stopped: str | None = None
        self._halt: Halt | None = None
        self._timeout: asyncio.TimerHandle | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._outputs = request.get("outputs")
        self._stall_after = request.get("stall_after", 0)
        self._stall_announced = 0.0
        if "timeout" in request:
            self._timeout = asyncio.get_running_loop().call_later(request["timeout"], self.interrupt, "timeout")
        if self._only:
            self._tasks.append(spawn(self._end_if_hosts_are_missed()))

    @property
    def can_be_held(self) -> bool:
        """It is running, and its hosts may be in a loop."""
        everyone = self._hosts.all if self._only is None else wire.from_ranges(self._only)
        return not (self.announced or self._stopped or self.prompts.waiting) and self.busy.issuperset(everyone)

    async def hold(self, meanwhile: Callable[[bool], Awaitable[None]]) -> None:
        self._halt = Halt(self._hosts, self.busy, self._size, _HOLD_PATIENCE, meanwhile)
        await self._halt.ended()

    def hear(self, host: int, message: messages.OfTheCell) -> None:
        match message["type"]:
            case "raised":
                if not self._errors and not self.announced:
                    self._announce_after(self._timeouts.error)
                self._errors.setdefault(host, message["error"])
                self._details.setdefault(host, message["details"])
            case "done":
                self.busy.discard(host)
                self.finished.setdefault(host, time.monotonic())
                self.prompts.finished(host)
                self.broken = self.broken or message["broken"]
                self._installs = self._installs or message["installs"]
                self._altered.update(message["altered"])
                if self._halt:
                    self._halt.review()
                if not self.busy:
                    self._all_done()
            case "asking":
                self.prompts.asked(host, message)
            case "at_break":
                self.prompts.at_break(host)
            case "left":
                self.finished[host] = time.monotonic()
            case "proposed":
                value = self._decisions.setdefault(message["number"], message["value"])
                self._hosts.tell({"type": "decided", "value": value}, only=[host])
            case "paused":
                if self._halt:
                    self._halt.paused(host, message)
            case _:
                assert_never(message)

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def note_progress(self) -> None:
        self.progressed = time.monotonic()

    def interrupt(self, reason: str) -> None:
        if not self.busy:
            return
        halt = self._halt if self._halt and not self._halt.over else None
        if halt and not halt.is_hold:
            if self.announced and reason == "interrupt":  # the user has been told to wait, and will not
                halt.hurry()
            return
        self._stopped = self._stopped or reason
        if halt:
            halt.turn_into_a_stop(self._timeouts.level)
        else:
            self._halt = Halt(self._hosts, self.busy, self._size, self._timeouts.level)
        if self._halt and self.prompts.waiting:  # no iteration would get past the prompt
            self._halt.hurry()
        if not self.announced:
            self._announce_after(self._timeouts.halt)

    def check_stall(self) -> None:
        """Says where the hosts are, once for each spell without output."""
        if self.prompts.waiting:
            self.note_progress()
        if self.announced or self._errors or not self._stall_after or self._stall_announced >= self.progressed:
            return
        if time.monotonic() - self.progressed >= self._stall_after:
            self._stall_announced = time.monotonic()
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tasks.append(spawn(self._announce_stall()))

    async def whereabouts(self) -> facts.Whereabouts:
        """The busy hosts grouped by where they are, and the largest variables that a restart could keep."""
        answers = await self._hosts.ask({"type": "where"}, self.busy - self.finished.keys(), LOOK_PATIENCE)
        lists = [answer["keepable"] for answer in answers.values() if answer and "keepable" in answer]
        halt = self._halt if self._stopped else None
        return {
            **self.standing(answers),
            "halting": bool(halt and not halt.given_up and (halt.over or len(self.busy) == self._size)),
            "pending": sorted({name for it in answers.values() if it for name in it.get("pending", ())}),
            "keepable": [name for name in lists[0] if all(name in other for other in lists)] if lists else [],
        }

    def standing(self, looks: Mapping[int, facts.Look | None]) -> facts.Whereabouts:
        """Given the hosts' own words. One that has finished meanwhile has no place."""
        looks = {host: look for host, look in looks.items() if host not in self.finished}
        self.blocked_for = {host: it["blocked_for"] for host, it in looks.items() if it and "blocked_for" in it}
        indices = only_indices(self._processes()) or self._hosts.all  # PyTorch's ranks are numbered as ours
        host_of = {process: host for host, process in enumerate(indices)}
        positions = {host: _position(look, host_of) if look else None for host, look in looks.items()}
        for host, position in positions.items():
            if position and (kind := self.prompts.kind_of(host)):
                position["asking"] = kind
        where: facts.Whereabouts = {
            "label": self.label,
            "places": grouped(positions),
            "finished": wire.to_ranges(self.finished),
        }
        return {**where, "only": self._only} if self._only else where

    def so_far(self) -> facts.CellEnd:
        """What has gone wrong."""
        end: facts.CellEnd = {}
        if self._errors:
            groups = grouped(self._errors)
            end["errors"] = [(hosts, wire.with_fields(error, self._details[hosts[0][0]])) for hosts, error in groups]
        if self._stopped:
            end["stopped"] = self._stopped
        if self.broken:
            end["broken"] = True
        return end

    def end(self, details: facts.CellEnd | facts.Whereabouts) -> None:
        if "lost" in details and self._halt:
            self._halt.abandon()
        if self.announced:
            return
        self.announced = True
        if self._timeout:
            self._timeout.cancel()
        for task in self._tasks:
            task.cancel()
        event = wire.with_fields(messages.EndEvent(type="end", id=self.id, label=self.label), details)
        event = wire.with_fields(event, self.so_far())
        if self._installs:
            event["installs"] = self._installs
        if self._altered:
            event["altered"] = sorted(self._altered)
        if self._outputs:
            event["outputs"] = self._outputs
        self._emit(event)

    def _all_done(self) -> None:
        uneven = self._halt.unevenness(self._processes()) if self._halt else ""
        if self.announced and uneven:
            self._emit({"type": "notice", "id": None, "text": uneven})
        end: facts.CellEnd = {"uneven": uneven} if uneven else {}
        if self._errors:
            end["finished"] = wire.to_ranges(self.finished)
        self.end(end)

    async def _end_if_hosts_are_missed(self) -> None:
        while not self._errors and not self._stopped:
            await asyncio.sleep(_LOOK_EVERY)
            end = wire.with_fields(facts.CellEnd(), await self.whereabouts())
            is_hung = judge(Evidence(self._processes(), end)).kind is Kind.HUNG
            if is_hung and min(self.blocked_for.values()) > _LEFT_OUT_PATIENCE and not self._stopped:
                self.end({**end, "hung": True})
                return

    def _announce_after(self, delay: float) -> None:
        async def announce() -> None:
            await asyncio.sleep(delay)
            self.end(await self.whereabouts())

        self._tasks.append(spawn(announce()))

    async def _announce_stall(self) -> None:
        where = await self.whereabouts()
        self._emit(wire.with_fields(messages.StallEvent(type="stall", id=self.id, after=self._stall_after), where))


def _position(look: facts.Look, host_of: Mapping[int, int]) -> facts.Position:
    position: facts.Position = {"place": look.get("place"), "waiting": look.get("waiting", False)}
    if "processes" in look:  # a program may join a JAX of its own, with more processes than we know
        position["spans"] = wire.to_ranges(host_of[it] for it in wire.from_ranges(look["processes"]) if it in host_of)
    if "blocked_for" in look:
        position["blocked"] = True
    if look.get("frozen"):
        position["frozen"] = True
    if "thread_error" in look:
        position["thread_error"] = look["thread_error"]
    return position
