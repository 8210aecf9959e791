"""Packs all that a detached job needs, so that it can start, and start again, with no notebook."""

from __future__ import annotations

import os
import re
import shlex
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tpu_nb._hardware import Shape, ray_pod_type, topology_label
from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.cells import INSTALL
from tpu_nb._protocol.sweeps import INPUTS_TAG
from tpu_nb._session.inputs import digest, shown_inputs, shown_words
from tpu_nb._session.notebooks import Entry, code_cell, read_notebook
from tpu_nb._session.step import MAX_CODE, Step, make_step
from tpu_nb._session.workdir import Workdir
from tpu_nb._worker.units import size_text, without_passwords
from tpu_nb.errors import TpuError


@dataclass(frozen=True)
class Program:
    """`code` is source text, the path of a script or a notebook, or the words of a command."""

    code: object
    args: list[str]  # a script's
    inputs: Mapping[str, Any]
    outputs: list[str]
    files: list[str]

    @property
    def words(self) -> list[str]:
        return self.code if isinstance(self.code, list) else self.args


@dataclass(frozen=True)
class Task:
    stored: bytes
    sources: list[str]  # of its setup cells, and then of its own code
    own: int  # how many of them come after a trial's inputs
    digest: str  # of all but the numbers of its cells


def make_task(
    program: Program,
    *,
    label: str,
    setups: Iterable[Step],
    workdir: Workdir,
    init_jax: bool,
    hosts: int,
    framework: str,
    ray_on: Shape | None = None,
    for_trials: bool = False,
) -> Task:
    """The task is the frames that a notebook would send: files, setup cells, the code, and a pull of the outputs.

    With `ray_on`, the hosts of such slices become Ray nodes, and host 0 alone runs the code.
    """
    code, inputs, outputs = program.code, program.inputs, program.outputs
    entries: list[Entry] = []
    if ray_on and framework != "jax":
        raise TpuError("Ray starts its own workers, and its trainers join them. Leave framework= out for submit_ray.")
    if framework == "torch" and isinstance(code, list) and {"torchrun", "torch.distributed.run"} & {*code[:3]}:
        raise TpuError('tpu_nb starts a command once for each rank, as torchrun would. Submit ["python", "train.py"].')
    if for_trials and not isinstance(code, list):
        entries = [(code_cell("# The trial's inputs", (INPUTS_TAG,)), make_step("The trial's inputs", for_trial=True))]
    if isinstance(code, list):
        if inputs or outputs:
            raise TpuError(
                "A command has no variables, so it takes no inputs or outputs. Pass arguments or env= instead."
            )
        is_joined = framework == "torch" or (framework == "jax" and hosts > 1)  # libtpu joins torch_xla's hosts unseen
        last = make_step("The command", argv=code, should_join=init_jax and is_joined and not ray_on)
        entries.append((code_cell(f"!{shlex.join(code)}"), last))
        init_jax = False  # only one process can have the chips, and that is the command's
    elif is_notebook(code):
        entries = read_notebook(Path(cast(str, code)).expanduser(), inputs, entries, hosts)
    elif isinstance(code, os.PathLike):
        last = _script(Path(code), program, workdir)
        entries.append((code_cell(f"%run {shlex.join([last.work['script'], *program.args])}"), last))
    else:
        last = make_step(label, inputs, code=cast(str, code))  # which checks it
        _refuse_a_command_line(last.work["code"].strip())
        entries.append((code_cell(last.work["code"].lstrip("\n")), last))
    # A program or a notebook brings its own set-up, but needs what was installed.
    setups = [step for step in setups if isinstance(code, str) or step.work["label"] == INSTALL]
    entries[:0] = [(code_cell(_shown(step)), step) for step in setups]
    steps = [step for _, step in entries if step]
    is_script = "script" in steps[-1].work
    steps, numbers = _as_ray_driver(steps, ray_on) if ray_on else (steps, {id(it): n for n, it in enumerate(steps)})
    cells = [{**cell, "step": str(1 + numbers[id(step)])} if step else cell for cell, step in entries]
    first = make_step("The working folder", join=init_jax and not ray_on).with_files(workdir.everything())
    workdir.tell_what_is_missed("\n".join(step.work.get("code", "") for step in steps))
    first.work.update({"document": {"cells": cells, "metadata": {}}, "keep_files": program.files})
    first.work["inputs"] = shown_words(program.words) | shown_inputs(inputs)
    if first.work["join"] and is_script:
        first.work["join"] = "on import"  # so that what the script sets before `import jax` counts
    frames = [
        frame
        for number, step in enumerate([first, *steps])
        for frame in wire.message_frames({**step.work, "type": "cell", "id": str(number)}, step.buffers)
    ]
    if outputs:
        advice = "Have the code write large results to storage, and return their paths."
        frames.append(wire.encode(messages.Pull(type="pull", id="outputs", names=outputs, each=False, advice=advice)))
    sources = [_source(step) for step in steps]
    # Saving the notebook that submits this changes its file, but not what is run.
    sent = [it for it in first.work.get("files", ()) if not is_notebook(Path(it[0]))]
    ingredients = [sources, sent, program.words, inputs, outputs, [list(map(bytes, it.buffers)) for it in setups]]
    own = next((len(steps) - at - 1 for at, step in enumerate(steps) if "for_trial" in step.work), 0)
    return Task(zlib.compress(b"".join(frames)), sources, own, digest(ingredients))


