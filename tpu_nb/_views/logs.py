"""The Logs view: all hosts' lines in time order, with identical ones folded."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from html import escape

from tpu_nb._model.records import LogLine
from tpu_nb._protocol.wording import ranks_phrase
from tpu_nb._views import theme
from tpu_nb._views.ansi import ansi_html, plain
from tpu_nb._views.log_errors import begins_a_traceback, is_our_frame, looks_like_an_error
from tpu_nb._views.table import frame
from tpu_nb._worker.verdict import Verdict

GAP = "gap"  # the stream of a line that stands for some that were not kept
MOST_ROWS = 300
BOX = "max-height:400px;overflow:auto;border:1px solid rgba(128,128,128,0.3);border-radius:4px;margin-bottom:4px"
_MOST_CHARACTERS = 1000
_ROWS_BEFORE = 4
_FOLD_SECONDS = 5
_MOST_TRIES = 8
_EPOCH = datetime.fromtimestamp(0, UTC)

_Printer = tuple[int, int | None]  # a host and a rank


@dataclass(frozen=True, slots=True)
class Row:
    """A line, the hosts that printed it, and when the first of them did."""

    time: datetime
    hosts: tuple[int, ...]
    stream: str
    text: str
    error: bool = False  # tpu_nb marked it
    ranks: tuple[int, ...] = ()

    def origin(self, conjunction: str = ", ") -> str:
        return ranks_phrase(self.ranks, self.hosts, conjunction)


@dataclass(slots=True)
class _Group:
    line: LogLine
    index: int
    time: float
    place: tuple[float, ...]  # ends in infinity, which leaves room to put another just before it
    hosts: set[_Printer]


@dataclass(slots=True)
class _Host:
    floor: tuple[float, ...] = (-1,)  # the place of the last row that it shares
    own: deque[_Group] = field(default_factory=deque)  # its rows since then, which can still move
    passed: dict[tuple[str, str, bool], int] = field(default_factory=dict)


def fold(lines: Iterable[LogLine]) -> list[Row]:
    """Each host's order is kept. For that, a line may go ahead of a folded row that began a few seconds before it."""
    clocks: dict[_Printer, float] = {}
    timed = []
    for line in lines:
        # A clock that steps back must not reorder its host's lines.
        clocks[_printer(line)] = time = max(line.time.timestamp(), clocks.get(_printer(line), -math.inf))
        timed.append((time, line))
    timed.sort(key=lambda pair: pair[0])
    groups: list[_Group] = []
    alike: defaultdict[tuple[str, str, bool], list[_Group]] = defaultdict(list)
    hosts: defaultdict[_Printer, _Host] = defaultdict(_Host)
    moves = 0
    for time, line in timed:
        key = (line.stream, line.text, line.error)
        host, same = hosts[_printer(line)], alike[key]
        first = bisect_left(same, time - _FOLD_SECONDS, host.passed.get(key, 0), key=lambda it: it.time)
        first = bisect_left(same, host.floor[0], first, key=lambda it: it.index)
        tries = range(first, min(first + _MOST_TRIES, len(same)))
        found = next((at for at in tries if same[at].place > host.floor), len(same))
        host.passed[key] = found + 1
        if found == len(same):
            same.append(_Group(line, len(groups), time, (len(groups), math.inf), {_printer(line)}))
            groups.append(same[-1])
            host.own.append(same[-1])
            continue
        group = same[found]
        owner = hosts[_printer(group.line)]
        while owner.own and owner.own[0].place <= group.place:
            owner.floor = owner.own.popleft().place
        for own in host.own:
            if own.place > group.place:
                moves += 1
                own.place = (*group.place[:-1], moves, math.inf)
        host.own.clear()
        host.floor = group.place
        group.hosts.add(_printer(line))
    groups.sort(key=lambda it: it.place)
    return list(map(_row, groups))


def _printer(line: LogLine) -> _Printer:
    return line.host, line.rank


