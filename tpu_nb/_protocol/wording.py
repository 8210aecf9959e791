"""Hosts and counts, in words."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tpu_nb._protocol.members import hosts_of, ranks_per_host
from tpu_nb._protocol.wire import to_ranges

_MOST_RANGES = 8


def hosts_phrase(hosts: Iterable[int], processes: Sequence[int] = (), conjunction: str = " and ") -> str:
    """Such as "hosts 0, 1 and 3". JAX's process indices are added where they differ from the host numbers.

    If `processes` are PyTorch's, so are the numbers: "rank 5 on host 1".
    """
    hosts = sorted(hosts)
    if ranks_per_host(processes) > 1:
        return ranks_phrase(hosts, hosts_of(hosts, processes), conjunction)
    phrase = f"{'host' if len(hosts) == 1 else 'hosts'} {_numbers(hosts, conjunction)}"
    if processes and (indices := sorted(processes[host] for host in hosts)) != hosts:
        phrase += f" ({'process' if len(hosts) == 1 else 'processes'} {_numbers(indices, conjunction)})"
    return phrase


def ranks_phrase(ranks: Sequence[int], hosts: Iterable[int], conjunction: str = " and ") -> str:
    on = hosts_phrase(hosts, conjunction=conjunction)
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {_numbers(ranks, conjunction)} on {on}" if ranks else on


def hosts_are(hosts: Collection[int], processes: Sequence[int] = (), one: str = "is", many: str = "are") -> str:
    """The start of a sentence, such as "Hosts 0-2 are"."""
    return f"{sentence(hosts_phrase(hosts, processes))} {one if len(hosts) == 1 else many}"


def every_host(count: int) -> str:
    return {1: "the host", 2: "both hosts"}.get(count, f"all {count:,} hosts")


def a_or_an(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeio' or noun == 'ndarray' else 'a'} {noun}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _numbers(numbers: Sequence[int], conjunction: str) -> str:
    ranges = to_ranges(numbers)
    words: list[str] = []
    for first, last in ranges[:_MOST_RANGES]:
        words += [f"{first}-{last}"] if last > first + 1 else map(str, range(first, last + 1))
    if rest := sum(last - first + 1 for first, last in ranges[_MOST_RANGES:]):
        words.append(f"{rest} more")
    return conjunction.join(filter(None, [", ".join(words[:-1]), words[-1]])) if words else "none"
