"""The way to a job's hub, and what its cluster says when that hub goes."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from tpu_nb._backends.base import Backend, SecretGone, find_again
from tpu_nb._model.records import JobInfo
from tpu_nb._monitor import explain
from tpu_nb._monitor.outcome import read_outcome
from tpu_nb._protocol import facts, messages, wire
from tpu_nb._transport.stream import Stream, greet
from tpu_nb.errors import TpuError

_CAUSE_PATIENCE = 3.0  # the cluster learns of a crash a moment after the hub does
_MOST_REFUSALS = 20  # in a row


class HubRoute:
    def __init__(self, backend: Backend, job: JobInfo) -> None:
        self.name = job.name
        self.backend = backend
        self.job = job
        self._token = ""  # kept, so that a notebook that has it outlasts the Secret
        self._refusals = 0

    def greet(self, hello: messages.Hello) -> tuple[Stream, Any]:
        self._token = self._token or self.backend.token(self.job)
        stream = self.backend.dial(self.job)
        refusals, self._refusals = self._refusals, 0
        try:
            return stream, greet(stream, self.name, self._token, hello)
        except wire.SecretRefused:
            self._refusals, self._token = refusals + 1, ""
            if self._refusals >= _MOST_REFUSALS:
                raise SecretGone(self.job, "Its hosts do not accept the secret that the cluster has for them") from None
            raise

    def known_loss(self, state: facts.HubState) -> TpuError | None:
        if not (now := find_again(self.backend, self.job)):
            return explain.stopped(self.job)
        causes = self.backend.why_lost(now, state["attempt"], certain=True)
        if now.ended:
            return explain.ended(now, read_outcome(self.backend, now)[0], causes)
        if causes or now.restarts > state["attempt"]:
            return explain.pods_lost(self.job, causes, state["processes"])
        return None

    def explain_loss(self, state: facts.HubState) -> TpuError:
        if state["outcome"] and state["phase"] == "ending":
            return explain.ended(self.job, state["outcome"])
        loss = state["loss"] if state["phase"] == "lost" else None
        hubs_word = {loss["host"]: loss["how"]} if loss and loss["kind"] == "pod" else {}
        if loss and loss["kind"] == "pod" and loss["certain"]:
            return explain.pods_lost(self.job, hubs_word, state["processes"])
        causes: dict[int, str] = {}
        deadline = time.monotonic() + _CAUSE_PATIENCE
        with contextlib.suppress(TpuError):
            while not (causes := self.backend.why_lost(self.job, state["attempt"])) and time.monotonic() < deadline:
                time.sleep(0.1)
            if not (now := find_again(self.backend, self.job)) or now.ended:
                return explain.ended(now, {}, causes) if now and causes else explain.stopped(self.job)
        return explain.pods_lost(self.job, causes or hubs_word, state["processes"])
