"""A seed picks an order of cells, edits, interrupts, restarts, cuts, losses and second threads.

The oracle is what the user knows: the files on their disk, which of their cells have run, and which host they broke.
A seed repeats the order and the mishaps. The threads' timing varies, so a failure may take some runs to show again.
"""

import contextlib
import itertools
import random
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import tpu_nb
from tests.places import in_background
from tests.stand_ins.scripted_cluster import ScriptedCluster
from tests.testbed.util import wait_for
from tpu_nb._protocol import wire
from tpu_nb.errors import HostLost, RemoteError, WaitTimeout

STEPS = 6
SETUP = "log = []; at_setup = dict(files)"


class Hung(BaseException):
    pass


def play(seed, patience=60):
    def give_up(*_):
        raise Hung(f"it has not ended in {patience} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, patience)
    try:
        with contextlib.closing(Notebook(random.Random(seed))) as notebook:
            notebook.begin()
            for _ in range(STEPS):
                notebook.step()
    except (Exception, Hung, pytest.fail.Exception) as error:
        raise AssertionError(f"Seed {seed} fails. To repeat it: make schedules SCHEDULES=1 SEED={seed}") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Mishaps:
    def __init__(self):
        self.planned = None
        self.streams = []

    def strike(self):
        if self.planned and threading.current_thread() is threading.main_thread():
            kind, count = self.planned
            self.planned = (kind, count - 1) if count else None
            if not count and kind == "Ctrl-C":
                raise KeyboardInterrupt
            if not count:
                self.cut()

    def cut(self):
        for stream in self.streams:
            with contextlib.suppress(OSError):
                stream.shutdown(2)

    def wrap(self, stream):
        def sendall(data):
            for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                stream.sendall(half)
                self.strike()

        self.streams.append(stream)
        as_they_are = {name: getattr(stream, name) for name in ("recv_into", "settimeout", "shutdown", "close")}
        return SimpleNamespace(sendall=sendall, **as_they_are)


class Notebook:
    def __init__(self, dice):
        self.dice = dice
        self.folder, self.mishaps, self.numbers = Path(tempfile.mkdtemp()), Mishaps(), itertools.count()
        self.patches = contextlib.ExitStack()
        for module in ("call", "cells"):
            self.patches.enter_context(mock.patch(f"tpu_nb._session.{module}.tick", self.mishaps.strike))
        self.patches.enter_context(mock.patch("tpu_nb._session.looking._SECOND_LOOK", 0))
        self.backend = ScriptedCluster(self.mishaps.wrap)
        self.tpu = self.attach()
        self.log = []  # the cells that this Python has run
        self.lost = ""  # how, while the user has yet to hear of it

    def begin(self):
        self.edit("a.txt", "one")
        self.tpu.run(SETUP, setup="basics")

    def step(self):
        pick, coin = self.dice.choice, lambda: self.dice.random() < 0.5

        def mishap():
            """At which of the call's looks and writes the user presses Ctrl-C, or the connection is cut."""
            return pick([None, ("Ctrl-C", pick(range(6))), ("Ctrl-C", pick(range(13))), ("cut", pick(range(13)))])

        def edit():
            self.edit(pick(["a.txt", "a.txt", "b.txt"]), pick(["one", "two", None]))  # few, so edits are often undone

        def edit_and_cell():
            edit()
            self.cell(mishap(), hangs=coin(), large=coin() and coin())

        steps = [edit, self.cut, self.restart]
        if self.lost:
            steps += [lambda: self.hear_of_the_loss_once(by_cell=coin())] * 4
        else:
            steps += [
                *[edit_and_cell] * 3,
                lambda: self.cell(mishap(), hangs=coin(), large=coin()),
                lambda: self.one_host_raises(pick(range(2)), cut=pick([None, ("cut", pick(range(4)))])),
                lambda: self.restart_and_keep([mishap() for _ in range(pick(range(3)))]),
                lambda: self.restart_and_think_again(mishap()),
                lambda: self.lose_the_variables(pick([None, 0, 1])),
                lambda: self.second_thread_holds_the_hosts(pick(["interrupt", "restart"]), cut=coin()),
                self.another_notebook_visits,
            ]
        pick(steps)()

    def close(self):
        self.mishaps.planned = None
        self.patches.close()
        self.tpu.stop()
        shutil.rmtree(self.folder)
        assert not self.backend.errors and not self.backend.by_name

    def attach(self):
        return tpu_nb.Cluster(self.backend).slice("v5e-8", name="job", workdir=self.folder)

    @property
    def job(self):
        return self.backend.by_name["job"]

    def disk(self):
        return {path.name: path.read_text() for path in self.folder.iterdir()}

    def attempt(self, mishap, work):
        """The words of the Ctrl-C, if one came."""
        self.mishaps.planned = mishap
        try:
            work()
        except KeyboardInterrupt as error:
            assert "not confirmed" not in str(error)
            return str(error)
        finally:
            self.mishaps.planned = None
        return None

    def hosts_log(self):
        first, second = self.tpu.pull("log", each=True)
        assert first == second
        return first

    def edit(self, name, text):
        (self.folder / name).unlink(missing_ok=True)
        if text:
            (self.folder / name).write_text(text)

    def cut(self):
        self.mishaps.cut()

    def cell(self, mishap, hangs, large):
        """It runs once or, only if the user was told so, not at all. It sees the files as they are."""
        number, results = next(self.numbers), []
        code = f"assert files == {self.disk()!r}; log.append({number}); print({number})"
        if hangs and mishap and mishap[0] == "Ctrl-C":
            code += "; hang()"
        inputs = {"data": bytes(wire.PIECE)} if large else {}
        words = self.attempt(mishap, lambda: results.append(self.tpu.run(code, inputs=inputs)))
        if words is None:
            assert results[0].stdout == [f"{number}\n"] * 2
        # A bare Ctrl-C came before the cell was sent, or after its end.
        if words is None or "have stopped" in words or (not words and number in self.hosts_log()):
            self.log.append(number)
        assert self.hosts_log() == self.log, (words, mishap, hangs, large)

    def restart_and_keep(self, mishaps):
        """However often it is interrupted and repeated."""
        for mishap in [*mishaps, None]:
            self.attempt(mishap, lambda: self.tpu.restart(keep=["log"]))
        assert self.hosts_log() == self.log and self.tpu.pull("at_setup") == self.disk()

    def restart_and_think_again(self, mishap):
        """Whether or not the hosts heard, the variable is there."""
        self.attempt(mishap, lambda: self.tpu.restart(keep=["log"]))
        assert self.hosts_log() == self.log

    def restart(self):
        self.tpu.restart()
        self.log, self.lost = [], ""
        assert self.hosts_log() == [] and self.tpu.pull("at_setup") == self.disk()

    def one_host_raises(self, culprit, cut):
        with pytest.raises(RemoteError, match=f"host {culprit} raised ZeroDivisionError") as raised:
            self.attempt(cut, lambda: self.tpu.run(f"1 / (host - {culprit})"))
        assert (list(raised.value.hosts), list(raised.value.waiting)) == ([culprit], [])

    def lose_the_variables(self, host):
        job = self.job
        job.replace_pods() if host is None else job.within(job.hosts[host].die)
        self.lost = "evicted" if host is None else f"host {host} was killed"

    def hear_of_the_loss_once(self, by_cell):
        with pytest.raises(HostLost, match=f"(?si){self.lost}.*variables on all hosts are gone"):
            self.tpu.run("log.append('too soon')") if by_cell else self.tpu.pull("log")
        self.log, self.lost = [], ""
        assert self.hosts_log() == []

    def second_thread_holds_the_hosts(self, ending, cut):
        running = in_background(self.tpu.run, "hang()")
        wait_for(lambda: all(host.hanging for host in self.job.hosts), "the cell", pause=0.001)
        pulls = [in_background(self.hosts_log) for _ in range(3)]
        if cut:
            self.mishaps.cut()
        with pytest.raises(WaitTimeout, match="another thread's cell"):
            self.tpu.run("log.append('late')", timeout=0.01)
        assert [pull.result(30) for pull in pulls] == [self.log] * 3
        self.tpu.interrupt() if ending == "interrupt" else self.tpu.restart(keep=["log"])
        assert isinstance(running.exception(30), RemoteError) and self.hosts_log() == self.log

    def another_notebook_visits(self):
        self.tpu.files()  # a file that only the other has seen would stay on the hosts, under a warning
        link = self.tpu._session.connector.connect(tpu_nb._session.call.Call(), start=False).link
        wait_for(lambda: not link.trouble and self.hosts_log() == self.log, "a connection", pause=0.001)
        self.attach().run(f"log.append({(number := next(self.numbers))})")
        self.log.append(number)
        wait_for(lambda: link.failure, "the takeover", pause=0.001)
        assert self.hosts_log() == self.log
