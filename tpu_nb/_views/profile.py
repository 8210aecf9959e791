"""The summary of a profiled cell."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence

from tpu_nb._model.snapshots import HostProfile
from tpu_nb._views.table import MISSING, Gauge, Shown, Table, cut

_MOST_ROWS = 16
_MOST_OPERATIONS = 5
_NOTABLE = 0.1  # of the cell's time


class ProfileSummary(Shown):
    def __init__(self, hosts: Sequence[HostProfile | None], simulated: bool, note: str, kind: str = "host") -> None:
        self._kind = kind
        self._known = {host: it for host, it in enumerate(hosts) if it}
        self._notes = [*(["Simulated on CPUs, so this says nothing of a TPU's speed."] if simulated else []), note]

    def _table(self) -> Table:
        if not self._known:
            return Table("The trace has no device work.", (), (), self._notes)
        # All hosts take as long for a step, since the others wait. The slowest is the one that waits least.
        waits = {host: it.collectives / it.seconds for host, it in self._known.items()}
        order = sorted(waits, key=lambda host: waits[host])
        rows = [
            (str(host), _time(it.step), _share(waits[host]), _share(it.idle / it.seconds))
            for host in sorted(order[:_MOST_ROWS])
            for it in [self._known[host]]
        ]
        steps = [it.step for it in self._known.values() if it.step]
        title = f"A step takes {_time(statistics.median(steps))}." if steps else "The trace shows no repeated step."
        if order[1:] and statistics.median(waits[host] for host in order[1:]) - waits[order[0]] > _NOTABLE:
            title += f" {self._kind.capitalize()} {order[0]} is the slowest: the others wait for it in collectives."
        elif order[1:]:
            title += f" No {self._kind} holds the others up."
        totals: Counter[str] = sum((Counter(it.operations) for it in self._known.values()), Counter())
        whole = sum(it.seconds for it in self._known.values())
        top = ", ".join(f"{cut(name, 50)} {time / whole:.0%}" for name, time in totals.most_common(_MOST_OPERATIONS))
        return Table(
            title,
            (self._kind.capitalize(), "Step", "In collectives", "Idle"),
            rows,
            [f"Top operations: {top}.", *self._notes],
        )


def _time(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _share(share: float) -> Gauge:
    return Gauge(share, f"{share:.0%}")
