"""Where a user waits after a start or a restart: for installs, and for compiling."""

import contextlib
import io
import os
import statistics

from measuring import duration, head, row, seconds

import tpu_nb
from tests.testbed import Testbed, install

ROUNDS = 3
COMPILE = """
import time, jax, jax.numpy as jnp
from tpu_nb import host
def loss(layers, x):
    for w in layers:
        x = jax.nn.standardize(x + jax.nn.gelu(jax.nn.softmax(x @ w) @ w.T))
    return (x**2).mean()
rows = jax.NamedSharding(host.mesh(), jax.P("fsdp"))
shapes = [jax.ShapeDtypeStruct((64, 32 + n), "float32") for n in range(8)], jax.ShapeDtypeStruct((64, 64), "float32", sharding=rows)
began = time.perf_counter()
jax.jit(jax.grad(loss)).lower(*shapes).compile()
taken = time.perf_counter() - began
"""  # noqa: E501


def run(workdir):
    compiling()
    with Testbed.start() as bed:
        installing(bed)


def compiling():
    head("Tracing and compiling a gradient, on 4 local hosts", "At first", "After `restart()`", "First ÷ after")
    with tpu_nb.connect("local").slice("v5e-16", workdir=None) as tpu:
        times = []
        for _ in range(2):
            tpu.restart()
            tpu.run(COMPILE)
            times.append(tpu.pull("taken", each=True))
    for host, (first, again) in enumerate(zip(*times, strict=True)):
        row(f"Host {host}", duration(first), duration(again), f"{first / again:.1f}")


def installing(bed):
    """Both have the same wheels. One's folder also has uv's."""
    cluster = tpu_nb.connect("kube://", kubeconfig=bed.kubeconfig)
    bed.regroup({"pool": "2x2"})
    pins = cluster.slice("v5e-4")._live_spec().worker_config(hub_address="", scratch="").pins
    bed.download_wheels(*(f"{name}=={version}" for name, version in pins.items()), "optax")
    (bed.wheels / "uv").mkdir()
    for wheel in install.download_wheels(["uv"]).glob("*.whl"):
        os.link(wheel, bed.wheels / "uv" / wheel.name)

    def first_cell(image, links):
        variables = {"JAX_PLATFORMS": "cpu", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": links}
        with cluster.slice("v5e-4", image=image, env=variables, pip=["optax"], workdir=None) as tpu:
            taken = seconds(lambda: tpu.run("import jax; jax.device_count();"))
            return taken, tpu.job.usage().seconds.get("installing", 0)

    ways = [(bed.bare_image, "/wheels"), (bed.bare_image, "/wheels /wheels/uv"), (bed.image, "/wheels")]
    with contextlib.redirect_stderr(io.StringIO()):
        rounds = [[first_cell(*way) for way in ways] for _ in range(ROUNDS)]
    head("JAX and Optax in the bare image, 1 host", "With pip", "With uv", "pip ÷ uv", "An image that has them")
    for place, title in enumerate(("First cell", "Of that, installing")):
        pip, uv, present = (statistics.median(it[place] for it in way) for way in zip(*rounds, strict=True))
        row(title, duration(pip), duration(uv), f"{pip / uv:.1f}", duration(present))
