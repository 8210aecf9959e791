"""Sweep: a trial for each point of a grid."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from tpu_nb._api.grid import point_of
from tpu_nb._api.job import Job
from tpu_nb._api.options import check_timeout
from tpu_nb._backends.base import tend
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.snapshots import Comparison, RunSummary
from tpu_nb._monitor import explain
from tpu_nb._monitor.comparison import of_trial
from tpu_nb._monitor.lanes import Lanes, LaneState, trial_info
from tpu_nb._monitor.trials import Trials
from tpu_nb._monitor.usage import price_of
from tpu_nb._monitor.watch import Source
from tpu_nb._protocol import sweeps
from tpu_nb._session.call import Call, notice
from tpu_nb._session.inputs import digest
from tpu_nb._views.comparison import comparison_text, tally
from tpu_nb.errors import RemoteError, SliceUnavailable, TpuError

if TYPE_CHECKING:
    from tpu_nb._views.live.views import ComparisonView

_FRESH = 0.2  # seconds
_AT_ONCE = 8
_MOST_NAMED = 5


class Sweep:
    """Detached jobs that run the same code, one for each point of a grid. `tpu.sweep` and `cluster.sweep` give one.

    Display it to compare its trials.
    """

    def __init__(
        self,
        name: str,
        lanes: Lanes,
        states: list[LaneState],
        plan: list[sweeps.Trial],
        hints: explain.Hints = lambda error: [],
    ) -> None:
        """`states` are of the lanes that its trials are in, with the latest last."""
        self._name, self._plan, self._hints = name, plan, hints
        self._backend, self._trials = lanes.backend, Trials(lanes)
        self._states, self._read_at = states, time.monotonic()

    @property
    def name(self) -> str:
        """What `cluster.sweep` finds it by."""
        return self._name

    @property
    def jobs(self) -> list[Job]:
        """One for each trial, in the grid's order."""
        return [Job(self._trials, self._trials.know(info), self._hints) for info, _, _ in self._read()]

    def wait(self, timeout: float | None = None) -> None:
        """Wait for every trial to end. Interrupting the wait leaves the sweep running.

        Raises:
            RemoteError: Some trial's code raised. It has the first one's error, and comes when all have ended.
            WaitTimeout: `timeout` seconds have passed.
            TpuError: A trial failed in another way, or was cancelled.
        """
        if not (unsuccessful := [job for job in self._await_end(timeout) if job._info.status != "succeeded"]):
            return
        first = min(unsuccessful, key=lambda job: job._info.status is not JobStatus.FAILED)
        try:
            first.wait()
        except TpuError as error:
            cause = str(error) if first._info.status is JobStatus.FAILED else ""
            text = "\n".join(
                filter(None, [self._shortfall(False), cause, "Run the sweep again under its name to do those."])
            )
            if isinstance(error, RemoteError):
                raise RemoteError(text, error.hosts, error.waiting) from None
            raise TpuError(text) from None

    def results(self) -> list[dict[str, Any]]:
        """Wait, and give a dict for each trial, in order: its inputs, its outputs if it succeeded, and `"status"`.

        A trial that has failed raises nothing here. An input that the code changed, and gives as an output, is there
        twice: as `rate` and as `rate_out`.

        Example:
            >>> pandas.DataFrame(sweep.results())
        """
        jobs = self._await_end(None)
        if any(job._info.status is not JobStatus.SUCCEEDED for job in jobs):
            notice(self._shortfall(with_causes=True))
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            stored = pool.map(lambda job: job._read_outcome() if job._info.status == "succeeded" else None, jobs)
            rows, notices = [], dict[str, None]()
            for job, trial, outcome in zip(jobs, self._plan, stored, strict=True):
                outputs = job._outputs(*outcome) if outcome else {}
                notices |= dict.fromkeys(outcome[0].get("notices", ()) if outcome else ())
                # A JAX scalar arrives as an array with no dimensions, which a data frame would keep as an object.
                numbers = {name: it.item() for name, it in outputs.items() if getattr(it, "shape", None) == ()}
                row = point_of(trial)
                for name, value in (outputs | numbers).items():
                    row.setdefault(f"{name}_out" if name in row and digest(value) != digest(row[name]) else name, value)
                rows.append({**row, "status": str(job._info.status)})
        for text in list(notices)[:_MOST_NAMED]:
            notice(text)
        return rows

    def cancel(self) -> None:
        """End the trials that are running, and drop those that wait. Those that have ended keep their results."""
        self._read_at = -math.inf
        self._read()
        # Those that wait come first, or they would get the slices that the others leave.
        for state in sorted(self._states, key=lambda state: state.lane.status is JobStatus.RUNNING):
            Job(self._backend, state.lane).cancel()
            self._trials.lanes.forget(state.lane)
        self._read_at = -math.inf

    def __repr__(self) -> str:
        return f"<Sweep {self._name!r}: {tally([info.status for info, _, _ in self._rows()])}>"

    def __str__(self) -> str:
        return comparison_text(self._snapshot())

    def _repr_mimebundle_(self, **options: object) -> Any:
        return self._view()._repr_mimebundle_()

    def _view(self) -> ComparisonView:
        from tpu_nb._views.live.views import ComparisonView

        return ComparisonView(Source(self._snapshot, lambda: None))

    def _snapshot(self) -> Comparison:
        runs = tuple(self._summaries())
        price = price_of(self._backend, self._states[-1].lane)
        return Comparison(datetime.now(UTC), self._backend.simulated, runs, self._name, price.source if price else "")

    def _summaries(self) -> Iterator[RunSummary]:
        for info, state, trial in self._read():
            yield from of_trial(info, state, trial, price_of(self._backend, info))

    def _read(self) -> list[tuple[JobInfo, LaneState, sweeps.Trial]]:
        if time.monotonic() - self._read_at > _FRESH:
            self._states = self._trials.lanes.refresh(state.lane for state in self._states)
            self._read_at = time.monotonic()
        return self._rows()

    def _rows(self) -> list[tuple[JobInfo, LaneState, sweeps.Trial]]:
        """A trial whose lane was never made, or has been deleted or has expired, counts as cancelled."""
        by_name, rows = {state.lane.name: state for state in self._states}, []
        for trial in self._plan:
            state = by_name.get(trial["lane"], self._states[-1])
            rows.append(
                (state.trials.get(trial["key"]) or trial_info(state.lane, trial, JobStatus.CANCELLED), state, trial)
            )
        return rows

    def _await_end(self, timeout: float | None) -> list[Job]:
        with Call(check_timeout(timeout)) as call:
            while True:
                self._read_at = -math.inf
                statuses = [info.status for info, _, _ in self._read()]
                if not (active := [state.lane for state in self._states if not state.lane.ended]):
                    break
                lane = min(active, key=lambda lane: lane.status is not JobStatus.RUNNING)
                try:
                    Job(self._backend, lane)._await_end(call, f"Sweep {self._name!r}: {tally(statuses)}")
                except SliceUnavailable:
                    if lane.owner == self._backend.user():  # its other lanes would fare no better
                        self.cancel()
                    raise
        if (last := self._states[-1].lane).owner == self._backend.user():
            tend(self._backend, last)
        return self.jobs

    def _shortfall(self, with_causes: bool) -> str:
        rows = self._rows()
        others = [row for row in rows if row[0].status is not JobStatus.SUCCEEDED]
        others.sort(key=lambda row: row[0].status is not JobStatus.FAILED)
        lines = [f"Sweep {self._name!r} has ended: {tally([info.status for info, _, _ in rows])}."]
        for info, state, trial in others[:_MOST_NAMED]:
            varied = (
                name
                for name, text in trial["inputs"].items()
                if any(it["inputs"].get(name) != text for it in self._plan)
            )
            inputs = ", ".join(f"{name}={trial['inputs'][name]}" for name in varied)
            verb = "failed" if info.status is JobStatus.FAILED else "was cancelled"
            if trial["key"] not in state.trials:
                verb = "has no record, so it counts as cancelled, however it ended"
            line = f"  {info.name} {verb}{f', with {inputs}' if inputs else ''}"
            cause = next(of_trial(info, state, trial, None)).cause if with_causes else ""
            lines.append(f"{line}. {cause}" if cause else line)
        return "\n".join(lines + ([f"  and {len(others) - _MOST_NAMED:,} more"] if others[_MOST_NAMED:] else []))
