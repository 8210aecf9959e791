"""Joins what the hosts say of themselves to what the cluster says of them, and marks each by the verdict. Pure."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from tpu_nb._model.snapshots import Device, HostHealth
from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.members import ranks_per_host
from tpu_nb._worker.verdict import Evidence, Kind, Verdict, doing, judge, thread_words

_STATES = {Kind.LOST: "lost", Kind.RAISED: "raised", Kind.SILENT: "silent"}


def assess(hosts: Sequence[HostHealth], reply: messages.ViewReply, role: str = "") -> tuple[list[HostHealth], Verdict]:
    """`role` is what a host does while it runs no cell, out of our sight."""
    state, cell = reply["state"], reply.get("cell", {}).copy()
    per_host = ranks_per_host(state["processes"])
    each = [dataclasses.replace(it, host=it.host * per_host + rank) for it in hosts for rank in range(per_host)]
    joined = _with_vitals(each, reply, role)
    # A dead Python is replaced within seconds. Its host counts as lost until a cell has run in the new one.
    if state["loss"] and not state["used"]:
        cell["lost"] = state["loss"]
    if role:
        cell["finished"] = []
    silent = [it.host for it in joined if it.state == "silent"]
    if per_host > 1:
        waiting = {
            rank for ranges, it in cell.get("places", ()) if it and it["waiting"] for rank in wire.from_ranges(ranges)
        }
        joined = [_as_one(joined[at : at + per_host], waiting) for at in range(0, len(joined), per_host)]
    verdict = judge(Evidence(state["processes"], cell, taken_hosts(joined), silent, state["outcome"] or {}))
    if "cell" not in reply and reply["busy"] and verdict.kind is Kind.FINE:
        verdict = Verdict(Kind.UNSURE, "Hosts are busy. An earlier release started them, so they cannot say who waits.")
    return marked(joined, verdict), verdict


def taken_hosts(hosts: Sequence[HostHealth]) -> dict[int, str]:
    return {it.host: it.detail for it in hosts if it.state == "lost"}


def marked(hosts: Sequence[HostHealth], verdict: Verdict) -> list[HostHealth]:
    def mark(it: HostHealth) -> HostHealth:
        if it.host in verdict.culprits:
            state = _STATES.get(verdict.kind)
            detail = verdict.culprits[it.host] or it.detail
            state = "lost" if detail.startswith("was killed") else state  # a command
            return dataclasses.replace(it, state=state or it.state, detail=detail, straggler=not state)
        if it.state == "lost":  # host 0, which ends a failed job with an error
            return dataclasses.replace(it, state="ended", detail="")
        if it.host in waiting and verdict.kind in (Kind.HUNG, Kind.RAISED) and it.state == "busy":
            return dataclasses.replace(it, state="stuck")
        return it

    waiting = set(verdict.waiting)
    return list(map(mark, hosts))


def _with_vitals(hosts: Sequence[HostHealth], reply: messages.ViewReply, role: str) -> list[HostHealth]:
    state, cell = reply["state"], reply.get("cell", {})
    in_cell = {*wire.from_ranges(reply["busy"])}
    busy = in_cell - {*wire.from_ranges(cell.get("finished", []))}
    answers = {host: (usage, vitals or {}) for host, usage, vitals in reply["hosts"]}
    positions = {host: it for ranges, it in cell.get("places", ()) for host in wire.from_ranges(ranges)}
    joined = []
    for host in hosts:
        usage, vitals = answers.get(host.host, (None, {}))
        if host.state in ("lost", "waiting") and usage is None:
            now, detail = host.state, host.detail
        elif state["phase"] != "ready":
            now, detail = "ended" if state["phase"] == "ending" else "starting", state["note"].partition("\n")[0]
        elif usage is None or vitals.get("frozen") or not (vitals or host.host in in_cell):
            now, detail = "silent", "it does not answer"
        elif host.host in busy:
            now, detail = "stuck" if reply["stuck"] else "busy", _activity(bool(vitals), positions.get(host.host))
        else:
            now, detail = "busy" if role else "idle", role
        place, source = (vitals.get("place") if host.host in busy else None) or (None, None)
        devices = [Device(**{**it, "coords": it["coords"] and tuple(it["coords"])}) for it in vitals.get("devices", ())]
        process = state["processes"][host.host] if state["phase"] == "ready" and state.get("joined", True) else None
        fields = {"process": process, "place": place, "source": source, "devices": tuple(devices), **(usage or {})}
        joined.append(dataclasses.replace(host, state=now, detail=detail, **fields))
    return joined


def _as_one(ranks: Sequence[HostHealth], waiting: Collection[int]) -> HostHealth:
    """A host stands where its most telling rank does. One that waits for others tells least."""
    chosen = min(ranks, key=lambda it: (it.state not in ("lost", "silent"), it.state == "idle", it.host in waiting))
    alike = [it.host for it in ranks if (it.state, it.place, it.detail) == (chosen.state, chosen.place, chosen.detail)]
    who = "" if len(alike) == len(ranks) else f"{'Ranks' if alike[1:] else 'Rank'} {', '.join(map(str, alike))}: "
    return dataclasses.replace(
        chosen,
        host=chosen.host // len(ranks),
        ranks=range(ranks[0].host, ranks[-1].host + 1),
        process=None,
        place=chosen.place and who + chosen.place,
        detail=who + chosen.detail if chosen.detail and not chosen.place else chosen.detail,
        cpu=None if chosen.cpu is None else sum(it.cpu or 0 for it in ranks),
        ram=None if chosen.ram is None else sum(it.ram or 0 for it in ranks),
        devices=tuple(device for it in ranks for device in it.devices) if all(it.devices for it in ranks) else (),
    )


def _activity(has_answered: bool, position: facts.Position | None) -> str:
    if not has_answered:
        return "in a call that holds Python's lock"
    if position and "thread_error" in position:
        return thread_words(position)
    return doing(position) if position and (position["waiting"] or "asking" in position) else ""
