"""The setup cells and installs that a fresh Python, and a detached job, get first."""

from __future__ import annotations

from tpu_nb._protocol import cells, facts, wire
from tpu_nb._session.step import Step, make_step


class Setups:
    """In the order of their first recording. Another thread may add one at any time."""

    def __init__(self) -> None:
        self._steps: dict[str, Step] = {}

    def __getitem__(self, name: str) -> Step:
        return self._steps[name]

    def names(self) -> tuple[str, ...]:
        return tuple(self._steps)

    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def inputs(self) -> set[str]:
        return {name for step in self.steps() if "values" in step.work for name in step.work["values"]["names"]}

    def cell_ended(self, step: Step, end: facts.CellEnd) -> None:
        if "setup" not in step.work:
            for line in end.get("installs", ()):
                self._steps[line] = make_step(cells.INSTALL, code=line, setup=line)
        elif cells.succeeded(end):
            self._steps[step.work["setup"]] = step

    def add_recalled(self, message: wire.Message[facts.Work]) -> None:
        """One as the hub has it, without the files that went with it."""
        sent = message.header
        work: facts.Work = {"label": sent["label"], "code": sent["code"], "setup": sent["setup"]}
        if "hosts" in sent:
            work["hosts"] = sent["hosts"]
        if "values" in sent:
            work["values"] = sent["values"]
        self._steps[work["setup"]] = Step(work, list(message.buffers[len(sent.get("files", ())) :]))
