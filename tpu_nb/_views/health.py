"""The Health view: a verdict, then a row per host with the worst first."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC
from statistics import fmean

from tpu_nb._model.records import JobStatus
from tpu_nb._model.snapshots import HealthSnapshot, HostHealth
from tpu_nb._protocol.wording import every_host, hosts_phrase, sentence
from tpu_nb._views.table import MISSING, Cell, Gauge, Marked, Table, cut
from tpu_nb._worker.units import size_text
from tpu_nb._worker.verdict import Kind

_MOST_ROWS = 32
# What can be wrong with a host, worst first.
_TROUBLES = {
    "lost": "bad",
    "raised": "bad",
    "stuck": "bad",
    "silent": "bad",
    "on a node that is not ready": "bad",
    "being interrupted": "warn",
    "waiting": "quiet",
    "starting": "quiet",
    "ended": "quiet",
}
_DURATION = re.compile(r"\b\d[\d.]* (?:s|seconds|minutes|hours)\b")


def health_html(snapshot: HealthSnapshot) -> str:
    return _table(snapshot, True).html()


def health_text(snapshot: HealthSnapshot, figures: bool = True) -> str:
    """Without `figures`, what changes from run to run is left out."""
    return _table(snapshot, figures).text()


def _table(snapshot: HealthSnapshot, figures: bool) -> Table:
    job = snapshot.job
    hosts = sorted(snapshot.hosts, key=_rank)
    shown, rest = hosts[:_MOST_ROWS], hosts[_MOST_ROWS:]
    columns: dict[str, Callable[[HostHealth], Cell]] = {
        "Host": lambda it: str(it.host),
        "State": _state,
        "Ranks" if any(it.ranks for it in hosts) else "Process": _process,
        "Node": _node,
        "Pod": lambda it: it.pod_state or MISSING,
        # Pods are replaced together, so every host has the job's count.
        "Restarts": lambda it: str(job.restarts) if job else MISSING,
    }
    if figures:
        columns["CPU cores"] = lambda it: MISSING if it.cpu is None else f"{it.cpu:.1f}"
        columns |= {"RAM": lambda it: _memory(it.ram, it.ram_total), "HBM": _hbm, "Duty cycle": _duty}
    rows = [[cell(it) for cell in columns.values()] for it in shown]
    notes = []
    if rest:
        counts = Counter(_trouble(it) or it.state for it in rest)
        notes.append(f"And {len(rest):,} more: {', '.join(f'{n:,} {state}' for state, n in counts.items())}.")
    if count := snapshot.python_restarts:
        notes.append(f"Python was restarted {'once' if count == 1 else f'{count} times'} on the same hosts.")
    if snapshot.note:
        notes.append(snapshot.note if figures else _DURATION.sub("a while", snapshot.note))
    small_print = ["Simulated on CPUs."] if snapshot.simulated else []
    if figures and job:
        has_gaps = any(0 < column.count(MISSING) < len(column) for column in zip(*rows, strict=True))
        legend = f" A dash ({MISSING}) means not known." if has_gaps else ""
        small_print.append(f"Job {job.name}, as of {snapshot.taken.astimezone(UTC):%H:%M:%S} UTC.{legend}")
    notes += filter(None, [" ".join(small_print)])
    remarks = {index: _remarks(it, figures) for index, it in enumerate(shown)}
    return Table(_title(snapshot, hosts, figures), list(columns), rows, notes, remarks=remarks)


def _trouble(it: HostHealth) -> str:
    found = {it.state}
    if it.node_state == "NotReady":
        found.add("on a node that is not ready")
    if it.warning:
        found.add("being interrupted")
    return next((trouble for trouble in _TROUBLES if trouble in found), "")


def _rank(it: HostHealth) -> tuple[int, bool, bool, bool, int]:
    order = [*_TROUBLES, ""].index(_trouble(it))
    return order, not it.straggler, not it.maintenance, it.node_state != "Cordoned", it.host


def _title(snapshot: HealthSnapshot, hosts: Sequence[HostHealth], figures: bool) -> Cell:
    job, verdict = snapshot.job, snapshot.verdict
    if job is None:
        return "No job is running. The first cell starts one."
    headline = verdict.headline
    for it in () if figures else hosts:
        headline = _without_figures(headline, it)
    if not hosts or job.ended:
        tone = "bad" if job.status is JobStatus.FAILED else "quiet"
        verb = "was" if job.status is JobStatus.CANCELLED else "has" if job.ended else "is"
        return Marked(tone, f"The job {verb} {job.status}. {headline}".rstrip())
    if verdict.kind is Kind.FINE:
        return _in_brief(hosts, figures, headline)
    told = {*verdict.culprits, *(verdict.waiting if verdict.kind is not Kind.RAISED else ())}
    others = [it for it in hosts if it.host not in told and _TROUBLES.get(_trouble(it)) in ("bad", "warn")]
    also = f" {_worst(others, figures).text}" if others else ""
    return Marked("warn" if verdict.kind in (Kind.WAITING, Kind.UNSURE) else "bad", f"{_ended(headline)}{also}")


def _ended(text: str) -> str:
    return text if text.endswith((".", "!", "?", "…")) else f"{text}."


def _in_brief(hosts: Sequence[HostHealth], figures: bool, headline: str) -> Cell:
    if _trouble(hosts[0]):
        return _worst(hosts, figures)
    # Hosts that all wait for their devices may be in a long step, or each in a collective of its own.
    text = headline or sentence(f"{every_host(len(hosts))} {'are' if hosts[1:] else 'is'} healthy.")
    if due := [it.host for it in hosts if it.maintenance]:
        text += f" Maintenance is coming to {hosts_phrase(due)}."
    return text


def _worst(hosts: Sequence[HostHealth], figures: bool) -> Marked:
    worst = _trouble(hosts[0])
    group = [it for it in hosts if _trouble(it) == worst]
    verbs = ("has", "have") if worst == "ended" else ("is", "are")
    text = sentence(f"{hosts_phrase(it.host for it in group)} {verbs[len(group) > 1]} {worst}")
    details = {_words(it.warning if worst == "being interrupted" else it.detail, it, figures) for it in group}
    if len(details) == 1 and (detail := details.pop()):
        text += f": {detail.rstrip('.')}"
    others = Counter(trouble for it in hosts if (trouble := _trouble(it)) not in ("", worst))
    also = f" Also {', '.join(f'{n:,} {trouble}' for trouble, n in others.items())}." if others else ""
    return Marked(_TROUBLES[worst], f"{text}.{also}")


def _words(text: str | None, it: HostHealth, figures: bool) -> str:
    return cut((text or "") if figures else _without_figures(text or "", it), 160)


def _without_figures(text: str, it: HostHealth) -> str:
    for name in filter(None, (it.pod, it.node)):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "…", text)
    return _DURATION.sub("a while", text)


def _state(it: HostHealth) -> Cell:
    text = it.state + (", straggler" if it.straggler else "")
    tone = _TROUBLES.get(_trouble(it), "good")
    return Marked("warn" if it.straggler and tone != "bad" else tone, text)


def _process(it: HostHealth) -> Cell:
    if it.ranks:
        return f"{it.ranks[0]}-{it.ranks[-1]}"
    return MISSING if it.process is None else str(it.process)


def _node(it: HostHealth) -> Cell:
    if it.node_state in ("NotReady", "Cordoned"):
        return Marked("bad" if it.node_state == "NotReady" else "warn", it.node_state)
    return it.node_state or MISSING


def _memory(used: int | None, total: int | None) -> Cell:
    if used is None:
        return MISSING
    if not total:
        return size_text(used)
    whole = size_text(total)
    return Gauge(used / total, f"{size_text(used).removesuffix(whole[whole.index(' ') :])} / {whole}")


def _hbm(it: HostHealth) -> Cell:
    known = [device for device in it.devices if device.hbm is not None]
    totals = [device.hbm_total or 0 for device in known]
    return _memory(sum(device.hbm or 0 for device in known) if known else None, sum(totals) if all(totals) else None)


def _duty(it: HostHealth) -> Cell:
    known = [device.duty for device in it.devices if device.duty is not None]
    return Gauge(fmean(known) / 100, f"{fmean(known):.0f}%") if known else MISSING


def _remarks(it: HostHealth, figures: bool) -> list[Cell]:
    remarks: list[Cell] = []
    if it.detail and not it.place:
        remarks.append(_words(it.detail, it, figures))
    if it.place:
        remarks.append(cut(it.place, 80) + (f": {cut(it.source, 100)}" if it.source else ""))
        remarks += [_words(it.detail, it, figures)] if it.detail else []
    if it.warning:
        remarks.append(Marked("warn", _words(it.warning, it, figures)))
    if it.maintenance:
        when = f"begins {it.maintenance.astimezone(UTC):%b %d %H:%M} UTC" if figures else "is coming"
        remarks.append(Marked("warn", f"Maintenance {when}"))
    # Names matter only when someone has to go and look.
    troubled = _TROUBLES.get(_trouble(it)) in ("bad", "warn") or it.node_state == "Cordoned"
    names = [f"{kind} {name}" for kind, name in (("node", it.node), ("pod", it.pod)) if name]
    if figures and troubled and names:
        remarks.append(sentence(", ".join(names)))
    return remarks
