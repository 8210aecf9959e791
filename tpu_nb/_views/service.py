"""Services as tables."""

from __future__ import annotations

from collections.abc import Sequence

from tpu_nb._model.records import LogLine
from tpu_nb._model.services import NEVER, Replica, ServiceInfo, ServiceSnapshot
from tpu_nb._protocol.wording import counted
from tpu_nb._views.table import MISSING, Cell, Marked, Table, printable
from tpu_nb._views.usage import cost_text
from tpu_nb._worker.units import duration_text

_TONES = {"ready": "good", "starting": "warn", "paused": "quiet", "failed": "bad"}
_LINES_SHOWN = 200


def service_table(snapshot: ServiceSnapshot, figures: bool = True) -> Table:
    if not (info := snapshot.info):
        return Table(Marked("quiet", f"Service {printable(snapshot.name)} has been deleted"), (), ())
    record = info.record
    state = "has failed" if info.status == "failed" else f"is {info.status}"
    title = f"Service {printable(record.name)} {state}: {printable(record.what)} on {record.shape}"
    rows = [_row(snapshot, number, replica, figures) for number, replica in enumerate(info.replicas)]
    notes = [*snapshot.stage.splitlines(), paused_words(info) if info.status == "paused" else idle_words(info)]
    if record.most > record.least:
        notes.append(f"It scales from {record.least} to {record.most} replicas.")
    if snapshot.simulated:
        notes.append("Simulated on CPUs, so nothing is billed.")
    elif snapshot.hourly is not None:
        notes.append(f"Costs are of TPUs, at {snapshot.price_source}, since each replica got its node.")
    if info.address:
        notes.append(f"In the cluster it is at {info.address}")
    first = "Mean first token" if record.kind == "model" and info.address else "Mean first byte"
    head = "Replica", "State", "On", "Up for", "Waiting", "Requests", first, "An hour", "Cost"
    return Table(Marked(_TONES[info.status], title), head, rows, list(filter(None, notes)))


def services_table(target: str, services: Sequence[ServiceInfo], hourly: Sequence[float | None]) -> Table:
    rows = [
        (
            printable(it.record.name),
            Marked(_TONES[it.status], it.status),
            printable(it.record.what),
            str(it.record.shape),
            f"{sum(replica.is_ready for replica in it.replicas)} of {it.wanted if it.record.kind != 'ray' else 1}",
            printable(it.record.owner),
            cost_text(price and price * it.wanted),
        )
        for it, price in zip(services, hourly, strict=True)
    ]
    title = f"{target}: {counted(len(rows), 'service') if rows else 'no services'}"
    return Table(title, ("Service", "Status", "Serves", "Shape", "Ready", "Owner", "An hour"), rows)


def idle_words(info: ServiceInfo) -> str:
    if not info.wanted:
        return ""
    if info.record.idle_timeout >= NEVER:
        return "It never pauses by itself."
    return f"It pauses after {duration_text(info.record.idle_timeout)} with no request."


def paused_words(info: ServiceInfo) -> str:
    why = f"It paused itself, since {info.paused}. " if info.paused else ""
    return f"{why}service.scale({info.record.least}) starts it again."


class Lines(list[LogLine]):
    """What `service.logs` returns: a list that displays as its last lines."""

    def __repr__(self) -> str:
        earlier = [f"({counted(len(self) - _LINES_SHOWN, 'earlier line')})"] if len(self) > _LINES_SHOWN else []
        return "\n".join([*earlier, *map(str, self[-_LINES_SHOWN:])]) or "No lines: no replica has started."


def _row(snapshot: ServiceSnapshot, number: int, replica: Replica, figures: bool) -> Sequence[Cell]:
    assert snapshot.info
    state = "ready" if replica.is_ready else "starting" if replica.since else "waiting for a node"
    state += ", as it was before" * (not replica.is_current)
    state += f", restarted {counted(replica.restarts, 'time')}" * bool(replica.restarts)
    record = snapshot.info.record
    cells: list[Cell] = [str(number), Marked("good" if replica.is_ready else "warn", state)]
    cells.append(str(record.fallback) if replica.on_gpu else "CPUs" if snapshot.simulated else str(record.shape))
    if not figures:
        return [*cells, *[MISSING] * 6]
    load, seconds = snapshot.loads.get(replica.name), replica.since and (snapshot.now - replica.since).total_seconds()
    slices = snapshot.info.wanted if record.kind == "ray" else 1
    hourly = snapshot.hourly * slices if snapshot.hourly is not None and seconds and not replica.on_gpu else None
    return [
        *cells,
        duration_text(max(1, seconds)) if seconds else MISSING,
        f"{load.waiting:,.0f}" if load else MISSING,
        f"{load.answered:,.0f}" if load else MISSING,
        f"{1000 * load.seconds / load.answered:,.0f} ms" if load and load.answered else MISSING,
        cost_text(hourly),
        cost_text(hourly * seconds / 3600 if hourly and seconds else None),
    ]
