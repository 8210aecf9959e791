"""A cell over a Link, from sending it to its end."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tpu_nb._monitor import explain
from tpu_nb._protocol import cells, messages, wire
from tpu_nb._session.call import POLL, Call, Interrupt
from tpu_nb._session.console import Console
from tpu_nb._session.step import Step
from tpu_nb._session.widgets import Widgets
from tpu_nb._transport.link import Link
from tpu_nb._views.live.board import tick
from tpu_nb._views.screen import Screen
from tpu_nb._worker.units import size_text

HALT_PATIENCE = 8.0  # the hub answers an interrupt sooner than this, if it can be reached
_QUIET_END = {"type", "id", "label", "n"}
_LEFT_RUNNING = "The kernel is shutting down, and the hosts go on. Attach to the job by its name to follow them."
_NEVER_CAME = "It had not reached the hosts, so nothing was run, and variables are kept."


@dataclass(frozen=True)
class Result:
    """What a cell printed, and the variables that were asked for.

    Attributes:
        stdout: One text for each host or, with `framework="torch"`, for each rank.
        stderr: Likewise.
        outputs: The variables that `run` was given as `outputs`, by name.
    """

    stdout: list[str]
    stderr: list[str]
    outputs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def _ipython_display_(self) -> None:
        """Nothing, since it has all been shown as it was printed."""


class CellRun:
    """Sends a step to a generation, and shows its events until it ends. With no step, it follows what was missed.

    Attributes:
        end: Its last event. That is there even after Ctrl-C, if the hosts have answered.
    """

    def __init__(
        self, link: Link, widgets: Widgets, start_turn: threading.RLock, step: Step | None = None, generation: int = 0
    ) -> None:
        self._start_turn = start_turn
        self._widgets = widgets
        self.end: messages.EndEvent | None = None
        self._link = link
        self._step = step
        self._id = link.new_id() if step else link.inherited_cell
        self._processes = link.state["processes"]
        self._generation = generation
        self._printed: list[tuple[list[int], str, str]] = []
        self._showed = False
        self._began_in = self._sent_in = self._interrupted_in = 0  # the link's epochs, of which the first is 1
        self._halting = False

    @functools.cached_property
    def _screen(self) -> Screen:
        return Screen(self._processes)

    @functools.cached_property
    def _console(self) -> Console:
        return Console(self._link)

    def result(self) -> Result:
        if not self._printed:
            return Result([""] * len(self._processes), [""] * len(self._processes))

        def collect(stream: str) -> list[str]:
            chunks: list[list[str]] = [[] for _ in self._processes]
            for hosts, name, text in self._printed:
                for host in hosts if name == stream else ():
                    chunks[host].append(text)
            # Hosts that printed the same share one string.
            joined = {key: "".join(key) for key in set(map(tuple, chunks))}
            return [joined[tuple(texts)] for texts in chunks]

        return Result(collect("stdout"), collect("stderr"))

    def finish(self, call: Call, goes_on: Callable[[], bool] = lambda: False) -> None:
        """Ctrl-C is raised again. It stops the cell, unless `goes_on` then says that a later kernel may follow it."""
        left = False
        try:
            self._follow(call, math.inf)
        except KeyboardInterrupt:
            left = goes_on()
            raise Interrupt(_LEFT_RUNNING if left else "\n".join(self._halt())) from None
        finally:
            call.forget_reason()
            if self._showed:
                self._screen.close()
            if left:
                pass  # what was taken may not have been shown, so the hub must keep it
            elif self._showed or not self.end or self.end.keys() != _QUIET_END:
                self._link.acknowledge()
            else:  # the next heartbeat is soon enough
                self._link.shown = self._link.taken

    def _was_lost_in_a_cut(self) -> bool:
        """It may have been sent on a connection that was dead already. Only the next one tells."""
        return bool(self._step) and self._link.epoch != self._began_in and self._link.last_cell != self._id

    def _is_over(self) -> bool:
        if self._halting and self._was_lost_in_a_cut():
            return True
        return self.end is not None if self._id else self._link.taken >= self._link.backlog

    def _halt(self) -> list[str]:
        self._halting, deadline = True, time.monotonic() + HALT_PATIENCE
        try:
            if self._step and not self._may_have_come(deadline):
                return [_NEVER_CAME]
            self._follow(Call(), deadline)
        except KeyboardInterrupt:
            pass
        if not self._id:
            return ["The rest of the missed output shows with the next cell."]
        if not self.end and self._was_lost_in_a_cut():
            return [_NEVER_CAME]
        if not self.end:
            return ["The hosts have not confirmed that the cell stopped. tpu.interrupt() asks again."]
        if "lost" in self.end:
            return [str(explain.variables_lost(self.end["lost"], self._processes))]
        return [_NEVER_CAME] if "refused" in self.end else explain.stopped_lines(self.end, self._processes)

    def _may_have_come(self, deadline: float) -> bool:
        """Of a cell that is still on its way, only a new connection can tell, and it drops what has not come whole."""
        link = self._link
        if not self._began_in:
            return False
        assert self._step
        if self.end or self._printed or (self._sent_in == link.epoch and self._step.size <= wire.PIECE):
            return True
        if self._began_in == link.epoch:
            link.cut()
            link.wait(lambda: link.epoch != self._began_in or link.failure, deadline - time.monotonic())
        return not self._was_lost_in_a_cut()

    def _follow(self, call: Call, deadline: float) -> None:
        link = self._link
        troubled = False
        while not self._is_over() and time.monotonic() < deadline:
            call.heed_ctrl_c()
            self._send(call)
            tick()
            before = link.taken
            if event := link.next_event(POLL):
                # After a lost pod, the link's failure will say why.
                if event["type"] == "end" and self._id in (None, event["id"]) and not cells.lost_a_pod(event):
                    self.end = event
                self._show(event, gap=event["n"] > before + 1)
            elif link.trouble:
                troubled = True
                call.waiting(f"Reconnecting to the hosts, which go on: {link.trouble}", overtime=HALT_PATIENCE)
            else:
                self._screen.flush()
            if troubled and not link.trouble:
                troubled = False
                call.status.close()
            if link.inherited_cell and not self.end and not (link.trouble or self._halting):
                call.waiting("Following the cell that an earlier notebook left running")

    def _send(self, call: Call) -> None:
        link, epoch = self._link, self._link.epoch
        if self._halting:
            if self._id and self._interrupted_in != epoch:
                self._interrupted_in = epoch
                link.send([wire.encode(messages.Interrupt(type="interrupt", id="", reason="interrupt", wait=0))])
        elif self._step and self._id and self._sent_in != epoch and link.last_cell != self._id and not link.trouble:
            cell = wire.with_fields(
                messages.Cell(type="cell", id=self._id, generation=self._generation), self._step.work
            )
            with call.turn(self._start_turn, "Waiting for another thread's pull"):
                if call.timeout is not None:
                    cell["timeout"] = max(call.remaining, 0)
                self._began_in = epoch
                link.send(self._frames(cell, self._step, call), epoch)
                self._sent_in = epoch

    def _frames(self, cell: messages.Cell, step: Step, call: Call) -> Iterator[bytes]:
        """A cell starts only with its last frame, so a timeout before that leaves the hosts as they were."""
        for number, frame in enumerate(wire.message_frames(cell, step.buffers)):
            if number:
                call.waiting(f"Sending {size_text(step.size)} to the hosts", then=_NEVER_CAME)
            yield frame
        call.status.close()

    def _show(self, event: messages.Event, gap: bool) -> None:
        if event["type"] == "end" and not gap:
            return
        if event["type"] == "output" and event.get("generation", self._generation) < self._generation:
            return  # a dead Python's last words, which its loss has told and the log keeps
        self._showed = True
        if event["type"] == "output" and event["n"] <= self._link.sent_to_others:
            self._link.sent_to_others = 0
            self._screen.notice("... The notebook before this one may have shown the first of these lines.")
        if gap:
            self._screen.notice("... Some output was too much to keep. The full log: tpu.job.logs()")
        if event["type"] == "stall":
            self._screen.notice(explain.stall(event, self._processes))
        if event["type"] == "notice":
            self._screen.notice(event["text"])
        if event["type"] == "comm":
            self._widgets.from_hosts(event["message"])
        if event["type"] == "output":
            self._write(event)
        if event["id"] == self._id and not self._halting:
            self._prompt_if_asked(event)
        self._screen.flush()
        if not self._screen.is_behind:
            self._link.acknowledge()  # at once, so that a kernel that takes our place has little to repeat

    def _prompt_if_asked(self, event: messages.Event) -> None:
        if event["type"] == "prompt":
            self._screen.close()
            self._console.answer(event)
        elif event["type"] == "break":
            self._screen.close()
            self._console.serve_breakpoint(wire.from_ranges(event["hosts"]))

    def _write(self, event: messages.OutputEvent) -> None:
        start = 0
        for ranges, stream, length in event["items"]:
            hosts, text = wire.from_ranges(ranges), event["text"][start : start + length]
            start += length
            self._screen.write(hosts, stream, text)
            if event["id"] == self._id and stream in ("stdout", "stderr"):
                self._printed.append((hosts, stream, text))
