"""Keeps the journal in the ledger. It writes nothing there until it has read what earlier attempts left."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpu_nb._protocol import facts, wire
from tpu_nb._protocol.contract import OUTCOME_FORMAT, WorkerConfig
from tpu_nb._worker.hub.journal import Journal
from tpu_nb._worker.hub.ledger import Ledger
from tpu_nb._worker.units import size_text

SAVE_PATIENCE = 60.0  # for how a job ended, which nothing else would save later
_ROOM_PATIENCE = 3.0


class Extras(NamedTuple):
    """What a detached job leaves beside its outputs, as frames."""

    document: bytes = b""
    files: bytes = b""
    names: Sequence[str] = ()  # of the files
    problem: str = ""


class Recorder:
    def __init__(self, config: WorkerConfig, attempt: int) -> None:
        self.journal = Journal(attempt)
        self._attempt, self._hosts = attempt, config.members
        self._ledger = Ledger(config)
        self._earlier: facts.Outcome | None = None
        self._waiting = 0  # saves
        self._turn = asyncio.Lock()  # so that saves land in order

    @property
    def is_behind(self) -> bool:
        """Whether a save is waiting for the one before it."""
        return self._waiting > 1

    async def earlier(self) -> facts.Outcome:
        """What the attempt before left, however long it takes to read."""
        while self._earlier is None:
            try:
                await self._read_earlier()
            except OSError:
                await asyncio.sleep(1)
        return self._earlier

    async def begin(self) -> None:
        with contextlib.suppress(OSError):  # then each save tries again
            await self._read_earlier()
            self._ledger.make_reserve()
        self.journal.enter("starting")

    async def save(
        self, outcome: facts.Outcome, outputs: bytes = b"", patience: float = 0, extras: Extras | None = None
    ) -> OSError | None:
        """Returns what prevented it, if anything. With `patience`, it keeps trying for that many seconds."""
        self._waiting += 1
        try:
            return await self._save(outcome, outputs, patience, extras or Extras())
        finally:
            self._waiting -= 1

    async def _save(self, outcome: facts.Outcome, outputs: bytes, patience: float, extras: Extras) -> OSError | None:
        deadline = time.monotonic() + patience
        async with self._turn:
            while True:
                try:
                    await self._read_earlier()
                    self.journal.changed = False
                    await asyncio.to_thread(self._ledger.write, self.frames(outcome, outputs, extras))
                    return None
                except OSError as error:
                    self.journal.changed = True
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        deadline = min(deadline, time.monotonic() + _ROOM_PATIENCE)
                    if time.monotonic() >= deadline:
                        if patience:
                            with contextlib.suppress(OSError):
                                print(
                                    f"tpu_nb could not store how this job ended: {error}", file=sys.stderr, flush=True
                                )
                        return error
                await asyncio.sleep(1)

    async def save_failure(self, outcome: facts.Outcome, problem: OSError, outputs: int) -> facts.Outcome:
        """The least that can be stored of an outcome that could not be."""
        await self.free_reserve()
        if outcome["reason"] == "succeeded":
            what = f"its {size_text(outputs)} of outputs" if outputs else "its record"
            note = f"The code ran, but {what} could not be stored: {problem.strerror}. Make room, and submit it again."
            self.journal.enter("failed", note)
            outcome = {"reason": "failed", "note": note}
        if await self.save({**outcome, "log": []}):
            self.journal = Journal(self._attempt)
            await self.save({**outcome, "log": []})
        return outcome

    async def free_reserve(self) -> None:
        await asyncio.to_thread(self._ledger.free_reserve)

    async def remove_task(self) -> None:
        with contextlib.suppress(OSError):  # then its owner's next call does
            await asyncio.to_thread(self._ledger.empty_task_secrets)

    def frames(self, outcome: facts.Outcome, outputs: bytes, extras: Extras) -> Iterator[bytes]:
        """What is stored: whole, and then ever less, for a place that has no room."""
        head: facts.Outcome = {"type": "outcome", "format": OUTCOME_FORMAT, "attempt": self._attempt, **outcome}
        head["journal"] = self.journal.stored()
        start = wire.encode(head)  # now, since the journal goes on changing
        parts = self._hosts if outputs else 0

        def with_ever_less() -> Iterator[bytes]:
            stored = next(wire.stored_frames(start))[0]
            for kept in ([extras.files, extras.document], [extras.files], []):
                counts = {
                    "parts": parts,
                    "extras": sum(map(bool, kept)),
                    **({} if kept[1:] else {"extras_left_out": True}),
                }
                yield b"".join([wire.encode({**stored, **counts}), outputs, *kept])
            yield wire.encode({**stored, "extras_left_out": True, "outputs_left_out": True})

        return with_ever_less() if outputs or extras.document else iter([start])

    async def _read_earlier(self) -> None:
        """Even in attempt 0, since a JobSet that is suspended and resumed does not count that as a restart."""
        if self._earlier is None:
            self._earlier = await asyncio.to_thread(self._ledger.read)
            self.journal.put_after(self._earlier.get("journal", {}))
