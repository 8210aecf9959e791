"""The hub of a sweep's lane. It runs its trials one after another on the same hosts, each as a job of its own."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import dataclasses
import functools
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from tpu_nb._protocol import facts, messages, sweeps, wire
from tpu_nb._protocol.contract import WorkerConfig, final_status
from tpu_nb._worker import verdict
from tpu_nb._worker.hub.hosts import Hosts
from tpu_nb._worker.hub.hub import Hub
from tpu_nb._worker.hub.job import Job
from tpu_nb._worker.hub.ledger import Ledger
from tpu_nb._worker.hub.recorder import SAVE_PATIENCE, Recorder
from tpu_nb._worker.hub.task import Task
from tpu_nb._worker.tasks import spawn

# The lane's ledger must hold the summaries of 1,000 trials.
_SUMMARY_POINTS = 20_000
_MOST_POINTS = 1000  # of one trial
_MOST_CURVES = 8
# From inside, a pod that ran out of memory looks like one whose node was lost. Only the first happens again and again.
_MOST_VANISHED = 3
_VANISHED = "Its pods were lost {} times with no warning, as when a host runs out of memory."


class Trial(Job):
    """Where a job would leave its hosts, a trial hands them on."""

    def __init__(
        self,
        config: WorkerConfig,
        attempt: int,
        hosts: Hosts,
        trial: sweeps.Trial,
        task: bytes,
        on_change: Callable[[Trial], None],
        on_end: Callable[[Trial, facts.Outcome], Awaitable[None]],
    ) -> None:
        self.key = trial["key"]
        self.doom: facts.Ending | None = None  # how it is to end, whatever its code would do
        self._on_change, self._on_end = on_change, on_end
        own: dict[str, Any] = {
            field: sweeps.trial_ledger(address, self.key)
            for field in ("outcome_file", "outcome_secret")
            if (address := getattr(config, field))
        }
        driver = functools.partial(Task, frames=_for_trial(task, trial))
        super().__init__(dataclasses.replace(config, **own), attempt, driver, hosts)
        self.executors.trial = {"key": self.key, "folder": trial["folder"]}

    def state(self) -> facts.HubState:
        return {**super().state(), "trial": self.key}

    def end_if_doomed(self) -> None:
        """Not before the hosts are ready: one that is still installing cannot be handed on."""
        if self.doom and self.executors.phase == "ready":
            self.end(self.doom)

    def _state_changed(self) -> None:
        self.end_if_doomed()
        if self.executors.phase != "ending":
            super()._state_changed()

    def save_journal(self) -> None:
        super().save_journal()
        self._on_change(self)

    async def _exit(self, ending: facts.Ending, outputs: bytes) -> None:
        outcome, outputs, extras = self._conclude(ending, outputs)
        if problem := await self.recorder.save(outcome, outputs, SAVE_PATIENCE, extras):
            outcome = await self.recorder.save_failure(outcome, problem, len(outputs))
        await self.recorder.free_reserve()
        await self._on_end(self, outcome)


class LaneHub(Hub):
    def __init__(self, config: WorkerConfig, attempt: int, task: bytes, folder: Path) -> None:
        # With no trial left, the hosts must still be met and sent away, as those of a job that has nothing to do.
        nothing = zlib.compress(wire.encode({"type": "cell", "id": "0", "label": "Nothing"}))
        super().__init__(dataclasses.replace(config, outcome_file=None, outcome_secret=None), attempt, nothing)
        self._config, self._task, self._folder = config, task, folder
        plan = sweeps.decode_plan((folder / sweeps.PLAN_FILE).read_bytes())
        self._trials = [trial for trial in plan["trials"] if trial["lane"] == config.name]
        self._recorder = Recorder(config, attempt)
        self._summaries: dict[str, sweeps.Summary] = {}
        self._cancelled: set[str] = set()
        self._is_cancelled = False  # the whole lane
        self._saved_at = 0.0

    async def _begin(self) -> None:
        self._summaries = (await self._recorder.earlier()).get("trials", {})
        await self._recorder.begin()
        self._recorder.journal.enter("running")
        for summary in self._summaries.values():
            summary["vanished"] += summary["status"] == "running"
        if trial := await self._next():
            await self._take_up(trial)
        else:
            await self._save_end({"reason": "succeeded"})

    async def _next(self) -> sweeps.Trial | None:
        if secret := self._config.lane_secret:  # the file that is mounted lags by up to a minute
            with contextlib.suppress(OSError):
                keys = await asyncio.to_thread(Ledger(self._config).read_key, secret, sweeps.CANCELLED_FILE)
                self._cancelled.update(keys.decode().split())
        self._read_cancelled()
        done = self._cancelled.union(key for key, summary in self._summaries.items() if "finished" in summary)
        return next((trial for trial in self._trials if trial["key"] not in done), None)

    async def _take_up(self, trial: sweeps.Trial) -> Trial:
        new: sweeps.Summary = {"status": "pending", "began": time.time(), "restarts": -1, "vanished": 0, "held": 0}
        summary = self._summaries.setdefault(trial["key"], new)
        summary["restarts"] += 1
        job = Trial(self._config, summary["restarts"], self._job.hosts, trial, self._task, self._save, self._go_on)
        if summary["vanished"] >= _MOST_VANISHED + self._config.retries:
            job.doom = {"reason": "failed", "note": _VANISHED.format(summary["vanished"])}
        await job.recorder.begin()
        self._job = job
        for host, channel in job.hosts.channels.items():
            channel.on_frame = functools.partial(job.hear, host)
        self._save(job)
        return job

    async def _go_on(self, job: Trial, outcome: facts.Outcome) -> None:
        summary = self._summary_of(job)
        has_retries = job.recorder.journal.count("failed") <= self._config.retries
        if outcome["reason"] == "failed" and has_retries and job.executors.has_started and not job.doom:
            summary["status"] = "pending"
        else:
            summary.update({"status": final_status(outcome), "finished": time.time()})
            summary["cause"] = verdict.judge(verdict.Evidence(job.executors.processes, ending=outcome)).headline[:200]
        if self._is_cancelled:
            await self._save_end({"reason": "cancelled"})
        elif not job.executors.has_started:  # so no other trial could either
            await self._save_end({"reason": "failed", "note": outcome.get("note", "")})
        elif trial := await self._next():
            (await self._take_up(trial)).executors.follow(job.executors)
            return
        else:
            await self._save_end({"reason": "succeeded"})
        await job.dismiss_hosts(failed=False)  # the cluster would start a failed lane again

    def _cancel(self, hello: messages.CancelHello) -> None:
        if "trial" in hello:
            self._cancelled.add(hello["trial"])
        else:
            self._is_cancelled = True
            self._loop.call_later(hello["delay"], lambda: self._job.end({"reason": "cancelled"}))

    def _tick(self, count: int = 0) -> None:
        super()._tick(count)
        if isinstance(job := self._job, Trial):
            self._read_cancelled()
            if job.key in self._cancelled or self._is_cancelled:
                job.doom = {"reason": "cancelled"}
            job.end_if_doomed()
            # Often while there is little to write, since views read nothing else.
            if time.monotonic() - self._saved_at > 2 + min(len(self._summaries) / 4, 28):
                self._save(job)

    def _read_cancelled(self) -> None:
        with contextlib.suppress(OSError):  # Kubernetes is just replacing it
            self._cancelled.update((self._folder / sweeps.CANCELLED_FILE).read_text().split())

    def _save(self, job: Trial) -> None:
        self._saved_at = time.monotonic()
        if job.executors.phase != "ending":
            self._summary_of(job)["status"] = "pending" if job.executors.phase == "lost" else "running"
            if not self._recorder.is_behind:  # the one that waits will have this too
                spawn(self._recorder.save({"trials": self._summaries}))

    async def _save_end(self, ending: facts.Ending) -> None:
        self._recorder.journal.enter(final_status(ending), ending.get("note", ""))
        await self._recorder.save(wire.with_fields(facts.Outcome(trials=self._summaries), ending), b"", SAVE_PATIENCE)

    def _summary_of(self, job: Trial) -> sweeps.Summary:
        """Brought up to date."""
        journal, summary = job.recorder.journal, self._summaries[job.key]
        points = min(_MOST_POINTS, _SUMMARY_POINTS // len(self._trials))
        curves = journal.reports.stored(_MOST_CURVES, points)
        summary["reports"], summary["runs"] = curves["reports"], curves.get("runs", {})
        summary["held"] = sum(journal.spent().values())
        return summary


def _for_trial(task: bytes, trial: sweeps.Trial) -> Iterator[wire.Frame]:
    def filled(words: list[str]) -> list[str]:
        return [sweeps.PLACEHOLDER.sub(lambda it: trial["words"].get(it[1], it[0]), word) for word in words]

    for header, payload in wire.stored_frames(zlib.decompress(task)):
        header.update({key: filled(header[key]) for key in ("argv", "args") if key in header})
        if "document" in header:
            header["inputs"] |= trial["inputs"]
            for cell in header["document"]["cells"]:
                if sweeps.INPUTS_TAG in cell["metadata"].get("tags", ()):
                    cell["source"] += "".join(f"\n# {name} = {text}" for name, text in trial["inputs"].items())
        if header.pop("for_trial", False):
            buffers = list(map(base64.b64decode, trial["buffers"]))
            yield from wire.cut_message({**header, "values": trial["values"]}, buffers)
        else:
            yield header, payload