def _row(group: _Group) -> Row:
    line, hosts = group.line, sorted({host for host, _ in group.hosts})
    ranks = sorted(rank for _, rank in group.hosts if rank is not None)
    return Row(line.time, tuple(hosts), line.stream, line.text, line.error, tuple(ranks))


def untimed(lines: Iterable[LogLine]) -> list[LogLine]:
    """In an order that no race between hosts or streams can change: stdout first, and the hosts take turns."""
    counts: Counter[tuple[int, str]] = Counter()
    turns = []
    for line in lines:
        counts[line.host, line.stream] += 1
        turns.append(((line.stream == "stderr", counts[line.host, line.stream], line.host), line))
    return [replace(line, time=_EPOCH) for _, line in sorted(turns, key=lambda turn: turn[0])]


def errors(rows: Sequence[Row], also: int | None = None) -> list[int]:
    """The rows at which an error begins. A traceback is one, with the exception that ends it."""
    found = set() if also is None else {also}
    in_traceback: set[int] = set()
    unindented: dict[int, int] = {}  # each host's last such row on stderr
    for at, row in enumerate(rows):
        if row.text[:1].isspace() and not begins_a_traceback(row.text):
            if row.stream == "stderr" and is_our_frame(row.text) and in_traceback.isdisjoint(row.hosts):
                found.update(unindented.pop(host) for host in row.hosts if host in unindented)
            elif in_traceback.isdisjoint(row.hosts) and _is_error(row):
                found.add(at)
            continue
        is_error = _is_error(row)
        if row.error or (is_error and not in_traceback.issuperset(row.hosts)):
            found.add(at)
        in_traceback.difference_update(row.hosts)
        if is_error and begins_a_traceback(row.text):
            in_traceback.update(row.hosts)
        for host in row.hosts:
            # A message of several lines lies between an exception's first line and its frames.
            earlier = unindented.get(host)
            if row.stream == "stderr" and (is_error or earlier is None or not rows[earlier].error):
                unindented[host] = at
    return sorted(found)


def verdict_row(rows: Sequence[Row], verdict: Verdict) -> int | None:
    """The latest row with the verdict's line, from a culprit or else from host 0."""
    text = verdict.logged[:_MOST_CHARACTERS]
    alike = [at for at, row in enumerate(rows) if text and row.text[:_MOST_CHARACTERS] == text]
    for hosts in (verdict.culprits.keys(), {0}):
        if theirs := [at for at in alike if not hosts.isdisjoint(rows[at].hosts)]:
            return theirs[-1]
    return None


def logs_text(
    rows: Sequence[Row], *, start: int | None = None, dropped: int = 0, note: str = "", figures: bool = True
) -> str:
    """`dropped` counts lines that are not among the rows. Without `figures`, the times are left out."""
    lines = []
    for index in window(rows, start):
        row = rows[index]
        pointer = "" if start is None else "> " if index == start else "  "
        text = plain(row.text)
        origin = row.origin() + (", stderr" if row.stream == "stderr" else "")
        lines.append(
            f"{pointer}{f'{_clock(row)} ' if figures else ''}[{origin}] {text[:_MOST_CHARACTERS]}{_rest(text)}"
        )
    return "\n".join([*lines, *filter(None, [_left_out(rows, start, dropped), note])])


def logs_html(
    rows: Sequence[Row], *, start: int | None = None, dropped: int = 0, url: str | None = None, note: str = ""
) -> str:
    # A reversed column opens scrolled to its end, with no script.
    style = f"display:flex;flex-direction:column{'-reverse' if start is None else ''};{BOX}"
    box = f'<div style="{style}">{rows_html(rows, window(rows, start), start)}</div>' if rows else ""
    return box + foot_html(rows, start=start, dropped=dropped, url=url, note=note)


