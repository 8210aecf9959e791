"""The back ends, set up so that one test can run on any."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

import tpu_nb
from tests.testbed.util import digest, wait_for
from tpu_nb._manifests import rights

ROOT = Path(__file__).parents[1]
CPU = {"JAX_PLATFORMS": "cpu"}


@dataclass
class Place:
    target: str
    variables: dict  # what another process needs in order to reach the same cluster
    testbed: object = None
    namespace: str | None = None
    yard: object = None

    def __post_init__(self):
        self.cluster = tpu_nb.connect(self.target, kubeconfig=self.variables.get("KUBECONFIG"))
        self._slices = []
        self._kernels = []

    @property
    def home(self):
        return Path(self.variables["TPU_NB_HOME"])

    def slice(self, shape="v5e-16", num_slices=1, *, env=None, workdir=None, **options):
        tpu = self.cluster.slice(shape, num_slices, env={**CPU, **(env or {})}, workdir=workdir, **options)
        self._slices.append(tpu)
        return tpu

    def kernel(self, code, **variables):
        """Starts another Python, in which `attach(**options)` gives a v5e-16 of this cluster."""
        prelude = f"""
            import signal, tpu_nb
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
            cluster = tpu_nb.connect({self.target!r})
            attach = lambda **options: cluster.slice("v5e-16", env={CPU!r}, workdir=None, **options)
        """
        kernel = subprocess.Popen(
            [sys.executable, "-u", "-c", textwrap.dedent(prelude) + textwrap.dedent(code)],
            env=os.environ | self.variables | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._kernels.append(kernel)
        return kernel

    def see_the_cluster(self):
        """From here on, the user also has the optional ClusterRole."""
        if self.testbed:
            kubeconfig = self.testbed.user_kubeconfig(self.namespace, rights.IN_NAMESPACE, rights.TO_SEE_THE_CLUSTER)
            self.cluster = tpu_nb.connect(self.target, kubeconfig=kubeconfig)

    def like_libtpu(self):
        """The `env` under which hosts load the stand-in for libtpu's habits."""
        return self.at_start((ROOT / "tests/stand_ins/libtpu_habits.py").read_text())

    def at_start(self, code):
        """The `env` under which every Python on the hosts runs this first."""
        name = f"start-{digest(code)}"
        folder = (self.testbed.wheels if self.testbed else self.yard.shared if self.yard else self.home) / name
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
        return {"PYTHONPATH": f"/wheels/{name}" if self.testbed else str(folder)}

    def pod(self, job, host):
        selector = f"jobset.sigs.k8s.io/jobset-name={job.name},batch.kubernetes.io/job-completion-index={host}"
        return json.loads(self.kubectl("get", "pods", "-l", selector, "-o", "json"))["items"][0]

    def kubectl(self, *arguments, input=None):
        return self.testbed.kubectl("-n", self.namespace, *arguments, input=input)

    def leftovers(self):
        """The processes or objects of this place's jobs."""
        if self.testbed:
            kinds = "jobsets,jobs,pods,services,secrets,configmaps"
            return [name for name in self.kubectl("get", kinds, "-o", "name").split() if "kube-root-ca" not in name]
        if self.yard:
            return self.yard.leftovers()
        home = self.variables["TPU_NB_HOME"]
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["cmdline", "cwd"])
            if home in f"{process.info['cmdline']} {process.info['cwd']}"
        ]

    def running(self):
        """The processes or pods that still run."""
        if not self.testbed:
            return self.leftovers()
        return self.kubectl(
            "get", "pods", "--field-selector=status.phase!=Succeeded,status.phase!=Failed", "-o", "name"
        ).split()

    def close(self):
        for kernel in self._kernels:
            kernel.kill()
            kernel.communicate()
        for tpu in self._slices:
            tpu.stop()
        for job in [] if self.testbed else self.cluster.jobs():
            job.cancel()


@contextlib.contextmanager
def local_place(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPU_NB_HOME", home)
        with contextlib.closing(Place("local", {"TPU_NB_HOME": home})) as place:
            yield place


@contextlib.contextmanager
def kubernetes_place(testbed):
    """Its user has the Role that we ship, and no more."""
    with testbed.namespace() as namespace:
        kubeconfig = testbed.user_kubeconfig(namespace, rights.IN_NAMESPACE)
        with contextlib.closing(Place("kube://", {"KUBECONFIG": str(kubeconfig)}, testbed, namespace)) as place:
            yield place


@contextlib.contextmanager
def ssh_place(yard, *machines):
    """By default, all four."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", yard.variables["PATH"])
        try:
            with contextlib.closing(Place(yard.target(*machines), yard.variables, yard=yard)) as place:
                yield place
            eventually(lambda: not yard.leftovers())
        finally:
            yard.reset()


def write_wheel(folder, name, needs=None):
    """A package whose module has `ANSWER = 42`."""
    more = f"Requires-Dist: {needs}\n" if needs else ""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "ANSWER = 42")
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{more}")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


@contextlib.contextmanager
def ipython():
    """A real IPython with the magic loaded."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    try:
        shell.run_line_magic("load_ext", "tpu_nb")
        yield shell
    finally:
        InteractiveShell.clear_instance()
        shell.restore_sys_module_state()


def eventually(condition, timeout=90):
    return wait_for(condition, "the condition", timeout)


def in_background(function, *arguments, **options):
    """A future for the call."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


def read_until(kernel, text):
    """The kernel's output up to the first line that has this text."""
    lines = []
    for line in kernel.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"the kernel ended without printing {text!r}: {lines}")


# The start of most JAX tests: 32 numbers, spread over all devices, whose sum is 496.
SHARDED = """
import jax, jax.numpy as jnp, numpy as np
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
rows = jax.NamedSharding(mesh, jax.P("x"))
spread = lambda array: jax.make_array_from_callback(array.shape, rows, lambda index: array[index])
x = spread(np.arange(32.0))
total = jax.jit(jnp.sum)
assert total(x) == 496
"""
HOST = "import os, sys, time\nhost = int(os.environ['TPU_NB_HOST'])\n"