def _source(step: Step) -> str:
    return bytes(step.buffers[0]).decode(errors="replace") if "script" in step.work else step.work.get("code", "")


def _shown(setup: Step) -> str:
    return without_passwords(setup.work["code"]) if setup.work["label"] == INSTALL else setup.work["code"].lstrip("\n")


def is_notebook(code: object) -> bool:
    return isinstance(code, os.PathLike) and Path(code).suffix.lower() == ".ipynb"


def _as_ray_driver(steps: list[Step], shape: Shape) -> tuple[list[Step], dict[int, int]]:
    """Also gives, by the id of each step, its place among the new ones."""
    node: facts.RayNode = {
        "pod_type": ray_pod_type(shape),
        "topology": topology_label(shape),
        "chips": shape.chips_per_host,
        "import_from": [os.path.dirname(steps[-1].work.get("script", "")), ""],
    }
    installs = [step for step in steps if step.work["label"] == INSTALL]
    cells = [step for step in steps if step.work["label"] != INSTALL]
    on_driver = [Step({**step.work, "driver": True}, step.buffers) for step in cells]
    places = {id(step): number for number, step in enumerate([*installs, None, *cells])}
    return [*installs, make_step("Starting Ray", ray=node), *on_driver], places


def _refuse_a_command_line(code: str) -> None:
    """It would fail only once it has its slice."""
    if re.fullmatch(r"[\w./~-]+\.(py|ipynb)", code):
        raise TpuError(f"A string is source text. To run that file: submit(Path({code!r}))")
    if re.fullmatch(r"(python[\d.]*|bash|sh) +(-\w+ +)*(?!(?:if|and|or|in|is|not)\b)\w[\w./-]*( [^\n'\"\\]*)?", code):
        raise TpuError(f"A string is source text. To run that command: submit({shlex.split(code)})")


def _script(path: Path, program: Program, workdir: Workdir) -> Step:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise TpuError(f"There is no script {str(path)!r}. Give the path of a Python file, or the code as a string.")
    if path.stat().st_size > MAX_CODE:
        raise TpuError(f"{path.name} is larger than {size_text(MAX_CODE)}. Is it really a Python script?")
    root = workdir.find()
    name = os.path.relpath(path, root) if root else path.name
    if Path(name).parts.count("..") > workdir.height:
        name = path.name
    file = Step({"files": [(name, 0o644, "")]}, [path.read_bytes()])
    return make_step(name, program.inputs, script=name, args=program.args).with_files(file)
