"""`cluster.check()` for machines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tpu_nb._backends.machines import software
from tpu_nb._backends.machines.layout import Layout
from tpu_nb._backends.machines.machine import Machine, on_each
from tpu_nb._hardware import slices_label
from tpu_nb._model.records import Check
from tpu_nb._protocol.wording import counted
from tpu_nb._worker.units import listed
from tpu_nb.errors import TpuError


def check(machines: Sequence[Machine], layout: Callable[[], Layout]) -> Iterator[Check]:
    answers = on_each(machines, lambda it: (it.name, it.agent.facts(), it.agent.holder(), it.agent.pythons(None)[0]))
    for machine, failure in zip(machines, answers, strict=True):
        if isinstance(failure, TpuError):
            said, _, cure = str(failure).rpartition("\n")
            yield Check(f"Login to {machine.name}", False, (said or cure).partition("\n")[0], str(failure))
    if len(found := [it for it in answers if not isinstance(it, TpuError)]) < len(machines):
        return
    yield Check("Machines", True, f"{counted(len(machines), 'machine')} reached")
    try:
        whole = slices_label(*layout().whole())
        yield Check("Slice", True, whole if layout().shape else f"no chips, so CPUs simulate one such as {whole}")
    except TpuError as error:
        yield Check("Slice", False, "these machines make up none", str(error))
    if found[0][1]["chips"]:
        held = [f"On {name}, {obstacle}" for name, _, (_, obstacle), _ in found if obstacle]
        yield Check("Chips", not held, held[0] if held else "no other program has them", "\n".join(held))
    choice = software.choose([own for *_, own in found])
    lacking = [name for (name, *_), python in zip(found, choice.pythons, strict=True) if not python]
    words = (
        f"{choice.minor}, with the machines' JAX {choice.jax}"
        if choice.jax
        else f"{choice.minor}, with the notebook's JAX"
    )
    yield Check("Python", True, words + (f"; tpu_nb brings its own to {listed(lacking)}" if lacking else ""))
    lacking = [name for name, facts, *_ in found if not facts["has_gcsfuse"]]
    detail = f"missing on {listed(lacking)}" if lacking else "installed"
    yield Check("gcsfuse", not lacking, detail, "Install Cloud Storage FUSE there." if lacking else "", "gs:// volumes")
