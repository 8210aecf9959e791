"""Leaves four machines up until Ctrl-C, with the stand-in for Google that makes TPU VMs of them."""

import contextlib
import shlex
import signal

from tests.machines.yard import Yard
from tests.stand_ins.google_cloud import GoogleCloud
from tests.stand_ins.google_cloud.project import PROJECT, TPU_ZONE
from tests.stand_ins.google_cloud.tpus import VM_ACCOUNT

signal.signal(signal.SIGTERM, signal.default_int_handler)
with contextlib.closing(Yard()) as yard, GoogleCloud(yard.folder / "google") as google:
    google.use_machines(yard)
    google.policy.bindings.append({"role": "roles/editor", "members": [f"serviceAccount:{VM_ACCOUNT}"]})
    for name, value in (yard.variables | google.variables).items():
        print(f"export {name}={shlex.quote(value)}")
    print(f"# {yard.target()}\n# tpu://{PROJECT}/{TPU_ZONE}\n# All machines share {yard.shared}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()
