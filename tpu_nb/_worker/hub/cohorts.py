"""Merging line by line among a few cohorts, in place of thousands of hosts. A cohort's hosts have printed the same.

Their batches end at different lines, so a cohort offers only what all of its hosts have.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tpu_nb._worker.hub.line_merge import PATIENCE, LineMerger

_MOST_TEXTS = 16  # that differ; each host's is compared with them all
_FEWEST_HOSTS = 4  # in the average cohort, or it would save nothing

Merged = tuple[tuple[int, ...], str, str]  # hosts, stream, text
Run = tuple[str, str, int]  # of one stream in what a host has waiting: the stream, the text, how much of it is overdue


@dataclass
class _Family:
    """Hosts whose texts are all beginnings of the longest."""

    stream: str
    longest: str
    overdue: int = 0
    lengths: dict[int, list[int]] = field(default_factory=dict)  # each with its hosts

    def cohorts(self) -> Iterator[tuple[list[int], Sequence[Run]]]:
        """What is overdue cannot wait for hosts that lack it, so those form cohorts of their own."""
        for overdue, group in itertools.groupby(sorted(self.lengths), lambda length: min(length, self.overdue)):
            lengths = list(group)
            hosts = [host for length in lengths for host in self.lengths[length]]
            yield hosts, [(self.stream, self.longest[: lengths[0]], overdue)]


def merge(runs: Mapping[int, Sequence[Run]], all_hosts: int) -> tuple[list[Merged], dict[tuple[int, ...], int]] | None:
    """What is ready, and how many characters of which hosts that took. None if they differ too much."""
    cohorts = _cohorts(runs)
    if cohorts is None or len(cohorts) * _FEWEST_HOSTS > len(runs):
        return None
    lines = LineMerger(len(cohorts) + (len(runs) < all_hosts))  # the silent ones are a cohort too
    for number, (_, common) in enumerate(cohorts):
        for stream, text, overdue in common:
            for part, arrived in ((text[:overdue], -PATIENCE), (text[overdue:], math.inf)):
                if part:
                    lines.add(number, stream, part, arrived)
    hosts_of = functools.cache(lambda numbers: tuple(sorted(itertools.chain(*(cohorts[it][0] for it in numbers)))))
    ready, taken = [], [0] * len(cohorts)
    for numbers, stream, texts in lines.take(0):
        ready.append((hosts_of(numbers), stream, "".join(texts)))
        for number in numbers:
            taken[number] += len(ready[-1][2])
    return ready, {tuple(hosts): count for (hosts, _), count in zip(cohorts, taken, strict=True) if count}


def _cohorts(runs: Mapping[int, Sequence[Run]]) -> list[tuple[list[int], Sequence[Run]]] | None:
    families: list[_Family] = []
    equals: dict[tuple[tuple[str, str], ...], list[int]] = {}  # those with displays, or half a line
    for host, own in runs.items():
        stream, text, overdue = own[0]
        if len(own) > 1 or not text.endswith("\n") or stream == "display":
            equals.setdefault(tuple(run[:2] for run in own), []).append(host)
            continue
        for family in families:
            if family.stream == stream and (family.longest.startswith(text) or text.startswith(family.longest)):
                break
        else:
            families.append(family := _Family(stream, text))
            if len(families) > _MOST_TEXTS:
                return None
        family.longest, family.overdue = max(family.longest, text, key=len), max(family.overdue, overdue)
        family.lengths.setdefault(len(text), []).append(host)
    found: list[tuple[list[int], Sequence[Run]]] = []
    for hosts in equals.values():
        alike = zip(*(runs[host] for host in hosts), strict=True)
        found.append((hosts, [max(same, key=lambda run: run[2]) for same in alike]))
    return found + [cohort for family in families for cohort in family.cohorts()]
