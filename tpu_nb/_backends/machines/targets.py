"""`ssh://[USER@]HOST[:PORT],...`"""

from __future__ import annotations

import re
import sys

from tpu_nb._backends.machines.backend import MachinesBackend
from tpu_nb._backends.machines.remote import RemoteMachine
from tpu_nb._backends.machines.ssh import Login
from tpu_nb.errors import TpuError

MOST_MACHINES = 512  # each takes a process and three descriptors here, while a job starts
_MACHINE = re.compile(
    r"(?:(?P<user>\w[\w.$@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[\w:.%]+)\])(?::(?P<port>\d{1,5}))?", re.ASCII
)
_FORM = '"ssh://[USER@]HOST[:PORT],...", such as "ssh://me@10.0.0.2,me@10.0.0.3"'


def over_ssh(text: str) -> MachinesBackend:
    """It needs only host 0, so that a job's logs can be read though another machine is down."""
    names = [re.sub(r"(?i)^ssh://", "", name).rstrip("/") for name in re.split(r"[,\s]+", text) if name.strip("/")]
    if not 0 < len(names) <= MOST_MACHINES:
        raise TpuError(f"ssh:// takes 1 to {MOST_MACHINES} machines, and has {len(names):,}. Write {_FORM}.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise TpuError(f"ssh:// names {twice[:100]} twice. List each machine once.")
    backend = MachinesBackend(f"ssh://{','.join(names)}", list(map(_machine, names)))
    if failure := backend.survey():
        if not backend.knows_host_0():
            backend.hang_up()
            raise failure
        print(f"{failure}\nUntil then, jobs can be read and cancelled, but none can start.", file=sys.stderr)
    return backend


def _machine(name: str) -> RemoteMachine:
    if re.fullmatch(r"[^@]*:[^@]*@.*", name):
        raise TpuError("ssh:// takes no password. Use a key, through ssh-agent or ~/.ssh/config.")
    if not (parts := _MACHINE.fullmatch(name[:400])) or not 0 < int(parts["port"] or 22) < 65536:
        raise TpuError(f"{name[:100]!r} does not name a machine. Write {_FORM}.")
    destination = "@".join(filter(None, [parts["user"], parts["host"] or parts["ipv6"]]))
    login = Login(destination, ("-p", parts["port"]) if parts["port"] else ())
    return RemoteMachine(name, lambda: [login])
