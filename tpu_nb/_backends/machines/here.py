"""`here`: the chips of the notebook's own machine, as in Colab, in Kaggle or on a TPU VM."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import os
import re
import sys
from collections.abc import Sequence

from tpu_nb._backends.folders import inherited_variables
from tpu_nb._backends.machines import software
from tpu_nb._backends.machines.backend import MachinesBackend
from tpu_nb._backends.machines.machine import Machine
from tpu_nb._keeper import chips
from tpu_nb._keeper.agent import Agent
from tpu_nb._keeper.pythons import Python
from tpu_nb._keeper.survey import Facts
from tpu_nb._model.records import JobInfo
from tpu_nb._model.spec import JobSpec
from tpu_nb._transport.stream import Stream, dial_loopback
from tpu_nb._worker.frameworks.chips import keep_off_the_chips
from tpu_nb._worker.units import canonical
from tpu_nb.errors import SliceBusy, SliceUnavailable

_FOR_THE_CHIPS = re.compile(r"(?!TPU_NB_)(TPU|LIBTPU|COLAB_TPU|XRT|PJRT)_\w+|ISTPUVM|GCE_METADATA_\w+")
_MATCHED = ("jax", "jaxlib", "libtpu")  # to each other, and to the machine's driver


class ThisMachine:
    name = "this machine"

    def __init__(self) -> None:
        set_up = {name: value for name, value in os.environ.items() if _FOR_THE_CHIPS.fullmatch(name)}
        self.agent = Agent(inherited_variables() | set_up)

    def dial(self, port: int) -> Stream:
        return dial_loopback(port)

    def hang_up(self) -> None:
        pass


class HereBackend(MachinesBackend):
    _shares_the_kernels_machine = True

    def start(self, spec: JobSpec) -> JobInfo:
        job = super().start(spec)
        # Its first array would try for the chips too. Even pulling a PRNG key makes one.
        if os.environ.get("JAX_PLATFORMS") != "cpu":
            keep_off_the_chips()
            if jax := sys.modules.get("jax"):
                jax.config.update("jax_platforms", "cpu")
            print("Only one process can have the chips, so JAX in this kernel now runs on CPUs.", file=sys.stderr)
        return job

    def _as_there(self, spec: JobSpec, facts: Facts) -> JobSpec:
        """`pip=` goes into a layer of the job's own. It must not bring another JAX there, unless it names one."""
        named = {canonical(re.split(r"[^\w.-]", line, maxsplit=1)[0]) for line in (*spec.pip, *spec.constraints)}
        pins = []
        for name in _MATCHED if spec.pip and named.isdisjoint(_MATCHED) else ():
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                pins.append(f"{name}=={importlib.metadata.version(name)}")
        return dataclasses.replace(spec, constraints=(*spec.constraints, *pins))

    def _choose_software(self, spec: JobSpec, machines: Sequence[Machine]) -> software.Choice:
        own = Python(path=sys.executable, minor=software.NOTEBOOK, jax=importlib.metadata.version("jax"), has_pip=True)
        return software.Choice(own["minor"], [own], own["jax"])

    def _refuse_if_held(self, spec: JobSpec, machines: Sequence[Machine]) -> None:
        if os.getpid() in chips.holders():
            raise SliceBusy(
                "This kernel has opened the chips itself, as jax.devices() or any computation does, and keeps them "
                "until it ends. Restart the kernel, and run a %%tpu cell before any other that computes with JAX."
            )
        super()._refuse_if_held(spec, machines)


def here() -> HereBackend:
    if not chips.count():
        colab = " In Colab, Runtime > Change runtime type gives one." if "google.colab" in sys.modules else ""
        raise SliceUnavailable(
            f'This machine has no TPU chips.{colab} To simulate a slice on its CPUs: connect("local")'
        )
    backend = HereBackend("here", [ThisMachine()])
    backend.layout()
    return backend