def rows_html(rows: Sequence[Row], shown: Iterable[int], start: int | None) -> str:
    """Tables of different parts of the same rows have the same columns."""
    widths = (
        max(len(row.origin()) for row in {(row.hosts, row.ranks): row for row in rows}.values()),
        len("stderr") if any(row.stream == "stderr" for row in rows) else 0,
    )
    body = "".join(_row_html(rows[index], index == start, widths) for index in shown)
    style = f"border-collapse:collapse;table-layout:auto;width:100%;margin:0;color:inherit;font:12px/1.5 {theme.MONO}"
    return frame(f'<table style="{style}"><tbody>{body}</tbody></table>')


def finding_html(words: str) -> str:
    """What First error found, to go above the rows."""
    return frame(f'<div style="font-weight:600;margin:2px 0 4px">{escape(plain(words))}</div>') if words else ""


def foot_html(rows: Sequence[Row], *, start: int | None, dropped: int, url: str | None, note: str) -> str:
    words = " ".join(filter(None, [_left_out(rows, start, dropped), note, "Times are UTC." if rows else ""]))
    foot = f'<span style="opacity:{theme.MUTED}">{escape(words)}</span>'
    if url and url.startswith("https://"):
        style = f"color:{theme.BLUE};text-decoration:underline"
        foot += f' <a href="{escape(url)}" target="_blank" rel="noopener" style="{style}">Open in Logs Explorer</a>'
    return frame(foot)


def _row_html(row: Row, chosen: bool, widths: tuple[int, int]) -> str:
    cell = "text-align:left;vertical-align:top;border:0;padding:0 6px;box-sizing:content-box"
    sign = "▶" if chosen else f'<b style="color:{theme.RED}">✕</b>' if _is_error(row) else ""
    margin = (_clock(row), row.origin(",&nbsp;"), "stderr" if row.stream == "stderr" else "")
    cells = "".join(
        f'<td style="{cell};min-width:{width}ch;white-space:nowrap;opacity:{theme.MUTED}">{it}</td>'
        for it, width in zip(margin, (0, *widths), strict=True)
    )
    text = ansi_html(row.text, _MOST_CHARACTERS) + _rest(plain(row.text))
    pre = "margin:0;padding:0;border:0;background:none;color:inherit;font:inherit;white-space:pre-wrap"
    pre += f";opacity:{theme.MUTED};font-style:italic" if row.stream == GAP else ""
    return (
        f'<tr style="background:{f"{theme.AMBER}30" if chosen else "none"}">{cells}'
        f'<td style="{cell};min-width:2ch">{sign}</td>'
        f'<td style="{cell};width:100%"><pre style="{pre};overflow-wrap:anywhere">{text}</pre></td></tr>'
    )


def _is_error(row: Row) -> bool:
    return row.error or looks_like_an_error(row.text)


def _clock(row: Row) -> str:
    return f"{row.time.astimezone(UTC):%H:%M:%S}"


def _rest(text: str) -> str:
    return f"… ({len(text) - _MOST_CHARACTERS:,} more)" if len(text) > _MOST_CHARACTERS else ""


def window(rows: Sequence[Row], start: int | None) -> range:
    """The rows that are drawn."""
    first = max(0, len(rows) - MOST_ROWS if start is None else min(start, len(rows)) - _ROWS_BEFORE)
    return range(first, min(len(rows), first + MOST_ROWS))


def _left_out(rows: Sequence[Row], start: int | None, dropped: int) -> str:
    if not rows:
        return "No lines."
    shown = window(rows, start)
    earlier, later = (
        sum(len(row.hosts) for row in part if row.stream != GAP) for part in (rows[: shown.start], rows[shown.stop :])
    )
    counts = {"earlier": earlier + dropped, "later": later}
    if dropped and start is not None:  # those may lie on either side of an error that was kept
        counts = {"other": earlier + dropped + later}
    which = " and ".join(f"{count:,} {side}" for side, count in counts.items() if count)
    return which and f"{which} {'line is' if sum(counts.values()) == 1 else 'lines are'} left out."
