"""A slice's live Python as the user sees it: one namespace, brought back as far as can be whenever it is lost.

Any thread may call it. Cells take turns, and so do pulls. Nothing else waits for a cell.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tpu_nb._backends.base import Backend
from tpu_nb._backends.memory import available_memory
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.spec import JobSpec
from tpu_nb._monitor import explain
from tpu_nb._protocol import cells, facts, messages
from tpu_nb._protocol.members import hosts_of
from tpu_nb._protocol.wording import hosts_phrase
from tpu_nb._session import looking, states, transfers
from tpu_nb._session.background import Background
from tpu_nb._session.call import Call, notice
from tpu_nb._session.cells import CellRun, Result
from tpu_nb._session.connector import Connection, Connector
from tpu_nb._session.console import Console
from tpu_nb._session.hints import hints_for
from tpu_nb._session.landing import AnyPath
from tpu_nb._session.live_job import LiveJob
from tpu_nb._session.requests import ask, save_variables, whereabouts
from tpu_nb._session.setups import Setups
from tpu_nb._session.step import Step, make_step
from tpu_nb._session.unbound import PastCells
from tpu_nb._session.widgets import Widgets
from tpu_nb._session.workdir import Workdir
from tpu_nb._transport.link import Link, Mailbox, TakenOver
from tpu_nb._views.ipython import current_shell, in_notebook, shutdown_follows
from tpu_nb._worker.verdict import Evidence, judge
from tpu_nb.errors import HostLost, RemoteError, TpuError

_HALT_WAIT = 4.0
_COMPARE_WAIT = 5.0  # for the hosts that have only checksums to add to a pull
_CALLBACK = "A widget's callback"
_BEHIND_A_CELL = "Waiting for another thread's cell"


class Session:
    def __init__(self, backend: Backend, new_spec: Callable[[], JobSpec], workdir: Workdir, stall_after: float) -> None:
        self.setups = Setups()
        self.past_cells = PastCells()
        self.background = Background()
        self._widgets = Widgets(self._tell_widget)
        self.connector = Connector(backend, new_spec, workdir, self.setups, self._widgets.disable_all)
        self._raised: list[int] = []  # the hosts whose last cell did, the first first
        self._import_path: object = None  # as a Python has it, if we know
        self._has_uploaded = False  # since the last cell
        self._new_spec = new_spec
        self._workdir = workdir
        self._stall_after = stall_after
        self._cell_turn = threading.RLock()  # its holder also takes the link's events
        self._pull_turn = threading.RLock()  # hosts answer only the latest
        # The hub pauses only a cell that came before a pull. One that came after could change what is being read.
        self._read_or_start = threading.RLock()

    @property
    def job(self) -> JobInfo | None:
        job = self.connector.job
        has_ended = job and job.link and isinstance(job.link.failure, explain.JobEnded)
        return job.info if job and not has_ended else None

    @property
    def last_job(self) -> JobInfo | None:
        """Also one that has ended, until a call has said so."""
        return job.info if (job := self.connector.job) else None

    @property
    def is_attached(self) -> bool:
        """Whether the job's hosts have been reached."""
        return not isinstance(self.connector.state, states.NoJob | states.Connecting)

    def attach(self) -> facts.CellEnd | None:
        """Takes up a live job of this name, shows what it did meanwhile, and returns how its last cell ended."""
        info = self.job or self.connector.find()
        if info and info.ended:
            self.connector.note_earlier(info)
        if not info or info.status is not JobStatus.RUNNING:
            return None
        if self._anothers_job(surely=True):
            notice(
                f"Another notebook is working with job {info.name!r}. `pull` and the views leave it undisturbed, "
                "and a cell from here takes the job over."
            )
            return None
        with Call() as call:
            try:
                link = self.connector.connect(call, start=False).link
            except HostLost as loss:  # nothing has been asked of those variables yet
                notice(str(loss))
                return None
            with call.turn(self._cell_turn, _BEHIND_A_CELL, lambda: _has_missed(link)) as ours:
                return self._show_missed(call) if ours else None

    def run(self, step: Step, call: Call, outputs: Sequence[str] = ()) -> Result:
        """The hub notes the `outputs`, for a notebook that has to take over before they have been pulled."""
        if not call.ctrl_c:
            self.background.await_all(call)
        with call.turn(self._cell_turn, _BEHIND_A_CELL):
            link = self.connector.connect(call, start="widget" not in step.work).link
            if "hosts" in step.work:
                _check_release(link, "run a cell on some hosts")
            if _has_missed(link) and (end := self._show_missed(call)):
                _notice_unfetched(end)
            connection = self._replay(call)
            self.past_cells.add(step.work)
            return self._run(connection, step.snapshot() if "setup" in step.work else step, call, outputs)

    def pull(self, names: list[str], each: bool, leader: int | None = None) -> list[dict[str, Any]]:
        from tpu_nb._session.assemble import Answers  # NumPy is slow to import

        with Call() as call, call.turn(self._pull_turn, "Waiting for another thread's pull"):
            anothers = self._anothers_job()
            connection = None if anothers else self._await_replay(call)
            job = connection.state.job if connection else anothers
            assert job
            processes = (connection.link.state if connection else looking.state_of(job.route))["processes"]
            advice = "That is half of the notebook's free memory. Pull a part of it, or have the hosts save it."
            limit = available_memory() // 2
            request: messages.Pull = {"type": "pull", "names": names, "each": each, "limit": limit, "advice": advice}
            if leader is not None:
                request["leader"] = leader
            patience = functools.cache(lambda: time.monotonic() + _COMPARE_WAIT)  # from when the value is whole

            def enough(mailbox: Mailbox) -> bool:
                if sum(part.complete for part in mailbox.parts.values()) == len(processes):
                    return True
                answers = Answers(mailbox.parts)
                return not each and answers.suffice() and (not answers.have_replicas() or time.monotonic() > patience())

            if not connection:
                return Answers(looking.pull(job.route, request, call, enough).parts).values(processes)
            with self.connector.using(connection) as link:
                if not all(map(str.isidentifier, names)):
                    _check_release(link, "pull a part of a variable")
                reason, generation = f"Pulling {', '.join(names)}", connection.state.python.generation
                with call.turn(self._read_or_start, "Waiting for a cell to be sent"):
                    mailbox = ask(link, request, call, reason, generation=generation, enough=enough)
            return Answers(mailbox.parts).values(processes)

    def debug(self, host: int | None) -> None:
        if not (raised := self._raised):
            raise TpuError(
                "There is nothing to debug: the last cell did not raise. Put breakpoint() in one to stop it."
            )
        with self._free_link("keep the frames of a failed cell") as (link, _):
            processes = link.state["processes"]
            if not (chosen := [it for it in raised if host is None or hosts_of([it], processes) == [host]]):
                others = hosts_phrase(hosts_of(raised, processes), conjunction=" or ")
                raise TpuError(f"Host {host} did not raise. Choose {others}.")
            Console(link).serve_post_mortem(sorted(raised), chosen[0])

    def upload(self, source: Path, remote: str) -> None:
        files = transfers.listing(source)
        with self._free_link("take an upload", start=True) as (link, call):
            self._has_uploaded = True
            transfers.upload(link, source, files, remote, call)

    def download(self, host: int, remote: str, local: AnyPath | None) -> Path:
        with self._free_link("give a download") as (link, call):
            target, names = transfers.download(link, host, remote, local, call)
        self._workdir.note_downloaded({os.path.join(remote, name): target / name for name in names})
        return target

    def interrupt(self) -> None:
        if self.job is None:
            return
        with Call() as call, self.connector.using(self.connector.connect(call, start=False)) as link:
            request: messages.Interrupt = {"type": "interrupt", "reason": "interrupt", "wait": _HALT_WAIT}
            status: messages.StatusReply = ask(link, request, call, "Stopping the cell").reply
            if status["places"]:
                notice("\n".join(explain.stopped_lines(status, link.state["processes"])))

    def restart(self, keep: list[str]) -> None:
        connector = self.connector
        with Call() as call:
            if keep and not _are_saved(keep, connector.connect(call, start=False).state):
                self._await_replay(call)
            with connector.alone(call):
                self._replace_python(keep, call)
            self._await_replay(call)

    def stop(self) -> None:
        self.connector.stop()

    @contextlib.contextmanager
    def _free_link(self, purpose: str, start: bool = False) -> Iterator[tuple[Link, Call]]:
        """For what needs no idle hosts."""
        with Call() as call, self.connector.using(self.connector.connect(call, start=start)) as link:
            call.status.close()
            _check_release(link, purpose)
            yield link, call

    def _anothers_job(self, surely: bool = False) -> LiveJob | None:
        """Our job, if another notebook has it now and its variables are those that we know of."""
        job, held = self.connector.job, states.python_of(self.connector.state)
        if not job or (job.link and not isinstance(job.link.failure, TakenOver)) or (job.made_here and not held):
            return None
        hub = looking.state_if_attended(job.route, surely=surely)
        return job if hub and held in (None, states.Python(hub["incarnation"], hub["generation"])) else None

    def _tell_widget(self, message: dict[str, Any]) -> None:
        """It runs as a cell, so all hosts have the change at the same point, and a callback can run a collective."""
        step = Step({"label": _CALLBACK, "widget": message})
        if self.background.is_busy:
            self.background.start(step.work["label"], functools.partial(self.run, step), None, shown=False)
            return
        try:
            with Call() as call:
                self.run(step, call)
        except TpuError as error:
            notice(str(error))

    def _replace_python(self, keep: list[str], call: Call) -> None:
        connector = self.connector
        held = states.python_of(connector.state)
        try:
            connection = connector.connect(call, start=not keep)
        except HostLost:
            if keep:
                raise
            held, connection = None, connector.connect(call, start=True)  # the user has asked for just this
        state = connection.state
        if not (held or keep or connection.link.state["used"]):
            return  # it is as fresh as can be
        saved = _are_saved(keep, state)
        kept = states.kept_names(state) if saved else tuple(keep)
        try:
            with connector.using(connection) as link:
                if not saved:
                    save_variables(link, state.python.generation, keep, call)
                connector.apply(states.RestartAsked(state.job, kept))
                ask(link, {"type": "restart", "generation": state.python.generation}, call, "Restarting Python")
            connector.connect(call, start=False)
        except HostLost as loss:  # as when the chips stayed busy, so that the pods are being replaced
            if kept or isinstance(loss, explain.JobEnded):
                raise

    def _show_missed(self, call: Call) -> facts.CellEnd | None:
        """Shows the output from before this link, follows a cell that still runs, and raises the last cell's error."""
        connection = self.connector.connect(call, start=False)
        run = CellRun(connection.link, self._widgets, self._read_or_start)
        with self.connector.using(connection) as link:
            was_running = link.inherited_cell
            try:
                run.finish(call, self._outlives_kernel)
            finally:
                link.inherited_cell = None if run.end else was_running
            call.status.close()
            if was_running:
                self.connector.recall(link, call)  # it may have been a setup cell
            if run.end and (error := self._error_of(run.end, link, None)):
                _notice_unfetched(run.end)
                if isinstance(error, HostLost):
                    self.connector.untold = ""
                raise error
        self.connector.tell()
        return run.end

    def _await_replay(self, call: Call) -> Connection:
        """For a call that must not wait for any cell but those."""
        connector = self.connector
        while isinstance((connection := connector.connect(call, start=False)).state, states.Replaying):
            reason = "Waiting for another thread, which is replaying the setup cells"
            with call.turn(self._cell_turn, reason, lambda: isinstance(connector.state, states.Replaying)) as ours:
                if ours:
                    return self._replay(call)
        connector.tell()
        return connection

    def _replay(self, call: Call) -> Connection:
        """Runs what a fresh Python is owed. Kept variables come back even if a setup cell fails."""
        failure = None
        while True:
            connection = self.connector.connect(call, start=False)
            self.connector.tell()
            if not isinstance(state := connection.state, states.Replaying):
                break
            name = state.owed[0] if state.owed else None
            call.waiting(f"Replaying setup {name!r}" if name else "Restoring variables")
            try:
                self._run(
                    connection, self.setups[name] if name else make_step("The kept variables", restore=True), call
                )
            except RemoteError as error:
                if not error.hosts:
                    raise
                self.connector.apply(states.Replayed(state.job, state.python, name, succeeded=False))
                failure = failure or explain.replay_failed(error, name, state.owed[1:])
                if error.waiting:
                    break
        call.status.close()
        if failure:
            raise failure
        return connection

    def _run(self, connection: Connection, step: Step, call: Call, outputs: Sequence[str] = ()) -> Result:
        with self.connector.using(connection) as link:
            while True:
                end, result = self._send(connection, step, call, outputs)
                if "refused" not in end:
                    break
                if end["refused"] == "stale":
                    # The hub says what it has lost before it refuses a cell. Of a lost pod, the cluster knows more.
                    link.wait(lambda: link.failure or link.state["phase"] not in ("lost", "ending"), 10)
                    raise link.failure or explain.last_loss(link.state)
                if (status := whereabouts(link, call))["places"] or status["broken"]:
                    raise explain.still_busy(status, link.state["processes"])
            if error := self._error_of(end, link, call.timeout):
                raise error
        return result

    def _send(
        self, connection: Connection, step: Step, call: Call, outputs: Sequence[str]
    ) -> tuple[facts.CellEnd, Result]:
        """With the files that have changed. What its end tells is noted even if the call is interrupted."""
        if (height := self._workdir.height) and height > len(Path(connection.link.state.get("folder", ".")).parts):
            raise TpuError(
                "This job was started without the files above the working folder, and has no place for them. "
                "Leave them out of include= and pip=, or call stop() so that the next cell starts a new job."
            )
        state, changes = connection.state, self._workdir.changes()
        self._workdir.tell_what_is_missed(step.work.get("code", ""))
        sent = step.with_files(changes)
        import_path = connection.link, state.python, sent.work.get("import_from")
        if import_path == self._import_path:
            sent.work.pop("import_from", None)
        sent.work["stall_after"] = self._stall_after
        if self._has_uploaded:
            sent.work["uploaded"], self._has_uploaded = True, False
        if _traceback_mode() == "Verbose":
            sent.work["verbose"] = True
        if outputs:
            sent.work["outputs"] = list(outputs)
        run = CellRun(connection.link, self._widgets, self._read_or_start, sent, state.python.generation)
        self._workdir.sending(changes)
        self._import_path = None
        try:
            run.finish(call, self._outlives_kernel)
        finally:
            if run.end:
                if cells.wrote_files(run.end):
                    self._workdir.delivered(changes)
                    self._import_path = import_path
                self._workdir.note_altered(run.end.get("altered", ()))
                self.setups.cell_ended(step, run.end)
                if isinstance(state, states.Replaying) and cells.succeeded(run.end):
                    name = step.work.get("setup")
                    self.connector.apply(states.Replayed(state.job, state.python, name, succeeded=True))
        assert run.end
        return run.end, run.result()

    def _outlives_kernel(self) -> bool:
        """Restart Kernel interrupts first, which must not stop the cell of a job that is meant to go on."""
        return in_notebook() and self._new_spec().named and shutdown_follows()

    def _error_of(self, end: facts.CellEnd, link: Link, timeout: float | None) -> TpuError | None:
        if "errors" in end or end.get("label") != _CALLBACK:
            self._raised = (
                [host for hosts, _ in judge(Evidence(cell=end)).errors for host in hosts] if "errors" in end else []
            )
        if cells.succeeded(end):
            return None
        end = explain.without_frames(end) if _traceback_mode() == "Minimal" else end
        shell = current_shell()
        names = shell.user_ns if shell else vars(sys.modules["__main__"])
        hints = functools.partial(hints_for, workdir=self._workdir)
        return explain.cell_failure(end, link.state["processes"], timeout, names, hints)


def _traceback_mode() -> str | None:
    """As `%xmode` has set it."""
    shell = current_shell()
    return shell.InteractiveTB.mode if shell else None


def _check_release(link: Link, purpose: str) -> None:
    if not link.state.get("interactive"):
        raise TpuError(
            f"An earlier release of tpu_nb started this job, and its hosts cannot {purpose}. "
            "Pull what you need, and call stop(): the next cell starts a new job."
        )


def _notice_unfetched(end: facts.CellEnd) -> None:
    if names := end.get("outputs"):
        notice(explain.unfetched(end["label"], names))


def _has_missed(link: Link) -> bool:
    return link.taken < link.backlog or link.inherited_cell is not None


def _are_saved(names: list[str], state: states.State[Any]) -> bool:
    """As after a restart that was interrupted."""
    return set(names) <= set(states.kept_names(state))
