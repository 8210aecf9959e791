"""A host's entry point. Host 0 also runs the hub."""

from __future__ import annotations

import asyncio
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

from tpu_nb._protocol import contract, environ, wire
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._worker.supervisor.host import Host
from tpu_nb._worker.supervisor.output import Log
from tpu_nb._worker.supervisor.supervisor import Supervisor
from tpu_nb._worker.tasks import on_crash, spawn

# Other slices of a live job can be late, but chips must not wait for them for ever.
_LEAST_PATIENCE = 600.0


def main() -> None:
    if sys.argv[2:3] == ["serve"]:
        from tpu_nb._worker.serving import launcher

        os._exit(launcher.main(Path(sys.argv[1]), *sys.argv[3:]))  # type: ignore[arg-type]
    # Not sys.exit: a thread that is still dialling the hub must not hold the pod up.
    os._exit(asyncio.new_event_loop().run_until_complete(_serve(Path(sys.argv[1]), *sys.argv[2:])))


async def _serve(folder: Path, ray_role: str = "") -> int:
    config = WorkerConfig.from_json((folder / contract.CONFIG_FILE).read_bytes())
    token = (folder / contract.TOKEN_FILE).read_text()
    on_crash(lambda how: os._exit(contract.EXIT_CRASHED))
    if ray_role == "head":
        from tpu_nb._worker.ray import head

        return await head.serve(config, token)
    slice_index, place = int(os.environ[environ.SLICE_VARIABLE]), int(os.environ[environ.HOST_IN_SLICE_VARIABLE])
    host = slice_index * config.hosts_per_slice + place
    if ray_role == "host":
        from tpu_nb._worker.ray.host_pod import HostPod

        return await HostPod(config, token, host).serve()
    attempt = int(os.environ.get(environ.ATTEMPT_VARIABLE) or 0)

    this = Host(config, host, Log(host, attempt, config.hosts))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.terminate)
    on_crash(this.crash)
    for supervisor in this.supervisors:
        spawn(_join(supervisor, config, token, folder, attempt))
    if config.has_keeper:
        spawn(_end_with_parent(this))
    return await this.exit_code()


async def _join(supervisor: Supervisor, config: WorkerConfig, token: str, folder: Path, attempt: int) -> None:
    if supervisor.member == 0:
        from tpu_nb._worker.hub.hub import Hub  # which the other hosts need not compile
        from tpu_nb._worker.hub.lane import LaneHub

        task_file = Path(config.task_file or folder / contract.TASK_FILE)
        task = None if config.workload.takes_cells else _read_task(task_file)
        hub = LaneHub(config, attempt, task, folder) if task and config.is_lane else Hub(config, attempt, task)
        await supervisor.serve(await hub.listen(_listener(config), token), "127.0.0.1", token)
    elif sock := await asyncio.to_thread(_dial, config, token, supervisor.member < config.ranks_per_host):
        await supervisor.serve(sock, sock.getpeername()[0], token)
    else:
        supervisor.leave(0)


def _read_task(path: Path) -> bytes:
    return b"".join(part.read_bytes() for part in sorted(path.glob("[0-9]*"))) if path.is_dir() else path.read_bytes()


def _listener(config: WorkerConfig) -> socket.socket:
    if config.has_keeper:
        return socket.socket(fileno=os.dup(0))
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # a container may get 1,024, and each host takes one
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(most, 1024 + 2 * config.members)), most))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", config.hub_port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", config.hub_port))


def _dial(config: WorkerConfig, token: str, is_on_host_0: bool) -> socket.socket | None:
    started = time.monotonic()
    address = environ.LOOPBACK if is_on_host_0 else config.hub_address or os.environ[environ.HUB_VARIABLE]
    while config.workload.queues or time.monotonic() - started < max(config.idle_timeout, _LEAST_PATIENCE):
        try:
            sock = socket.create_connection((address, config.hub_port), timeout=20)
            wire.prove(sock, token)
        except OSError:
            time.sleep(min(0.1 + (time.monotonic() - started) / 20, wire.HEARTBEAT))
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return sock
    return None


async def _end_with_parent(host: Host) -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        await asyncio.sleep(wire.HEARTBEAT)
    host.leave(contract.EXIT_RESTART)
