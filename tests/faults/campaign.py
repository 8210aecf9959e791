"""Runs cells that count their own executions, in each of several ways, and causes one fault during each."""

import json
import queue
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter

from tests.faults.notebook import MOVING, WORK
from tests.places import CPU, ROOT, eventually
from tests.testbed.util import wait_for

LINES = 20
PATIENCE = 180  # seconds, after which a call counts as hanging
LOST = "variables lost, and said so"
SETUP = """
import os, time, zlib, jax, numpy as np
from pathlib import Path
from tpu_nb import host as this
host, done, value = int(os.environ["TPU_NB_HOST"]), [], None
rows = jax.NamedSharding(this.mesh(), jax.P("fsdp"))
total = jax.jit(lambda x: x.sum())
def cell(number, stops=False):
    with open(this.storage / f"runs-{host}", "a") as runs:
        runs.write(f"{number}\\n")
    if stops:
        breakpoint()
    for line in range(%d):
        print(f"cell {number} line {line}" + f" of {host}" * (line %% 7 == 6))
        time.sleep(0.02)
    done.append(number)
    x = jax.make_array_from_callback((16,), rows, lambda index: np.full(16, number)[index])
    return int(total(x)), done[-3:], len(done)
""" % LINES  # fmt: skip  # noqa: UP031
SHOWN = re.compile(r"^\[hosts? ([-\d, ]+)\] cell (\d+) line (\d+)", re.MULTILINE)


class Notebook:
    def __init__(self, arguments):
        command = [sys.executable, "-u", "-m", "tests.faults.notebook", json.dumps(arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
        self.screen = []
        self._answers = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def order(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return self

    def answer(self):
        try:
            answer = self._answers.get(timeout=PATIENCE)
        except queue.Empty:
            answer = None
        assert answer is not None, f"a call hung or crashed:\n{''.join(self.screen[-30:])}"
        return answer

    def kill(self):
        self.process.kill()
        self._reader.join()
        self.process.communicate()

    def _read(self):
        for line in self.process.stdout:
            if line.startswith("="):
                self._answers.put(json.loads(line[1:]))
            else:
                self.screen.append(line)
        self._answers.put(None)


class Campaign:
    """`faults` maps names to functions of the campaign and a host. `folder` is the job's `host.storage`."""

    def __init__(self, target, namespace, storage, folder, faults, seed, hosts=2):
        self.dice = random.Random(seed)
        self.caused, self.met, self.outcomes = Counter(), Counter(), Counter()
        self._hosts = range(hosts)
        self._arguments = [target, namespace, f"v5e-{4 * hosts}", {"storage": storage, "env": CPU, "workdir": None}]
        self._folder = folder
        self._faults = faults
        self._done = []  # the cells that the hosts' variables must remember
        self._cells = 0
        self._setup = (
            SETUP + "(this.storage / f'pids-{host}').write_text(f\"{os.getpid()} {os.environ['TPU_NB_SUPERVISOR']}\");"
        )
        self.notebook = Notebook(self._arguments)

    def run(self, count):
        try:
            assert self.notebook.answer() == {}
            assert "error" not in self.notebook.order(setup=self._setup).answer()
            names, works = [], []
            for _ in range(count):
                names = names or self.dice.sample(sorted(self._faults), len(self._faults))
                works = works or self.dice.sample(sorted(WORK), len(WORK))
                self._round(names.pop(), works.pop())
            assert self.notebook.order(stop=True).answer() == {}
            eventually(lambda: self.notebook.order(leaks=True).answer() == {"threads": [], "sockets": []})
        finally:
            self.notebook.kill()
        for host in self._hosts:
            assert max(Counter(self._runs(host)).values()) == 1, "a cell ran twice"

    def pids(self, host):
        """The executor's and the supervisor's."""
        return list(map(int, (self._folder / f"pids-{host}").read_text().split()))

    def setup_time(self):
        """When the setup cell last ran, as it does in each new Python."""
        return (self._folder / "pids-0").stat().st_mtime_ns

    def kill_notebook(self, host):
        self.notebook.kill()

    def _round(self, name, work):
        work = "push" if (name, work) == ("fill the disk", "transfers") else work  # an upload would rightly fail
        number, first, losses = self._start_cell(work), self.notebook, self.outcomes[LOST]
        if work in ("push", "transfers"):
            wait_for(lambda: MOVING in "".join(first.screen), "the data", PATIENCE, pause=0.002)
            time.sleep(self.dice.uniform(0, 0.08))
        elif self.dice.random() < 0.8:  # otherwise the fault meets the cell on its way out
            eventually(lambda: number in self._runs(0), PATIENCE)
            time.sleep(self.dice.uniform(0, 0.5))
        print(f"Cell {number}, {work}: {name}", file=sys.stderr)
        self._faults[name](self, self.dice.choice(self._hosts))
        self.caused[name] += 1
        self.met[work] += 1
        if first.process.poll() is None:
            self._judge(number, first.answer(), may_lose=name.startswith("kill"))
        else:
            self._take_over(number, first)
        if name.startswith("kill"):  # a kubelet that has just lost its watch learns of an eviction late
            deadline = time.monotonic() + PATIENCE
            while self.outcomes[LOST] == losses:
                assert time.monotonic() < deadline, "a loss was never told"
                self._judge(self._start_cell(), self.notebook.answer(), may_lose=True)
        # One fault can cost the executors and then the pods. After that, all must be well again.
        for attempt in range(4):
            if self._judge(self._start_cell(), self.notebook.answer(), name.startswith("kill") and attempt < 3):
                return

    def _start_cell(self, work="plain"):
        self._cells += 1
        self.notebook.screen.clear()
        self.notebook.order(work=work, number=self._cells)
        return self._cells

    def _judge(self, number, answer, may_lose):
        shown = self._lines(self.notebook.screen, number)
        for lines in shown:
            assert lines == list(range(len(lines))), f"output was lost or repeated: {self.notebook.screen}"
        if "error" in answer:
            assert may_lose and "HostLost" in answer["error"] and "variables" in answer["message"], answer
            self.outcomes[LOST] += 1
            self._done.clear()
            return False
        self._done.append(number)
        self.outcomes["cell finished"] += 1
        right = [16 * number, self._done[-3:], len(self._done)]
        assert answer["values"] == [right] * len(self._hosts), f"a wrong value came back, in place of {right}"
        assert (
            [len(lines) for lines in shown] == [text.count("\n") for text in answer["stdout"]] == [LINES] * len(shown)
        )
        assert all(number in self._runs(host) for host in self._hosts)
        return True

    def _take_over(self, number, killed):
        """Nobody can know whether the killed notebook showed what it had not acknowledged. The new one must say so."""
        self.notebook = Notebook(self._arguments)
        assert self.notebook.answer() == {}
        if number in self._runs(0):
            self._done.append(number)
            for before, after in zip(*(self._lines(it.screen, number) for it in (killed, self.notebook)), strict=True):
                assert {*before, *after} == set(range(LINES)) and after == sorted(set(after))
                if {*before} & {*after}:
                    assert "may have shown" in "".join(self.notebook.screen), "lines were repeated with no warning"
                    self.outcomes["a host's line shown again, and said so"] += 1

    def _runs(self, host):
        file = self._folder / f"runs-{host}"
        return list(map(int, file.read_text().split())) if file.exists() else []

    def _lines(self, screen, number):
        lines = [[] for _ in self._hosts]
        for hosts, cell, line in SHOWN.findall("".join(screen)):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", hosts) if int(cell) == number else ():
                for host in range(int(first), int(last or first) + 1):
                    lines[host].append(int(line))
        return lines
