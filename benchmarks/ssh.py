"""A no-op cell over `ssh://`, beside the same on the test cluster. Both have four hosts."""

import contextlib
import os

from measuring import duration, head, in_turns, medians, row, seconds

import tpu_nb
from tests.machines.yard import Yard
from tests.testbed import Testbed

OPTIONS = {"env": {"JAX_PLATFORMS": "cpu"}, "workdir": None}


def run(workdir):
    with Testbed.start() as bed, contextlib.closing(Yard()) as yard:
        os.environ.update(yard.variables)
        clusters = {"kube": tpu_nb.connect("kube://", kubeconfig=bed.kubeconfig), "ssh": tpu_nb.connect(yard.target())}
        with clusters["ssh"].slice(**OPTIONS) as tpu:
            tpu.run("pass")  # one machine installs Python and JAX
        with clusters["kube"].slice("v5e-16", **OPTIONS) as kube, clusters["ssh"].slice(**OPTIONS) as ssh:
            cells = {"kube": lambda: kube.run("pass"), "ssh": lambda: ssh.run("pass")}
            first = {name: seconds(cell) for name, cell in cells.items()}
            later = medians(in_turns(cells, rounds=20, block=25))
    head("4 hosts", "Test cluster", "ssh://", "ssh:// ÷ test cluster")
    for title, figures in (("A no-op cell", later), ("First cell, once", first)):
        row(title, duration(figures["kube"]), duration(figures["ssh"]), f"{figures['ssh'] / figures['kube']:.2f}")
