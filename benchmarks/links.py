"""Bulk data to 32 hosts and to one. Each is a real worker in a network of its own, whose link `tc` limits."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from measuring import duration, head, row, seconds

import tpu_nb
from tests.machines.networks import Network
from tests.stand_ins.scripted_cluster import ScriptedCluster
from tests.testbed.util import run as call
from tpu_nb._backends.folders import files_of
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._protocol import contract, environ

HOSTS, MEGABYTES, MEGABITS = 32, 48, 50  # so slow that the links, and not two cores, are the limit


class Wired(ScriptedCluster):
    """Starts the workers itself. The notebook has the last of the networks."""

    def __init__(self, networks, folder):
        super().__init__()
        self.processes, self._networks, self._folder = [], networks, Path(tempfile.mkdtemp(dir=folder))

    def start(self, spec):
        config = spec.worker_config(hub_address=address(0), scratch=str(self._folder))
        for name, content in {**files_of(spec), contract.CONFIG_FILE: config.to_json().encode()}.items():
            (self._folder / name).write_bytes(content)
        for host, network in enumerate(self._networks[: config.hosts]):
            own = {environ.SLICE_VARIABLE: "0", environ.HOST_IN_SLICE_VARIABLE: str(host)}
            command = ["nsenter", f"--net={network.path}", sys.executable, self._folder / contract.WORKER_FILE]
            variables = os.environ | own | {environ.ADDRESS_VARIABLE: address(host)}
            self.processes.append(psutil.Popen([*command, self._folder], env=variables, stdout=subprocess.DEVNULL))
        who = spec.name, str(uuid.uuid4()), spec.workload, spec.shape, spec.num_slices, None, "me"
        info = JobInfo(*who, datetime.now(UTC), JobStatus.RUNNING)
        self.by_name[spec.name] = SimpleNamespace(info=info, token=spec.token, close=self._close, errors=[])
        return info

    def dial(self, job, port=None):
        stream = self._networks[-1].inside(lambda: socket.create_connection((address(0), contract.HUB_PORT)))
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream

    def _close(self):
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                for it in [*process.children(recursive=True), process]:
                    it.kill()
            process.wait()


def address(number):
    return f"10.220.0.{10 + number}"


def wire_up():
    switch, networks = Network(), [Network() for _ in range(HOSTS + 1)]
    switch.ip("link add lan type bridge", "link set lan up")
    limit = f"root tbf rate {MEGABITS}mbit burst 128kb latency 200ms".split()
    for number, network in enumerate(networks):
        switch.ip(f"link add port{number} type veth peer name eth0 netns {network.path}")
        switch.ip(f"link set port{number} master lan up")
        network.ip(f"address add {address(number)}/24 dev eth0", "link set eth0 up")
        for place, device in ((network, "eth0"), (switch, f"port{number}")):
            call("nsenter", f"--net={place.path}", "tc", "qdisc", "add", "dev", device, *limit)
    return networks


def run(workdir):
    networks, array = wire_up(), np.random.default_rng(0).integers(256, size=MEGABYTES * 10**6, dtype=np.uint8)
    array.tofile(file := workdir.parent / "array.bin")
    one, many = (measure(Wired(networks, workdir.parent), hosts, workdir, array, file) for hosts in (1, HOSTS))
    head(f"{MEGABYTES} MB over links of {MEGABITS} Mbit/s", "To 1 host", f"To {HOSTS}", f"{HOSTS} ÷ 1")
    for title in one:
        form = duration if "copies" not in title else "{:.2f}".format
        row(title, form(one[title]), form(many[title]), "" if "copies" in title else f"{many[title] / one[title]:.2f}")


def measure(backend, hosts, workdir, array, file):
    def peaks():
        files = (Path(f"/proc/{it.pid}/status").read_text() for it in backend.processes)
        return np.array([int(text.partition("VmHWM:")[2].split()[0]) * 1024 for text in files])

    def working_folder():
        for number, part in enumerate(np.array_split(array, 48)):
            part.tofile(workdir / f"part-{number}.bin")
        taken = seconds(lambda: tpu.run("pass"))
        check("np.concatenate([np.fromfile(f'part-{number}.bin', np.uint8) for number in range(48)])")
        for part in workdir.iterdir():
            part.unlink()
        return taken

    def check(expression):
        tpu.run(f"assert int({expression}[::97].sum()) == {array[::97].sum()}")

    quiet = contextlib.redirect_stderr(io.StringIO())
    with quiet, tpu_nb.Cluster(backend).slice(f"v5e-{4 * hosts}", init_jax=False, workdir=workdir) as tpu:
        tpu.run("import numpy as np")
        before = peaks()
        found = {"A push": seconds(lambda: tpu.push(array=array)), "An upload": seconds(lambda: tpu.upload(file))}
        check("array")
        check("np.fromfile('array.bin', np.uint8)")
        found["The working folder"] = working_folder()
        found["Extra copies in a supervisor, at most"] = (peaks() - before).max() / array.nbytes
    return found
