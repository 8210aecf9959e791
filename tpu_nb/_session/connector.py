"""Holds a session's state, and takes it from any state to a Python that can be spoken to."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tpu_nb._backends.base import Backend, BilledWhileUp
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.spec import JobSpec
from tpu_nb._monitor import explain
from tpu_nb._monitor.outcome import read_outcome
from tpu_nb._monitor.usage import hourly, price_of
from tpu_nb._protocol import facts, messages
from tpu_nb._session import states
from tpu_nb._session.call import Call, notice
from tpu_nb._session.live_job import LiveJob, check_same
from tpu_nb._session.requests import ask, whereabouts
from tpu_nb._session.setups import Setups
from tpu_nb._session.workdir import Workdir
from tpu_nb._transport.link import Link, TakenOver
from tpu_nb.errors import HostLost, TpuError


class Connection(NamedTuple):
    state: states.Replaying[LiveJob] | states.Ready[LiveJob]
    link: Link


class Connector:
    def __init__(
        self,
        backend: Backend,
        new_spec: Callable[[], JobSpec],
        workdir: Workdir,
        setups: Setups,
        on_python_gone: Callable[[], None],
    ) -> None:
        self._on_python_gone = on_python_gone
        self.backend = backend
        self.state: states.State[LiveJob] = states.NoJob()  # it changes only through `apply`
        self.untold = ""  # a loss of variables that the next call must mention
        self.latest: JobInfo | None = None  # the last job that we have had
        self._reaching = threading.RLock()
        self._new_spec = new_spec
        self._workdir = workdir
        self._setups = setups
        self._changing = threading.RLock()

    @property
    def job(self) -> LiveJob | None:
        state = self.state
        return None if isinstance(state, states.NoJob) else state.job

    def apply(self, event: states.Event[LiveJob]) -> states.State[LiveJob]:
        with self._changing:
            held = states.python_of(self.state)
            self.state = states.after(self.state, event)
            self.latest = job.info if (job := self.job) else self.latest
            if held and held != states.python_of(self.state):
                self._on_python_gone()
            return self.state

    def alone(self, call: Call) -> contextlib.AbstractContextManager[bool]:
        """Meanwhile no other thread finds, starts, reaches or restarts the job."""
        return call.turn(self._reaching, "Waiting for another thread, which is starting or restarting the hosts")

    def switch_backend(self, backend: Backend) -> None:
        """To a newer way to the same cluster, which may have fresh credentials."""
        self.backend = backend
        if job := self.job:
            job.route.backend = backend

    def tell(self) -> None:
        untold, self.untold = self.untold, ""
        if untold:
            notice(untold)

    def find(self) -> JobInfo | None:
        """The job that has this slice's name, even if it has ended. An active one becomes ours."""
        spec = self._new_spec()
        info = self.backend.find(spec.name) if spec.named else None
        if info and not info.ended:
            check_same(info, spec)
            if (
                info.capacity
                and spec.capacity
                and info.capacity.partition(":")[0] not in {it.kind for it in spec.capacity}
            ):
                notice(
                    f"Job {info.name!r} stays on the {info.capacity} capacity that it started with. To move it, end it "
                    f"first: cluster.job({info.name!r}).cancel()"
                )
            self.apply(states.Acquired(LiveJob(self.backend, info, made_here=False)))
        return info

    def note_earlier(self, info: JobInfo) -> None:
        """For a job of this name that ended while no notebook was there."""
        if info.workload.takes_cells and info.status is not JobStatus.CANCELLED:
            self.untold = str(explain.ended(info, read_outcome(self.backend, info)[0])).partition(" The next")[0]

    def stop(self) -> None:
        if job := self.job:
            held = states.python_of(self.state)
            job.stop()
            self._note_stopped(job, held)
            self._tell_unfetched(job)

    def connect(self, call: Call, *, start: bool) -> Connection:
        """It raises `HostLost`, once, if the variables went while nobody was looking."""
        while True:
            state = self.state
            if isinstance(state, states.Ready | states.Replaying):
                link = state.job.link
                if link and not link.failure and _python(link.state) == state.python:
                    return Connection(state, link)
            with self.alone(call):
                self._advance(call, start)

    @contextlib.contextmanager
    def using(self, connection: Connection) -> Iterator[Link]:
        """The user is about to see any error that passes through here, so what it says need not be told again."""
        state, link = connection
        try:
            yield link
        except TpuError as error:
            if error is link.failure:
                self._drop(state.job, link)
            elif isinstance(error, HostLost) and _python(link.state) != state.python:
                self.apply(states.PythonLost(state.job, state.python))
            raise

    def _advance(self, call: Call, start: bool) -> None:
        job, held = self.job, states.python_of(self.state)
        if job and (link := job.link) and link.failure:
            self._drop(job, link)
            if held and isinstance(link.failure, HostLost):
                raise link.failure
            return
        if not job:
            self.find()
            if not self.job and not start:
                problem = self.untold or "This slice has no live job, so it has no variables."
                raise TpuError(f"{problem} Run a cell first.")
            if not self.job:
                self._start(call)
            return
        try:
            self._reach(job, call)
        except TpuError as error:
            if job.given_up:
                self._note_stopped(job, held)
            elif (link := job.link) and error is link.failure:
                self._drop(job, link)
            elif isinstance(error, explain.JobEnded):
                self._note_ended(job)
            raise

    def _start(self, call: Call) -> None:
        self._workdir.scan()  # a folder that is too large is refused before anything is paid for
        spec = self._new_spec()
        call.waiting(f"Starting a live job on {spec.shape}", at_once=True)
        job = LiveJob(self.backend, self.backend.start(spec), made_here=True)
        self.apply(states.Acquired(job))
        if not spec.named:
            job.end_with_kernel()
        end = self.backend.end_of_bill(job.info) if isinstance(self.backend, BilledWhileUp) else "tpu.stop() ends it."
        if price := price_of(self.backend, job.info):
            notice(f"This live job costs {hourly(job.info, price)}, also while it is idle. {end}")
        elif job.info.capacity and not self.backend.simulated:
            notice(f"This live job is billed as {job.info.capacity}, also while it is idle. {end}")
        with contextlib.suppress(TpuError):
            if words := explain.other_live_jobs(job.info, self.backend.jobs()):
                notice(words)

    def _reach(self, job: LiveJob, call: Call) -> None:
        link = job.link or self._open(job, call)
        if states.is_restarting(self.state):
            whereabouts(link, call)  # by which the hub has restarted, or never will
        if not states.has_lost(self.state, _python(link.state)):
            job.await_hosts(link, call)
        hub, first = link.state, isinstance(self.state, states.Connecting)
        python = _python(hub)
        if python != states.python_of(self.state) and not first:
            link.inherited_cell, link.backlog = None, 0  # how that cell ended is no news beside this
        if isinstance(self.apply(states.Reached(job, python, hub["used"], self._setups.names())), states.Lost):
            raise self._last_loss(job, link)
        call.status.close(explain.started(job.info, self.backend.simulated) if first and job.made_here else "")
        if first and not job.made_here:
            if not hub["used"] and (hub["generation"] or hub["attempt"]):
                self.untold = str(self._last_loss(job, link))
            if (theirs := hub.get("framework", "jax")) != self._new_spec().framework:
                notice(f"This job keeps the framework={theirs!r} that it started with. Name that for submit, too.")
            if (pip := self._new_spec().pip) and hub["pip"] != zlib.crc32("\n".join(pip).encode()):
                notice("This job keeps the pip= that it started with. `%pip install` in a %%tpu cell adds packages.")

    def _open(self, job: LiveJob, call: Call) -> Link:
        """A link, once we know the files and the setup cells that its hub was sent."""
        link = job.open(call)
        try:
            self.recall(link, call)
        except BaseException:
            link.close(TpuError("The link was never used."))
            raise
        job.link = link
        return link

    def recall(self, link: Link, call: Call) -> None:
        recalled = ask(link, {"type": "recall"}, call, "Fetching the job's setup cells")
        reply: messages.RecallReply = recalled.reply
        self._workdir.hosts_have(reply["files"], link.state["incarnation"])
        for part in recalled.parts.values():
            self._setups.add_recalled(part)

    def _drop(self, job: LiveJob, link: Link) -> None:
        """A link that has failed."""
        with self._changing:
            if job.link is not link:
                return
            job.link = None
            if isinstance(link.failure, explain.JobEnded):
                self.apply(states.Ended(job))
            else:
                self.apply(states.PodsLost(job) if isinstance(link.failure, HostLost) else states.Disconnected(job))
        if isinstance(link.failure, explain.JobEnded | TakenOver):
            job.let_go()
        if isinstance(link.failure, explain.JobEnded):
            self._tell_unfetched(job)

    def _tell_unfetched(self, job: LiveJob) -> None:
        with contextlib.suppress(TpuError):
            if names := read_outcome(self.backend, job.info)[0].get("unfetched"):
                notice(explain.unfetched_files(job.info, names))

    def _note_ended(self, job: LiveJob) -> None:
        self.apply(states.Ended(job))
        job.let_go()

    def _note_stopped(self, job: LiveJob, held: states.Python | None) -> None:
        if held:
            self.untold = "The last job was stopped, and its variables are gone."
        self._note_ended(job)

    def _last_loss(self, job: LiveJob, link: Link) -> HostLost:
        if link.state["loss"]:
            return explain.last_loss(link.state)
        return explain.pods_lost(job.info, self.backend.why_lost(job.info, link.state["attempt"] - 1), ())


def _python(hub: facts.HubState) -> states.Python:
    return states.Python(hub["incarnation"], hub["generation"])
