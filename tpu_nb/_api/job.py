"""Job: one run on a slice."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpu_nb._api.downloads import download
from tpu_nb._api.logs import Logs
from tpu_nb._api.options import check_price, check_timeout
from tpu_nb._backends.base import Backend, Measuring, exporting, find_again, tend
from tpu_nb._hardware import slices_label
from tpu_nb._hardware.prices import Price
from tpu_nb._manifests.log_filter import log_filter, logs_url
from tpu_nb._model.records import JobInfo, JobStatus, LogLine, Metric, Phase, Usage
from tpu_nb._monitor import explain
from tpu_nb._monitor.outcome import Parts, document_in, final_verdict, read_outcome
from tpu_nb._monitor.route import HubRoute
from tpu_nb._monitor.watch import Source, Watch
from tpu_nb._protocol import facts
from tpu_nb._session.call import Call, notice
from tpu_nb._session.ending import end_job
from tpu_nb._session.landing import Progress, land, path_text
from tpu_nb._transport.forward import forward
from tpu_nb._transport.stream import Unreachable
from tpu_nb._views.document import as_notebook
from tpu_nb._views.live.feed import Feed
from tpu_nb._worker.folders import Entry
from tpu_nb._worker.verdict import Verdict
from tpu_nb.errors import SliceUnavailable, TpuError

if TYPE_CHECKING:
    from tpu_nb._views.live.views import HealthView

_SHORT_WAIT = 1.0  # which is not worth a connection to the hosts


class Job:
    """One run of a live or a detached job. `tpu.submit`, `tpu.job` and `cluster.job` give one."""

    def __init__(self, backend: Backend, info: JobInfo, hints: explain.Hints = lambda error: []) -> None:
        self._backend = backend
        self._info = info
        self._hints = hints
        self._told = False  # of the hosts' notices
        self._vanished = False  # before we saw it end

    @property
    def name(self) -> str:
        """What `cluster.job` finds it by."""
        return self._info.name

    @property
    def status(self) -> JobStatus:
        """`"queued"`, `"pending"`, `"running"`, `"succeeded"`, `"failed"` or `"cancelled"`, as of now."""
        return self._refresh().status

    @property
    def storage(self) -> str | None:
        """Where its `host.storage` is, such as `"gs://bucket/runs/NAME"`. None if it has none."""
        return self._info.storage

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the job to end. Interrupting the wait leaves the job running.

        Raises:
            RemoteError: The code raised, or hung.
            WaitTimeout: `timeout` seconds have passed.
            TpuError: The job failed in another way, or was cancelled.

        Example:
            >>> job.wait(timeout=3600)
        """
        self._await_success(check_timeout(timeout))
        with contextlib.suppress(TpuError):  # only its notices are wanted
            self._outcome()

    def result(self) -> dict[str, Any]:
        """Wait for the job, and return the variables that `submit` named as `outputs`.

        Example:
            >>> tpu.submit("y = 1 + 1", outputs=["y"]).result()
            {'y': 2}
        """
        if self._info.workload.takes_cells:
            raise TpuError(f"Job {self.name!r} is a live job, and has no result. Fetch its variables with tpu.pull.")
        self._await_success(None)
        return self._outputs(*self._outcome())

    def download(self, remote: str | os.PathLike[str], local: str | os.PathLike[str] | None = None) -> Path:
        """Copy a file or a folder from the `files` that the job kept or else from its storage, and return where it is.

        Args:
            remote: Its path from the working folder, or from `host.storage`. `"."` is all of it.
            local: Its path here. By default, its own name in the current folder.

        Example:
            >>> job.download("checkpoints/1000", "best")
        """
        outcome, parts = read_outcome(self._backend, job := self._refresh())
        return download(self._backend, job, outcome, parts, remote, local)

    def notebook(self, path: str | os.PathLike[str]) -> Path:
        """Wait for a detached job, and write its cells with their outputs as a notebook, even if it has failed.

        Example:
            >>> job.notebook("train-run-1.ipynb")
        """
        target, failure = Path(path_text("path", path)).expanduser(), None
        if self._info.workload.takes_cells:
            raise TpuError(f"Job {self.name!r} is a live job: its cells and outputs are in the notebook that ran them.")
        try:
            self._await_success(None)
        except TpuError as error:
            if not self._info.ended:
                raise
            failure = error
        outcome, parts = self._outcome()
        if not (document := document_in(parts)):
            raise TpuError(
                f"Job {self.name!r} has left no cells. It never ran or lost its hosts, an earlier release started it, "
                "or they were too large to outlast its pods. job.logs() may have its text."
            ) from failure
        if failure:
            notice(f"Job {self.name!r} did not succeed. The notebook shows how far it came, and why.")
        text = json.dumps(as_notebook(document, outcome.get("processes", ()), failure), indent=1).encode()
        with Call() as call:
            return land(
                [(Entry("", len(text)), [text])],
                f"{self.name}.ipynb".replace("/", "-"),
                target,
                Progress(call, "Writing", None),
            )

    def history(self) -> list[Phase]:
        """The job's phases so far, each with its `time`, `name`, `attempt` and, for a restart or an end, `cause`.

        Example:
            >>> [phase.name for phase in job.history()]
            ['pending', 'starting', 'running', 'succeeded']
        """
        with contextlib.closing(self._watch()) as watch:
            return list(watch.record().history)

    def metrics(self) -> list[Metric]:
        """What the code gave to `host.report` and, on GKE, what Cloud Monitoring has measured.

        Each record has a `time`, `name`, `value`, `source`, `unit`, `host`, `step` and `run`.

        Example:
            >>> losses = [metric.value for metric in job.metrics() if metric.name == "loss"]
        """
        with contextlib.closing(self._watch()) as watch:
            metrics = list(watch.record().metrics)
        try:
            return metrics + (self._backend.metrics(self._info) if isinstance(self._backend, Measuring) else [])
        except TpuError as error:
            print(f"Cloud Monitoring's figures are left out. {error}", file=sys.stderr)
            return metrics

    def usage(self, price: float | None = None) -> Usage:
        """Its `chip_hours`, `cost` and `goodput` so far, and its `seconds` by what they went to.

        Args:
            price: US dollars for a chip-hour. By default, the slice's `price` or else Google's list price.

        Example:
            >>> job.usage().seconds["redone"]
        """
        dollars = check_price(price)
        with contextlib.closing(self._watch()) as watch:
            usage = watch.record(None if dollars is None else Price(dollars, "your price")).usage
        if usage is None:
            raise TpuError(f"What job {self.name!r} used is not known: its record has expired, or went with its pods.")
        return usage

    def health(self) -> HealthView:
        """A view of every host: its node and pod, what it is doing and on which line, and what it uses."""
        from tpu_nb._views.live.views import HealthView

        watch = self._watch()
        return HealthView(Source(watch.health, watch.close))

    def cancel(self) -> None:
        """End the job and free its slice. It does nothing to a job that has ended."""
        end_job(HubRoute(self._backend, self._info))

    def forward(self, port: int) -> str:
        """An address on this machine that leads to a port on host 0, for as long as the job and this kernel last.

        Example:
            >>> job.forward(6006)
            'http://127.0.0.1:41873'
        """
        if isinstance(port, bool) or not isinstance(port, int) or not 0 < port < 65536:
            raise TpuError(f"A port is a number from 1 to 65535, such as 6006, not {port!r}.")
        if (job := self._refresh()).ended:
            raise TpuError(f"Job {job.name!r} has ended ({job.status}), so it serves nothing. Start it again first.")
        backend = self._backend

        def is_active() -> bool:
            return (now := find_again(backend, job)) is not None and not now.ended

        return forward(job.uid, port, lambda: backend.dial(job, port), is_active)

    def logs(
        self,
        *,
        follow: bool = False,
        host: int | None = None,
        slice: int | None = None,
        grep: str | None = None,
        since: datetime | timedelta | float | None = None,
    ) -> Logs:
        """The lines that the hosts printed, each with its `time`, `host`, `stream` and `text`.

        Args:
            follow: Go on until the job ends.
            host: Only this host, numbered across all slices.
            slice: Only this slice's hosts.
            grep: Only lines in which this regular expression is found.
            since: Only lines from this time on, or from this many seconds ago.

        Example:
            >>> for line in job.logs(follow=True, host=0):
            ...     print(line.text)
        """
        return Logs(
            self._backend, self._info, self._hosts(host, slice), follow, grep, since, self._kept_lines, self._verdict
        )

    def log_filter(self, host: int | None = None, slice: int | None = None) -> str:
        """The Logs Explorer query for this run of the job, or for one host or slice of it."""
        self._hosts(host, slice)
        return log_filter(self._info, exporting(self._backend).log_scope, host, slice)

    def logs_url(self, host: int | None = None, slice: int | None = None) -> str:
        """The link that opens `log_filter` in Logs Explorer."""
        self._hosts(host, slice)
        return logs_url(self._info, exporting(self._backend).log_scope, host, slice)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other._info.uid == self._info.uid

    def __hash__(self) -> int:
        return hash(self._info.uid)

    def __repr__(self) -> str:
        job = self._info
        kind = "trial" if job.trial else job.workload.word
        return f"<Job {job.name!r}: {kind} on {slices_label(job.shape, job.num_slices)}, {job.status}>"

    def _repr_mimebundle_(self, **options: object) -> Any:
        from tpu_nb._views.live.views import JobView

        watch = self._watch()
        return JobView(Source(watch.job, watch.close))._repr_mimebundle_()

    def _launched(self) -> Job:
        """Waits until the job needs no notebook, which on dynamic slices is when they are formed."""
        try:
            with Call() as call:
                while self._info.forming and not self._await_end(call):
                    self._refresh()
        except KeyboardInterrupt:  # the user has no Job to end it by
            self._backend.delete(self._info)
            raise
        return self

    def _await_success(self, timeout: float | None) -> None:
        watch, started, told = Watch(self._backend, lambda: self._info), time.monotonic(), ""
        running = f"Job {self.name!r} is running. "
        stalls = Feed(Source(watch.stall, watch.close))  # which reads in a thread, so that the timeout holds
        with Call(timeout) as call, contextlib.ExitStack() as cleanup:
            cleanup.callback(stalls.release)
            while not self._await_end(call, told and running + " ".join(told.split("\n")[:2])):
                if time.monotonic() - started > _SHORT_WAIT and self._info.status is JobStatus.RUNNING:
                    stalls.want()
                if (stall := stalls.latest or "") not in (told, ""):
                    notice(stall)
                told = stall
        job = self._info
        if self._vanished:
            raise TpuError(
                f"This run of job {job.name!r} is gone: it was deleted, or it has expired. Submit it again to run it."
            )
        if job.status is JobStatus.CANCELLED:
            advice = (
                "The slice's next cell starts a new one." if job.workload.takes_cells else "Submit it again to run it."
            )
            raise TpuError(f"Job {job.name!r} was cancelled. {advice}")
        if job.status is JobStatus.FAILED:
            outcome, _ = self._outcome()
            raise explain.job_failure(job, outcome, final_verdict(self._backend, job, outcome), self._hints)

    def _outputs(self, outcome: facts.Outcome, parts: Parts) -> dict[str, Any]:
        from tpu_nb._session.assemble import Answers  # NumPy is slow to import

        if outcome.get("outputs_left_out"):
            raise TpuError(
                f"The outputs of job {self.name!r} were too large to outlast its pods, which are gone. "
                'With storage="gs://..." on gke:// they are kept in the bucket.'
            )
        if outcome.get("reason") != "succeeded":
            raise TpuError(f"The outputs of job {self.name!r} are gone: its hosts were removed, or it has expired.")
        of_hosts = {host: part for host, part in parts.items() if host >= 0}
        return Answers(of_hosts).values(outcome.get("processes") or range(self._info.hosts))[0] if of_hosts else {}

    def _read_outcome(self) -> tuple[facts.Outcome, Parts]:
        return read_outcome(self._backend, self._info)

    def _outcome(self) -> tuple[facts.Outcome, Parts]:
        outcome, parts = self._read_outcome()
        for text in () if self._told else outcome.get("notices", ()):
            notice(text)
        if not self._told and outcome.get("unfetched"):
            notice(explain.unfetched_files(self._info, outcome["unfetched"]))
        self._told = True
        return outcome, parts

    def _watch(self) -> Watch:
        return Watch(self._backend, self._refresh)

    def _verdict(self) -> Verdict:
        with contextlib.closing(self._watch()) as watch:
            return watch.health().verdict

    def _kept_lines(self) -> list[LogLine]:
        """The end of the log, which the job stores with its outcome."""
        kept = read_outcome(self._backend, self._refresh())[0].get("log", ())
        if kept:
            print(f"The pods of job {self.name!r} are gone, so this is only the end of its log.", file=sys.stderr)
        return [
            LogLine(datetime.fromtimestamp(seconds, UTC), host, stream, text) for host, seconds, stream, text in kept
        ]

    def _refresh(self) -> JobInfo:
        if now := find_again(self._backend, self._info):
            self._info = now
        elif not self._info.ended:
            self._vanished = True
            self._info = dataclasses.replace(self._info, status=JobStatus.CANCELLED)
        return self._info

    def _await_end(self, call: Call, going: str = "") -> bool:
        """`going` is what to say while it runs. Only its owner's wait changes anything."""
        backend = self._backend
        is_mine = self._info.owner == backend.user()
        try:
            job = self._refresh()
            reason = tend(backend, job) if is_mine else None
            if job.ended:
                return True
            running = job.status is JobStatus.RUNNING
            call.waiting(reason or ((going or f"Job {job.name!r} is running") if running else backend.why_waiting(job)))
            backend.await_change(job, min(1.0, max(call.remaining, 0.01)))
        except SliceUnavailable as error:
            if not is_mine:
                advice = f"The job is {self._info.owner}'s, so it was left as it is. job.cancel() ends it."
                raise SliceUnavailable(f"{error}\n{advice}") from None
            backend.cancel(self._info)  # its pods would hold the slice for ever
            raise
        except Unreachable as error:
            call.waiting(str(error).partition("\n")[0])
            time.sleep(1)
        return False

    def _hosts(self, host: int | None, slice: int | None) -> range:
        job = self._info
        for word, number, count in (("host", host, job.hosts), ("slice", slice, job.num_slices)):
            if number is not None and (
                isinstance(number, bool) or not isinstance(number, int) or not 0 <= number < count
            ):
                raise TpuError(f"Job {job.name!r} has no {word} {number!r}. Give a number from 0 to {count - 1}.")
        size = job.shape.hosts
        hosts = range(job.hosts) if slice is None else range(slice * size, (slice + 1) * size)
        if host is None:
            return hosts
        if host not in hosts:
            raise TpuError(
                f"Host {host} is in slice {host // size}: hosts are numbered across slices. Give only host=."
            )
        return range(host, host + 1)
